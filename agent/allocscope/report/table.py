"""The table that every format shows: the script's columns in their places, then the new ones."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from allocscope.report.model import Figures, Levels, Report, Row, Sheet
from allocscope.report.resources import CPU, MEMORY
from allocscope.report.windows import ReportWindow

Kind = Literal["text", "count", "mhz", "shape", "share"]
Value = str | float | None


class Column(NamedTuple):
    heading: str
    kind: Kind
    meaning: str
    read: Callable[[Sheet, Row], Value]
    # Set where the value is one of a window's figures, and so may have a gap.
    window: ReportWindow | None = None
    # Set where the cell is coloured: its place in Levels.
    level: int | None = None


_Measure = tuple[str, Kind, str, Callable[[Figures], Value]]
_SCRIPTS: list[_Measure] = [
    ("Miss Rate", "share", "Share of the samples whose node's clock was guessed.", lambda f: f.miss_rate),
    ("Mean", "mhz", "Mean of the samples, in MHz.", lambda f: f.use.mean),
    ("p50", "mhz", "Median of the samples, in MHz.", lambda f: f.use.p50),
    ("p95", "mhz", "95th percentile of the samples (PERCENTILE.INC), in MHz.", lambda f: f.use.p95),
    (
        "Max",
        "mhz",
        "Highest scrape, in MHz. Peaks of several tasks in one step are added.",
        lambda f: f.use.max,
    ),
    ("Std Dev", "mhz", "Sample standard deviation (STDEV.S), in MHz.", lambda f: f.std_dev),
    (
        "Kurtosis",
        "shape",
        "Excess kurtosis (KURT); blank for constant use or too few samples.",
        lambda f: f.kurtosis,
    ),
    (
        "Skewness",
        "shape",
        "Skewness (SKEW); blank for constant use or too few samples.",
        lambda f: f.skewness,
    ),
]
_ADDED: list[_Measure] = [
    ("Coverage", "share", "Share of the window's steps that have a sample.", lambda f: f.coverage),
    ("Reserved", "mhz", "Mean reservation at the time of the samples, in MHz.", lambda f: f.reserved),
    ("Allocations", "count", "Different allocations seen in the window.", lambda f: f.allocations),
    ("Samples", "count", "A sample is one allocation's tasks, summed, over one step.", lambda f: f.samples),
]
COLOUR_MEANING = (
    "Colours compare use with the reservation at the time: {} below it, white at it, orange above it,"
    " and red from twice it."
)


def columns(windows: list[ReportWindow]) -> list[Column]:
    table = [
        Column("Job", "text", "The job's id. Children count as their parent.", lambda _, r: r.group.key.job),
        Column("Task Group", "text", "", lambda _, r: r.group.key.group),
        Column("Allocated", "count", "MHz that one allocation reserves today.", lambda _, r: r.allocated),
        Column("Container Count", "count", "Allocations seen at the end time.", lambda _, r: r.count),
        *(_of_window(window, *measure) for window in windows for measure in _SCRIPTS),
        Column("Namespace", "text", "", lambda _, r: r.group.key.namespace),
        Column(
            "Recommended",
            "count",
            "MHz that one allocation should reserve, by the advice for its tasks.",
            lambda _, r: r.recommended(CPU),
        ),
        Column("MHz Freed", "count", "(Allocated - Recommended) x Container Count, if positive.", _change(1)),
        Column(
            "MHz Added", "count", "(Recommended - Allocated) x Container Count, if positive.", _change(-1)
        ),
        Column("Basis", "text", "What Recommended comes from, or why it is blank.", lambda _, r: r.basis),
        Column("Source", "text", "The metrics that the samples come from.", _sources),
        Column("Job Type", "text", "", lambda _, r: r.group.job_type),
        Column("Job Name", "text", "", lambda _, r: r.group.job_name),
        Column("Wanted Count", "count", "The group's count in the job.", lambda _, r: r.group.wanted),
    ]
    for window in windows:
        table += [_of_window(window, *measure) for measure in _ADDED]
        table += _about_window(window)
    return [
        *table,
        Column("Memory", "count", "MB that one allocation reserves today, without secrets.", _memory),
        Column(
            "Recommended Memory", "count", "MB that it should reserve.", lambda _, r: r.recommended(MEMORY)
        ),
    ]


def glossary(windows: list[ReportWindow]) -> Iterator[tuple[str, str]]:
    for column in columns(windows[:1]):
        if column.meaning:
            yield column.heading.removeprefix(f"{windows[0].title} "), column.meaning


def records(report: Report, sheet: Sheet) -> Iterator[dict[str, Value]]:
    table = columns(report.windows)
    for row in sheet.rows:
        yield {column.heading: tidy(column.read(sheet, row)) for column in table}


def tidy(value: Value) -> Value:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _of_window(
    window: ReportWindow, name: str, kind: Kind, meaning: str, figure: Callable[[Figures], Value]
) -> Column:
    def read(_: Sheet, row: Row) -> Value:
        figures = row.windows[window]
        return figure(figures) if isinstance(figures, Figures) else None

    level = Levels._fields.index(name.lower()) if name.lower() in Levels._fields else None
    return Column(f"{window.title} {name}", kind, meaning, read, window, level)


def _about_window(window: ReportWindow) -> list[Column]:
    def status(_: Sheet, row: Row) -> Value:
        figures = row.windows[window]
        return figures if isinstance(figures, str) else "partial" if figures.partial else "ok"

    return [
        Column(
            f"{window.title} Step", "count", "Seconds that a sample covers.", lambda s, _: s.steps.get(window)
        ),
        Column(
            f"{window.title} Status",
            "text",
            "ok, no data, error, or partial if a task or an allocation is missing.",
            status,
        ),
    ]


def _change(sign: int) -> Callable[[Sheet, Row], Value]:
    return lambda _, row: None if (freed := row.freed) is None else max(0, sign * freed)


def _sources(_: Sheet, row: Row) -> Value:
    return ", ".join(sorted({name for figures in row.figures for name in figures.sources})) or None


def _memory(_: Sheet, row: Row) -> Value:
    known = {task.spec.name: float(task.spec.memory) for task in row.tasks if task.spec.memory}
    return float(row.group.held(known)) if known else None
