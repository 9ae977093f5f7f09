"""`diagnose` on the past: one window, or over a long span a timeline with the worst of each kind in full."""

import argparse
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec

from allocscope.commands import diagnosis, layout, past
from allocscope.commands.diagnosis import COLOURS, labelled, prose_width
from allocscope.commands.fleet.nodes import listed
from allocscope.commands.layout import BOLD, DIM, styled, wrapped
from allocscope.findings.finding import SEVERITIES, Finding
from allocscope.findings.kinds import KINDS
from allocscope.findings.tuning import Tuning
from allocscope.findings.verdict import WINDOW_SECONDS, Verdict
from allocscope.history import timeline
from allocscope.history.archive import Gap
from allocscope.history.snapshot import About
from allocscope.history.timeline import Episode, Judge, Timeline
from allocscope.model.moments import clock_time, rfc3339
from allocscope.model.units import count, duration
from allocscope.model.window import Window

# A longer span would average a short storm away.
LONGEST_WINDOW_SECONDS = 2 * WINDOW_SECONDS
FIRST_EPISODES = 30
_GAP_TEXTS = {
    "not-running": "allocscope was not running",
    "not-recorded": "nothing was recorded",
    "clock-stepped": "the clock was set, and nothing is missing",
}

Details = Mapping[str, tuple[Window, Finding]]


def main(args: argparse.Namespace, judge: Judge) -> int:
    chosen = past.open_past(args, WINDOW_SECONDS)
    archive, start, end, about = chosen
    notes = list(_snapshot_notes(about, archive.span()[0])) if about else []
    notes += [f"Of {archive.name}: {archive.problem}."] * bool(archive.problem)
    if end - start <= LONGEST_WINDOW_SECONDS:
        window = chosen.window()
        verdict, gaps = judge(window), timeline.gaps_in(archive, start, end)
        verdict.notes.extend([*map(_gap_sentence, gaps), *notes])
        document = diagnosis.as_json(window, verdict) | {"gaps": list(map(_gap_json, gaps))}
        lines = diagnosis.as_lines(window, verdict, every_culprit=args.all)
        harmful = verdict.harmful
    else:
        found = timeline.timeline(archive, start, end, judge)
        details = timeline.worst_of_each_kind(archive, found, judge)
        verdict = _summed_up(found, details, notes)
        document = _as_json(found, details, verdict)
        lines = _as_lines(found, details, verdict, args.all)
        harmful = bool(_harmful(found))
    if args.json:
        layout.print_json(document | ({"snapshot": msgspec.to_builtins(about)} if about else {}))
    else:
        layout.print_lines(lines)
    return int(harmful)


def _harmful(found: Timeline) -> list[Episode]:
    return [episode for episode in found.episodes if episode.severity != "info"]


def _summed_up(found: Timeline, details: Details, notes: list[str]) -> Verdict:
    seen = {episode.kind for episode in found.episodes}
    unknown = {
        kind: f"not judged for {duration(seconds)} of this span"
        for kind, seconds in sorted(found.unknown.items())
    }
    is_off = Tuning.of(found.last).is_off
    healthy = [name for name, kind in KINDS.items() if not (name in seen or name in unknown or is_off(kind))]
    findings = {kind: replace(finding, part_of=None) for kind, (_, finding) in details.items()}
    return Verdict(findings, unknown, healthy, notes, found.events)


def _headline(found: Timeline, details: Details, verdict: Verdict) -> str:
    if harmful := _harmful(found):
        worst = min(harmful, key=timeline.badness)
        what = details[worst.kind][1].headline if worst.kind in details else f"{_described(worst)}."
        return f"From {clock_time(worst.start, beside=found.end)} {_until(worst, found)}: {what}"
    doubts = [f"{count(len(verdict.unknown), 'kind')} could not always be judged"] * bool(verdict.unknown)
    if missing := sum(max(0, gap.end - gap.start) for gap in found.gaps if gap.cause != "clock-stepped"):
        doubts.append(f"nothing is known of {duration(missing)}")
    return f"No harm was found{', but ' * bool(doubts)}{' and '.join(doubts)}."


