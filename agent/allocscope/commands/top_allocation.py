"""The page of `top` for one allocation: its tasks, Nomad's helpers for them, and their processes."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from allocscope.commands import top_rows, top_table
from allocscope.commands.layout import fit, wrapped
from allocscope.commands.top_processes import ProcessTrees
from allocscope.commands.top_rows import Row
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.model.text import printable
from allocscope.model.units import compact, count, megahertz, number, size
from allocscope.model.window import Window

# Processes are those of this moment, so they are not shown beside an older window.
_PRESENT_SECONDS = 30
_LEAST_STALL = 0.005


class Line(NamedTuple):
    text: str
    is_heading: bool = False


class AllocationPage:
    def __init__(self, alloc_id: str, window: Window) -> None:
        self.offset = 0
        self._alloc_id = alloc_id
        self._trees = ProcessTrees(alloc_id)
        self.update(window)

    def update(self, window: Window) -> None:
        self._window = window
        rows = [row for row in top_rows.rows(window, "owner") if row.key.alloc_id == self._alloc_id]
        self._rows = sorted(
            rows, key=lambda row: (not row.key.task, row.key.task, row.key.role != "task", row.key.role)
        )
        self._facts = {
            row.key.task: dict(_facts(window, row)) for row in self._rows if row.key.role == "task"
        }
        roles = {row.pid: row.key.role for row in self._rows if row.pid and row.key.role != "agent"}
        self._processes = self._trees.read(roles) if time.time() - window.end < _PRESENT_SECONDS else []

    def lines(self, width: int) -> list[Line]:
        names = self._window.allocation(self._alloc_id)
        title = f"Allocation {self._alloc_id}" + f" of {names.job_name}, group {names.task_group}" * any(
            names
        )
        lines = [Line(text) for text in wrapped(title, width)]
        if not self._rows:
            return [*lines, Line("It has ended.")]
        table = top_table.Table(self._rows, top_table.Choice("owner", "name", ""), width)
        lines += [Line(text, is_heading=True) for text in table.heading()]
        lines += [Line(table.line(row)) for row in self._rows]
        for task, facts in self._facts.items():
            lines += [Line(""), Line(f"Task {printable(task)}")]
            for subject, parts in facts.items():
                lines += map(Line, wrapped(", ".join(parts), width, f"  {subject:<8}"))
        return [*lines, Line(""), *self._process_lines(width)]

    def _process_lines(self, width: int) -> Iterator[Line]:
        if not self._processes:
            yield Line("Its processes are listed only while they run, and on their own host.")
            return
        yield Line(f"{'PID':>7} {'ROLE':<13} STATE    CPU%  RSS THRD  COMMAND", is_heading=True)
        for each in self._processes:
            cpu = "" if each.cores is None else compact(100 * each.cores)
            figures = f"{cpu:>4} {compact(each.rss, 1024):>4} {each.threads:>4}"
            text = (
                f"{each.pid:>7} {each.role:<13} {each.state:<8} {figures}  {'  ' * each.depth}{each.command}"
            )
            yield Line(fit(text, width))


def _percent(share: float) -> str:
    return f"{number(round(100 * share, 1))}%"


def _facts(window: Window, row: Row) -> Iterator[tuple[str, list[str]]]:
    """Each subject with its phrases. What was not measured is left out."""
    owner = Owner("task", row.key.alloc_id, row.key.task)

    def level(metric: Metric) -> float | None:
        return top_rows.served(window, metric).get(owner)

    figure = row.figures.get
    exec_cores = window.increase(metrics.TASK_EXEC_CPU_SECONDS).by_owner().get(owner, 0) / window.seconds
    subjects: dict[str, list[tuple[str, Callable[[float], str], float | None]]] = {
        "CPU": [
            ("{} used", megahertz, figure("cpu_hertz")),
            ("{} reserved", megahertz, figure("cpu_reserved_hertz")),
            ("throttled in {} of its periods", _percent, figure("cpu_throttled_ratio")),
            ("{} of a core for checks and execs", _percent, exec_cores or None),
        ],
        "Memory": [
            ("{} used", size, figure("memory_used_bytes")),
            ("{} at its recent peak", size, level(metrics.MEMORY_PEAK)),
            ("{} reserved", size, level(metrics.MEMORY_RESERVED)),
            ("killed at {}", size, level(metrics.MEMORY_LIMIT)),
            ("{} of cache besides", size, level(metrics.MEMORY_CACHE)),
        ],
        "Stalled": [
            (f"{{}} of the time on {resource}", _percent, seconds / window.seconds)
            for resource, seconds in window.increase(metrics.PRESSURE)
            .where(alloc_id=owner.alloc_id, task=owner.task, extent="some")
            .by("resource")
            .items()
            if seconds >= _LEAST_STALL * window.seconds
        ],
        "Holds": [
            ("{}", lambda value: count(value, "process", "processes"), figure("processes")),
            ("{}", lambda value: count(value, "thread"), figure("threads")),
            ("{}", lambda value: count(value, "zombie"), figure("zombie_processes") or None),
            ("{}", lambda value: count(value, "open file"), figure("open_files")),
        ],
    }
    for subject, phrases in subjects.items():
        if known := [phrase.format(show(value)) for phrase, show, value in phrases if value is not None]:
            yield subject, known
