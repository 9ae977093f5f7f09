"""The text of `top`, the same on the live screen and in a pipe."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from rich.cells import cell_len

from allocscope.commands.layout import SHORT_ID, fit
from allocscope.commands.top_rows import MEASURES, Row
from allocscope.model import metrics
from allocscope.model.owner import OVERHEAD_ROLES
from allocscope.model.text import printable
from allocscope.model.units import compact, count, duration, number, size
from allocscope.model.window import Window

# A figure takes four cells and the space before it.
FIGURE_WIDTH = 5
# Further columns show only if they leave the name this much.
_ROOMY_NAME_WIDTH = 30
_ROLE_WIDTH = 8
_SHORT_ROLES = {"docker_logger": "dockerlg"}


class Column(NamedTuple):
    # Neighbours share the upper line; the lower has four characters.
    heading: tuple[str, str]
    figure: str
    show: Callable[[float], str]
    # The others show as far as the terminal has room.
    always: bool = True


def _whole(value: float) -> str:
    return f"{value:.0f}" if value < 9999.5 else compact(value)


def _percent(ratio: float) -> str:
    return compact(100 * ratio) if ratio < 1 else _whole(100 * ratio)


def _bytes(value: float) -> str:
    return compact(value, 1024)


COLUMNS = {
    "cpu": Column(("CPU", "%"), "cpu_cores", _percent),
    "mhz": Column(("CPU", "MHz"), "cpu_hertz", lambda hertz: _whole(hertz / 1e6), always=False),
    "reservation": Column(("CPU", "RSV%"), "cpu_reservation_ratio", _percent),
    "wait": Column(("CPU", "WAIT"), "cpu_wait_cores", _percent, always=False),
    "memory": Column(("MEM", "PRIV"), "memory_anon_bytes", _bytes),
    "rss": Column(("MEM", "RSS"), "memory_rss_bytes", _bytes, always=False),
    "requests": Column(("CONSUL", "RQ/s"), "consul_requests_per_second", compact),
    "bytes": Column(("CONSUL", "B/s"), "consul_bytes_per_second", _bytes),
    "connections": Column(("CONSUL", "CONN"), "consul_connections", _whole, always=False),
    "disk": Column(("DISK", "B/s"), "disk_bytes_per_second", _bytes, always=False),
    "syncs": Column(("SYNC", "/s"), "fsyncs_per_second", compact),
    "scans": Column(("SCAN", "/s"), "proc_scans_per_second", compact),
}
SORTS = ("name", *COLUMNS)


@dataclass
class Choice:
    """What the user has asked to see."""

    grouping: str
    sort: str
    filter: str


def select(rows: Iterable[Row], choice: Choice) -> list[Row]:
    wanted = choice.filter.casefold()
    if wanted:
        rows = [row for row in rows if wanted in _searchable(row)]
    by_name = sorted(rows, key=lambda row: (row.name, row.key))
    if choice.sort == "name":
        return by_name
    figure = COLUMNS[choice.sort].figure
    return sorted(
        by_name, key=lambda row: (-(row.figures.get(figure) or 0), -(row.figures["cpu_cores"] or 0))
    )


def summary(window: Window) -> list[str]:
    live = {labels["alloc_id"] for labels, _ in window.now(metrics.PROCESS_INFO).where(role="task")}
    lines = [f"{window.title}, {count(len(live), 'running allocation')}, last {duration(window.seconds)}"]
    if not window.probe_problem("usage"):
        cpu, memory = (
            window.increase(metrics.CPU_SECONDS, node=True),
            window.now(metrics.MEMORY_ANON, node=True),
        )
        groups = {"Tasks": ("task",), "Nomad": OVERHEAD_ROLES, "Other": ("consul", "host")}
        lines.append(
            "   ".join(
                f"{name} {number(round(100 * cpu.where(role=roles).total() / window.seconds, 1))}% CPU"
                f" {size(memory.where(role=roles).total())}"
                for name, roles in groups.items()
            )
        )
    if problems := unknown(window):
        lines.append(f"Unknown (?): {', '.join(problems)}")
    return [printable(line) for line in lines]


def unknown(window: Window) -> list[str]:
    problems = [window.probe_problem(measure.probe) for measure in MEASURES.values()]
    if not window.core_hertz and window.now(metrics.CPU_RESERVED).total():
        problems.append("the MHz of a core")
    return [problem for problem in dict.fromkeys(problems) if problem]


class Table:
    """Lays rows out in a width. The name takes what the figures leave."""

    def __init__(self, rows: list[Row], choice: Choice, width: int) -> None:
        self._grouping = choice.grouping
        self._pid_width = max(5, len(str(max((row.pid or 0 for row in rows), default=0))))
        room = width - len(self._identity("", "", ""))
        shown = {name for name, column in COLUMNS.items() if column.always or name == choice.sort}
        for name in COLUMNS:
            if room - FIGURE_WIDTH * len(shown | {name}) >= _ROOMY_NAME_WIDTH:
                shown.add(name)
        self.columns = {name: column for name, column in COLUMNS.items() if name in shown}
        longest = max([_ROOMY_NAME_WIDTH, *(cell_len(printable(self._name(row))) for row in rows)])
        self._name_width = max(4, min(room - FIGURE_WIDTH * len(shown), longest))

    def heading(self) -> list[str]:
        name = {"owner": "JOB/TASK", "role": "ROLE"}.get(self._grouping, "JOB")
        allocs = "ALLOCS" if self._grouping in ("job", "role") else "ALLOC"
        upper = ""
        for title, members in groupby(column.heading[0] for column in self.columns.values()):
            width = FIGURE_WIDTH * len(list(members)) - 1
            upper += " " + (title.center(width, "-") if width > FIGURE_WIDTH else title[:width].rjust(width))
        lower = [column.heading[1] for column in self.columns.values()]
        return [
            self._line(self._identity("", "", ""), "", [upper]),
            self._line(self._identity("PID", "ROLE", allocs), name, lower),
        ]

    def line(self, row: Row) -> str:
        key = row.key
        allocs = key.alloc_id[:SHORT_ID] or (str(len(row.alloc_ids)) if row.alloc_ids else "")
        identity = self._identity(str(row.pid or ""), _SHORT_ROLES.get(key.role, key.role), allocs)
        return self._line(identity, self._name(row), [_cell(row, column) for column in self.columns.values()])

    def span(self, sort: str) -> tuple[int, int]:
        """Where a column starts, and its width."""
        name_start = len(self._identity("", "", ""))
        if sort == "name":
            return name_start, self._name_width
        return name_start + self._name_width + FIGURE_WIDTH * list(self.columns).index(sort), FIGURE_WIDTH

    def _name(self, row: Row) -> str:
        if self._grouping == "owner":
            return row.name
        return row.name or (
            row.key.role if self._grouping == "role" or not row.key.role else f"({row.key.role})"
        )

    def _identity(self, pid: str, role: str, allocs: str) -> str:
        cells = [fit(allocs, SHORT_ID)]
        if self._grouping == "owner":
            cells.insert(0, fit(role, _ROLE_WIDTH))
        if self._grouping in ("owner", "alloc"):
            cells.insert(0, pid.rjust(self._pid_width))
        return " ".join(cells) + " "

    def _line(self, identity: str, name: str, figures: Iterable[str]) -> str:
        return (
            identity + fit(name, self._name_width) + "".join([text.rjust(FIGURE_WIDTH) for text in figures])
        )


def _cell(row: Row, column: Column) -> str:
    if column.figure not in row.figures:
        return ""
    value = row.figures[column.figure]
    if value is None:
        return "?"
    return column.show(value) if value else "0"


def _searchable(row: Row) -> str:
    return f"{row.pid or ''} {row.key.role} {row.key.alloc_id} {row.name}".casefold()
