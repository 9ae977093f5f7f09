"""A verdict as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich.cells import cell_len

from allocscope.commands import layout
from allocscope.commands.layout import BOLD, DIM, SHORT_ID, fit, styled, wrapped
from allocscope.findings.finding import Culprit, Finding, Party
from allocscope.findings.verdict import Verdict
from allocscope.model import metrics
from allocscope.model.moments import clock_time, rfc3339
from allocscope.model.text import printable
from allocscope.model.units import count, duration
from allocscope.model.window import Window

FIRST_PARTIES = 5
FIRST_PIDS = 4
# Longer lines of prose are hard to read.
MAX_WIDTH = 110
COLOURS = {"critical": layout.RED, "warning": layout.YELLOW, "info": layout.CYAN}


def as_json(window: Window, verdict: Verdict) -> dict[str, object]:
    return {
        "headline": verdict.headline,
        "start": rfc3339(window.start),
        "end": rfc3339(window.end),
        "seconds": round(window.seconds, 3),
        "allocscope_version": next(iter(window.now(metrics.BUILD_INFO).by("version")), None),
        "kernel_version": next(iter(window.now(metrics.KERNEL_INFO).by("release")), None),
        "nodes": window.nodes,
        "events": [event._asdict() | {"time": rfc3339(event.time)} for event in verdict.events],
        "findings": [
            {
                "kind": kind,
                "severity": finding.severity,
                "headline": finding.headline,
                "summary": finding.summary,
                "evidence": list(finding.evidence),
                "cause": " ".join(advice.cause for advice in finding.advice),
                "cause_label": finding.cause,
                "remedy": " ".join(advice.remedy for advice in finding.advice),
                "seconds_left": None if finding.seconds_left is None else round(finding.seconds_left),
                "part_of": finding.part_of,
                "culprits": _owners(finding.culprits),
                "suspects": _owners(finding.suspects),
                "victims": _owners(finding.victims),
            }
            for kind, finding in verdict.findings.items()
        ],
        "unknown": [{"kind": kind, "reason": reason} for kind, reason in verdict.unknown.items()],
        "healthy": verdict.healthy,
        "notes": verdict.notes,
    }


def _owners(parties: Sequence[Party]) -> list[dict[str, object]]:
    return [
        member._asdict() | {"share": round(party.share, 4), "own_share": round(member.own_share, 4)}
        for party in parties
        for member in party.members
    ]


def prose_width() -> int:
    return max(60, min(layout.terminal_width(), MAX_WIDTH))


def as_lines(window: Window, verdict: Verdict, *, every_culprit: bool) -> Iterator[str]:
    width = prose_width()
    yield from (styled(line, BOLD) for line in wrapped(verdict.headline, width))
    result = count(len(verdict.findings), "finding") if verdict.findings else "no findings"
    if verdict.unknown:
        result += f", {len(verdict.unknown)} unknown"
    end = clock_time(window.end)
    yield from wrapped(f"{window.title}, {duration(window.seconds)} up to {end}: {result}.", width)
    for event in verdict.events:
        yield from labelled(clock_time(event.time, beside=event.time), event.text, width, DIM)

    for kind, finding in verdict.findings.items():
        severity = styled(finding.severity.upper(), COLOURS[finding.severity])
        if finding.part_of:
            yield from _consequence(f"{severity} {styled(kind, BOLD)}", finding, width, every_culprit)
        else:
            yield from ("", f"{severity} {styled(kind, BOLD)}")
            said = verdict.headline.endswith(finding.headline)
            yield from finding_lines(replace(finding, headline="") if said else finding, width, every_culprit)

    yield ""
    yield from closing_lines(verdict, width, every_culprit)


def closing_lines(verdict: Verdict, width: int, every_culprit: bool) -> Iterator[str]:
    for reason in dict.fromkeys(verdict.unknown.values()):
        kinds = ", ".join(kind for kind, why in verdict.unknown.items() if why == reason)
        yield from labelled("Unknown", f"{kinds}: {reason}.", width, layout.YELLOW)
    if verdict.healthy:
        some = verdict.findings and not every_culprit
        healthy = count(len(verdict.healthy), "other kind") if some else ", ".join(verdict.healthy)
        yield from labelled("Healthy", healthy, width, layout.GREEN)
    for note in verdict.notes:
        yield from labelled("Note", note, width, DIM)


def finding_lines(finding: Finding, width: int, every_culprit: bool) -> Iterator[str]:
    yield from wrapped(f"{finding.headline} {finding.summary}".lstrip(), width, "  ")
    for line in finding.evidence:
        yield from wrapped(line, width, "  - ")
    groups = {"CULPRIT": finding.culprits, "SUSPECT": finding.suspects, "VICTIM": finding.victims}
    # Where each job has a trouble of its own, there is no whole to have a share of.
    yield from _table(groups, width, every_culprit, shares=not finding.each_job)
    for advice in finding.advice:
        yield from labelled("  Cause", advice.cause, width, BOLD)
        yield from labelled("  Remedy", advice.remedy, width, BOLD)


def _consequence(title: str, finding: Finding, width: int, every_culprit: bool) -> Iterator[str]:
    """What follows from the finding above it goes with that one's remedy, unless others take part in it."""
    yield f"  With it: {title}"
    blamed = [party for party in (*finding.culprits, *finding.suspects) if party.name != "agent"]
    if every_culprit or finding.victims or not blamed or blamed[0].share < 0.5:
        yield from (f"  {line}" for line in finding_lines(finding, width - 2, every_culprit))
    else:
        yield from wrapped(finding.summary, width, "    ")


