"""The advice for each task, and the table keyed by its headings."""

import msgspec

from allocscope.report import wording
from allocscope.report.model import Advice, Report, Sheet, Totals
from allocscope.report.resources import CPU, MEMORY
from allocscope.report.table import records, tidy
from allocscope.report.totals import Amounts, Line, Sum, breakdowns, lines_of


def render(report: Report) -> bytes:
    lines = [lines_of(sheet) for sheet in report.sheets]
    document = {
        "end": report.end_text,
        "windows": [window.title for window in report.windows],
        "rule": report.rule,
        "totals": report.totals._asdict(),
        "advice": _totals(report, [line for some in lines for line in some]),
        "environments": [
            {
                **about(sheet),
                "advice": _totals(report, some),
                "tasks": [task_record(line) for line in some],
                "rows": list(records(report, sheet)),
            }
            for sheet, some in zip(report.sheets, lines, strict=True)
        ],
    }
    return msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"


def task_record(line: Line) -> dict[str, object]:
    task, spec, key = line.task, line.task.spec, line.row.group.key
    advice = {"cpu": task.cpu, "memory": task.memory, "memory_max": task.memory_max}
    return {
        **key._asdict(),
        "task": spec.name,
        "cpu": None if spec.cores else tidy(spec.cpu),
        "cores": spec.cores or None,
        "memory": spec.memory,
        "memory_max": spec.memory_max,
        **{f"recommended_{name}": each.value for name, each in advice.items()},
        "memory_if_oversubscribed": task.if_oversubscribed,
        "warnings": task.warnings,
        "reason": task.reason,
        "resources": wording.block(task),
        "basis": {name: each.basis for name, each in advice.items()},
        "backtest": {name: _backtest(each) for name, each in advice.items()},
        "sources": {resource.name: history.sources for resource, history in task.histories.items()},
        "count": line.row.count,
        "by_run": spec.ends,
        "meta": spec.meta or None,
        "mhz_freed": tidy(line.shares[CPU].freed),
        "mb_freed": tidy(line.shares[MEMORY].freed),
    }


def _backtest(advice: Advice) -> dict[str, object] | None:
    return advice.backtest._asdict() if advice.backtest else None


def _totals(report: Report, lines: list[Line]) -> dict[str, object]:
    def plain(total: Sum) -> dict[str, object]:
        return {
            name: each._asdict() if isinstance(each, Amounts) else each
            for name, each in total._asdict().items()
        }

    parts = breakdowns(report, lines)
    by = {f"by_{kind}": {name: plain(total) for name, total in each.items()} for kind, each in parts.items()}
    return plain(Sum.of(lines, report.prices)) | by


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
