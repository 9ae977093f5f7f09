"""The workbook: the advice, a sheet for each environment, and one with the totals and the glossary."""

import io
import re
from functools import cache
from itertools import count
from typing import Any

import xlsxwriter

from allocscope.report import wording
from allocscope.report.colours import RED, colour
from allocscope.report.model import Advice, Figures, Report, Sheet, Totals
from allocscope.report.resources import CPU, MEMORY
from allocscope.report.table import COLOUR_MEANING, Column, Kind, Value, columns, glossary
from allocscope.report.totals import Line, Sum, breakdowns, lines_of, ranked
from allocscope.report.windows import duration_text

# `_)` keeps a number off the edge of its cell.
_NUMBER_FORMATS: dict[Kind, str] = {
    "text": "@",
    "count": "#,##0_)",
    "mhz": "#,##0.0_)",
    "shape": "0.00_)",
    "share": "0.0%_)",
}
_FAILED = {"font_color": "#B00020", "bold": True}
_GAPS = {"no data": {"font_color": "#767676", "italic": True}, "error": _FAILED}
_HEADING = {"bold": True, "text_wrap": True, "valign": "top", "bottom": 1}
_BANDS = ("#E4E8EE", "#D0DCEE")
_NAME_LENGTH = 31
# The columns of the advice whose text is wrapped, and their widths.
_SENTENCES = {"Resources": 26, "Reason": 56, "Warnings": 64}


def render(report: Report) -> bytes:
    content = io.BytesIO()
    # Every string goes through write_string, which makes no formula and no link of it.
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        book.set_properties({"title": report.title})
        writer = _Writer(book, report)
        *names, summary, advice = sheet_names([*(sheet.name for sheet in report.sheets), "Summary", "Advice"])
        writer.advice(book.add_worksheet(advice))
        for name, sheet in zip(names, report.sheets, strict=True):
            writer.environment(book.add_worksheet(name), sheet)
        writer.summary(book.add_worksheet(summary))
    return content.getvalue()


def sheet_names(wanted: list[str]) -> list[str]:
    """Excel allows 31 UTF-16 units, none of []:*?/\\, no apostrophe at an end, and no two alike."""
    taken = {"history"}
    names = []
    for text in wanted:
        clean = "".join(char if char.isprintable() else "_" for char in re.sub(r"[\[\]:*?/\\]", "_", text))
        for number in count(1):
            suffix = f" ({number})" if number > 1 else ""
            stem = clean.encode("utf-16-le")[: 2 * (_NAME_LENGTH - len(suffix))].decode("utf-16-le", "ignore")
            name = re.sub(r"^'|'$", "_", stem + suffix)
            if name.casefold() not in taken:
                break
        taken.add(name.casefold())
        names.append(name)
    return names


