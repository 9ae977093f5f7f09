"""A verdict as text and as JSON."""

from collections import Counter
from collections.abc import Iterator

from rich.cells import cell_len

from allocscope.commands import layout
from allocscope.commands.layout import BOLD, DIM, SHORT_ID, fit, styled, wrapped
from allocscope.findings.finding import Culprit, Finding
from allocscope.findings.verdict import Verdict
from allocscope.model.text import printable
from allocscope.model.units import count, duration
from allocscope.model.window import AllocationNames, Window

FIRST_CULPRITS = 5
# Longer lines of prose are hard to read.
MAX_WIDTH = 110
_COLOURS = {"critical": layout.RED, "warning": layout.YELLOW, "info": layout.CYAN}


def as_json(window: Window, verdict: Verdict) -> dict[str, object]:
    return {
        "seconds": round(window.seconds, 3),
        "nodes": window.nodes,
        "findings": [
            {
                "kind": kind,
                "severity": finding.severity,
                "summary": finding.summary,
                "evidence": finding.evidence,
                "cause": " ".join(advice.cause for advice in finding.advice),
                "remedy": " ".join(advice.remedy for advice in finding.advice),
                "culprits": [culprit._asdict() for culprit in finding.culprits],
                "suspects": [suspect._asdict() for suspect in finding.suspects],
            }
            for kind, finding in verdict.findings.items()
        ],
        "unknown": [{"kind": kind, "reason": reason} for kind, reason in verdict.unknown.items()],
        "healthy": verdict.healthy,
        "notes": verdict.notes,
    }


def as_lines(window: Window, verdict: Verdict, *, every_culprit: bool) -> Iterator[str]:
    width = max(60, min(layout.terminal_width(), MAX_WIDTH))
    result = count(len(verdict.findings), "finding") if verdict.findings else "no findings"
    if verdict.unknown:
        result += f", {count(len(verdict.unknown), 'check')} unknown"
    for line in wrapped(f"Watched {window.title} for {duration(window.seconds)}: {result}.", width):
        yield styled(line, BOLD)

    for kind, finding in verdict.findings.items():
        yield ""
        yield f"{styled(finding.severity.upper(), _COLOURS[finding.severity])} {styled(kind, BOLD)}"
        yield from _finding(finding, width, None if every_culprit else FIRST_CULPRITS)

    yield ""
    for reason in dict.fromkeys(verdict.unknown.values()):
        kinds = ", ".join(kind for kind, why in verdict.unknown.items() if why == reason)
        yield from _labelled("Unknown", f"{kinds}: {reason}.", width, layout.YELLOW)
    if verdict.healthy:
        yield from _labelled("Healthy", ", ".join(verdict.healthy), width, layout.GREEN)
    for note in verdict.notes:
        yield from _labelled("Note", note, width, DIM)


def _finding(finding: Finding, width: int, limit: int | None) -> Iterator[str]:
    yield from wrapped(finding.summary, width, "  ")
    for line in finding.evidence:
        yield from wrapped(line, width, "  - ")
    yield from _table("CULPRIT", finding.culprits, width, limit)
    yield from _table("SUSPECT", finding.suspects, width, limit)
    if finding.suspects:
        yield from wrapped("Suspects only: the agent's requests do not say whom they are for.", width, "  ")
    for advice in finding.advice:
        yield from _labelled("  Cause", advice.cause, width, BOLD)
        yield from _labelled("  Remedy", advice.remedy, width, BOLD)


def _labelled(label: str, text: str, width: int, style: str) -> list[str]:
    first, *rest = wrapped(text, width, f"{label:<10}")
    return [styled(label, style) + first.removeprefix(label), *rest]


def _table(title: str, culprits: list[Culprit], width: int, limit: int | None) -> Iterator[str]:
    if not culprits:
        return
    shown = culprits if limit is None or len(culprits) <= limit + 1 else culprits[:limit]
    rows = [(title, "PID", "ALLOC", "NAME", "")]
    for culprit in shown:
        name = layout.owner_name(_job(culprit), culprit.task, culprit.process)
        cells = (culprit.role, str(culprit.pid or "-"), culprit.alloc_id[:SHORT_ID] or "-", name or "-")
        rows.append((*cells, culprit.evidence))
    widths = [max(cell_len(printable(row[column])) for row in rows) for column in range(5)]
    widths[3] = max(12, min(widths[3], width - 10 - sum(widths) + widths[3]))
    header, *lines = ("  " + "  ".join(map(fit, row, widths)) for row in rows)
    yield styled(header.rstrip(), DIM)
    yield from lines
    if rest := Counter(_job(culprit) or culprit.role for culprit in culprits[len(shown) :]):
        job, members = rest.most_common(1)[0]
        share = "all" if members == rest.total() else f"{members:,}"
        more = f"and {rest.total():,} more{f', {share} of {job}' * (members > 1)}; --all lists them"
        yield from (styled(line, DIM) for line in wrapped(more, width, "  "))


def _job(culprit: Culprit) -> str:
    return AllocationNames(culprit.namespace, culprit.nomad_job).job_name
