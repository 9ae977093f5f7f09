"""The finished report, from which every format is written. What is not known is None, never 0."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Literal, NamedTuple

from allocscope.report.cluster import Group, TaskSpec
from allocscope.report.options import Prices
from allocscope.report.prometheus import Floats
from allocscope.report.resources import CPU, Resource
from allocscope.report.windows import ReportWindow

Gap = Literal["no data", "error"]
Status = Literal["ok", "partial", "error"]


class Levels(NamedTuple):
    mean: float
    p50: float
    p95: float
    max: float


class Chart(NamedTuple):
    steps_per_point: int
    # Mean use, peak use and reservation, in MHz per allocation. NaN is a gap.
    lines: Floats


@dataclass(frozen=True)
class Figures:
    use: Levels
    # The same, of each sample as a share of what its allocation had reserved.
    shares: Levels | None
    std_dev: float | None
    skewness: float | None
    kurtosis: float | None
    miss_rate: float
    coverage: float
    samples: int
    allocations: int
    allocations_at_end: int
    # Whether a task or an allocation ran that the samples lack.
    partial: bool
    reserved: float | None
    latest_reserved: float | None
    sources: list[str]
    chart: Chart


class Backtest(NamedTuple):
    """How the rule's figure for the earlier history fared in the later."""

    value: int
    passed: int
    tried: int
    highest: float
    # The seconds that each of those tried covers. None for runs.
    step: int | None
    later_seconds: int


class Advice(NamedTuple):
    """On one value of a resources block."""

    current: float | None
    value: int | None
    # What decided the value, or why there is none.
    basis: str
    backtest: Backtest | None = None

    @property
    def after(self) -> float | None:
        return self.current if self.value is None else self.value

    @property
    def change(self) -> float:
        return 0 if self.value is None else self.value - (self.current or 0)


class History(NamedTuple):
    """The peaks of a task's busiest replica, up to the report's end."""

    seconds: int
    seconds_per_point: int
    line: Floats
    sources: list[str]


@dataclass(frozen=True)
class TaskAdvice:
    spec: TaskSpec
    cpu: Advice
    memory: Advice
    memory_max: Advice
    reason: str
    warnings: list[str]
    # What `memory` could be if oversubscription were turned on.
    if_oversubscribed: int | None = None
    histories: dict[Resource, History] = field(default_factory=dict)

    def of(self, resource: Resource) -> Advice:
        return self.cpu if resource is CPU else self.memory

    @property
    def changes(self) -> bool:
        return any(each.change for each in (self.cpu, self.memory, self.memory_max))

    @property
    def lacks(self) -> bool:
        """Whether it needs more of something: a reservation, or the limit that it is killed at."""
        higher_limit = (self.memory_max.value or 0) > (self.spec.memory_max or self.spec.memory or 0)
        return self.cpu.change > 0 or self.memory.change > 0 or (higher_limit and not self.memory.change)


@dataclass(frozen=True)
class Row:
    group: Group
    allocated: float | None
    count: int
    windows: dict[ReportWindow, Figures | Gap]
    tasks: list[TaskAdvice]

    @property
    def figures(self) -> list[Figures]:
        return [each for each in self.windows.values() if isinstance(each, Figures)]

    def recommended(self, resource: Resource) -> float | None:
        """For one allocation. A task without advice keeps what it has."""
        advice = {task.spec.name: task.of(resource) for task in self.tasks}
        after = {name: each.after for name, each in advice.items() if each.after is not None}
        if len(after) < len(advice) or all(each.value is None for each in advice.values()):
            return None
        return float(self.group.held(after))

    @property
    def basis(self) -> str:
        def of(task: TaskAdvice) -> str:
            # The group's own percentiles, which stand beside it, are those of all replicas.
            by_use = task.cpu.change and self.count > 1
            return task.cpu.basis + " of the busiest replica" * bool(by_use)

        if len(bases := set(map(of, self.tasks))) > 1:
            return ", ".join(f"{task.spec.name}: {of(task)}" for task in self.tasks)
        return min(bases, default="error")

    def for_all(self, freed: float) -> float:
        """From one allocation to all. Between its runs a batch job frees nothing, but its next will lack."""
        between_runs = self.group.is_batch and not self.count and freed < 0
        return freed * ((self.group.wanted or 1) if between_runs else self.count) + 0.0

    @cached_property
    def freed(self) -> float | None:
        """MHz over all of the group's allocations. Negative where they need more."""
        if (recommended := self.recommended(CPU)) is None or self.allocated is None:
            return None
        return self.for_all(self.allocated - recommended)


class Totals(NamedTuple):
    groups: int
    advised: int
    reserved: float
    # None if no group has a recommendation.
    freed: float | None
    added: float | None

    @classmethod
    def of(cls, rows: list[Row]) -> "Totals":
        changes = [freed for row in rows if (freed := row.freed) is not None]
        return cls(
            groups=len(rows),
            advised=len(changes),
            reserved=sum((row.allocated or 0) * row.count for row in rows),
            freed=sum(change for change in changes if change > 0) if changes else None,
            added=sum(-change for change in changes if change < 0) if changes else None,
        )


@dataclass
class Sheet:
    """One environment."""

    name: str
    rows: list[Row] = field(default_factory=list)
    # In seconds, for each window that was measured.
    steps: dict[ReportWindow, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # As in Cluster.
    unmatched: dict[str, str] | None = None
    queries: int = 0
    # What a core is worth in MHz, on the average node.
    core_mhz: float = 1

    @property
    def status(self) -> Status:
        return "ok" if not self.errors else "partial" if self.has_figures else "error"

    @property
    def has_figures(self) -> bool:
        return any(row.figures or any(task.histories for task in row.tasks) for row in self.rows)

    @property
    def sources(self) -> list[str]:
        return sorted({name for row in self.rows for figures in row.figures for name in figures.sources})


@dataclass(frozen=True)
class Report:
    end: int
    windows: list[ReportWindow]
    rule: str
    sheets: list[Sheet]
    prices: Prices = field(default_factory=Prices)
    # The meta key to total by.
    meta: str = ""

    @property
    def end_text(self) -> str:
        return f"{datetime.fromtimestamp(self.end, UTC):%Y-%m-%dT%H:%M:%SZ}"

    @property
    def title(self) -> str:
        return f"What each task should reserve, from its use up to {self.end_text}"

    @property
    def totals(self) -> Totals:
        return Totals.of([row for sheet in self.sheets for row in sheet.rows])
