"""`diagnose --prometheus`: the agents' own verdicts, with each finding shown once."""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from allocscope.commands import layout, past
from allocscope.commands.diagnosis import COLOURS, labelled, prose_width
from allocscope.commands.fleet import presence
from allocscope.commands.fleet.nodes import NodeKey, Nodes, ScrapedNode, listed
from allocscope.commands.fleet.store import FleetStore
from allocscope.commands.layout import BOLD, DIM, styled, wrapped
from allocscope.findings.finding import SEVERITIES
from allocscope.findings.kinds import KINDS
from allocscope.history.timeline import Blamed
from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Metric
from allocscope.model.moments import clock_time, rfc3339
from allocscope.model.text import printable
from allocscope.model.units import count

FIRST_FEW = 5
# An agent that has just started knows nothing for a moment, and its first verdict then covers that time.
_BRIEFLY_UNKNOWN_SECONDS = 90
_NO_VERDICT = "Prometheus drops allocscope_finding or allocscope_finding_unknown, or the agent is too old"


@dataclass
class Spread:
    """One kind of finding with one cause, wherever it holds."""

    kind: str
    cause: str
    severity: str = SEVERITIES[-1]
    nodes: dict[NodeKey, ScrapedNode] = field(default_factory=dict)
    culprits: defaultdict[Blamed, set[NodeKey]] = field(default_factory=lambda: defaultdict(set))

    @property
    def title(self) -> str:
        return KINDS[self.kind].title if self.kind in KINDS else self.kind

    @property
    def explanation(self) -> str:
        return KINDS[self.kind].causes.get(self.cause, self.cause) if self.kind in KINDS else self.cause

    def ranked_culprits(self) -> list[tuple[Blamed, int]]:
        return sorted(((each, len(on)) for each, on in self.culprits.items()), key=lambda x: (-x[1], x[0]))


class FleetVerdict(NamedTuple):
    start: float
    end: float
    nodes: Nodes
    # Worst first, and then the most widespread.
    findings: list[Spread]
    # By kind. The empty kind stands for every one.
    unknown: dict[str, list[ScrapedNode]]
    notes: list[str]

    @property
    def harmful(self) -> bool:
        return any(each.severity != "info" for each in self.findings)


def main(args: argparse.Namespace) -> int:
    past.refuse_two_sources(args)
    verdict = _gather(FleetStore(args), *past.span(args, time.time(), 0), args.node)
    if args.json:
        layout.print_json(_as_json(verdict))
    else:
        layout.print_lines(_as_lines(verdict, None if args.all else FIRST_FEW))
    return int(verdict.harmful)


def _gather(store: FleetStore, start: float, end: float, wanted: str | None) -> FleetVerdict:
    nodes = Nodes(store, start, end, wanted)
    held, unjudged = (nodes.select(PREFIX + each.name) for each in (metrics.FINDING, metrics.FINDING_UNKNOWN))
    if seconds := round(end - start):

        def scrapes(metric: Metric) -> str:
            return nodes.select(PREFIX + metric.name, lambda each: f"count_over_time({each}[{seconds}s])")

        # What holds at the end counts, however short the span.
        held += f" or {scrapes(metrics.FINDING)}"
        identity = ",".join(nodes.identity)
        share = f"{scrapes(metrics.FINDING_UNKNOWN)} / on ({identity}) group_left () sum by ({identity})"
        unjudged += f" or {share} {scrapes(metrics.BUILD_INFO)} > {_BRIEFLY_UNKNOWN_SECONDS / seconds}"
    lacking = presence.lacking_query(nodes, (metrics.FINDING, metrics.FINDING_UNKNOWN), "node")
    answers = store.ask({"held": held, "unjudged": unjudged, "lacking": lacking}, end)
    spreads: dict[tuple[str, str], Spread] = {}
    for series in (each.metric for each in answers["held"]):
        if node := nodes.of(series):
            labels = {name: node.label(series, name) for name in metrics.FINDING.labels}
            key = labels["kind"], labels["cause"]
            spread = spreads.get(key) or spreads.setdefault(key, Spread(*key))
            spread.severity = next(
                each for each in SEVERITIES if each in (spread.severity, labels["severity"])
            )
            spread.nodes[nodes.key(series)] = node
            if any(blamed := Blamed.of(labels)):
                spread.culprits[blamed].add(nodes.key(series))
    unknown = defaultdict(list)
    unheard = presence.lacking_by_node(nodes, answers["lacking"])
    if without_verdict := [node for node in nodes.reporting if nodes.key(node.target) in unheard]:
        unknown[""] = without_verdict
    for series in (each.metric for each in answers["unjudged"]):
        if (node := nodes.of(series)) and not node.silence:
            unknown[node.label(series, "kind")].append(node)
    findings = sorted(
        spreads.values(), key=lambda each: (SEVERITIES.index(each.severity), -len(each.nodes), each.kind)
    )
    return FleetVerdict(start, end, nodes, findings, dict(sorted(unknown.items())), store.take_warnings())


