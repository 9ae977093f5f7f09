"""The rows of `top --prometheus`: every node's loads, or every job's, from sums that `level=job` has."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain

from allocscope.commands.fleet import presence
from allocscope.commands.fleet.nodes import NodeKey, Nodes, listed
from allocscope.commands.fleet.store import FleetStore, ResultSeries
from allocscope.commands.top_rows import LEVELS, MEASURED, OWN_MEMORY, RATES, SPARSE_LEVELS, Key, Row
from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Level, Metric
from allocscope.model.units import count
from allocscope.model.window import AllocationNames

_THROTTLING = (metrics.CPU_THROTTLED_PERIODS, metrics.CPU_PERIODS)
_COUNTERS = tuple(dict.fromkeys(chain(*RATES.values(), _THROTTLING)))
_FIGURE_GAUGES = LEVELS | SPARSE_LEVELS
_GAUGES = (
    *_FIGURE_GAUGES.values(),
    *(metrics.MEMORY_SHARED, metrics.MEMORY_UNRECLAIMABLE, metrics.CPU_RESERVED, metrics.TASK_UNMEASURED),
)
QUERIED = (*_COUNTERS, *_GAUGES)
# Every helper of every job has these, so over a whole fleet they take as long as all the rest.
DEAR_FIGURES = frozenset({"memory_rss_bytes", "processes", "threads", "open_files"})
_JOB_LABELS = ("namespace", "nomad_job")
# A node that lacks all three says nothing of its jobs, as when it is scraped with level=node.
_SIGNS_OF_JOBS = {each.name for each in (metrics.CPU_RESERVED, metrics.CPU_SECONDS, metrics.MEMORY_ANON)}


class Loads:
    """`job` keeps only that job's part of each node. The number of queries does not depend on the fleet."""

    def __init__(
        self,
        store: FleetStore,
        nodes: Nodes,
        grouping: str,
        job: AllocationNames | None,
        end: float,
        seconds: float,
        left_out: Collection[str] = (),
    ) -> None:
        self._left_out = left_out
        spared = [_FIGURE_GAUGES[name] for name in left_out]
        self._gauges = [each for each in _GAUGES if each not in spared]
        self._nodes, self._by_job = nodes, grouping == "job"
        self._job = dict(zip(_JOB_LABELS, job, strict=False)) if job else {}
        self._level: Level = "job" if job or self._by_job else "node"
        answers = store.ask(self._queries(f"[{round(seconds)}s]"), end)
        # These three are by node, and hold names of metrics.
        self._unmeasured = self._unmeasured_metrics(answers.pop("probes"))
        self._lacking = presence.lacking_by_node(nodes, answers.pop("lacking"))
        self._unknown = {key: {*each} | self._lacking[key] for key, each in self._unmeasured.items()}
        self._places: defaultdict[NodeKey, set[NodeKey]] = defaultdict(set)
        for series in answers.pop("places", ()):
            self._places[self._key(series.metric)].add(nodes.key(series.metric))
        self._sums: defaultdict[NodeKey, dict[str, float]] = defaultdict(dict)
        for name, found in answers.items():
            for series in found:
                sums = self._sums[self._key(series.metric)]
                sums[name] = sums.get(name, 0) + series.value[1]

    def rows(self) -> list[Row]:
        return list(self._job_rows() if self._by_job else self._node_rows())

    def problems(self) -> Iterator[str]:
        if self._by_job and not self._sums:
            yield "no job runs, or Prometheus scrapes with level=node"
            return
        probes = Counter(probe for each in self._unmeasured.values() for probe in {*each.values()})
        for probe, nodes in sorted(probes.items()):
            yield f"figures of the {probe} probe on {count(nodes, 'node')}"
        jobless = self._jobless()
        if jobless:
            yield f"the jobs of {count(len(jobless), 'node')}, which may be scraped with level=node"
        lacking = [
            self._lacking[key] - {*each} for key, each in self._unmeasured.items() if key not in jobless
        ]
        if names := sorted({*chain(*lacking)}):
            where = count(sum(map(bool, lacking)), "node")
            yield f"Prometheus lacks {listed(names, 3)} of {where} (dropped, or an older agent)"
        if tasks := sum(sums.get(metrics.TASK_UNMEASURED.name, 0) for sums in self._sums.values()):
            yield f"no process is tied to {count(tasks, 'running task')}"

    def _node_rows(self) -> Iterator[Row]:
        for key, node in self._nodes.by_key.items():
            if key in self._sums or not self._job:
                sums = {} if node.silence else self._sums.get(key, {})
                unknown = self._unknown.get(key, {each.name for each in QUERIED})
                row = _row(Key(node=node.name, instance=node.instance), sums, unknown, bool(self._job))
                row.count = round(sums["count"]) if "count" in sums else None
                yield row

    def _job_rows(self) -> Iterator[Row]:
        """A job's figure is unknown if it is unknown on any node where the job may run."""
        jobless = self._jobless()
        telling = {key: each for key, each in self._unknown.items() if key not in jobless} or self._unknown
        anywhere = {*chain(*telling.values())}
        everywhere = {*chain(*(each for each in telling.values() if metrics.CPU_RESERVED.name in each))}
        for key, sums in self._sums.items():
            places = self._places[key]
            unknown = everywhere.union(*(telling.get(each, ()) for each in places)) if places else anywhere
            row = _row(Key(job=AllocationNames(*key)), sums, unknown, is_of_a_job=True)
            row.count = None if metrics.CPU_RESERVED.name in unknown else len(places) or None
            for name in self._left_out:
                row.figures.pop(name, None)
            yield row

    def _jobless(self) -> set[NodeKey]:
        lacking_all = (key for key in self._unknown if self._lacking[key] >= _SIGNS_OF_JOBS)
        return {*lacking_all} if self._level == "job" else set()

    def _queries(self, span: str) -> dict[str, str]:
        nodes = self._nodes
        identity = ",".join(nodes.identity)
        job_labels = ",".join(f"{name},exported_{name}" for name in _JOB_LABELS)
        by = job_labels if self._by_job else identity

        def of(*some: Metric, wrap: Callable[[str], str] = str, **labels: str) -> str:
            names = "|".join(PREFIX + each.name_at(self._level) for each in some)
            return nodes.select(names, wrap, **self._job, **labels)

        def plain(*some: Metric, **labels: str) -> str:
            return nodes.select("|".join(PREFIX + each.name for each in some), **labels)

        def rate(selector: str) -> str:
            return f"rate({selector}{span})"

        # A node whose clock is unknown makes the sum unknown.
        known, unknown = (
            f"max by ({identity}) {plain(each)}" for each in (metrics.CORE_HERTZ, metrics.BUILD_INFO)
        )
        hertz = f"* on ({identity}) group_left () ({known} or {unknown} * NaN)"
        sums = {
            **{each.name: of(each) for each in self._gauges},
            **{each.name: of(each, wrap=rate) for each in _COUNTERS},
            "hertz": f"({of(metrics.CPU_SECONDS, wrap=rate)} {hertz})",
            "task_hertz": f"({of(metrics.CPU_SECONDS, wrap=rate, role='task')} {hertz})",
            "task_memory": of(*OWN_MEMORY, role="task"),
        }
        if self._level == "node":
            sums["count"] = plain(metrics.ALLOCATIONS, state="live")
        places = {"places": f"group by ({by},{identity}) {of(metrics.CPU_RESERVED)}"} if self._by_job else {}
        return {
            # The slowest goes first.
            "lacking": presence.lacking_query(nodes, (*_COUNTERS, *self._gauges), self._level),
            **{name: f"sum by ({by}) {query}" for name, query in sums.items()},
            **places,
            "probes": plain(metrics.PROBE_UP, metrics.UNMEASURED_INFO),
        }

    def _key(self, series: Mapping[str, str]) -> NodeKey:
        if self._by_job:
            return tuple(series.get(f"exported_{name}") or series.get(name, "") for name in _JOB_LABELS)
        return self._nodes.key(series)

    def _unmeasured_metrics(self, found: list[ResultSeries]) -> dict[NodeKey, dict[str, str]]:
        """For each node that reports, with the probe of each."""
        working, unmeasured = defaultdict(set), defaultdict(set)
        for series in found:
            node = self._nodes.by_key.get(key := self._nodes.key(series.metric))
            if node and series.value[1]:
                working[key].add(node.label(series.metric, "probe"))
                unmeasured[key].add(node.label(series.metric, "metric"))
        shown = [each for each in QUERIED if each.probe]
        return {
            key: {
                each.name: each.probe
                for each in shown
                if each.probe not in working[key] or each.name in unmeasured[key]
            }
            for key, node in self._nodes.by_key.items()
            if not node.silence
        }


