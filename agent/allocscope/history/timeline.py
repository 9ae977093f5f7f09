"""What began and ended when, over a span that one window would average away."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from allocscope.findings.events import AGENT_RESTART, AGENT_STOP, Event, events_in
from allocscope.findings.finding import SEVERITIES, Finding
from allocscope.findings.kinds import KINDS
from allocscope.findings.verdict import WINDOW_SECONDS, Verdict
from allocscope.findings.watch import EVENT_SECONDS, NOTABLE_SHARE
from allocscope.history.archive import GAP_SECONDS, Archive, Gap, NotRecorded, gap_between
from allocscope.history.reading import READING_SECONDS, Reading
from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Metric
from allocscope.model.sample import Labels, Sample, labels_of
from allocscope.model.window import AllocationNames, Window, started_at

Judge = Callable[[Window], Verdict]

# Up to this span every minute is judged anew. Beyond it, the verdicts that the agent recorded are read.
JUDGED_ANEW_SECONDS = 20 * 60
_STEP_SECONDS = 60
# A search for the next finding reads this much at a time.
_SEARCHED_SECONDS = 3 * 3600
# A change in one of these may be an event.
_EVENT_SIGNS = (PREFIX + metrics.CLIENT_INFO.name, f"{PREFIX}node_{metrics.TASK_RESTARTS.name}")


class Blamed(NamedTuple):
    """A leading culprit, as the `finding` metric names it."""

    role: str
    namespace: str
    nomad_job: str
    task_group: str
    process: str

    @classmethod
    def of(cls, labels: Labels) -> "Blamed":
        return cls(*[labels[name] for name in cls._fields])

    @property
    def name(self) -> str:
        return AllocationNames(self.namespace, self.nomad_job).job_name or self.process or self.role


@dataclass
class Episode:
    """From the start of the first window in which a finding held, to the end of the last."""

    kind: str
    severity: str
    cause: str
    start: float
    end: float
    # The end of a window in which it was at its worst.
    worst_at: float
    culprits: list[Blamed]
    # Whether it still held when the span, or the recording, ended.
    lasting: bool = True


@dataclass
class Timeline:
    start: float
    end: float
    # The last reading, for who is who.
    last: Window = field(init=False)
    episodes: list[Episode] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # For how many seconds each kind could not be judged.
    unknown: dict[str, float] = field(default_factory=dict)
    # The seconds for which there is a verdict.
    judged_seconds: float = 0


class _Holding(NamedTuple):
    severity: str
    cause: str
    culprits: list[Blamed]


class _Observation(NamedTuple):
    start: float
    end: float
    holding: Mapping[str, _Holding]
    unknown: Iterable[str]


def timeline(archive: Archive, start: float, end: float, judge: Judge) -> Timeline:
    result = Timeline(start, end)
    judged = partial(_judged, archive, judge)
    is_long = end - start > JUDGED_ANEW_SECONDS
    samples = map(Reading.sample, archive.readings(start, end))
    if not (recorded := list(_scan(samples, result, judged if is_long else None))):
        raise archive.nothing_between(start, end)
    _join(recorded if is_long else judged(start, end), result)
    for episode in result.episodes:
        # The agent goes on serving a single event for some minutes, so that Prometheus sees it.
        if is_long and episode.kind in KINDS and episode.cause in KINDS[episode.kind].events:
            shortest = min(episode.end, episode.start + WINDOW_SECONDS + READING_SECONDS)
            episode.end = max(shortest, episode.end - EVENT_SECONDS + _STEP_SECONDS)
    return result


def next_harm(archive: Archive, moment: float, direction: int, judge: Judge) -> Episode | None:
    """The nearest warning or critical finding that was at its worst after, or before, this moment."""
    edge = moment
    while math.isfinite(edge := archive.next_time(edge, direction)):
        start, end = sorted((edge, edge + direction * _SEARCHED_SECONDS))
        edge += direction * _SEARCHED_SECONDS
        # With a margin, what was going on already is told from what begins.
        margin = 3 * WINDOW_SECONDS
        with contextlib.suppress(NotRecorded):
            episodes = [
                each
                for each in timeline(archive, start - margin, end, judge).episodes
                if each.severity != "info"
                and each.start > start - margin + GAP_SECONDS
                and direction * (each.worst_at - moment) > WINDOW_SECONDS
            ]
            if episodes:
                return min(episodes, key=lambda each: direction * each.worst_at)
    return None


def badness(episode: Episode) -> tuple[int, float]:
    """Sorts the worst first, and then the longest."""
    return SEVERITIES.index(episode.severity), episode.start - episode.end


def gaps_in(archive: Archive, start: float, end: float) -> list[Gap]:
    result = Timeline(start, end)
    list(_scan(map(Reading.sample, archive.readings(start, end)), result))
    return result.gaps


def worst_of_each_kind(archive: Archive, found: Timeline, judge: Judge) -> dict[str, tuple[Window, Finding]]:
    """The full finding for the worst episode of each kind, worst first."""
    verdicts: dict[float, tuple[Window, Verdict]] = {}
    worst: dict[str, Episode] = {}
    for episode in sorted(found.episodes, key=badness):
        worst.setdefault(episode.kind, episode)
    details = {}
    for kind, episode in worst.items():
        # A recorded verdict shows in the reading after the one that it was made from, or in the next.
        ends = (episode.worst_at, episode.start + WINDOW_SECONDS)
        for end in (each + shift * READING_SECONDS for shift in (0, -1, 1) for each in ends):
            try:
                if end not in verdicts:
                    window = archive.window(end - WINDOW_SECONDS, end)
                    verdicts[end] = window, judge(window)
            except NotRecorded:
                continue
            if finding := verdicts[end][1].findings.get(kind):
                details[kind] = verdicts[end][0], finding
                break
    return details


def _scan(
    samples: Iterable[Sample],
    result: Timeline,
    judged: Callable[[float, float], Iterable[_Observation]] | None = None,
) -> Iterator[_Observation]:
    """Notes gaps and events, and gives the recorded verdicts: each change, and one a minute.

    The agent has no verdict on its last seconds before a gap or the end, so those are `judged` now.
    """
    first = last = None
    verdict: object = None
    verdict_at = 0.0
    for earlier, later in pairwise(samples):
        first, last = first or earlier, later
        if gap := gap_between(earlier, later):
            result.gaps.append(gap)
            if judged and gap.cause != "clock-stepped" and earlier.time - started_at(earlier) > _STEP_SECONDS:
                yield from judged(earlier.time, earlier.time)
        if any(earlier.series.get(name) != later.series.get(name) for name in _EVENT_SIGNS):
            result.events += events_in(Window(earlier).extend(later))
        now = [_series(later, metrics.FINDING), _series(later, metrics.FINDING_UNKNOWN)]
        if gap or now != verdict or later.time - verdict_at >= _STEP_SECONDS:
            verdict, verdict_at = now, later.time
            # It was made before this reading was taken, from the window that ended then.
            begin = max(
                result.start,
                first.time,
                earlier.time - WINDOW_SECONDS,
                *(each.end for each in result.gaps[-1:]),
            )
            # A new agent knows nothing at first, and its first verdicts then cover that time.
            is_new = earlier.time - started_at(later) < _STEP_SECONDS or bool(gap)
            unknown = [] if is_new else [labels_of(text)["kind"] for text in now[1]]
            until = later.time if gap else earlier.time
            yield _Observation(min(begin, until), until, _holding(now[0]), unknown)
    if first and last:
        result.last = Window(last)
        if judged:
            yield from judged(last.time, last.time)
        if first.time - result.start > GAP_SECONDS:
            result.gaps.insert(0, Gap(result.start, first.time, "not-recorded"))
        if result.end - last.time > GAP_SECONDS:
            result.gaps.append(Gap(last.time, result.end, "not-recorded"))
    # Step by step, a restart shows first as a stop. The gaps tell of allocscope's own restarts.
    restarted = max((event.time for event in result.events if event.kind == AGENT_RESTART), default=0)
    result.events = [
        event
        for event in result.events
        if event.kind != "allocscope-restart"
        and (event.kind != AGENT_STOP or event.time > restarted + GAP_SECONDS)
    ]


def _series(sample: Sample, metric: Metric) -> Mapping[str, float]:
    return sample.series.get(PREFIX + metric.name, {})


def _holding(series: Iterable[str]) -> dict[str, _Holding]:
    holding: dict[str, _Holding] = {}
    for labels in map(labels_of, series):
        if labels["severity"] in SEVERITIES:
            each = holding.setdefault(labels["kind"], _Holding(labels["severity"], labels["cause"], []))
            each.culprits.extend(filter(any, [Blamed.of(labels)]))
    return holding


def _judged(archive: Archive, judge: Judge, start: float, end: float) -> Iterator[_Observation]:
    seen = None
    # Counted back from the end, so that the last window is whole.
    for steps in reversed(range(max(1, round((end - start) / _STEP_SECONDS)))):
        try:
            window = archive.window(end - steps * _STEP_SECONDS - WINDOW_SECONDS, end - steps * _STEP_SECONDS)
        except NotRecorded:
            continue
        if window.end != seen:
            seen, verdict = window.end, judge(window)
            holding = {
                kind: _Holding(finding.severity, finding.cause, _leaders(finding))
                for kind, finding in verdict.findings.items()
            }
            yield _Observation(window.start, window.end, holding, verdict.unknown)


def _leaders(finding: Finding) -> list[Blamed]:
    leaders = [
        party.members[0]
        for party in finding.culprits[:3]
        if party is finding.culprits[0] or party.share >= NOTABLE_SHARE
    ]
    return [Blamed(*[getattr(each, name) for name in Blamed._fields]) for each in leaders]


def _join(observations: Iterable[_Observation], result: Timeline) -> None:
    """An episode goes on for as long as its kind holds with the culprit that it began with."""
    current: dict[str, Episode] = {}
    reached = 0.0
    for start, end, holding, unknown in observations:
        if start > reached + GAP_SECONDS or end < reached:
            current, reached = {}, start
        new_seconds, reached = end - max(start, reached), end
        result.judged_seconds += new_seconds
        for kind in unknown:
            result.unknown[kind] = result.unknown.get(kind, 0) + new_seconds
        for kind, episode in list(current.items()):
            # One window can hold the end of one culprit and the beginning of the next, so the first decides.
            now = holding[kind].culprits if kind in holding else []
            same = kind in holding and (not episode.culprits or not now or episode.culprits[0] in now)
            if not same:
                current.pop(kind).lasting = kind in unknown
        for kind, (severity, cause, culprits) in holding.items():
            if kind not in current:
                current[kind] = Episode(kind, severity, cause, start, end, end, [])
                result.episodes.append(current[kind])
            episode = current[kind]
            change = SEVERITIES.index(episode.severity) - SEVERITIES.index(severity)
            # The first window has only the beginning of it, so the second shows it better.
            if change > 0 or (change == 0 and episode.end - episode.start < WINDOW_SECONDS + GAP_SECONDS):
                episode.severity, episode.cause, episode.worst_at = severity, cause, end
            episode.end = end
            episode.culprits += [each for each in culprits if each not in episode.culprits]
