"""Loads the probes, keeps their names current, and takes a reading for each scrape."""

import argparse
import contextlib
import gc
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from allocscope import __version__
from allocscope.attribution import ids
from allocscope.attribution.ledger import Ledger
from allocscope.attribution.registry import Registry
from allocscope.errors import UserError
from allocscope.exporter.render import render_ledger, render_process
from allocscope.inventory.inventory import Inventory
from allocscope.kernel import allocator, host
from allocscope.kernel.loader import Loader
from allocscope.model.metrics import BUILD_INFO, PROBE_UP, Level
from allocscope.model.owner import Owner
from allocscope.settings import Settings, from_arguments
from allocscope.signals.census import Census
from allocscope.signals.consul import Consul
from allocscope.signals.counts import CountingProbe
from allocscope.signals.fsync import Fsync
from allocscope.signals.owners import Owners
from allocscope.signals.procscan import ProcScan
from allocscope.signals.usage import Usage

log = logging.getLogger(__name__)

KERNEL_PROBES: tuple[type[CountingProbe], ...] = (Consul, Fsync, ProcScan, Usage)
TICK_SECONDS = 1
# Without scrapes the kernel's tables still have to be emptied of what has ended.
UNSCRAPED_SECONDS = 65
SWEEP_SECONDS = 10
TRIM_SECONDS = 60


class ProbeStatus(NamedTuple):
    name: str
    hook: str
    error: str | None = None


