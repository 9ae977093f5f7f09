"""The model behind `top` and `diagnose`: what changed between samples, and who is who."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from operator import eq, le
from typing import NamedTuple, TypeVar

from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Metric
from allocscope.model.owner import Owner
from allocscope.model.sample import Labels, Sample, label_of, labels_of, owner_of

# A label, and the values that it may have.
Match = str | Collection[str]
_Key = TypeVar("_Key")
_Series = Mapping[str, float]
# What a new run of allocscope counts from.
_RESTARTED: Mapping[str, _Series] = {}
_COUNTERS = [
    (metric, node)
    for metric in metrics.TABLE
    if metric.kind == "counter"
    for node in ((False, True) if metric.owner_labels else (False,))
]
# Beyond this many samples, a window adds up its counters and lets every second sample go.
_KEPT_SAMPLES = 32


class AllocationNames(NamedTuple):
    namespace: str = ""
    nomad_job: str = ""
    task_group: str = ""
    job_type: str = ""

    @property
    def job_name(self) -> str:
        return self.nomad_job if self.namespace in ("", "default") else f"{self.nomad_job}@{self.namespace}"


class Values:
    """The series of one metric, each with a number."""

    def __init__(self, series: Mapping[str, float]) -> None:
        self._series = series

    def __iter__(self) -> Iterator[tuple[Labels, float]]:
        return ((labels_of(text), value) for text, value in self._series.items())

    def where(self, **matches: Match) -> "Values":
        return self._keep(matches, wanted=True)

    def without(self, **matches: Match) -> "Values":
        return self._keep(matches, wanted=False)

    def at_least(self, lowest: float) -> "Values":
        """Cheap, since it reads no label: use it before the others where few series matter."""
        return Values({text: value for text, value in self._series.items() if value >= lowest})

    def scaled(self, factor: float) -> "Values":
        return Values({text: value * factor for text, value in self._series.items()})

    def total(self) -> float:
        return sum(self._series.values())

    def by(self, label: str) -> dict[str, float]:
        return self._sum(lambda text: label_of(text, label))

    def by_owner(self) -> dict[Owner, float]:
        return self._sum(owner_of)

    def _keep(self, matches: Mapping[str, Match], *, wanted: bool) -> "Values":
        series = self._series
        for label, match in matches.items():
            allowed = (match,) if isinstance(match, str) else match
            series = {
                text: value for text, value in series.items() if (label_of(text, label) in allowed) == wanted
            }
        return Values(series)

    def _sum(self, key_of: Callable[[str], _Key]) -> dict[_Key, float]:
        sums: dict[_Key, float] = {}
        for text, value in self._series.items():
            key = key_of(text)
            sums[key] = sums.get(key, 0) + value
        return sums


def values(sample: Sample, metric: Metric, *, node: bool = False) -> Values:
    """What a metric stood at, leaving out zeros. With `node`, its sum by role."""
    series = sample.series.get(_name(metric, node), {})
    return Values({text: value for text, value in series.items() if value})


class _Step(NamedTuple):
    """From one sample to the next."""

    before: Mapping[str, Mapping[str, float]]
    after: Mapping[str, Mapping[str, float]]
    # The probes and metrics that were withheld before. What they show afterwards rose at an unknown time.
    withheld: Collection[str]


class Window:
    """One node over any span. The samples between its ends keep the counts of owners that expire."""

    def __init__(self, first: Sample) -> None:
        self.first = self.last = first
        # For peaks and trends: both ends, and some of the samples between them.
        self.samples = [first]
        # How much of the span was measured. The time before a restart of allocscope was not.
        self.seconds = 0.0
        # When allocscope started anew.
        self.restarts: list[float] = []
        self._steps: list[_Step] = []
        self._increases: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._steps_added: dict[str, int] = {}
        self._allocation_labels: dict[str, float] = {}
        self._failed_probes: set[str] = set()
        self._unmeasured: dict[str, str] = {}
        self._note(first)

    def extend(self, sample: Sample) -> "Window":
        """Take in the next sample. Call this only before asking who is who, which is worked out once."""
        step = _Step(self.last.series, sample.series, self._withheld)
        seconds = sample.steady_time - self.last.steady_time
        if (started := started_at(sample)) != started_at(self.last):
            self.restarts.append(started)
            # A remote agent's clock may differ from ours, and the steady clock begins again at a reboot.
            span = max(seconds, sample.time - self.last.time)
            seconds = sample.time - started if 0 < sample.time - started < span else span
            step = _Step(_RESTARTED, sample.series, ())
        if len(self.samples) >= _KEPT_SAMPLES:
            for metric, node in _COUNTERS:
                self.increase(metric, node=node)
            self._steps, self._steps_added, self.samples = [], {}, self.samples[::2]
        self._steps.append(step)
        self.samples.append(sample)
        self.seconds += seconds
        self._note(sample)
        self.last = sample
        return self

    def _note(self, sample: Sample) -> None:
        self._allocation_labels.update(sample.series.get(_name(metrics.ALLOC_INFO), {}))
        probes = sample.series.get(_name(metrics.PROBE_UP), {})
        failed = {labels_of(text)["probe"] for text, up in probes.items() if not up}
        unmeasured = {each["metric"]: each["reason"] for each, _ in values(sample, metrics.UNMEASURED_INFO)}
        self._failed_probes |= failed
        self._unmeasured |= unmeasured
        self._withheld = failed | unmeasured.keys()

    @property
    def start(self) -> float:
        return self.first.time

    @property
    def end(self) -> float:
        return self.last.time

    def increase(self, metric: Metric, *, node: bool = False) -> Values:
        """How far a counter rose. With `node`, its sum by role, which includes owners without a name."""
        name = _name(metric, node)
        increases = self._increases[name]
        for before, after in _rises(self._steps[self._steps_added.get(name, 0) :], metric, name):
            for text, now in after.items():
                # A series appears when it first rises above zero. One that fell has expired and come back.
                if now != (then := before.get(text, 0)):
                    increases[text] += now - then if now > then else now
        self._steps_added[name] = len(self._steps)
        return Values({text: increase for text, increase in increases.items() if increase})

    def rate(self, metric: Metric, *, node: bool = False) -> Values:
        """A counter's increase for each second."""
        increases = self.increase(metric, node=node)
        return increases.scaled(1 / self.seconds) if self.seconds else Values({})

    def highest(self, metric: Metric) -> Values:
        """Each series of a gauge at its highest, also those that ended within the window."""
        highest: dict[str, float] = {}
        for sample in self.samples:
            for text, value in sample.series.get(_name(metric), {}).items():
                if value > highest.get(text, 0):
                    highest[text] = value
        return Values(highest)

    def now(self, metric: Metric, *, node: bool = False) -> Values:
        return values(self.last, metric, node=node)

    def served(self, metric: Metric) -> Values:
        """Like `now`, but with the zeros, for a gauge whose zero must be told from its absence."""
        return Values(self.last.series.get(_name(metric), {}))

    def probe_problem(self, probe: str) -> str | None:
        """Why a probe's figures are unknown, or None if it worked throughout."""
        if probe in self._failed_probes:
            return f"the {probe} probe is down"
        if probe not in self.now(metrics.PROBE_UP).by("probe"):
            return f"the {probe} probe is switched off"
        return None

    def unknown(self, metric: Metric) -> str | None:
        """Why a metric was not measured throughout, or None if it was. Only then does absence mean zero."""
        return self._unmeasured.get(metric.name) or (
            self.probe_problem(metric.probe) if metric.probe else None
        )

    def allocation(self, alloc_id: str) -> AllocationNames:
        return self.allocations.get(alloc_id) or AllocationNames()

    def pid(self, owner: Owner) -> int | None:
        """None if the owner has no live process, or if two clients on this host make it ambiguous."""
        pids = self.pids.get(Owner("agent") if owner.role == "agent" else owner, ())
        return pids[0] if len(pids) == 1 else None

    @cached_property
    def allocations(self) -> dict[str, AllocationNames]:
        return {
            labels["alloc_id"]: AllocationNames(*[labels[name] for name in AllocationNames._fields])
            for labels in map(labels_of, self._allocation_labels)
        }

    @cached_property
    def pids(self) -> dict[Owner, list[int]]:
        pids: dict[Owner, list[int]] = {}
        for text in self.last.series.get(_name(metrics.PROCESS_INFO), ()):
            if _is_pid(pid := label_of(text, "pid")):
                pids.setdefault(owner_of(text), []).append(int(pid))
        # A server in a process of its own shares the role, but the loads that have findings are the client's.
        if clients := [int(pid) for pid in self.now(metrics.CLIENT_INFO).by("pid") if _is_pid(pid)]:
            pids[Owner("agent")] = clients
        return pids

    @cached_property
    def core_hertz(self) -> float | None:
        return self.now(metrics.CORE_HERTZ).total() or None

    def core_hertz_of(self, alloc_id: str) -> float | None:
        """What a core is worth on the allocation's client. Two clients on one host may differ."""
        return self.core_hertz or self._core_hertz_by_allocation.get(alloc_id)

    @cached_property
    def _core_hertz_by_allocation(self) -> dict[str, float]:
        return self.now(metrics.ALLOC_CORE_HERTZ).by("alloc_id")

    @cached_property
    def nodes(self) -> list[dict[str, str]]:
        names = metrics.NODE_INFO.labels
        return [{name: labels[name] for name in names} for labels, _ in self.now(metrics.NODE_INFO)]

    @cached_property
    def nomad_versions(self) -> list[tuple[int, ...]]:
        """Of the clients on this host, oldest first."""
        return _versions(node["nomad_version"] for node in self.nodes)

    @cached_property
    def server_versions(self) -> list[tuple[int, ...]]:
        return _versions(self.now(metrics.SERVERS).by("nomad_version"))

    @property
    def title(self) -> str:
        return (
            ", ".join(
                (node["node_name"] or f"node {node['node_id'][:8]}")
                + (f" (Nomad {node['nomad_version']})" if node["nomad_version"] else "")
                for node in self.nodes
            )
            or "this host (no Nomad client found)"
        )


