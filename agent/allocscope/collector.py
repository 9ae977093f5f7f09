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
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from allocscope import __version__
from allocscope.attribution import served
from allocscope.attribution.ledger import Ledger
from allocscope.attribution.registry import Registry
from allocscope.errors import UserError
from allocscope.exporter.deflated import Part, text_of
from allocscope.exporter.landing import landing_page
from allocscope.exporter.page import Page
from allocscope.exporter.render import process_figures, render_process
from allocscope.findings.tuning import Tuning
from allocscope.findings.watch import Watch
from allocscope.history.reading import Reading
from allocscope.history.recorder import Recorder
from allocscope.inventory.inventory import Inventory
from allocscope.inventory.timing import Timing
from allocscope.kernel import allocator, host
from allocscope.kernel.loader import Loader
from allocscope.model import metrics
from allocscope.model.metrics import Level, Metric
from allocscope.model.owner import Owner
from allocscope.settings import Settings, from_arguments
from allocscope.signals.census import Census
from allocscope.signals.cgroups import Cgroups
from allocscope.signals.holdings import Holdings
from allocscope.signals.owners import Owners
from allocscope.signals.shared_pages import SharedPages
from allocscope.signals.signal import Context, Signal, signal_named
from allocscope.signals.supervisor import Supervisor
from allocscope.signals.usage import Usage

log = logging.getLogger(__name__)

# The inventory reads these two from Nomad. Every other probe of the metric table is a signal.
INVENTORY_PROBES = ("statedb", "evals")
SIGNALS = tuple(probe for probe in metrics.PROBES if probe not in INVENTORY_PROBES)
TICK_SECONDS = 1
SWEEP_SECONDS = 10


class ProbeStatus(NamedTuple):
    name: str
    hook: str
    error: UserError | None
    unmeasured: Mapping[Metric, str]