def _as_json(verdict: FleetVerdict) -> dict[str, object]:
    return {
        "headline": _headline(verdict),
        "start": rfc3339(verdict.start),
        "end": rfc3339(verdict.end),
        "nodes": [node.as_json() for node in verdict.nodes.reporting],
        "findings": [
            {
                "kind": each.kind,
                "severity": each.severity,
                "cause": each.explanation,
                "cause_label": each.cause,
                "summary": each.title,
                "culprits": [{**blamed._asdict(), "nodes": on} for blamed, on in each.ranked_culprits()],
                "nodes": sorted(node.name for node in each.nodes.values()),
            }
            for each in verdict.findings
        ],
        "silent": [node.as_json() | {"reason": node.silence} for node in verdict.nodes.silent],
        "unknown": [
            {"kind": kind, "nodes": sorted(node.name for node in nodes)}
            for kind, nodes in verdict.unknown.items()
        ],
        "notes": verdict.notes,
    }


def _as_lines(verdict: FleetVerdict, most: int | None) -> Iterator[str]:
    width, nodes = prose_width(), verdict.nodes

    def names(some: list[ScrapedNode]) -> str:
        return listed(sorted(node.name for node in some), most)

    yield from (styled(line, BOLD) for line in wrapped(_headline(verdict), width))
    when = f"at {clock_time(verdict.end)}"
    if verdict.start < verdict.end:
        when = f"from {clock_time(verdict.start)} to {clock_time(verdict.end, beside=verdict.start)}"
    yield f"The verdicts of {count(len(nodes.reporting), 'node')}, {when}."
    for each in verdict.findings:
        severity = styled(each.severity.upper(), COLOURS[each.severity])
        yield from (
            "",
            f"{severity} {styled(printable(each.kind), BOLD)} on {count(len(each.nodes), 'node')}",
        )
        yield from labelled("  Cause", each.explanation, width, BOLD)
        if culprits := [f"{_described(one)} on {count(on, 'node')}" for one, on in each.ranked_culprits()]:
            yield from labelled("  Who", listed(culprits, most), width, BOLD)
        yield from labelled("  Nodes", names([*each.nodes.values()]), width, BOLD)
    yield ""
    for reason in sorted({node.silence for node in nodes.silent}):
        silent = [node for node in nodes.silent if node.silence == reason]
        yield from labelled("Silent", f"{names(silent)}: {reason}.", width, layout.YELLOW)
    kinds_by_nodes = defaultdict(list)
    for kind, unknown in verdict.unknown.items():
        if kind:
            kinds_by_nodes[names(unknown)].append(kind)
        else:
            yield from labelled("Unknown", f"{names(unknown)}: {_NO_VERDICT}.", width, layout.YELLOW)
    for where, kinds in kinds_by_nodes.items():
        yield from labelled("Unknown", f"{', '.join(kinds)} on {where}.", width, layout.YELLOW)
    hint = "For allocations, PIDs and remedies, run 'allocscope diagnose' on a node, with the same times."
    for note in [*verdict.notes, *([hint] if verdict.findings else [])]:
        yield from labelled("Note", note, width, DIM)


def _headline(verdict: FleetVerdict) -> str:
    answer = "No harm was found."
    if verdict.harmful:
        worst = verdict.findings[0]
        leader = "".join(f", led by {_described(each)}" for each, _ in worst.ranked_culprits()[:1])
        answer = f"{worst.title.rstrip('.')} on {count(len(worst.nodes), 'node')}{leader}."
    elif len(verdict.nodes.reporting) == len(verdict.unknown.get("", ())):
        answer = "Nothing is known."
    elif unknown := {id(node) for nodes in verdict.unknown.values() for node in nodes}:
        answer = f"No harm was found, but {count(len(unknown), 'node')} could not judge everything."
    silent = len(verdict.nodes.silent)
    return answer + (f" {count(silent, 'node is', 'nodes are')} silent." if silent else "")


def _described(blamed: Blamed) -> str:
    return f"{blamed.name}/{blamed.task_group} ({blamed.role})" if blamed.task_group else blamed.name
