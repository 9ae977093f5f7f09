"""Loads the probes so that they share their owner maps, and hooks system calls as cheaply as allowed."""

import errno
import logging
import re
from collections.abc import Callable
from itertools import product
from typing import Literal

from allocscope.kernel import syscalls
from allocscope.kernel.bpf import BpfObject, Map
from allocscope.kernel.features import find_features
from allocscope.kernel.layouts import U32, U64
from allocscope.kernel.libbpf import BpfError

log = logging.getLogger(__name__)

Hook = Literal["fentry", "tracepoint"]
_LOST = "lost_"
# How bpf/syscall.h names the programs of one handler.
_HANDLER = re.compile(r"(?P<attachment>[ft])(?P<side>in|out)(?P<bits>32|64)?_(?P<call>\w+)")


def _handlers(probe: BpfObject) -> list[re.Match[str]]:
    return [match for name in probe.programs if (match := _HANDLER.fullmatch(name))]


def _as_it_is(probe: BpfObject) -> None:
    pass


class Loader:
    def __init__(self, hook: Hook | None = None) -> None:
        """With no `hook`, fentry is tried first."""
        features = find_features()
        allowed: list[Hook] = ["tracepoint"] if features.forbids_fentry else ["fentry", "tracepoint"]
        self._candidates = [hook] if hook else allowed
        self._casts = features.casts
        self._shared: dict[str, Map] = {}
        self._dispatcher: BpfObject | None = None
        self._dispatched: set[str] = set()
        self._slots: dict[tuple[str, int], BpfObject] = {}
        self.objects: list[BpfObject] = []
        self.hooks: dict[str, Hook] = {}

    def load(
        self, name: str, configure: Callable[[BpfObject], None] = _as_it_is, *, hook_now: bool = True
    ) -> BpfObject:
        """Load bpf/<name>.bpf.c and attach its system-call handlers. The caller attaches the rest."""
        *preferred, last = product(self._candidates, (True, False) if self._casts else (False,))
        for hook, casts in preferred:
            try:
                probe = self._load(name, configure, hook, casts, hook_now)
                break
            except BpfError as error:
                log.debug("%s (hook %s, casts %s)", error, hook, casts)
        else:
            hook, casts = last
            probe = self._load(name, configure, hook, casts, hook_now)
        # What the kernel refused the first probe, it will refuse the others.
        if self.objects[0] is probe:
            self._candidates, self._casts = self._candidates[self._candidates.index(hook) :], casts
        return probe

    def hook_calls(self, probe: BpfObject) -> None:
        for handler in _handlers(probe):
            if self.hooks[probe.name] == "fentry":
                probe.attach(handler[0])
            else:
                self._dispatch_to(probe, handler)

    def losses(self) -> dict[str, int]:
        """What the probes could not count so far, by the `table` label of dropped_total."""
        lost = {"hook_runs": sum(probe.missed_runs() for probe in self.objects)}
        for probe in self.objects:
            for name in probe.maps:
                if name.startswith(_LOST):
                    table = probe.name if name == "lost_rows" else name.removeprefix(_LOST)
                    lost[table] = U64.unpack(probe.map(name).get(U32.pack(0)) or b"")[0]
        return lost

    def unload(self, probe: BpfObject) -> None:
        for (table, slot), holder in list(self._slots.items()):
            if holder is probe:
                self._shared[table].delete(U32.pack(slot))
                del self._slots[table, slot]
        self.objects.remove(probe)
        if not self.objects:
            self._shared.clear()
        probe.close()

    def close(self) -> None:
        while self.objects:
            self.unload(self.objects[-1])

    def _load(
        self, name: str, configure: Callable[[BpfObject], None], hook: Hook, casts: bool, hook_now: bool
    ) -> BpfObject:
        probe = BpfObject(name, casts=casts)
        self.objects.append(probe)
        try:
            configure(probe)
            self._choose_programs(probe, hook)
            for map_name in probe.maps.keys() & self._shared.keys():
                probe.reuse(self._shared[map_name])
            probe.load()
            # The first probe outlives the others, which share each map of its that they declare too.
            if len(self.objects) == 1:
                self._shared = {name: probe.map(name) for name in probe.maps if "." not in name}
            if _handlers(probe):
                self.hooks[name] = hook
            if hook_now:
                self.hook_calls(probe)
        except BaseException:
            self.unload(probe)
            raise
        return probe

    def _choose_programs(self, probe: BpfObject, hook: Hook) -> None:
        for handler in _handlers(probe):
            if handler["attachment"] != hook[0] or (hook == "fentry" and not self._aim(probe, handler)):
                probe.skip(handler[0])

    @staticmethod
    def _aim(probe: BpfObject, handler: re.Match[str]) -> bool:
        """Returns whether this kernel has that way into the call."""
        entries, bits = syscalls.entries(handler["call"]), int(handler["bits"])
        if bits not in entries:
            return False
        # On arm64 one function may serve both word sizes, and must not be hooked twice.
        if bits == 32 and 64 in entries and entries[32].function == entries[64].function:
            return False
        try:
            probe.aim(handler[0], entries[bits].function)
        except BpfError as error:
            if bits == 32 and error.errno in (errno.ENOENT, errno.ESRCH):
                return False
            raise
        return True

    def _dispatch_to(self, probe: BpfObject, handler: re.Match[str]) -> None:
        side = "enter" if handler["side"] == "in" else "exit"
        table = self._shared[f"on_{side}"]
        slot = syscalls.SLOTS[handler["call"]]
        if (table.name, slot) in self._slots:
            slot += syscalls.SECOND_HANDLER
        self._slots[table.name, slot] = probe
        routes = b"".join(
            syscalls.routes(taken for name, taken in self._slots if name == each)
            for each in ("on_enter", "on_exit")
        )
        self._dispatcher = self._dispatcher or self._load("dispatch", _as_it_is, "tracepoint", False, False)
        if not (
            table.put(U32.pack(slot), U32.pack(probe.program_fd(handler[0])))
            and self._dispatcher.map(".data.routes").put(bytes(4), routes)
        ):
            raise BpfError(f"hook {handler['call']}", errno.EINVAL)
        if side not in self._dispatched:
            self._dispatcher.attach(f"dispatch_{side}")
            self._dispatched.add(side)