def _rises(steps: Iterable[_Step], metric: Metric, name: str) -> Iterator[tuple[_Series, _Series]]:
    """A counter before and after each step. Steps in which no series fell or ended are taken as one."""
    first: _Series = {}
    last: _Series = {}
    for step in steps:
        # A recorded sample builds its series anew whenever it is asked.
        if not last or step.before is _RESTARTED:
            yield first, last
            first = last = step.before.get(name, {})
        after = step.after.get(name, {})
        if not last and (metric.probe in step.withheld or metric.name in step.withheld):
            first = after
        elif not _has_only_grown(last, after):
            yield from ((first, last), (last, after))
            first = after
        last = after
    yield first, last


def _has_only_grown(before: _Series, after: _Series) -> bool:
    return (
        len(before) <= len(after)
        and all(map(eq, before, after))
        and all(map(le, before.values(), after.values()))
    )


def started_at(sample: Sample) -> float:
    return float(sample.series.get("process_start_time_seconds", {}).get("", 0))


def _versions(texts: Iterable[str]) -> list[tuple[int, ...]]:
    found = (re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", text) for text in texts)
    return sorted({tuple(map(int, match.groups())) for match in found if match})


def _is_pid(text: str) -> bool:
    return text.isdecimal() and len(text) < 10


def _name(metric: Metric, node: bool = False) -> str:
    return f"{PREFIX}node_{metric.name}" if node else PREFIX + metric.name
