"""Loads bpf/explain.bpf.c, and counts the stacks that it sends."""

import math
import os
import select
import time
from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from allocscope.attribution import ids
from allocscope.collector import Collector
from allocscope.commands import layout
from allocscope.commands.stacks import consul_calls
from allocscope.commands.stacks.profile import EVENTS, KERNEL_SUFFIX, UNKNOWN, Profile, Stack
from allocscope.commands.stacks.subject import Subject, current_names
from allocscope.commands.stacks.symbols import KERNEL, Image, Symbols
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import U32, U64, c_string, integers
from allocscope.kernel.layouts import explain as layouts
from allocscope.kernel.libbpf import BpfError
from allocscope.kernel.sampling import sample_every_cpu
from allocscope.model.owner import Owner

_EVENT_NAMES = tuple(EVENTS)
MAX_STACKS = 100_000
# An executor that uses 1% of a core needs a high rate. These odd numbers keep out of step with timers.
_SAMPLES_PER_CPU = (499, 99)
_MANY_CPUS = 8


class RawStack(NamedTuple):
    event: int
    route: int
    owner_id: int
    command: bytes
    image: bytes
    user: bytes
    kernel: bytes


class StackRecorder:
    def __init__(self, collector: Collector, subject: Subject, symbols: Symbols) -> None:
        self._collector = collector
        self._registry = collector.registry
        self._names = current_names(collector)
        self._subject = subject
        self._symbols = symbols
        self._counts: Counter[RawStack] = Counter()
        self._missed: Counter[str] = Counter()
        self._rate = _SAMPLES_PER_CPU[(os.cpu_count() or 1) > _MANY_CPUS]
        settings = layouts.SETTINGS.pack(subject.pid, subject.owner_id)

        def configure(probe: BpfObject) -> None:
            probe.set_constants("settings", settings)
            consul_calls.configure(probe, collector)

        self._probe = collector.loader.load("explain", configure)
        seen, self._notes = consul_calls.attach(self._probe, collector, subject)
        self._unwatched = [] if seen else ["consul-calls"]
        self._ignored = self._probe.map("ignored")
        self._take_samples = self._probe.ring("samples")
        try:
            sample_every_cpu(self._probe, "sample_cpu", self._rate)
        except BpfError as error:
            self._rate = 0
            self._unwatched.append("on-cpu")
            self._notes.append(
                f"Time on a CPU is unknown: the kernel refused to sample it ({os.strerror(error.errno)})."
            )

    def record(self, seconds: float) -> Profile:
        arrivals = select.poll()
        arrivals.register(self._probe.map("samples").fd, select.POLLIN)
        start, shown = time.monotonic(), 0
        while (left := start + seconds - time.monotonic()) > 0:
            if self._subject.has_ended():
                self._notes.append("The process ended during the watch.")
                break
            if shown != (shown := math.ceil(left)):
                layout.progress(f"Recording stacks: {shown} s left")
            arrivals.poll(1000 * min(left, 0.1))
            self._count(self._take_samples())
        elapsed = time.monotonic() - start
        self._count(self._take_samples())
        for key, (missed, *_) in self._probe.map("rations").items(layouts.RATION):
            self._missed[_EVENT_NAMES[U32.unpack(key)[0]]] += missed

        # A job may have gained allocations meanwhile.
        names = current_names(self._collector)
        stacks: Counter[Stack] = Counter()
        for raw, times in self._counts.items():
            owner = self._registry.owner(raw.owner_id) or Owner(ids.role_of(raw.owner_id))
            if self._subject.pid or self._subject.covers(owner.alloc_id, names):
                event, route = _EVENT_NAMES[raw.event], consul_calls.route_name(raw.route)
                stacks[Stack(event, owner, c_string(raw.command), self._frames(raw), route)] += times
        return Profile(
            self._subject.description,
            elapsed,
            self._rate,
            stacks,
            +self._missed,
            self._notes,
            tuple(self._unwatched),
        )

    def _count(self, samples: list[bytes]) -> None:
        for event, route, owner_id, pid, parent_pid, command, image, parent_image, user, kernel in map(
            layouts.SAMPLE.unpack, samples
        ):
            raw = RawStack(event, route, owner_id, command, image, user.rstrip(b"\0"), kernel.rstrip(b"\0"))
            if raw in self._counts:
                self._counts[raw] += 1
            elif self._is_foreign(owner_id):
                self._ignored.put(U32.pack(owner_id), b"\1")
            elif len(self._counts) >= MAX_STACKS:
                self._missed[_EVENT_NAMES[event]] += 1
            else:
                self._counts[raw] = 1
                own, parents = _image(image), _image(parent_image)
                if not self._symbols.catch(own, pid) and parents.program == own.program:
                    self._symbols.catch(parents, parent_pid)
                self._symbols.name(own, _addresses(raw.user))

    def _is_foreign(self, owner_id: int) -> bool:
        """An owner that has no name yet may turn out to be wanted."""
        owner = self._registry.owner(owner_id)
        if self._subject.pid or not owner:
            return False
        return not owner.alloc_id or self._subject.covers(owner.alloc_id, self._names) is False

    def _frames(self, raw: RawStack) -> tuple[str, ...]:
        kernel = self._symbols.name(KERNEL, _addresses(raw.kernel))
        user = self._symbols.name(_image(raw.image), _addresses(raw.user))
        # Without frame pointers, what lies beyond the last known frame is data and not callers.
        while len(user) > 1 and not user[-1]:
            user.pop()
        frames = [(name or UNKNOWN) + KERNEL_SUFFIX for name in kernel] + [name or UNKNOWN for name in user]
        return tuple(reversed(frames))


def _image(packed: bytes) -> Image:
    return Image(*layouts.IMAGE.unpack(packed))


def _addresses(stack: bytes) -> list[int]:
    """The innermost first. A return address follows its call, and so can lie in the next function."""
    words = integers(stack + bytes(8 - len(stack) % 8), U64)
    return [address - bool(depth) for depth, address in enumerate(takewhile(bool, words))]
