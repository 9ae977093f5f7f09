"""The rules inside the agent: when they run, and which series their verdicts become."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from allocscope.findings.finding import Finding
from allocscope.findings.kind import MOST_JOBS, Kind
from allocscope.findings.kinds import KINDS
from allocscope.findings.tuning import Tuning
from allocscope.findings.verdict import WINDOW_SECONDS, Verdict, judge
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.sample import forget_labels
from allocscope.model.window import Window, values

INTERVAL_SECONDS = 60
# A new agent judges sooner, so that it is not unknown for a whole minute.
FIRST_INTERVAL_SECONDS = 10
# Longer than any usual scrape interval, so that Prometheus sees every event.
EVENT_SECONDS = 300
# Of a load on the whole node, the first culprit gets one, and those with this share.
NOTABLE_SHARE = 0.2

# A new agent's heap is smaller than it will ever be again.
_SETTLING_SECONDS = 120
_FLOOR_SECONDS = 1800
_GROWTH_SECONDS = 6 * 3600

Rows = dict[tuple[str, ...], int]


class Watch:
    """Times are on a steady clock."""

    def __init__(self, tuning: Tuning, kernel: str, now: float) -> None:
        self._tuning, self._kernel, self._started = tuning, kernel, now
        self._judged_until = now
        self.due = now + FIRST_INTERVAL_SECONDS
        self._unknown = list(KINDS)
        self._lasting: list[tuple[str, ...]] = []
        self._events: dict[tuple[str, ...], float] = {}
        self._memory = _MemoryFloors()

    def judge(self, recent: Callable[[float], Window | None], now: float) -> Verdict | None:
        """`recent` gives the last so many seconds. If judging raises, every kind is unknown.

        The verdict is not kept: its parts lie all over the memory that judging took, and would pin megabytes.
        """
        self.due = now + max(FIRST_INTERVAL_SECONDS, min(now - self._started, INTERVAL_SECONDS))
        self._lasting = []
        self._events = {labels: until for labels, until in self._events.items() if until > now}
        verdict = None
        try:
            # No moment may fall between two windows, or an event would be missed.
            if window := recent(max(WINDOW_SECONDS, now - self._judged_until)):
                self._judged_until = window.last.steady_time
                self._memory.note(window, now)
                verdict = judge(window)
        finally:
            self._unknown = list(verdict.unknown if verdict else KINDS)
            forget_labels()
        for name, finding in verdict.findings.items() if verdict else ():
            for labels in _series(KINDS[name], finding):
                if finding.cause in KINDS[name].events:
                    self._events[labels] = now + EVENT_SECONDS
                else:
                    self._lasting.append(labels)
        return verdict

    def rows(self) -> Mapping[Metric, Rows]:
        unknown = self._unknown
        floors, age = self._memory.compared()
        limits = self._tuning.limits
        return {
            metrics.FINDING: dict.fromkeys([*self._lasting, *self._events], 1),
            metrics.FINDING_UNKNOWN: {(name,): 1 for name in unknown if not self._tuning.is_off(KINDS[name])},
            metrics.FINDING_LIMIT_INFO: {(*names, f"{value:.12g}"): 1 for names, value in limits.items()},
            metrics.FINDING_SILENCE_INFO: dict.fromkeys(sorted(self._tuning.silences), 1),
            metrics.AGENT_MEMORY_FLOOR: floors,
            metrics.AGENT_MEMORY_FLOOR_AGE: {(): round(age * 1e9)} if floors else {},
            metrics.KERNEL_INFO: {(self._kernel,): 1},
        }


def _series(kind: Kind, finding: Finding) -> Iterator[tuple[str, ...]]:
    if not finding.culprits:
        yield (kind.name, finding.cause, finding.severity, "", "", "", "", "")
    for rank, party in enumerate(finding.culprits[:MOST_JOBS]):
        if kind.each_job or rank == 0 or party.share >= NOTABLE_SHARE:
            leader = party.members[0].owner
            severity = "info" if leader in finding.harmless else finding.severity
            head = kind.name, finding.causes.get(leader, finding.cause), severity
            members = party.members if kind.each_job else party.members[:1]
            places = (
                (each.role, each.namespace, each.nomad_job, each.task_group, each.process) for each in members
            )
            yield from ((*head, *place) for place in list(dict.fromkeys(places))[:3])


class _Low(NamedTuple):
    time: float
    memory: float
    allocations: float


class _MemoryFloors:
    """The Nomad agent's lowest memory in each window, for longer than a window can look back."""

    def __init__(self) -> None:
        self._lows: deque[_Low] = deque()
        self._pids: list[str] | None = None
        self._settled_at = 0.0

    def note(self, window: Window, now: float) -> None:
        lows, pids = self._lows, sorted(window.now(metrics.CLIENT_INFO).by("pid"))
        if pids != self._pids:
            self._pids, self._settled_at = pids, now + _SETTLING_SECONDS
            lows.clear()
        memory = min(
            values(sample, metrics.MEMORY_ANON, node=True).where(role="agent").total()
            for sample in window.samples
        )
        live = window.now(metrics.ALLOCATIONS).where(state="live").total()
        # An agent rightly grows with its allocations, so times when it had far fewer do not compare.
        while lows and (
            now - lows[0].time > _GROWTH_SECONDS + _FLOOR_SECONDS or live > 1.25 * lows[0].allocations + 10
        ):
            lows.popleft()
        if memory and now >= self._settled_at:
            before = values(window.first, metrics.ALLOCATIONS).where(state="live").total()
            lows.append(_Low(now, memory, min(before, live)))

    def compared(self) -> tuple[Rows, float]:
        """The earliest and the latest floor, and the seconds between them."""
        if len(self._lows) < 3:
            return {}, 0
        first, last = self._lows[0].time, self._lows[-1].time
        span = min(_FLOOR_SECONDS, (last - first) / 3)
        earlier = min(low.memory for low in self._lows if low.time <= first + span)
        latest = min(low.memory for low in self._lows if low.time >= last - span)
        return {("earlier",): int(earlier), ("latest",): int(latest)}, last - first - span