def _until(episode: Episode, found: Timeline) -> str:
    return f"to {'at least ' * episode.lasting}{clock_time(episode.end, beside=found.end)}"


def _as_json(found: Timeline, details: Details, verdict: Verdict) -> dict[str, object]:
    return diagnosis.as_json(found.last, verdict) | {
        "headline": _headline(found, details, verdict),
        "start": rfc3339(found.start),
        "end": rfc3339(found.end),
        "seconds": round(found.judged_seconds, 3),
        "timeline": [
            {
                "kind": each.kind,
                "severity": each.severity,
                "cause_label": each.cause,
                "start": rfc3339(each.start),
                "end": rfc3339(each.end),
                "lasting": each.lasting,
                "worst_at": rfc3339(each.worst_at),
                "culprits": [culprit._asdict() for culprit in each.culprits],
            }
            for each in found.episodes
        ],
        "gaps": list(map(_gap_json, found.gaps)),
    }


def _as_lines(found: Timeline, details: Details, verdict: Verdict, everything: bool) -> Iterator[str]:
    width = prose_width()
    yield from (styled(line, BOLD) for line in wrapped(_headline(found, details, verdict), width))
    span = f"{clock_time(found.start)} to {clock_time(found.end, beside=found.start)}"
    yield from wrapped(f"{found.last.title}, {span}: {count(len(found.episodes), 'episode')}.", width)
    shown = sorted(found.episodes, key=timeline.badness)[: None if everything else FIRST_EPISODES]
    entries = [
        *((each.start, each.end, "+" * each.lasting, each.severity, _described(each)) for each in shown),
        *((gap.start, gap.end, "", "gap", _GAP_TEXTS[gap.cause]) for gap in found.gaps),
        *((event.time, event.time, "", "event", event.text) for event in found.events),
    ]
    day = None
    for start, end, lasting, label, text in sorted(entries):
        if day != (day := clock_time(start)[:10]):
            yield from ("", styled(day, BOLD))
        ended = f"to {clock_time(end)[11:16]}{lasting}" if end != start else ""
        length = duration(abs(end - start)) if ended else ""
        lead = f"  {clock_time(start)[11:16]} {ended:<9} {length:>7}  "
        first, *rest = wrapped(text, width, f"{lead}{label.upper():<9}")
        yield first.replace(label.upper(), styled(label.upper(), COLOURS.get(label, DIM)), 1)
        yield from rest
    if hidden := len(found.episodes) - len(shown):
        yield styled(f"  and {hidden:,} milder or shorter episodes; --all lists them", DIM)
    for kind, (window, finding) in details.items():
        if finding.severity != SEVERITIES[-1] or everything:
            title = f"{styled(finding.severity.upper(), COLOURS[finding.severity])} {styled(kind, BOLD)}"
            yield from ("", f"{title}, as it was at {clock_time(window.end, beside=found.end)}")
            yield from diagnosis.finding_lines(finding, width, everything)
    yield ""
    yield from diagnosis.closing_lines(verdict, width, everything)
    if found.episodes:
        hint = "To see one of these in full, give diagnose or top --at TIME, without --since."
        hint = "A + marks what had not ended. " * any(each.lasting for each in shown) + hint
        yield from labelled("Note", hint, width, DIM)


def _described(episode: Episode) -> str:
    names = listed(list(dict.fromkeys(each.name for each in episode.culprits)), 3)
    return f"{episode.kind}: {names}" if names else episode.kind


def _gap_sentence(gap: Gap) -> str:
    return (
        f"From {clock_time(gap.start)} to {clock_time(gap.end, beside=gap.start)}, {_GAP_TEXTS[gap.cause]}."
    )


def _gap_json(gap: Gap) -> dict[str, object]:
    return {"start": rfc3339(gap.start), "end": rfc3339(gap.end), "cause": gap.cause}


def _snapshot_notes(about: About, first: float) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in about.versions.items() if version)
    kind = "anonymized snapshot" if about.anonymized else "snapshot"
    yield f"This {kind} goes back to {clock_time(first)}. Versions: {versions}."
    for line in about.check:
        if line.status in ("warning", "failed"):
            yield f"Its check of {line.name} says {line.status}{': ' * bool(line.detail)}{line.detail}."