class Collector:
    """Raises UserError if nothing can run. A single probe that cannot shows in `probes`."""

    def __init__(self, settings: Settings) -> None:
        host.require_all()
        self._start_time = time.time()
        self._lock = threading.Lock()
        self.ledger = Ledger()
        self.registry = Registry(self.ledger)
        self.probes: list[ProbeStatus] = []
        self._signals: list[CountingProbe] = []
        self._dropped: dict[str, int] = {}
        self._last_reading = self._last_sweep = self._last_trim = self.last_tick = time.monotonic()
        with contextlib.ExitStack() as cleanup:
            self._inventory = Inventory(
                self.ledger,
                meta_keys=settings.meta_keys,
                core_mhz=settings.core_mhz,
                statedb="statedb" in settings.collectors,
                evals="evals" in settings.collectors,
                environ=os.environ,
            )
            cleanup.callback(self._inventory.close)
            self.loader = cleanup.enter_context(contextlib.closing(Loader(settings.hooks)))
            self._owners = cleanup.enter_context(contextlib.closing(Owners(self.loader, self.registry)))
            self._load_probes(settings)
            self.ledger.replace(BUILD_INFO, {(__version__, sys.version.split()[0]): 1})
            self._read()
            self._cleanup = cleanup.pop_all()
        allocator.trim()

    def close(self) -> None:
        with self._lock:
            self._cleanup.close()

    def agent_pids(self) -> list[int]:
        with self._lock:
            return self._owners.agent_pids()

    def processes(self) -> list[tuple[Owner, int]]:
        """The owner and the PID of each agent, helper and task, as of the last reading."""
        with self._lock:
            owners = (
                (self.registry.owner(owner_id), pid) for owner_id, pid in self._census.oldest_pids.items()
            )
            return [(owner, pid) for owner, pid in owners if owner and owner.role != "host"]

    def render(self, level: Level = "alloc") -> list[bytes]:
        with self._lock:
            self._read()
            return [*render_ledger(self.ledger, level), render_process(self._start_time)]

    def follow(self, stop_fd: int, on_tick: Callable[[], None] = lambda: None) -> None:
        """Name processes as they start, until `stop_fd` can be read."""
        events = select.poll()
        events.register(stop_fd, select.POLLIN)
        events.register(self._owners.births_fd, select.POLLIN)
        while True:
            wait = max(0.0, self.last_tick + TICK_SECONDS - time.monotonic())
            ready = dict(events.poll(1000 * wait))
            if stop_fd in ready:
                return
            if ready:
                self._inventory.expect_allocation()
            with self._lock:
                self._owners.name_births()
                if (now := time.monotonic()) >= self.last_tick + TICK_SECONDS:
                    self.last_tick = now
                    self._tick(now)
                    on_tick()

    def _load_probes(self, settings: Settings) -> None:
        errors: dict[str, str] = {}
        kinds = [kind for kind in KERNEL_PROBES if kind.name in settings.collectors]
        loaded = []
        # The kernel verifies the probes while Python reads /proc.
        with ThreadPoolExecutor(1) as pool:
            adoption = pool.submit(self._owners.adopt_older_processes)
            for kind in kinds:
                try:
                    loaded.append(kind(self.loader, self.registry, self._owners, settings))
                except UserError as error:
                    errors[kind.name] = str(error)
        adoption.result()
        for signal in loaded:
            try:
                signal.attach()
                self._signals.append(signal)
            except UserError as error:
                errors[signal.name] = str(error)
        hooks = {signal.name: signal.hook for signal in self._signals}
        self.probes = [
            ProbeStatus(kind.name, hooks.get(kind.name, "none"), errors.get(kind.name)) for kind in kinds
        ]
        probe = self._owners.probe
        usage = next((signal for signal in self._signals if isinstance(signal, Usage)), None)
        walk = usage.walk if usage else probe.iterator("take_census")
        self._census = Census(probe.map("census"), walk, self.registry, memory=usage is not None)

    def _tick(self, now: float) -> None:
        self._owners.correct()
        if now - self._last_reading >= UNSCRAPED_SECONDS:
            self._read()
        else:
            self._inventory.update(self._owners.agent_pids(), self._owners.core_hertz)
        if now - self._last_trim >= TRIM_SECONDS:
            self._last_trim = now
            self.ledger.compact()
            # A full collection also empties the interpreter's free lists, which pin pages.
            gc.collect()
            allocator.trim()

    def _read(self) -> None:
        self._last_reading = now = time.monotonic()
        self._owners.name_births()
        self._inventory.update(self._owners.agent_pids(), self._owners.core_hertz)
        self._census.take()
        self._owners.review(self._census.oldest_pids)
        for signal in self._signals:
            signal.read()
        self._census.publish(self._inventory.ended_for)
        self._publish_health()
        if now - self._last_sweep >= SWEEP_SECONDS:
            self._last_sweep = now
            self._sweep()

    def _sweep(self) -> None:
        """Only right after a reading, so that the rows that go hold nothing new."""
        in_use = [owner_id for signal in self._signals for owner_id in signal.ids_in_use()]
        if retired := self.registry.retire(in_use + self._owners.ids_in_use(self._census.oldest_pids)):
            self._owners.forget(retired)
            for signal in self._signals:
                signal.forget(retired)
        self._owners.starts.expire()
        self.ledger.expire()

    def _publish_health(self) -> None:
        up = {(probe.name, probe.hook): not probe.error for probe in self.probes} | self._inventory.probes()
        self.ledger.replace(PROBE_UP, {labels: int(works) for labels, works in up.items()})
        tallies = memoryview(self._owners.probe.map("tallies").dump()[1]).cast("Q")
        dropped = dict(zip(ids.TALLIES, tallies, strict=False))
        dropped["hook_runs"] = sum(probe.missed_runs() for probe in self.loader.objects)
        for table, total in dropped.items():
            self.ledger.drop(table, total - self._dropped.get(table, 0))
        self._dropped = dropped


@contextlib.contextmanager
def following(settings: Settings | None = None) -> Iterator[Collector]:
    """A collector that runs in the background; without settings, with those of the environment."""
    with contextlib.closing(Collector(settings or from_arguments(argparse.Namespace()))) as collector:
        stop_fd = os.eventfd(0)
        thread = threading.Thread(target=collector.follow, args=(stop_fd,), daemon=True)
        thread.start()
        try:
            yield collector
        finally:
            os.eventfd_write(stop_fd, 1)
            thread.join()
            os.close(stop_fd)


@contextlib.contextmanager
def temporary(settings: Settings) -> Iterator[Callable[[], bytes]]:
    """Probes loaded for the occasion, as a function that returns what /metrics would."""
    with following(settings) as collector:
        yield lambda: b"".join(collector.render())
