"""For one window: whose each allocation is, which metric to read for it, and at what step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from allocscope.model import metrics, units
from allocscope.report.cluster import Cluster, Group, GroupKey
from allocscope.report.foreign import labelled_as_foreign, on_our_nodes
from allocscope.report.index import Found, Index, Target, target_of
from allocscope.report.options import Options
from allocscope.report.prometheus import Floats, Prometheus, Series
from allocscope.report.queries import (
    ALLOCSCOPE,
    LOOKBACK,
    PERCENT,
    SOURCES,
    TICKS,
    CpuSource,
    Queries,
    Scrapes,
)
from allocscope.report.spelling import NOMAD, Scope, label
from allocscope.report.windows import DAY, HOUR, Grid, ReportWindow

TIMED_ALLOCATIONS = 16
# Assumed where no series has two readings. It leaves every window's step as it is.
USUAL_SCRAPES = Scrapes(15, 15)


@dataclass
class Plan:
    grid: Grid
    found: dict[str, Found]
    node_ids: dict[Target, str]
    groups: dict[GroupKey, list[str]] = field(default_factory=lambda: defaultdict(list))
    group_of: dict[str, Group] = field(default_factory=dict)
    queries: dict[CpuSource, Queries] = field(default_factory=dict)
    # By scrape target; on a host whose clients differ, by allocation.
    core_mhz: dict[Target | str, Floats] = field(default_factory=dict)
    # Groups whose series may include another cluster's.
    contested: set[GroupKey] = field(default_factory=set)
    # How many allocations were left out, by the reason.
    left_out: Counter[str] = field(default_factory=Counter)

    @property
    def notes(self) -> list[str]:
        notes = [
            f"Left out {units.count(number, 'allocation')}, {why}." for why, number in self.left_out.items()
        ]
        if unwatched := sum(self.found[each].lacks_waits for each in self.group_of):
            notes.append(
                f"Prometheus has no cpu_wait_seconds_total for {units.count(unwatched, 'allocation')},"
                " so starvation could not be ruled out there."
            )
        return notes

    def having(self, source: CpuSource, ids: Sequence[str]) -> list[str]:
        return [alloc_id for alloc_id in ids if source in self.found[alloc_id].sources]

    def ask(
        self, prometheus: Prometheus, template: str, ids: Sequence[str], grid: Grid | None = None
    ) -> Iterator[Series]:
        """About the allocations that have series of the template's kind: Nomad's, or allocscope's."""
        sources = [each for each in self.queries if (each is ALLOCSCOPE) != (NOMAD in template)]
        ids = [each for each in ids if any(source in self.found[each].sources for source in sources)]
        if ids:
            scopes = [self.queries[source].scope for source in sources]
            spellings = sorted({spelling for scope in scopes for spelling in scope.spellings})
            expression = Scope(scopes[0].labels, tuple(spellings)).expression(template)
            yield from prometheus.over(expression, ids, grid or self.grid)


def make_plan(
    prometheus: Prometheus,
    labels: Mapping[str, str],
    window: ReportWindow,
    options: Options,
    cluster: Cluster,
    index: Index,
) -> Plan:
    plan = Plan(window.grid(options.end), index.allocations, index.node_ids)
    _assign(plan, cluster)
    scopes = {source: Scope(labels, tuple(sorted(each))) for source, each in index.spellings.items()}
    _drop_strangers(prometheus, plan, cluster, scopes, options.ends_now)

    planned = sorted(
        (each for ids in plan.groups.values() for each in ids), key=lambda each: plan.found[each].instance
    )
    scrapes = {}
    for source in SOURCES:
        ids = plan.having(source, planned)
        if ids and options.scrape_interval:
            scrapes[source] = Scrapes(*[round(options.scrape_interval)] * 2)
        elif ids:
            scrapes[source] = _time_scrapes(prometheus, source, scopes[source], ids, plan.grid)
    plan.grid = window.grid(options.end, max((each.longest for each in scrapes.values()), default=1))
    plan.queries = {
        source: Queries(source, scopes[source], plan.grid.step, each) for source, each in scrapes.items()
    }

    for metric in (metrics.CORE_HERTZ, metrics.ALLOC_CORE_HERTZ) if ALLOCSCOPE in plan.queries else ():
        for series in prometheus.over(plan.queries[ALLOCSCOPE].clock(metric), (), plan.grid):
            mhz = np.where(np.isfinite(series.values) & (series.values > 0), series.values / 1e6, np.nan)
            whose = (
                target_of(series.labels) if metric is metrics.CORE_HERTZ else label(series.labels, "alloc_id")
            )
            plan.core_mhz[whose] = np.fmax(plan.core_mhz.get(whose, mhz), mhz)
    return plan


