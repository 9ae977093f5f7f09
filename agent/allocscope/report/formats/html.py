"""One page that needs no network. The names reach it as JSON, and its scripts only ever set them as text."""

import base64
import hashlib
from importlib.resources import files
from string import Template

import msgspec
import numpy as np

from allocscope.report import wording
from allocscope.report.colours import BLUE, colour
from allocscope.report.formats.json import about, task_record
from allocscope.report.model import Figures, Gap, Report, Row, Sheet
from allocscope.report.resources import CPU, MEMORY
from allocscope.report.table import COLOUR_MEANING, Column, columns, glossary
from allocscope.report.totals import Line, lines_of, ranked
from allocscope.report.windows import duration_text

_SCRIPTS = ("elements.js", "charts.js", "tasks.js", "groups.js", "page.js")


def render(report: Report) -> bytes:
    table = columns(report.windows)
    lines = ranked(lines_of(*report.sheets))
    data = {
        "end": report.end,
        "windows": [{"title": window.title, "span": window.span} for window in report.windows],
        "headings": [column.heading for column in table],
        "kinds": [column.kind for column in table],
        "glossary": dict(glossary(report.windows)),
        "rule": report.rule,
        "colours": COLOUR_MEANING.format("blue"),
        "scale": [(share, colour(share, BLUE)) for share in (0, 0.25, 0.5, 1, 1.5, 1.9, 2)],
        "prices": list(report.prices),
        "meta": report.meta,
        "environments": [_environment(sheet, table, lines) for sheet in report.sheets],
    }
    assets = files(__package__)
    style = assets.joinpath("page.css").read_text("utf-8")
    script = "\n".join(assets.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    return (
        Template(assets.joinpath("page.html").read_text("utf-8"))
        .substitute(
            title=report.title,
            end=report.end_text,
            allowed=f"style-src {_digest(style)}; script-src {_digest(script)}",
            style=style,
            script=script,
            data=msgspec.json.encode(data).replace(b"<", rb"\u003c").decode(),
        )
        .encode()
    )


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _environment(sheet: Sheet, table: list[Column], lines: list[Line]) -> dict[str, object]:
    steps = {window.title: duration_text(step) for window, step in sheet.steps.items()}
    return {
        **about(sheet),
        "steps": steps,
        "tasks": [_task(line, rank) for rank, line in enumerate(lines) if line.sheet is sheet],
        "rows": [_row(sheet, row, table) for row in sheet.rows],
    }


def _task(line: Line, rank: int) -> dict[str, object]:
    charts = {
        resource.name: {
            "span": each.seconds,
            "secondsPerPoint": each.seconds_per_point,
            "line": np.round(each.line, 1).tolist(),
        }
        for resource, each in line.task.histories.items()
    }
    return {
        **task_record(line),
        "name": line.row.group.job_name,
        "batch": line.row.group.is_batch,
        "rank": rank,
        "weight": line.weight,
        "lacks": line.task.lacks,
        "large": {"cores": list(line.large(CPU)), "gib": list(line.large(MEMORY))},
        "backtests": list(wording.backtests(line.task)),
        "charts": charts,
    }


def _row(sheet: Sheet, row: Row, table: list[Column]) -> dict[str, object]:
    values = (column.read(sheet, row) for column in table)
    return {
        "values": [round(value, 4) if isinstance(value, float) else value for value in values],
        "windows": [_window(figures) for figures in row.windows.values()],
    }


def _window(figures: Figures | Gap) -> dict[str, object] | None:
    if not isinstance(figures, Figures):
        return None
    mean, peak, reserved = np.round(figures.chart.lines, 1).tolist()
    return {
        "colours": figures.shares and [colour(share, BLUE) for share in figures.shares],
        "stepsPerPoint": figures.chart.steps_per_point,
        "mean": mean,
        "peak": peak,
        # Most reservations never change, and one number then stands for the line.
        "reserved": reserved[0] if len(set(reserved)) == 1 else reserved,
    }
