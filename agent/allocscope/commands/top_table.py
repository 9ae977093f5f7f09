"""The text of `top`, the same on the live screen and in a pipe."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import groupby

from rich.cells import cell_len

from allocscope.commands import top_columns, top_rows
from allocscope.commands.layout import SHORT_ID, fit
from allocscope.commands.top_columns import COLUMNS, FIGURE_WIDTH, Column
from allocscope.commands.top_rows import Row
from allocscope.model import metrics
from allocscope.model.moments import clock_time
from allocscope.model.owner import OVERHEAD_ROLES
from allocscope.model.text import printable
from allocscope.model.units import count, duration, number, size
from allocscope.model.window import Window

# A column in which something stands out may leave the names this much. Any other leaves them the second.
_TIGHT_NAME_WIDTH, _ROOMY_NAME_WIDTH = 14, 24
_SHORT_ROLES = {"docker_logger": "dockerlg"}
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
        by_name, key=lambda row: (-(row.figures.get(figure) or 0), -(row.figures.get("cpu_cores") or 0))
    )


def summary(window: Window, *, is_past: bool = False) -> list[str]:
    live = {labels["alloc_id"] for labels, _ in window.now(metrics.PROCESS_INFO).where(role="task")}
    seconds = duration(window.seconds)
    lines = [f"{window.title}, {count(len(live), 'running allocation')}, last {seconds}"]
    if is_past:
        # The time comes first, as a narrow screen cuts the line.
        lines = [
            f"{clock_time(window.end)}, over {seconds}: {window.title}, {count(len(live), 'allocation')}"
        ]
    if not any(map(window.unknown, (metrics.CPU_SECONDS, *top_rows.OWN_MEMORY))):
        cpu, memory = window.increase(metrics.CPU_SECONDS, node=True), top_rows.memory_used(window)
        groups = {"Tasks": ("task",), "Nomad": OVERHEAD_ROLES, "Other": ("consul", "host")}
        lines.append(
            "   ".join(
                f"{name} {number(round(100 * cpu.where(role=roles).total() / window.seconds, 1))}% CPU"
                f" {size(sum(used for owner, used in memory.items() if owner.role in roles))}"
                for name, roles in groups.items()
            )
        )
    if problems := unknown(window):
        lines.append(f"Unknown (?): {', '.join(problems)}")
    return [printable(line) for line in lines]


def unknown(window: Window) -> list[str]:
    problems = [window.unknown(metric) for metric in top_rows.SHOWN_METRICS]
    if tasks := top_rows.unmeasured_tasks(window):
        problems.append(f"no process is tied to {count(len(tasks), 'running task')}")
    if not all(map(window.core_hertz_of, window.now(metrics.CPU_RESERVED).by("alloc_id"))):
        problems.append("the MHz of a core")
    return [problem for problem in dict.fromkeys(problems) if problem]


class Table:
    """Lays rows out in a terminal's width, or with none for a pipe. The name takes what the figures leave."""

    def __init__(
        self,
        rows: list[Row],
        choice: Choice,
        width: int | None,
        *,
        whole_names: bool = False,
        notable: Collection[str] | None = None,
    ) -> None:
        """`notable` replaces the columns in which something stands out in these rows."""
        self._grouping = choice.grouping
        self._counts_nodes = choice.grouping == "job" and any(row.count for row in rows)
        self._roles = {} if whole_names else _SHORT_ROLES
        self._role_width = max([8, *(len(self._roles.get(row.key.role, row.key.role)) for row in rows)])
        self._pid_width = max(5, len(str(max((row.pid or 0 for row in rows), default=0))))
        longest = max([8, *(cell_len(printable(self._name(row))) for row in rows)])
        room = (width or 0) - len(self._identity("", "", ""))
        most, comfortable = (
            (room - min(longest, name_width)) // FIGURE_WIDTH if width else math.inf
            for name_width in (_TIGHT_NAME_WIDTH, _ROOMY_NAME_WIDTH)
        )
        notable = top_columns.standing_out(rows) if notable is None else notable
        self.columns = top_columns.choose(choice.sort, notable, most, comfortable)
        left = room - FIGURE_WIDTH * len(self.columns)
        self._name_width = longest if whole_names else max(4, min(left, max(longest, _ROOMY_NAME_WIDTH)))

    def heading(self) -> list[str]:
        name = {"owner": "JOB/TASK", "role": "ROLE", "node": "NODE"}.get(self._grouping, "JOB")
        allocs = (
            "ALLOC" if self._grouping in ("owner", "alloc") else "NODES" if self._counts_nodes else "ALLOCS"
        )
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
        allocs = key.alloc_id[:SHORT_ID] or str(row.count or len(row.alloc_ids) or "")
        identity = self._identity(str(row.pid or ""), self._roles.get(key.role, key.role), allocs)
        return self._line(identity, self._name(row), [_cell(row, column) for column in self.columns.values()])

    def span(self, sort: str) -> tuple[int, int]:
        """Where a column starts, and its width."""
        name_start = len(self._identity("", "", ""))
        if sort == "name":
            return name_start, self._name_width
        return name_start + self._name_width + FIGURE_WIDTH * list(self.columns).index(sort), FIGURE_WIDTH

    def harm(self, row: Row) -> list[tuple[int, int]]:
        """The spans of the figures that show a task being held back."""
        return [
            self.span(name)
            for name, column in self.columns.items()
            if column.harm and row.key.role != "host" and column.stands_out(row)
        ]

    def _name(self, row: Row) -> str:
        if self._grouping == "owner":
            return row.name
        return row.name or (
            row.key.role if self._grouping == "role" or not row.key.role else f"({row.key.role})"
        )

    def _identity(self, pid: str, role: str, allocs: str) -> str:
        cells = [fit(allocs, SHORT_ID)]
        if self._grouping == "owner":
            cells.insert(0, fit(role, self._role_width))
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
    return f"{row.pid or ''} {row.key.role} {row.key.alloc_id} {row.key.instance} {row.name}".casefold()