def labelled(label: str, text: str, width: int, style: str) -> list[str]:
    first, *rest = wrapped(text, width, f"{label:<10}")
    return [styled(label, style) + first.removeprefix(label), *rest]


def _table(
    groups: dict[str, Sequence[Party]], width: int, every_culprit: bool, *, shares: bool
) -> Iterator[str]:
    """A row for each job. Under it stand its PIDs, or with `every_culprit` a row for each of its owners."""
    # A row is its cells, with a style, or a line of prose.
    rows: list[tuple[tuple[str, ...], str] | str] = []
    for title, parties in groups.items():
        shown = parties if every_culprit or len(parties) <= FIRST_PARTIES + 1 else parties[:FIRST_PARTIES]
        rows += [((title, "SHARE", "ROLE", "ALLOC", "PID", ""), DIM)] * bool(shown)
        for party in shown:
            rows.append((_party_cells(party), ""))
            if len(party.members) > 1 and every_culprit:
                rows += [(_cells(f" {member.task or '-'}", member), "") for member in party.members]
            elif len(party.members) > 1 and (pids := _pids(party)):
                rows.append(pids)
        if rest := parties[len(shown) :]:
            share = f" with {sum(each.share for each in rest):.0%}" * shares
            rows.append(f"and {len(rest):,} more{share}; --all lists them")
    table = [row[0] for row in rows if not isinstance(row, str)]
    widths = [max((cell_len(printable(cells[column])) for cells in table), default=0) for column in range(6)]
    widths[1] *= shares
    widths[0] = min(widths[0], max(16, width - 12 - sum(widths[1:])))
    room = width - 12 - sum(widths[:5])
    for row in rows:
        if isinstance(row, str):
            yield from (styled(line, DIM) for line in wrapped(row, width, "    "))
            continue
        (*cells, evidence), style = row
        line = "  " + "  ".join(fit(cell, room) for cell, room in zip(cells, widths, strict=False) if room)
        if style:
            yield styled(line.rstrip(), style)
        elif len(evidence) <= room:
            yield f"{line}  {evidence}"
        else:
            yield from (line, *wrapped(evidence, width, "    "))


def _cells(name: str, member: Culprit) -> tuple[str, ...]:
    allocation, pid = member.alloc_id[:SHORT_ID] or "-", str(member.pid or "-")
    return name, f"{member.own_share:.0%}", member.role, allocation, pid, member.evidence


def _party_cells(party: Party) -> tuple[str, ...]:
    first, members = party.members[0], party.members
    task = first.task if all(member.task == first.task for member in members) else ""
    name = layout.owner_name(party.name, task, "")
    _, _, role, allocation, pid, _ = _cells(name, first)
    role += "+" * any(member.role != role for member in members)
    if (allocations := len({member.alloc_id for member in members} - {""})) > 1:
        allocation = f"({allocations:,})"
    if len({member.pid for member in members}) > 1:
        pid = "-"
    return name, f"{party.share:.0%}", role, allocation, pid, party.evidence


def _pids(party: Party) -> str:
    several = len({member.alloc_id for member in party.members}) > 1
    live = {
        member.pid: member.alloc_id[:SHORT_ID] if several else f"{member.task} {member.role}".strip()
        for member in party.members
        if member.pid
    }
    if len(live) > 1:
        listed = [f"{pid} ({whose})" for pid, whose in live.items()]
    else:
        listed = list(
            dict.fromkeys(member.alloc_id[:SHORT_ID] for member in party.members if member.alloc_id)
        )
    more = f" and {len(listed) - FIRST_PIDS:,} more; see --all" * (len(listed) > FIRST_PIDS)
    label = "PIDs" if len(live) > 1 else "Allocations"
    return f"{label} {', '.join(listed[:FIRST_PIDS])}{more}" if len(listed) > 1 else ""
