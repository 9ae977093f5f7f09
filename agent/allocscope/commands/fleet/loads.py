"""The rows of `top --prometheus`: every node's loads, or every job's, from sums that `level=job` has."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, product

from allocscope.commands.fleet.nodes import NodeKey, Nodes
from allocscope.commands.fleet.store import FleetStore, ResultSeries
from allocscope.commands.top_rows import LEVELS, MEASURED, RATES, SPARSE_LEVELS, Key, Row
from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Metric
from allocscope.model.units import count
from allocscope.model.window import AllocationNames

_THROTTLING = (metrics.CPU_THROTTLED_PERIODS, metrics.CPU_PERIODS)
_COUNTERS = tuple(dict.fromkeys(chain(*RATES.values(), _THROTTLING)))
_OWN_MEMORY = (metrics.MEMORY_ANON, metrics.MEMORY_SHARED)
_FIGURE_GAUGES = LEVELS | SPARSE_LEVELS
_GAUGES = (
    *_FIGURE_GAUGES.values(),
    *(metrics.MEMORY_SHARED, metrics.MEMORY_UNRECLAIMABLE, metrics.CPU_RESERVED, metrics.TASK_UNMEASURED),
)
# Every helper of every job has these, so over a whole fleet they take as long as all the rest.
DEAR_FIGURES = frozenset({"memory_rss_bytes", "processes", "threads", "open_files"})
_JOB_LABELS = ("namespace", "nomad_job")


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
        self._store, self._nodes, self._by_job = store, nodes, grouping == "job"
        self._job = dict(zip(_JOB_LABELS, job, strict=False)) if job else {}
        self._prefix = f"{PREFIX}{'job' if job or self._by_job else 'node'}_"
        self._clashes = {name for node in nodes.by_key.values() for name in node.target}
        answers = store.ask(self._queries(f"[{round(seconds)}s]"), end)
        self._unknown = self._unknown_metrics(answers.pop("probes"))
        self._sums: defaultdict[NodeKey, dict[str, float]] = defaultdict(dict)
        for name, found in answers.items():
            for series in found:
                sums = self._sums[self._key(series.metric)]
                sums[name] = sums.get(name, 0) + series.value[1]

    def rows(self) -> list[Row]:
        nodes = self._nodes
        if self._by_job:
            nowhere = {
                each
                for each, on in Counter(chain(*self._unknown.values())).items()
                if on == len(self._unknown)
            }
            rows = [_row(Key(job=AllocationNames(*key)), sums, nowhere) for key, sums in self._sums.items()]
            for row, name in product(rows, self._left_out):
                del row.figures[name]
            return rows
        rows = []
        for key, node in nodes.by_key.items():
            if key in self._sums or not self._job:
                sums, unknown = self._sums.get(key, {}), self._unknown.get(key, {*_COUNTERS, *_GAUGES})
                rows.append(
                    _row(Key(node=node.name, instance=node.instance), {} if node.silence else sums, unknown)
                )
        return rows

    def problems(self) -> Iterator[str]:
        if self._by_job and not self._sums:
            yield "no job runs, or Prometheus scrapes with level=node"
        lacking = Counter(
            probe for each in self._unknown.values() for probe in {metric.probe for metric in each}
        )
        for probe, nodes in sorted(lacking.items()):
            yield f"figures of the {probe} probe on {count(nodes, 'node')}"
        if tasks := sum(sums.get(metrics.TASK_UNMEASURED.name, 0) for sums in self._sums.values()):
            yield f"no process is tied to {count(tasks, 'running task')}"

    def _queries(self, span: str) -> dict[str, str]:
        nodes, store = self._nodes, self._store
        identity = ",".join(nodes.identity)
        job_labels = ",".join(f"{name},exported_{name}" for name in _JOB_LABELS)
        by = job_labels if self._by_job else identity

        def of(*some: Metric, wrap: Callable[[str], str] = str, **labels: str) -> str:
            return self._select("|".join(self._prefix + each.name for each in some), wrap, self._job | labels)

        def plain(*some: Metric, **labels: str) -> str:
            return self._select("|".join(PREFIX + each.name for each in some), str, labels)

        def rate(selector: str) -> str:
            return f"rate({selector}{span})"

        # A node whose clock is unknown makes the sum unknown.
        known, unknown = (
            f"max by ({identity}) {plain(each)}" for each in (metrics.CORE_HERTZ, metrics.BUILD_INFO)
        )
        hertz = f"* on ({identity}) group_left () ({known} or {unknown} * NaN)"
        left_out = [_FIGURE_GAUGES[name] for name in self._left_out]
        sums = {
            **{each.name: of(each) for each in _GAUGES if each not in left_out},
            **{each.name: of(each, wrap=rate) for each in _COUNTERS},
            "hertz": f"({of(metrics.CPU_SECONDS, wrap=rate)} {hertz})",
            "task_hertz": f"({of(metrics.CPU_SECONDS, wrap=rate, role='task')} {hertz})",
            "task_memory": of(*_OWN_MEMORY, role="task"),
        }
        if self._by_job:
            sums["count"] = f"(group by ({by},{identity}) {of(metrics.CPU_RESERVED)})"
        elif not self._job:
            sums["count"] = plain(metrics.ALLOCATIONS, state="live")
        probes = "|".join(PREFIX + each.name for each in (metrics.PROBE_UP, metrics.UNMEASURED_INFO))
        return {
            **{name: f"sum by ({by}) {query}" for name, query in sums.items()},
            "probes": store.select(probes, nodes.matchers),
        }

    def _select(self, name: str, wrap: Callable[[str], str], labels: Mapping[str, str]) -> str:
        """Where some target has a label of ours, Prometheus has renamed ours on that target."""
        spellings = [
            [{label: value, f"exported_{label}": ""}, {f"exported_{label}": value}]
            if label in self._clashes
            else [{label: value}]
            for label, value in labels.items()
        ]
        matchers = (dict(chain(*map(dict.items, each))) for each in product(*spellings))
        selectors = (self._store.select(name, self._nodes.matchers | each) for each in matchers)
        return f"({' or '.join(map(wrap, selectors))})"

    def _key(self, series: Mapping[str, str]) -> NodeKey:
        if self._by_job:
            return tuple(series.get(f"exported_{name}") or series.get(name, "") for name in _JOB_LABELS)
        return self._nodes.key(series)

    def _unknown_metrics(self, found: list[ResultSeries]) -> dict[NodeKey, set[Metric]]:
        """For each node that reports."""
        working, unmeasured = defaultdict(set), defaultdict(set)
        for series in found:
            node = self._nodes.by_key.get(key := self._nodes.key(series.metric))
            if node and series.value[1]:
                working[key].add(node.label(series.metric, "probe"))
                unmeasured[key].add(node.label(series.metric, "metric"))
        shown = [each for each in (*_COUNTERS, *_GAUGES) if each.probe]
        return {
            key: {each for each in shown if each.probe not in working[key] or each.name in unmeasured[key]}
            for key, node in self._nodes.by_key.items()
            if not node.silence
        }


def _row(key: Key, sums: Mapping[str, float], unknown: set[Metric]) -> Row:
    unknown_names = {each.name for each in unknown}

    def total(*some: Metric) -> float | None:
        return (
            None
            if any(each.name in unknown_names for each in some)
            else sum(sums.get(each.name, 0) for each in some)
        )

    def number(name: str) -> float | None:
        return sums[name] if name in sums and math.isfinite(sums[name]) else None

    # Whatever runs has a CPU counter, so no rate of it means too few scrapes.
    has_rates = metrics.CPU_SECONDS.name in sums or metrics.CPU_SECONDS.name in unknown_names
    figures = {name: total(*counters) if has_rates else None for name, counters in RATES.items()}
    figures |= {name: total(metric) for name, metric in _FIGURE_GAUGES.items()}
    # A task's cgroup also counts tmpfs and kernel memory.
    beyond = max(0, sums.get(metrics.MEMORY_UNRECLAIMABLE.name, 0) - sums.get("task_memory", 0))
    own = total(*_OWN_MEMORY)
    figures["memory_used_bytes"] = None if own is None else own + beyond
    figures["cpu_hertz"] = number("hertz")
    if periods := total(metrics.CPU_PERIODS):
        figures["cpu_throttled_ratio"] = sums.get(metrics.CPU_THROTTLED_PERIODS.name, 0) / periods
    if reserved := sums.get(metrics.CPU_RESERVED.name):
        used = None if sums.get(metrics.TASK_UNMEASURED.name) else number("task_hertz")
        figures |= {"cpu_reserved_hertz": reserved, "cpu_reservation_ratio": used and used / reserved}
    # A job's sum that lacks a task is no figure.
    if key.job.nomad_job and sums.get(metrics.TASK_UNMEASURED.name):
        figures |= dict.fromkeys(MEASURED)
    return Row(key, figures, count=round(sums["count"]) if "count" in sums else None)