class _Writer:
    def __init__(self, book: Any, report: Report) -> None:
        self.report = report
        self.columns = columns(report.windows)
        self.lines = lines_of(*report.sheets)

        @cache
        def style(**properties: object) -> Any:
            return book.add_format(properties)

        self.style = style

    def advice(self, page: Any) -> None:
        """A row for each task: those that lack something, then those that free the most."""
        style = self.style
        records = [_advice_cells(line, self.report.meta) for line in ranked(self.lines)]
        headings = list(records[0]) if records else ["Job"]
        for place, heading in enumerate(headings):
            cells = [record[heading] for record in records]
            texts = [cell for cell in cells if isinstance(cell, str)]
            side = {"align": "left", "indent": 1} if texts else {"align": "right"}
            _write_text(page, 0, place, heading, style(**_HEADING, **side, bg_color=_BANDS[0]))
            wrapped = heading in _SENTENCES
            text_style = style(num_format="@", valign="top", text_wrap=wrapped, **side)
            number_format = _NUMBER_FORMATS["share" if heading.endswith("Passed") else "count"]
            number_style = style(
                num_format=number_format, valign="top", bold=heading.startswith("Recommended")
            )
            for line, cell in enumerate(cells, 1):
                if isinstance(cell, str):
                    _write_text(page, line, place, cell, text_style)
                elif cell is not None:
                    page.write_number(line, place, cell, number_style)
            width = max(7, *map(len, heading.split()), *map(len, texts))
            page.set_column(place, place, _SENTENCES.get(heading) or min(width, 30) + 4)
        page.set_row(0, 48)
        page.freeze_panes(1, 3)
        page.autofilter(0, 0, len(records), len(headings) - 1)
        page.set_landscape()
        page.fit_to_pages(1, 0)
        page.repeat_rows(0)

    def environment(self, page: Any, sheet: Sheet) -> None:
        band = 0
        for place, column in enumerate(self.columns):
            opens = column.heading.endswith(("Miss Rate", "Coverage", "Namespace"))
            band += opens
            self._column(page, sheet, place, column, {"left": 1} if opens else {}, _BANDS[band % 2])
        page.set_row(0, 48)
        page.freeze_panes(1, 2)
        page.autofilter(0, 0, len(sheet.rows), len(self.columns) - 1)
        page.set_landscape()
        page.repeat_rows(0)
        page.repeat_columns(0, 1)
        if sheet.errors:
            page.set_tab_color(_FAILED["font_color"])
            if not sheet.rows:
                page.write_string(1, 0, f"error: {'; '.join(sheet.errors)}", self.style(**_FAILED))

    def _column(
        self, page: Any, sheet: Sheet, place: int, column: Column, edge: dict[str, int], band: str
    ) -> None:
        side = {"align": "left" if column.kind == "text" else "right", "indent": int(place > 1)}
        page.write_string(0, place, column.heading, self.style(**_HEADING, **edge, **side, bg_color=band))
        base = {"num_format": _NUMBER_FORMATS[column.kind], **edge}
        plain = self.style(**base)
        width = max(8, *map(len, column.heading.split()))
        for line, row in enumerate(sheet.rows, 1):
            figures = row.windows[column.window] if column.window else None
            value = column.read(sheet, row)
            if isinstance(figures, str):
                page.write_string(line, place, figures, self.style(**_GAPS[figures], **edge, align="right"))
            elif isinstance(value, str):
                _write_text(page, line, place, value, self.style(**base, indent=int(place > 1)))
                width = max(width, len(value))
            elif value is None:
                page.write_blank(line, place, None, plain)
            elif column.level is not None and isinstance(figures, Figures) and figures.shares:
                fill = colour(figures.shares[column.level])
                page.write_number(line, place, value, self.style(**base, **_filled(fill)))
            else:
                page.write_number(line, place, value, plain)
        page.set_column(place, place, min(width, 40) + 3)

    def summary(self, page: Any) -> None:
        report, style = self.report, self.style
        lines = count()
        page.hide_gridlines(2)
        page.set_landscape()
        page.fit_to_pages(1, 0)
        page.set_column(0, 0, 20)
        page.set_column(1, 11, 15)

        def write(*cells: str | float | None, **look: object) -> None:
            line = next(lines)
            for place, cell in enumerate(cells):
                if isinstance(cell, str):
                    _write_text(page, line, place, cell, style(**look, indent=int(place == 7)))
                elif cell is not None:
                    kind: Kind = "count" if isinstance(cell, int) else "mhz"
                    page.write_number(line, place, cell, style(**look, num_format=_NUMBER_FORMATS[kind]))

        write(report.title, bold=True, font_size=14)
        write()
        units = ["Cores", "GiB", *["Money"] * any(price is not None for price in report.prices)]
        amounts = [f"{unit} {part}" for unit in units for part in ("Reserved", "Freed", "Added")]
        everything = {"All tasks": {"Sum": Sum.of(self.lines, report.prices)}}
        for kind, parts in (everything | breakdowns(report, self.lines)).items():
            line = next(lines)
            title = {"namespace": "Namespace", "meta": f"Meta {report.meta}"}.get(kind, kind)
            for place, heading in enumerate((title, "Tasks", "To Change", *amounts)):
                side = {"align": "right" if place else "left"}
                _write_text(page, line, place, heading, style(**_HEADING, **side, bg_color=_BANDS[0]))
            for name, total in parts.items():
                write(
                    name or "(none)",
                    total.tasks,
                    total.changes,
                    *total.cores,
                    *total.gib,
                    *(total.money or ()),
                )
            write()
        line = next(lines)
        headings = ("Groups", "Advised", "MHz Reserved", "MHz Freed", "MHz Added")
        for place, heading in enumerate(("Environment", "Status", *headings, "Steps", "", "Source")):
            look = {"align": "right"} if heading in headings else {"align": "left", "indent": int(place == 7)}
            page.write_string(line, place, heading, style(**_HEADING, **look, bg_color=_BANDS[0]))
        for sheet in report.sheets:
            steps = ", ".join(duration_text(step) for step in sheet.steps.values())
            totals = Totals.of(sheet.rows) if sheet.rows else [None] * len(headings)
            write(sheet.name, sheet.status, *totals, steps, None, ", ".join(sheet.sources))
        write("Total", "", *report.totals, bold=True, top=1)
        write()
        for sheet in report.sheets:
            for error in sheet.errors:
                write(sheet.name, error, **_FAILED)
            for note in sheet.notes:
                write(sheet.name, note)
        write()
        write(report.rule)
        write(COLOUR_MEANING.format("green"))
        line = next(lines)
        for place, share in enumerate((0, 0.25, 0.5, 1, 1.5, 1.9, 2)):
            page.write_number(
                line, place, share, style(num_format="0%", align="center", **_filled(colour(share)))
            )
        write()
        write("Column", "Meaning", bold=True, bottom=1)
        for heading, meaning in glossary(report.windows):
            write(heading, meaning)


def _advice_cells(line: Line, meta: str) -> dict[str, Value]:
    task, key = line.task, line.row.group.key
    values = {"CPU": task.cpu, "Memory": task.memory, "Memory Max": task.memory_max}

    def passed(advice: Advice) -> float | None:
        return advice.backtest.passed / advice.backtest.tried if advice.backtest else None

    cells: dict[str, Value] = {"Job": key.job, "Task Group": key.group, "Task": task.spec.name}
    for name, advice in values.items():
        cells |= {name: advice.current, f"Recommended {name}": advice.value}
    return cells | {
        "Count": line.row.count,
        "MHz Freed": line.shares[CPU].freed,
        "MB Freed": line.shares[MEMORY].freed,
        "Resources": wording.block(task),
        "Reason": task.reason,
        "Warnings": " ".join(task.warnings) or None,
        **{f"{name} Passed": passed(advice) for name, advice in values.items()},
        "Namespace": key.namespace,
        "Environment": line.sheet.name,
        **({f"Meta {meta}": task.spec.meta or None} if meta else {}),
    }


def _filled(fill: str) -> dict[str, object]:
    return {"bg_color": fill, "font_color": "#FFFFFF", "bold": True} if fill == RED else {"bg_color": fill}


def _write_text(page: Any, line: int, place: int, text: str, style: Any) -> None:
    # XlsxWriter takes a string of this form for its own rich-text XML, and would not escape it.
    if text.startswith("<r>") and text.endswith("</r>"):
        page.write_rich_string(line, place, text[:1], text[1:2], text[2:], style)
    else:
        page.write_string(line, place, text, style)
