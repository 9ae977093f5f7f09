"""The summary in the terminal: the totals, and the groups with the most to gain."""

import io
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from allocscope.model.text import printable
from allocscope.report.model import Report, Row, Sheet, Totals

LISTED = 10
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
    titles = ", ".join(window.title for window in report.windows)
    console.print(
        f"CPU used against CPU reserved, in MHz, to {report.end_text}\nWindows: {titles}\n", style="bold"
    )
    console.print(_totals(report))
    rows = [(sheet, row) for sheet in report.sheets for row in sheet.rows if row.freed]
    rows.sort(key=lambda each: -abs(each[1].freed or 0))
    for title, heading, sign in (
        ("Reserve more than they use", "Frees", 1),
        ("Reserve too little", "Adds", -1),
    ):
        if some := [(sheet, row) for sheet, row in rows if sign * (row.freed or 0) > 0]:
            shown = f" ({LISTED} of {len(some):,} groups)" if len(some) > LISTED else ""
            console.print(Text.assemble("\n", (title, "bold"), shown))
            console.print(_groups(some[:LISTED], heading, len(report.sheets) > 1))
    console.print(f"\n{report.rule}")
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


def _whole(number: float | None) -> str:
    return "-" if number is None else f"{number:,.0f}"


def _totals(report: Report) -> Table:
    def cells(totals: Totals) -> list[str]:
        return [_whole(each) for each in (totals.groups, totals.advised, *totals[2:])]

    table = _table(["Environment", "Status", "Source"], ["Groups", "Advised", "Reserved", "Frees", "Adds"])
    for sheet in report.sheets:
        status = Text(sheet.status, "" if sheet.status == "ok" else "bold red")
        sources = ", ".join(sheet.sources) or ("-" if sheet.status == "error" else "no data")
        numbers = cells(Totals.of(sheet.rows)) if sheet.rows else ["-"] * 5
        table.add_row(Text(printable(sheet.name)), status, sources, *numbers)
    if len(report.sheets) > 1:
        table.add_row("Total", "", "", *cells(report.totals), style="bold")
    return table


def _groups(rows: list[tuple[Sheet, Row]], heading: str, several: bool) -> Table:
    names = ["Environment", "Namespace", "Job", "Task group"][not several :]
    table = _table(names, ["Count", "Allocated", "Recommended", heading])
    for sheet, row in rows:
        texts = [sheet.name, *row.group.key][not several :]
        numbers = (row.count, row.allocated, row.advice.mhz, abs(row.freed or 0))
        table.add_row(*(Text(printable(text)) for text in texts), *map(_whole, numbers))
    return table
