"""Measures one environment. Windows fail alone."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Protocol

from allocscope.errors import UserError
from allocscope.model import units
from allocscope.report import wording
from allocscope.report.advice import no_advice
from allocscope.report.batch import BATCH_ALLOCATIONS, Batch
from allocscope.report.cluster import Cluster, Group, GroupKey
from allocscope.report.environment import Environment
from allocscope.report.index import Index, read_index
from allocscope.report.memory import MEMORY_SOURCES
from allocscope.report.model import Figures, Gap, Row, Sheet, TaskAdvice
from allocscope.report.nomad_reader import read_cluster
from allocscope.report.options import Options
from allocscope.report.parallel import parallel_map, taking_turns
from allocscope.report.plan import Plan, make_plan
from allocscope.report.prometheus import Prometheus
from allocscope.report.queries import ALLOCSCOPE
from allocscope.report.spelling import literal
from allocscope.report.totals import oversubscription_note
from allocscope.report.transport import Transport
from allocscope.report.windows import ReportWindow, duration_text

NO_JOBS = "Nomad lists no job that is not stopped, passes the filters and is open to the token."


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
        self.found: dict[ReportWindow, Index] = {}
        self.plans: dict[ReportWindow, Plan] = {}
        self.figures: dict[ReportWindow, dict[GroupKey, Figures | Gap]] = {
            window: {} for window in options.windows
        }
        self.advice: dict[GroupKey, list[TaskAdvice]] = {}
        self.failed: dict[ReportWindow, str] = {}

    def run(self) -> Sheet:
        # The longest window goes first, so that the others fill the time it takes.
        windows = self.options.windows[::-1]
        finding = [partial(self._within, window, self._find) for window in windows]
        self._stage("listing jobs and series", [self._read_nomad, *finding])
        self._stage("timing the scrapes", [partial(self._within, window, self._plan) for window in windows])
        batches = _batches(list(self.cluster.groups), list(self.plans.values()), self.options.concurrency)
        self.progress.stage(self.name, "reading use", len(batches) * len(windows))
        parallel_map(self._measure, batches, self.options.concurrency)
        sheet = Sheet(
            self.name,
            rows=[self._row(group) for _, group in sorted(self.cluster.groups.items())],
            steps={w: self.plans[w].grid.step for w in self.options.windows if w not in self.failed},
            errors=self._errors(),
            unmatched=self.cluster.unmatched,
            queries=self.prometheus.queries,
            core_mhz=self.cluster.mean_clock() or self.options.fallback_clock,
        )
        sheet.notes = self._notes(sheet)
        if sheet.rows and not sheet.has_figures and not self.failed:
            sheet.errors.append(self._why_nothing())
        return sheet

    def _stage(self, doing: str, tasks: list[Callable[[], None]]) -> None:
        def run(task: Callable[[], None]) -> None:
            task()
            self.progress.advance(self.name)

        self.progress.stage(self.name, doing, len(tasks))
        parallel_map(run, tasks, self.options.concurrency)

    def _within(self, window: ReportWindow, work: Callable[[ReportWindow], None]) -> None:
        if window not in self.failed:
            try:
                work(window)
            except UserError as error:
                self.failed.setdefault(window, str(error))

    def _read_nomad(self) -> None:
        self.cluster = read_cluster(self.environment.nomad, self.options)

    def _find(self, window: ReportWindow) -> None:
        self.found[window] = read_index(self.prometheus, self.environment.labels, window, self.options)

    def _plan(self, window: ReportWindow) -> None:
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
        batch = Batch(self.prometheus, self.cluster, self.options, keys, clock)

        def measure(window: ReportWindow) -> None:
            batch.measure(window, self.plans[window])
            self.figures[window].update(batch.figures[window])

        for window in self.options.windows:
            with taking_turns():
                self._within(window, measure)
            self.progress.advance(self.name)
        with taking_turns():
            self.advice.update(batch.advice())

    def _row(self, group: Group) -> Row:
        windows: dict[ReportWindow, Figures | Gap] = {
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
        tasks = self.advice[group.key]
        if self.failed:
            tasks = [no_advice(task, "error", wording.FAILED) for task in group.tasks.values()]
        return Row(group, allocated, max(seen, len(group.settled)) or group.running, windows, tasks)

    def _errors(self) -> list[str]:
        titles: dict[str, list[str]] = {}
        for window in self.options.windows:
            if window in self.failed:
                titles.setdefault(self.failed[window], []).append(window.title)
        errors = [f"{', '.join(windows)}: {error}" for error, windows in titles.items()]
        if nomad := sorted(self.cluster.errors):
            errors.append(nomad[0] + (f" (and {len(nomad) - 1} more from Nomad)" if nomad[1:] else ""))
        return errors

    def _why_nothing(self) -> str:
        if labels := self.environment.labels:
            asked = ", ".join(f"{name}={literal(value)}" for name, value in labels.items())
            return f"Prometheus has no CPU metrics with {asked} for these jobs; check --prometheus-label"
        return (
            "Prometheus has no CPU metrics for these jobs; it must scrape allocscope at level=alloc, or Nomad"
            " clients with prometheus_metrics and publish_allocation_metrics on"
        )

    def _notes(self, sheet: Sheet) -> list[str]:
        notes = self.cluster.notes + oversubscription_note(sheet)
        if not sheet.rows:
            notes.append(NO_JOBS)
        if any(figures.miss_rate for row in sheet.rows for figures in row.figures):
            notes.append("The clock of some nodes was guessed; Miss Rate says for what share of the samples.")
        if partly := sum(any(figures.partial for figures in row.figures) for row in sheet.rows):
            notes.append(f"Prometheus lacks some tasks or allocations of {units.count(partly, 'group')}.")
        tasks = [task for row in sheet.rows for task in row.tasks]
        sources = Counter(name for task in tasks for each in task.histories.values() for name in each.sources)
        notes += [
            f"The memory of {units.count(sources[source.name], 'task')} comes from {source.name},"
            f" which {source.caveat}."
            for source in MEMORY_SOURCES
            if source.caveat and sources[source.name]
        ]
        if sheet.sources and ALLOCSCOPE.name not in sheet.sources:
            notes.append(
                "Nomad's metrics do not show whether a task was starved or thrashing; allocscope's do."
            )
        if plan := self.plans.get(self.options.sizing_window):
            notes += plan.notes
        for window in self.options.windows:
            if (plan := self.plans.get(window)) and plan.grid.step != window.step:
                notes.append(
                    f"{window.title} has steps of {duration_text(plan.grid.step)}, to fit the scrapes."
                )
        return notes + [f"Prometheus warns: {text}" for text in sorted(self.prometheus.warnings)[:3]]


def _batches(keys: list[GroupKey], plans: list[Plan], workers: int) -> list[list[GroupKey]]:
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
    for key in sorted(keys):
        size = sizes[key]
        if filled >= goal or filled + size > BATCH_ALLOCATIONS:
            batches.append([])
            filled = 0
        batches[-1].append(key)
        filled += size
    return batches
