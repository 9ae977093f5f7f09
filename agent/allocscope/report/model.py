"""The finished report, from which every format is written. What is not known is None, never 0."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from allocscope.report.cluster import Group
from allocscope.report.prometheus import Floats
from allocscope.report.windows import Window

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
    reserved: float | None
    latest_reserved: float | None
    sources: list[str]
    chart: Chart


class Advice(NamedTuple):
    mhz: float | None
    # The window it comes from, or why there is none.
    basis: str


@dataclass(frozen=True)
class Row:
    group: Group
    allocated: float | None
    count: int
    windows: dict[Window, Figures | Gap]
    advice: Advice

    @property
    def figures(self) -> list[Figures]:
        return [each for each in self.windows.values() if isinstance(each, Figures)]

    @property
    def freed(self) -> float | None:
        """Over all of the group's allocations. Negative where they need more."""
        if self.advice.mhz is None or self.allocated is None:
            return None
        return (self.allocated - self.advice.mhz) * self.count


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
    steps: dict[Window, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    queries: int = 0

    @property
    def status(self) -> Status:
        return "ok" if not self.errors else "partial" if self.steps else "error"

    @property
    def sources(self) -> list[str]:
        return sorted({name for row in self.rows for figures in row.figures for name in figures.sources})


@dataclass(frozen=True)
class Report:
    end: int
    windows: list[Window]
    rule: str
    sheets: list[Sheet]

    @property
    def end_text(self) -> str:
        return f"{datetime.fromtimestamp(self.end, UTC):%Y-%m-%dT%H:%M:%SZ}"

    @property
    def totals(self) -> Totals:
        return Totals.of([row for sheet in self.sheets for row in sheet.rows])
