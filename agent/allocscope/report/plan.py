"""For one window: which allocations have history, whose they are, which metric to read, and at what step."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from allocscope.model import metrics
from allocscope.report.cluster import Cluster, GroupKey
from allocscope.report.options import Options
from allocscope.report.prometheus import Floats, Labels, Prometheus
from allocscope.report.queries import (
    ALLOC_INFO,
    ALLOCSCOPE,
    NODE_INFO,
    PERCENT,
    SOURCES,
    TICKS,
    Queries,
    Scrapes,
    Source,
    selector,
)
from allocscope.report.windows import DAY, HOUR, Grid, Window

# The labels that a scrape gives to all of a node's series.
Target = frozenset[tuple[str, str]]
_OWN_LABELS = {"__name__", *metrics.OWNER_LABELS, *metrics.NODE_INFO.labels}
TIMED_ALLOCATIONS = 16
# Assumed where no series has two readings. It leaves every window's step as it is.
USUAL_SCRAPES = Scrapes(15, 15)


def label(labels: Labels, name: str) -> str:
    """Prometheus puts exported_ before a label whose name the target has too, as it always has `job`."""
    return labels.get(f"exported_{name}") or labels.get(name, "")


def target_of(labels: Labels) -> Target:
    return frozenset(pair for pair in labels.items() if pair[0] not in _OWN_LABELS)


@dataclass
class Found:
    """An allocation as Prometheus's index knows it."""

    # Its job's id, or its name where `by_name`.
    key: GroupKey | None = None
    by_name: bool = False
    host: str = ""
    instance: str = ""
    sources: list[Source] = field(default_factory=list)


@dataclass
class Plan:
    grid: Grid
    groups: dict[GroupKey, list[str]]
    sources: dict[str, list[Source]]
    queries: dict[Source, Queries]
    core_mhz: dict[Target, Floats] = field(default_factory=dict)
    node_ids: dict[Target, str] = field(default_factory=dict)
    # Allocations whose job's name fits several jobs.
    ambiguous: int = 0


def find_allocations(
    prometheus: Prometheus, labels: Mapping[str, str], window: Window, options: Options
) -> dict[str, Found]:
    grid = window.grid(options.end)
    found: dict[str, Found] = defaultdict(Found)
    keys: dict[GroupKey, GroupKey] = {}

    def read(metric: str, source: Source, **own: str) -> None:
        for series in prometheus.label_sets(selector(metric, {**labels, **own}), grid):
            entry = found[series.get("alloc_id", "")]
            if source not in entry.sources:
                entry.sources.append(source)
            entry.instance = entry.instance or series.get("instance", "")
            if source is not ALLOCSCOPE:
                entry.host = label(series, "host")
            job = series.get("nomad_job") if source is ALLOCSCOPE else series.get("parent_id")
            name = "" if source is ALLOCSCOPE else label(series, "job")
            if entry.key is None and (job or name):
                key = GroupKey(
                    label(series, "namespace") or "default", job or name, label(series, "task_group")
                )
                entry.key, entry.by_name = keys.setdefault(key, key), not job

    if options.source != "nomad":
        read(ALLOC_INFO, ALLOCSCOPE)
        read(ALLOCSCOPE.use, ALLOCSCOPE, role="task")
    if options.source != "allocscope":
        read(TICKS.use, TICKS)
        read(PERCENT.use, PERCENT)
    found.pop("", None)
    return found


def make_plan(
    prometheus: Prometheus,
    labels: Mapping[str, str],
    window: Window,
    options: Options,
    cluster: Cluster,
    found: dict[str, Found],
) -> Plan:
    plan = Plan(window.grid(options.end), defaultdict(list), {}, {})
    for alloc_id, entry in sorted(found.items()):
        owners = _owners(alloc_id, entry, cluster)
        if not any(key in cluster.groups for key in owners):
            continue
        if len(owners) > 1:
            plan.ambiguous += 1
            continue
        plan.groups[owners[0]].append(alloc_id)
        plan.sources[alloc_id] = entry.sources
        if TICKS in entry.sources and PERCENT in entry.sources:
            node = cluster.node_of(alloc_id, entry.host)
            entry.sources.remove(TICKS if node and not node.ticks_are_true else PERCENT)

    scrapes = {}
    for source in SOURCES:
        ids = [alloc_id for alloc_id, sources in plan.sources.items() if source in sources]
        if ids and options.scrape_interval:
            scrapes[source] = Scrapes(*[round(options.scrape_interval)] * 2)
        elif ids:
            ids.sort(key=lambda alloc_id: found[alloc_id].instance)
            queries = Queries(source, labels, plan.grid.step, USUAL_SCRAPES)
            scrapes[source] = _time_scrapes(prometheus, queries, ids, plan.grid)
    plan.grid = window.grid(options.end, max((each.longest for each in scrapes.values()), default=1))
    plan.queries = {source: Queries(source, labels, plan.grid.step, each) for source, each in scrapes.items()}

    if ALLOCSCOPE in plan.queries:
        for series in prometheus.over(plan.queries[ALLOCSCOPE].core_hertz, (), plan.grid):
            mhz = np.where(np.isfinite(series.values) & (series.values > 0), series.values / 1e6, np.nan)
            target = target_of(series.labels)
            plan.core_mhz[target] = np.fmax(plan.core_mhz.get(target, mhz), mhz)
        for info in prometheus.label_sets(selector(NODE_INFO, labels), plan.grid):
            # An address that several nodes have had names none of them.
            target, node_id = target_of(info), info.get("node_id", "")
            plan.node_ids[target] = node_id if plan.node_ids.get(target, node_id) == node_id else ""
    return plan


def _owners(alloc_id: str, entry: Found, cluster: Cluster) -> list[GroupKey]:
    if known := cluster.allocations.get(alloc_id):
        return [known.key]
    if (key := entry.key) is None:
        return []
    ids = (entry.by_name and cluster.ids_by_name.get(key)) or [cluster.root(key.namespace, key.job)]
    return [key._replace(job=job) for job in ids]


def _time_scrapes(prometheus: Prometheus, queries: Queries, ids: list[str], grid: Grid) -> Scrapes:
    """From the latest readings of a few allocations, spread over the nodes."""
    few = sorted({ids[round(place)] for place in np.linspace(0, len(ids) - 1, TIMED_ALLOCATIONS)})
    for span in sorted({HOUR, min(DAY, grid.span), grid.span}):
        recent = Grid(grid.end, HOUR // 4, span // (HOUR // 4))
        gaps = [np.diff(times) for times in prometheus.reading_times(queries.use, few, recent)]
        # A single gap may be an outage.
        telling = [each for each in gaps if len(each) > 2] or [each for each in gaps if len(each)]
        if intervals := [max(1, round(float(np.median(each)))) for each in telling]:
            return Scrapes(min(intervals), max(intervals))
    return USUAL_SCRAPES
