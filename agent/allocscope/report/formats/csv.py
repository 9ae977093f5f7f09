"""The table as CSV, all environments in one."""

import csv
import io

from allocscope.report.model import Report
from allocscope.report.table import Value, columns, records

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def render(report: Report) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(
        text, [*(column.heading for column in columns(report.windows)), "Environment", "Error"]
    )
    writer.writeheader()
    for sheet in report.sheets:
        about = {"Environment": sheet.name, "Error": "; ".join(sheet.errors)}
        failed: list[dict[str, Value]] = [{f"{window.title} Status": "error" for window in report.windows}]
        for record in list(records(report, sheet)) or (failed if sheet.errors else []):
            writer.writerow({heading: _inert(value) for heading, value in {**record, **about}.items()})
    content = text.getvalue()
    # Excel needs the byte order mark to read UTF-8, and other programs are better off without it.
    return content.encode("utf-8" if content.isascii() else "utf-8-sig", errors="replace")


def _inert(value: Value) -> Value:
    """A spreadsheet would run a name that looks like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value
