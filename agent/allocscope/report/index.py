"""The allocations that Prometheus's index knows in a window."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from allocscope.model import metrics
from allocscope.report.cluster import GroupKey
from allocscope.report.options import Options
from allocscope.report.prometheus import Labels, Prometheus
from allocscope.report.queries import ALLOCSCOPE, PERCENT, TICKS, CpuSource, ours
from allocscope.report.spelling import ANY_NOMAD, NOMAD, Spelling, host_of, label, selector, task_of
from allocscope.report.windows import ReportWindow

# The labels that a scrape gives to all of a node's series.
Target = frozenset[tuple[str, str]]
_NOMADS = ("job", "namespace", "task_group", "parent_id", "periodic_id", "dispatch_id")
_OWN = {*metrics.OWNER_LABELS, *metrics.NODE_INFO.labels, *metrics.ALLOC_INFO.labels, *_NOMADS, "pid"}
_OWN_LABELS = {"__name__", *(_OWN - {"job"}), *(f"exported_{name}" for name in _OWN)}


def target_of(labels: Labels) -> Target:
    return frozenset(pair for pair in labels.items() if pair[0] not in _OWN_LABELS)


@dataclass
class Found:
    # Its job's id, or its name where `by_name`.
    key: GroupKey | None = None
    by_name: bool = False
    host: str = ""
    node_id: str = ""
    instance: str = ""
    # Whether one of its tasks has a counter of CPU time, but none of the time that it waited.
    lacks_waits: bool = False
    targets: set[Target] = field(default_factory=set)
    sources: list[CpuSource] = field(default_factory=list)


@dataclass
class Index:
    allocations: dict[str, Found] = field(default_factory=lambda: defaultdict(Found))
    spellings: dict[CpuSource, set[Spelling]] = field(default_factory=lambda: defaultdict(set))
    # Empty for an address that several nodes have had.
    node_ids: dict[Target, str] = field(default_factory=dict)


def read_index(
    prometheus: Prometheus, labels: Mapping[str, str], window: ReportWindow, options: Options
) -> Index:
    grid = window.grid(options.end)
    index = Index()
    keys: dict[GroupKey, GroupKey] = {}
    targets: dict[Target, Target] = {}

    def listed(metric: str, *matchers: str) -> list[Labels]:
        return list(prometheus.label_sets(selector(metric, labels, *matchers), grid))

    def add(series: Labels, source: CpuSource, job: str, name: str = "") -> Found:
        entry = index.allocations[label(series, "alloc_id")]
        if source not in entry.sources:
            entry.sources.append(source)
        index.spellings[source].add(Spelling.of(series))
        entry.instance = entry.instance or series.get("instance", "")
        target = target_of(series)
        entry.targets.add(targets.setdefault(target, target))
        if entry.key is None and (job or name):
            key = GroupKey(label(series, "namespace") or "default", job or name, label(series, "task_group"))
            entry.key, entry.by_name = keys.setdefault(key, key), not job
        return entry

    if options.source != "nomad":
        infos = listed(ours(metrics.ALLOC_INFO))
        for series in infos:
            add(series, ALLOCSCOPE, label(series, "nomad_job"))
        roles: list[tuple[str, ...]] = [('role="task"', 'exported_role=""')]
        roles += [('exported_role="task"',)] * any("role" in series for series in infos)
        counters = [series for role in roles for series in listed(ALLOCSCOPE.use, *role)]
        for series in listed(ours(metrics.NODE_INFO)) if infos or counters else ():
            target, node_id = target_of(series), label(series, "node_id")
            index.node_ids[target] = node_id if index.node_ids.get(target, node_id) == node_id else ""
        for series in counters:
            add(series, ALLOCSCOPE, "").node_id = index.node_ids.get(target_of(series), "")
        if counters and window == options.sizing_window:
            waits = [series for role in roles for series in listed(ours(metrics.CPU_WAIT_SECONDS), *role)]
            for alloc_id, _ in set(map(task_of, counters)) - set(map(task_of, waits)):
                index.allocations[alloc_id].lacks_waits = True
    if options.source != "allocscope":
        # Advice must also know of the allocations that have a reservation and no use.
        names = [TICKS.use, PERCENT.use, *[TICKS.reserved] * (window == options.sizing_window)]
        pattern = "|".join(name.removeprefix(NOMAD) for name in names)
        found = listed("", f'__name__=~"{ANY_NOMAD}({pattern})"')
        for series in sorted(found, key=lambda series: series["__name__"].endswith("allocated")):
            known = index.allocations[label(series, "alloc_id")].sources
            if series["__name__"].endswith("allocated") and (TICKS in known or PERCENT in known):
                continue
            source = PERCENT if series["__name__"].endswith("percent") else TICKS
            add(series, source, label(series, "parent_id"), label(series, "job")).host = host_of(series)
    index.allocations.pop("", None)
    return index