def _row(key: Key, sums: Mapping[str, float], unknown: set[str], is_of_a_job: bool) -> Row:
    def total(*some: Metric) -> float | None:
        names = [each.name for each in some]
        return sum(sums.get(name, 0) for name in names) if unknown.isdisjoint(names) else None

    def hertz(name: str) -> float | None:
        is_known = metrics.CPU_SECONDS.name not in unknown and math.isfinite(sums.get(name, math.nan))
        return sums[name] if is_known else None

    # Whatever runs has a CPU counter, so no rate of it means too few scrapes.
    has_rates = metrics.CPU_SECONDS.name in sums or metrics.CPU_SECONDS.name in unknown
    figures = {name: total(*counters) if has_rates else None for name, counters in RATES.items()}
    figures |= {name: total(metric) for name, metric in _FIGURE_GAUGES.items()}
    # A task's cgroup also counts tmpfs and kernel memory.
    beyond = max(0, sums.get(metrics.MEMORY_UNRECLAIMABLE.name, 0) - sums.get("task_memory", 0))
    own = total(*OWN_MEMORY)
    figures["memory_used_bytes"] = None if own is None else own + beyond
    # The counters of a job outlast its gauges, when it ends or its node falls silent.
    if metrics.MEMORY_ANON.name not in {*sums, *unknown}:
        figures = {name: figures[name] for name in RATES}
    figures["cpu_hertz"] = hertz("hertz")
    throttled, periods = map(total, _THROTTLING)
    if periods is None or (periods and throttled is None):
        figures["cpu_throttled_ratio"] = None
    elif periods:
        figures["cpu_throttled_ratio"] = (throttled or 0) / periods
    if (reserved := total(metrics.CPU_RESERVED)) != 0:
        used = None if sums.get(metrics.TASK_UNMEASURED.name) else hertz("task_hertz")
        figures |= {
            "cpu_reserved_hertz": reserved,
            "cpu_reservation_ratio": reserved and used and used / reserved,
        }
    # A job's sum that lacks a task is no figure.
    if is_of_a_job and sums.get(metrics.TASK_UNMEASURED.name):
        figures |= dict.fromkeys(MEASURED)
    return Row(key, figures)