def _assign(plan: Plan, cluster: Cluster) -> None:
    foreign = labelled_as_foreign(plan.found, cluster)
    for alloc_id, entry in sorted(plan.found.items()):
        owners = _owners(alloc_id, entry, cluster)
        if not owners and alloc_id not in foreign:
            plan.left_out["as Nomad has forgotten them and Prometheus has no alloc_info for them"] += 1
        elif not any(key in cluster.groups for key in owners):
            continue
        elif alloc_id in foreign:
            plan.left_out['as {}="{}" marks another cluster'.format(*foreign[alloc_id])] += 1
        elif len(owners) > 1:
            plan.left_out["as several jobs have their job's name"] += 1
        else:
            plan.groups[owners[0]].append(alloc_id)
            plan.group_of[alloc_id] = cluster.groups[owners[0]]
            if TICKS in entry.sources and PERCENT in entry.sources:
                node = cluster.node_of(alloc_id, entry.host)
                entry.sources.remove(TICKS if node and not node.ticks_are_true else PERCENT)


def _owners(alloc_id: str, entry: Found, cluster: Cluster) -> list[GroupKey]:
    if known := cluster.allocations.get(alloc_id):
        return [known.key]
    if (key := entry.key) is None:
        return []
    ids = (entry.by_name and cluster.ids_by_name.get(key)) or [cluster.root(key.namespace, key.job)]
    return [key._replace(job=job) for job in ids]


def _drop_strangers(
    prometheus: Prometheus, plan: Plan, cluster: Cluster, scopes: dict[CpuSource, Scope], ends_now: bool
) -> None:
    """Where no label tells clusters apart. A node that has left stops reporting; a foreign one goes on."""
    ours = on_our_nodes(plan.found, cluster) if cluster.hosts else set()
    mixed = {
        key: ids for key, ids in plan.groups.items() if not ours.isdisjoint(ids) and not ours.issuperset(ids)
    }
    alive = set()
    for source, scope in scopes.items():
        if ids := plan.having(source, [each for ids in mixed.values() for each in ids]):
            found = prometheus.over(
                scope.expression(f"count_over_time(${source.use}[{LOOKBACK}s])"),
                ids,
                Grid(plan.grid.end, LOOKBACK, 1),
            )
            alive |= {label(series.labels, "alloc_id") for series in found}
    for key, ids in mixed.items():
        if not (strangers := alive.intersection(ids) - ours):
            continue
        group = cluster.groups[key]
        if ends_now:
            plan.groups[key] = [each for each in ids if each in ours]
            why = "on nodes that this Nomad does not have; --prometheus-label can tell clusters apart"
            plan.left_out[why] += len(ids) - len(plan.groups[key])
        # At an earlier end time they may have been ours. A deployment's canaries can double the count.
        elif len(strangers) + len(alive.intersection(ids) & ours) > 2 * max(group.wanted or 0, group.running):
            plan.contested.add(key)


def _time_scrapes(
    prometheus: Prometheus, source: CpuSource, scope: Scope, ids: list[str], grid: Grid
) -> Scrapes:
    """From the latest readings of a few allocations, spread over the nodes."""
    few = sorted({ids[round(place)] for place in np.linspace(0, len(ids) - 1, TIMED_ALLOCATIONS)})
    selectors = [partial(each.select, source.use, scope.labels) for each in scope.spellings]
    for span in sorted({HOUR, min(DAY, grid.span), grid.span}):
        recent = Grid(grid.end, HOUR // 4, span // (HOUR // 4))
        gaps = [np.diff(times) for each in selectors for times in prometheus.reading_times(each, few, recent)]
        # A single gap may be an outage.
        telling = [each for each in gaps if len(each) > 2] or [each for each in gaps if len(each)]
        if intervals := [max(1, round(float(np.median(each)))) for each in telling]:
            return Scrapes(min(intervals), max(intervals))
    return USUAL_SCRAPES