class Collector:
    """Raises UserError if nothing can run. A single probe that cannot shows in `probes`."""

    def __init__(self, settings: Settings, *, keeps_history: bool = False) -> None:
        tuning = Tuning.from_flags(settings.finding_limits, settings.finding_silences)
        host.require_all()
        self.watch = Watch(tuning, os.uname().release, time.monotonic())
        self.landing = landing_page(None)
        self._start_time = time.time()
        self._lock = threading.Lock()
        self.ledger = Ledger()
        self.registry = Registry(self.ledger)
        self._page = Page(self.ledger)
        self._supervisor = Supervisor()
        # Apart from the signals' supervisor, which is used under the lock.
        self._rules = Supervisor()
        self._enabled = [name for name in SIGNALS if name in settings.collectors]
        self.signals: dict[str, Signal] = {}
        self._dropped: dict[str, int] = {}
        self._missed_runs = 0
        self._last_sweep = self.last_tick = time.monotonic()
        with contextlib.ExitStack() as cleanup:
            self._inventory = Inventory(
                self.registry,
                meta_keys=settings.meta_keys,
                core_mhz=settings.core_mhz,
                statedb="statedb" in settings.collectors,
                evals="evals" in settings.collectors,
                environ=os.environ,
                timing=Timing(),
            )
            cleanup.callback(self._inventory.close)
            self.loader = cleanup.enter_context(contextlib.closing(Loader(settings.hooks)))
            self._owners = cleanup.enter_context(contextlib.closing(Owners(self.loader, self.registry)))
            self._load_signals(Context(self.loader, self.registry, self._owners, settings), cleanup)
            self.ledger.replace(metrics.BUILD_INFO, {(__version__, sys.version.split()[0]): 1})
            directory = settings.history_directory if keeps_history else None
            self.history = Recorder(self.ledger, directory, settings.history_bytes)
            cleanup.callback(self.history.close)
            self._publish_findings()
            self._read()
            self._cleanup = cleanup.pop_all()
        allocator.trim()

    def close(self) -> None:
        with self._lock:
            self._cleanup.close()

    @property
    def probes(self) -> list[ProbeStatus]:
        """The signals that are switched on."""
        return [
            ProbeStatus(name, signal.hook, self._supervisor.failure(name), signal.unmeasured())
            if (signal := self.signals.get(name))
            else ProbeStatus(name, "none", self._supervisor.failure(name), {})
            for name in self._enabled
        ]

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

    def page(self, level: Level) -> list[Part]:
        """Of a fresh reading."""
        with self._lock:
            self.history.schedule.note_scrape(time.monotonic())
            self._read()
            return [*self._page.parts(level), render_process(self._start_time)]

    def render(self) -> list[bytes]:
        return list(map(text_of, self.page("alloc")))

    def recent(self, seconds: float) -> list[Reading]:
        """The readings of the last so many seconds, ending in a fresh one."""
        with self._lock:
            return self.history.recent(seconds, self._read(wanted=True))

    def follow(self, stop_fd: int, on_tick: Callable[[], None] = lambda: None) -> None:
        """Name processes as they start, until `stop_fd` can be read."""
        events = select.poll()
        events.register(stop_fd, select.POLLIN)
        events.register(self._owners.announcements_fd, select.POLLIN)
        waking = {signal.news_fd: signal for signal in self.signals.values() if signal.news_fd is not None}
        for news_fd in waking:
            events.register(news_fd, select.POLLIN)
        while True:
            with self._lock:
                wait = self._owners.seconds_to_next_look()
            wait = min(wait, self.last_tick + TICK_SECONDS - time.monotonic())
            ready = dict(events.poll(1000 * max(0.0, wait)))
            if stop_fd in ready:
                return
            if is_announced := self._owners.announcements_fd in ready:
                self._inventory.expect_allocation()
            with self._lock:
                for news_fd in ready.keys() & waking.keys():
                    self._supervisor.run(waking[news_fd].name, "keep up", waking[news_fd].tick)
                if is_announced or self._owners.seconds_to_next_look() <= 0:
                    self._name_processes()
                if (now := time.monotonic()) >= self.last_tick + TICK_SECONDS:
                    self.last_tick = now
                    self._tick(now)
                    on_tick()
            if now >= self.watch.due:
                self._judge(now)
                self._tidy()

    def _judge(self, now: float) -> None:
        """The rules read only what was recorded, so no scrape waits for them."""

        def judge() -> None:
            self.landing = landing_page(self.watch.judge(self.history.window, now))

        if not self._rules.run("findings", "judge", judge):
            self.landing = landing_page(None)
        with self._lock:
            self._publish_findings()

    def _tidy(self) -> None:
        """After each verdict, whose peak of memory would otherwise stay resident."""
        with self._lock:
            self._missed_runs = self.loader.missed_runs()
            self.ledger.compact()
        # A full collection also empties the interpreter's free lists, which pin pages.
        gc.collect()
        allocator.trim()

    def _publish_findings(self) -> None:
        for metric, rows in self.watch.rows().items():
            self.ledger.replace(metric, rows)

    def _load_signals(self, context: Context, cleanup: contextlib.ExitStack) -> None:
        def load(name: str) -> None:
            self.signals[name] = signal_named(name)(context)
            cleanup.callback(self.signals[name].close)

        # The kernel verifies the probes while Python reads /proc.
        with ThreadPoolExecutor(1) as pool:
            adoption = pool.submit(self._owners.adopt_older_processes)
            for name in self._enabled:
                self._supervisor.run(name, "load", partial(load, name))
        adoption.result()
        for name, signal in list(self.signals.items()):
            if not self._supervisor.run(name, "attach", signal.attach):
                del self.signals[name]
        self._supervisor.take_times()
        self._ticking = [each for each in self.signals.values() if type(each).tick is not Signal.tick]
        probe, usage = self._owners.probe, self.signals.get(Usage.name)
        walk = usage.walk if isinstance(usage, Usage) else probe.iterator("take_census")
        self._walker = usage.name if usage else "owners"
        self._census = Census(probe.map("census"), walk, self.registry, self._holdings())

    def _holdings(self) -> Holdings | None:
        usage, cgroups = self.signals.get(Usage.name), self.signals.get(Cgroups.name)
        if not isinstance(usage, Usage):
            return None
        cgroup_use = cgroups.memory_use if isinstance(cgroups, Cgroups) else lambda _: None
        return Holdings(self.registry, SharedPages(usage.list_address_spaces, cgroup_use))

    def _name_processes(self) -> None:
        agents = self._owners.agent_pids()
        self._supervisor.run("owners", "name new processes", self._owners.name_new_processes)
        if self._owners.agent_pids() != agents:
            self._keep_up()

    def _keep_up(self) -> None:
        for signal in self._ticking:
            self._supervisor.run(signal.name, "keep up", signal.tick)

    def _follow_nomad(self) -> None:
        def update() -> None:
            measuring = Usage.name in self.signals and not self._supervisor.failure(Usage.name)
            self._inventory.update(
                self._owners.agent_pids(), self._owners.executor_clocks, measuring=measuring
            )

        self._supervisor.run("inventory", "follow Nomad", update)

    def _tick(self, now: float) -> None:
        self._keep_up()
        if self.history.schedule.wants_reading(now):
            self._read()
        elif self._inventory.has_news(self._owners.agent_pids()):
            self._follow_nomad()

    def _read(self, *, wanted: bool = False) -> Reading | None:
        now = time.monotonic()
        run, census = self._supervisor.run, self._census
        self._name_processes()
        self._follow_nomad()
        run(self._walker, "walk the processes", census.take)
        run("owners", "review owners", partial(self._owners.review, census.oldest_pids))
        for name, signal in self.signals.items():
            run(name, "read", signal.read)
        run(self._walker, "sum the processes", census.publish_holdings)
        run("owners", "list the processes", census.list_processes)
        whole = self._inventory.whole_allocations()
        run("owners", "find orphans", partial(census.find_orphans, whole, self._inventory.ended_for))
        run("owners", "explain orphans", partial(self._owners.launches.explain_orphans, census.orphans))
        if now - self._last_sweep >= SWEEP_SECONDS:
            self._last_sweep = now
            self._sweep()
        self._publish_health()
        served.declare_empty(self.ledger)
        return self.history.note(partial(process_figures, self._start_time), wanted=wanted)

    def _sweep(self) -> None:
        """Only right after a reading, so that the rows that go hold nothing new."""
        in_use = self._owners.ids_in_use(self._census.oldest_pids)

        def note_ids(signal: Signal) -> None:
            in_use.extend(signal.ids_in_use())

        for name, signal in self.signals.items():
            self._supervisor.run(name, "list its owners", partial(note_ids, signal))
        if retired := self.registry.retire(in_use):
            self._owners.forget(retired)
            for name, signal in self.signals.items():
                self._supervisor.run(name, "forget owners", partial(signal.forget, retired))
        self._owners.starts.expire()
        self.ledger.expire()

    def _publish_health(self) -> None:
        ledger, supervisor, probes = self.ledger, self._supervisor, self.probes
        supervisor.run("owners", "count what was lost", self._count_losses)
        up = {(probe.name, probe.hook): not probe.error for probe in probes}
        up["owners", "tracepoint"] = not supervisor.failure("owners")
        for labels, works in self._inventory.probes().items():
            up[labels] = works and not supervisor.failure("inventory")
        ledger.replace(metrics.PROBE_UP, {labels: int(works) for labels, works in up.items()})
        ledger.replace(
            metrics.PROBE_READ_SECONDS, {(name,): taken for name, taken in supervisor.take_times().items()}
        )
        unmeasured = {metric: why for probe in probes for metric, why in probe.unmeasured.items()}
        unmeasured |= self._inventory.unmeasured(sees_every_sync=self.loader.hook != "events")
        ledger.replace(metrics.UNMEASURED_INFO, {(metric.name, why): 1 for metric, why in unmeasured.items()})
        down = {probe.name for probe in probes if probe.error}
        ledger.withheld = {
            *unmeasured,
            *(each for name in down for each in metrics.TABLE if each.probe == name),
        }

    def _count_losses(self) -> None:
        for table, total in (self.loader.losses() | {"hook_runs": self._missed_runs}).items():
            if total != self._dropped.get(table):
                self.ledger.drop(table, total - self._dropped.get(table, 0))
                self._dropped[table] = total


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
