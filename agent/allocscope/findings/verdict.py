"""Runs every rule on a window, and says what could not be judged."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from allocscope.findings.events import AGENT_RESTART, Event, events_in
from allocscope.findings.finding import SEVERITIES, Finding, who
from allocscope.findings.kind import WINDOW_SECONDS, Inquiry, Kind, listed
from allocscope.findings.kinds import KINDS, host_saturated
from allocscope.findings.tuning import Tuning
from allocscope.model import metrics
from allocscope.model.units import count, duration
from allocscope.model.window import AllocationNames, Window, values

__all__ = ["WINDOW_SECONDS", "Verdict", "judge"]

RULE_FAILED = "its rule failed on these readings; please report this with 'allocscope snapshot'"


class Verdict(NamedTuple):
    # By kind, worst first. A finding that is part of another comes right after it.
    findings: dict[str, Finding]
    # The kinds that could not be judged, each with the reason.
    unknown: dict[str, str]
    healthy: list[str]
    notes: list[str]
    events: list[Event]

    @property
    def harmful(self) -> bool:
        return any(finding.severity != "info" for finding in self.findings.values())

    @property
    def headline(self) -> str:
        """What is wrong and who does it. A restart of Nomad comes first, since it explains so much."""
        restarts = [event.text for event in self.events if event.kind == AGENT_RESTART]
        if self.harmful:
            answer = next(iter(self.findings.values())).headline
        elif saturated := self.findings.get(host_saturated.KIND.name):
            answer = saturated.headline
        elif self.unknown:
            answer = f"No harm was found, but {count(len(self.unknown), 'kind')} could not be judged."
        else:
            answer = "No harm was found."
        return " ".join([*restarts[-1:], answer])


def judge(window: Window, limits: Mapping[tuple[str, str], float] | None = None) -> Verdict:
    """`limits`, by kind and name, override those that the agent was given."""
    if window.seconds <= 0:
        return Verdict({}, dict.fromkeys(KINDS, "there is only one reading so far"), [], [], [])
    tuning = Tuning.of(window)
    tuning = tuning._replace(limits={**tuning.limits, **(limits or {})})
    found, unknown, healthy = {}, {}, []
    for name, kind in KINDS.items():
        if tuning.is_off(kind):
            continue
        try:
            # What a probe counted before it went down still happened, so its rule runs all the same.
            finding = _apply(kind, tuning.inquiry(window, kind))
        except (ArithmeticError, LookupError, ValueError):
            unknown[name] = RULE_FAILED
            continue
        if finding:
            found[name] = replace(finding, each_job=kind.each_job)
        elif reason := _why_unknown(kind, window):
            unknown[name] = reason
        else:
            healthy.append(name)
    if host_saturated.is_explained(found):
        del found[host_saturated.KIND.name]
    notes = list(_notes(window, tuning, [*found], healthy))
    return Verdict(_as_stories(found), unknown, healthy, notes, events_in(window))


def _apply(kind: Kind, inquiry: Inquiry) -> Finding | None:
    finding = kind.rule(inquiry)
    if not finding or kind.each_job:
        return finding
    # Beside a far larger one, a bystander's part in the load is no blame.
    finding.culprits = [
        party._replace(
            members=[each for each in party.members if each.own_share >= party.members[0].own_share / 100]
        )
        for party in finding.culprits
        if party.share >= finding.culprits[0].share / 100
    ]
    finding.suspects = [party for party in finding.suspects if party.share >= finding.suspects[0].share / 100]
    if not inquiry.silenced:
        return finding
    # A load on the whole node is still a finding if it would be one without the silenced jobs.
    culprits = [party for party in finding.culprits if party.job not in inquiry.silenced]
    suspects = [party for party in finding.suspects if party.job not in inquiry.silenced]
    excused = sum(party.share for party in finding.culprits if party not in culprits)
    unassigned = sum(party.share for party in culprits if party.name == "agent")
    excused += unassigned * sum(party.share for party in finding.suspects if party not in suspects)
    if excused and (excused > 0.99 or finding.excess * (1 - excused) < 1):
        return None
    headline = finding.headline
    for before, after in ((finding.culprits, culprits), (finding.suspects, suspects)):
        if before and (start := headline.lower().find(who(before).lower())) >= 0:
            headline = headline[:start] + who(after, "another job") + headline[start + len(who(before)) :]
    return replace(finding, headline=headline, culprits=culprits, suspects=suspects)


def _why_unknown(kind: Kind, window: Window) -> str | None:
    return next(filter(None, map(window.unknown, kind.needs)), None) or kind.blind(window)


def _as_stories(found: dict[str, Finding]) -> dict[str, Finding]:
    def blamed(finding: Finding) -> list[str]:
        return [party.name for party in (*finding.culprits, *finding.suspects) if party.name != "agent"]

    def explains(name: str, finding: Finding) -> bool:
        # Harm must not be tucked away under something that pages nobody.
        if found[name].severity == "info" != finding.severity:
            return False
        is_nomads_cpu = (name, found[name].cause, finding.cause) == ("nomad-overhead", "cpu", "nomad")
        return is_nomads_cpu or bool({*blamed(finding)[:1]} & {*blamed(found[name])})

    def first_cause(name: str) -> str:
        causes = (each for each in KINDS[name].follows if each in found and explains(each, found[name]))
        return next(map(first_cause, causes), name)

    def badness(name: str) -> tuple[int, float]:
        return SEVERITIES.index(found[name].severity), -found[name].excess

    stories: dict[str, list[str]] = {}
    for name in sorted(found, key=badness):
        root = first_cause(name)
        story = stories.setdefault(root, [root])
        if root != name:
            found[name].part_of = root
            story.append(name)
    return {name: found[name] for story in stories.values() for name in story}


def _notes(window: Window, tuning: Tuning, found: Sequence[str], healthy: Sequence[str]) -> Iterator[str]:
    if window.seconds < 60:
        yield f"A window of {duration(window.seconds)} can miss the snapshot that Nomad saves every 60 s."
    if dropped := window.increase(metrics.DROPPED).without(table="hook_runs").by("table"):
        yield f"The agent dropped counts ({', '.join(sorted(dropped))}), so culprits may be missing."
    # A counter does not say when it rose, so what came before the window is no finding.
    if kills := values(window.first, metrics.OOM_KILLS, node=True).total():
        owners = values(window.first, metrics.OOM_KILLS).by_owner()
        names = {window.allocation(each.alloc_id).job_name or each.process or each.role for each in owners}
        named = f" ({listed(sorted(names))})" if names else ""
        yield f"Before this window, the agent counted {count(kills, 'OOM kill')}{named}."
    if recent := sorted(window.now(metrics.FINDING).where(kind=healthy).without(severity="info").by("kind")):
        yield f"The agent found {listed(recent)} shortly before this window; '--since 15m' shows that."
    for name in (*found, *healthy):
        for metric in KINDS[name].wants:
            if reason := window.unknown(metric):
                yield f"{name} was judged without {metric.name}: {reason}."
    if tuning.limits:
        changed = [f"{kind}.{name}={value:.12g}" for (kind, name), value in sorted(tuning.limits.items())]
        yield f"Changed limits: {', '.join(changed)}."
    if tuning.silences:
        silenced = [
            f"{kind} for {AllocationNames(namespace, job).job_name}" if job else kind
            for kind, namespace, job in sorted(tuning.silences)
        ]
        yield f"Silenced: {', '.join(silenced)}."
