"""The table as JSON, keyed by the same headings."""

import msgspec

from allocscope.report.model import Report, Sheet, Totals
from allocscope.report.table import records


def render(report: Report) -> bytes:
    document = {
        "end": report.end_text,
        "windows": [window.title for window in report.windows],
        "rule": report.rule,
        "totals": report.totals._asdict(),
        "environments": [{**about(sheet), "rows": list(records(report, sheet))} for sheet in report.sheets],
    }
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def about(sheet: Sheet) -> dict[str, object]:
    return {
        "name": sheet.name,
        "status": sheet.status,
        "errors": sheet.errors,
        "notes": sheet.notes,
        "sources": sheet.sources,
        "queries": sheet.queries,
        "totals": Totals.of(sheet.rows)._asdict(),
    }
