"""The summary in the terminal: the totals, and the tasks with the most to gain."""

import io
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from allocscope.model import units
from allocscope.model.text import printable
from allocscope.report import wording
from allocscope.report.model import Advice, Report
from allocscope.report.totals import Amounts, Line, Sum, breakdowns, lines_of, ranked

LISTED = 10
# With no more changes than this, as for one job, each is shown in full.
SPELLED_OUT = 4
# Names should not be folded to fit 80 columns in a file or a pipe.
PIPE_WIDTH = 200


def warn(problem: str) -> None:
    print(f"allocscope: {printable(problem)}", file=sys.stderr)


def print_summary(report: Report, written: list[Path]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(
        markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else PIPE_WIDTH
    )
    lines = ranked(lines_of(*report.sheets))
    several = len(report.sheets) > 1
    console.print(f"{report.title}\n", style="bold")
    for table in _totals(report, lines):
        console.print(table, "")
    changed = [line for line in lines if line.task.changes]
    for title, lacks in (("Reserve too little", True), ("Reserve more than they use", False)):
        if some := [line for line in changed if line.task.lacks == lacks]:
            shown = f" ({LISTED} of {len(some):,} tasks)" if len(some) > LISTED else ""
            console.print(Text.assemble((title, "bold"), shown))
            console.print(_tasks(some[:LISTED], several), "")
    spelled_out = len(changed) <= SPELLED_OUT
    for line in changed if spelled_out else ():
        _spell_out(console, line, several)
    _warn_of(console, [line for line in lines if not (spelled_out and line.task.changes)], several)
    if not spelled_out:
        console.print("--job JOB shows the blocks to paste. The workbook, the page and JSON hold them all.\n")
    console.print(report.rule)
    for sheet in report.sheets:
        for note in sheet.notes:
            console.print(printable(f"{sheet.name}: {note}"), style="yellow")
    for path in written:
        console.print(printable(f"Wrote {path}"), soft_wrap=True)


def _table(texts: list[str], numbers: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in texts:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _number(amount: float | None) -> str:
    return (
        "-"
        if amount is None
        else f"{amount:,.{0 if abs(amount) >= 100 or not amount else 1 if abs(amount) >= 1 else 2}f}"
    )


def _totals(report: Report, lines: list[Line]) -> Iterator[Table]:
    total = Sum.of(lines, report.prices)
    table = _table(
        [f"{total.changes:,} of {units.count(total.tasks, 'task')} should change"],
        ["Reserved", "Frees", "Adds"],
    )
    for name, amounts in (("Cores", total.cores), ("GiB", total.gib), ("Money a month", total.money)):
        if amounts:
            table.add_row(name, *map(_number, amounts))
    yield table

    parts = breakdowns(report, lines)
    environments = {
        sheet.name + ("" if sheet.status == "ok" else f" ({sheet.status})"): Sum.of(
            [line for line in lines if line.sheet is sheet], report.prices
        )
        for sheet in report.sheets
    }
    for title, sums in (
        ("Environment", environments),
        ("Namespace", parts["namespace"]),
        (report.meta, parts.get("meta", {})),
    ):
        if len(sums) > 1:
            numbers = ["Cores freed", "added", "GiB freed", "added", *["Money saved"] * bool(total.money)]
            largest = sorted(sums.items(), key=lambda each: -each[1].cores.reserved)
            more = f" ({LISTED} of {len(sums):,})" if len(sums) > LISTED else ""
            table = _table([printable(title) + more], ["Tasks", *numbers])
            for name, each in largest[:LISTED]:
                amounts_shown = [*each.cores[1:], *each.gib[1:], *([_net(each.money)] if each.money else [])]
                table.add_row(
                    Text(printable(name or "(none)")), f"{each.tasks:,}", *map(_number, amounts_shown)
                )
            yield table


def _net(money: Amounts) -> float | None:
    return None if money.freed is None else money.freed - (money.added or 0)


def _name(line: Line, several: bool) -> str:
    namespace, job, group = line.row.group.key
    place = [line.sheet.name] * several + [namespace] * (namespace != "default")
    return printable(" ".join([*(f"{each}:" for each in place), f"{job}/{group}/{line.task.spec.name}"]))


def _change(advice: Advice) -> str:
    current = "" if advice.current is None else f"{advice.current:,.0f}"
    return f"{current or 'none'} -> {advice.value:,}" if advice.change else current


def _tasks(lines: list[Line], several: bool) -> Table:
    limits = any(line.task.memory_max.change for line in lines)
    table = _table(["Job/group/task"], ["Count", "cpu, MHz", "memory, MB", *["memory_max"] * limits])
    for line in lines:
        task = line.task
        count = "each run" if line.row.group.is_batch else f"{line.row.count:,}"
        changes = [_change(each) for each in (task.cpu, task.memory, *[task.memory_max] * limits)]
        table.add_row(Text(_name(line, several)), count, *changes)
    return table


def _spell_out(console: Console, line: Line, several: bool) -> None:
    task = line.task
    console.print(_name(line, several), style="bold")
    console.print(task.reason)
    for name, sentence in wording.backtests(task):
        console.print(f"{name}: {sentence}", style="dim")
    for warning in task.warnings:
        console.print(warning, style="yellow")
    console.print(f"{wording.block(task)}\n")


def _warn_of(console: Console, lines: list[Line], several: bool) -> None:
    """Each warning once, under the first few of its tasks."""
    warned = defaultdict(list)
    for line in lines:
        for warning in line.task.warnings:
            warned[warning].append(_name(line, several))
    for warning, names in list(warned.items())[:LISTED]:
        more = f" and {len(names) - 2:,} more" if names[2:] else ""
        console.print(Text.assemble(f"{', '.join(names[:2])}{more}: ", (warning, "yellow")))
    if len(warned) > LISTED:
        console.print(f"The files hold {units.count(len(warned) - LISTED, 'more warning')}.")
    if warned:
        console.print()
