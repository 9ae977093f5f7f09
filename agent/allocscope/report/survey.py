"""Measures one environment. Windows fail alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from allocscope.errors import UserError
from allocscope.report.advice import advise
from allocscope.report.cluster import Cluster, Group, GroupKey
from allocscope.report.environment import Environment
from allocscope.report.model import Figures, Gap, Row, Sheet
from allocscope.report.nomad_reader import read_cluster
from allocscope.report.options import Options
from allocscope.report.parallel import parallel_map, taking_turns
from allocscope.report.plan import Found, Plan, find_allocations, make_plan
from allocscope.report.prometheus import Prometheus
from allocscope.report.samples import Sampler
from allocscope.report.statistics import Pool
from allocscope.report.transport import Transport
from allocscope.report.windows import Window, duration_text

# A reply about this many takes up to about 20 MB for each task that they have.
BATCH_ALLOCATIONS = 1000


class Progress(Protocol):
    def stage(self, environment: str, doing: str, total: int) -> None: ...

    def advance(self, environment: str) -> None: ...


class Survey:
    def __init__(self, name: str, environment: Environment, options: Options, progress: Progress) -> None:
        self.name = name
        self.environment = environment
        self.options = options
        self.progress = progress
        self.prometheus = Prometheus(Transport(environment.prometheus, options.timeout), options.pause)
        self.cluster = Cluster()
        self.found: dict[Window, dict[str, Found]] = {}
        self.plans: dict[Window, Plan] = {}
        self.figures: dict[Window, dict[GroupKey, Figures]] = {window: {} for window in options.windows}
        self.failed: dict[Window, str] = {}

    def run(self) -> Sheet:
        # The longest window goes first, so that the others fill the time it takes.
        windows = self.options.windows[::-1]
        finding = [partial(self._within, window, self._find) for window in windows]
        self._stage("listing jobs and series", [self._read_nomad, *finding])
        self._stage("timing the scrapes", [partial(self._within, window, self._plan) for window in windows])
        batches = _batches(list(self.plans.values()), self.options.concurrency)
        self.progress.stage(self.name, "reading CPU use", len(batches) * len(windows))
        parallel_map(self._measure, batches, self.options.concurrency)
        return Sheet(
            self.name,
            rows=[self._row(group) for _, group in sorted(self.cluster.groups.items())],
            steps={w: self.plans[w].grid.step for w in self.options.windows if w not in self.failed},
            errors=self._errors(),
            notes=self._notes(),
            queries=self.prometheus.queries,
        )

    def _stage(self, doing: str, tasks: list[Callable[[], None]]) -> None:
        def run(task: Callable[[], None]) -> None:
            task()
            self.progress.advance(self.name)

        self.progress.stage(self.name, doing, len(tasks))
        parallel_map(run, tasks, self.options.concurrency)

    def _within(self, window: Window, work: Callable[[Window], None]) -> None:
        if window not in self.failed:
            try:
                work(window)
            except UserError as error:
                self.failed.setdefault(window, str(error))

    def _read_nomad(self) -> None:
        self.cluster = read_cluster(self.environment.nomad, self.options)

    def _find(self, window: Window) -> None:
        self.found[window] = find_allocations(self.prometheus, self.environment.labels, window, self.options)

    def _plan(self, window: Window) -> None:
        self.plans[window] = make_plan(
            self.prometheus,
            self.environment.labels,
            window,
            self.options,
            self.cluster,
            self.found.pop(window),
        )

    def _measure(self, keys: list[GroupKey]) -> None:
        clock = (self.options.average_clock and self.cluster.mean_clock()) or self.options.fallback_clock
        new_sampler = partial(Sampler, self.prometheus, self.cluster, clock)
        sampler = new_sampler()

        def measure(window: Window) -> None:
            plan = self.plans[window]
            members = [(each, self.cluster.groups[key]) for key in keys for each in plan.groups.get(key, ())]
            pools: dict[GroupKey, Pool] = defaultdict(lambda: Pool(plan.grid.size, plan.grid.step))
            # A group that is larger than a batch is read in parts, which keep nothing for the next window.
            whole = len(members) <= BATCH_ALLOCATIONS
            for start in range(0, len(members), BATCH_ALLOCATIONS):
                part = dict(members[start : start + BATCH_ALLOCATIONS])
                for group, samples in (sampler if whole else new_sampler()).read(plan, part):
                    pools[group.key].add(samples)
            self.figures[window].update({key: pool.figures() for key, pool in pools.items()})

        for window in self.options.windows:
            with taking_turns():
                self._within(window, measure)
            self.progress.advance(self.name)

    def _row(self, group: Group) -> Row:
        windows: dict[Window, Figures | Gap] = {
            window: "error" if window in self.failed else self.figures[window].get(group.key, "no data")
            for window in self.options.windows
        }
        shortest = next((each for each in windows.values() if isinstance(each, Figures)), None)
        allocated = group.reservation()
        if allocated is None and shortest:
            allocated = shortest.latest_reserved
        # A longer window's last step still holds allocations that ended hours ago.
        latest = next((each for each in windows.values() if each != "error"), None)
        seen = latest.allocations_at_end if isinstance(latest, Figures) else 0
        return Row(group, allocated, seen or group.running, windows, advise(windows, self.options.headroom))

    def _errors(self) -> list[str]:
        titles: dict[str, list[str]] = {}
        for window in self.options.windows:
            if window in self.failed:
                titles.setdefault(self.failed[window], []).append(window.title)
        errors = [f"{', '.join(windows)}: {error}" for error, windows in titles.items()]
        if nomad := sorted(self.cluster.errors):
            errors.append(nomad[0] + (f" (and {len(nomad) - 1} more from Nomad)" if nomad[1:] else ""))
        return errors

    def _notes(self) -> list[str]:
        notes = list(self.cluster.notes)
        measured = [figures for by_group in self.figures.values() for figures in by_group.values()]
        if not self.cluster.groups:
            notes.append(
                "Nomad lists no job that is not stopped, passes the filters and is open to the token."
            )
        elif not measured and not self.failed:
            notes.append(
                "Prometheus has no CPU metrics for these jobs. It must scrape allocscope, or Nomad clients"
                " with prometheus_metrics and publish_allocation_metrics on."
            )
        if any(figures.miss_rate for figures in measured):
            notes.append("The clock of some nodes was guessed; Miss Rate says for what share of the samples.")
        if ambiguous := max((plan.ambiguous for plan in self.plans.values()), default=0):
            notes.append(
                f"Left out {ambiguous} of the past allocations, as several jobs have their job's name."
            )
        for window in self.options.windows:
            if (plan := self.plans.get(window)) and plan.grid.step != window.step:
                notes.append(
                    f"{window.title} has steps of {duration_text(plan.grid.step)}, to fit the scrapes."
                )
        return notes + [f"Prometheus warns: {text}" for text in sorted(self.prometheus.warnings)[:3]]


def _batches(plans: list[Plan], workers: int) -> list[list[GroupKey]]:
    """Whole groups, so that their samples can be dropped as soon as the batch is done."""
    sizes: Counter[GroupKey] = Counter()
    for plan in plans:
        sizes |= Counter({key: len(ids) for key, ids in plan.groups.items()})
    # As many for each worker, and none so small that asking costs more than answering. With one each,
    # Prometheus would stand idle while all of them are worked through at the end.
    rounds = max(2, math.ceil(sizes.total() / workers / BATCH_ALLOCATIONS))
    goal = max(sizes.total() / workers / rounds, BATCH_ALLOCATIONS / 5)
    batches: list[list[GroupKey]] = []
    filled = math.inf
    for key, size in sorted(sizes.items()):
        if filled >= goal or filled + size > BATCH_ALLOCATIONS:
            batches.append([])
            filled = 0
        batches[-1].append(key)
        filled += size
    return batches
