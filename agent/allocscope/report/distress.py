"""Finds the tasks that were held back or killed, and so used less than they needed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from allocscope.model import metrics
from allocscope.report.cluster import Cluster, GroupKey, TaskSpec
from allocscope.report.plan import Plan
from allocscope.report.prometheus import Prometheus, Series
from allocscope.report.queries import ours
from allocscope.report.resources import MB
from allocscope.report.spelling import NOMAD, NOMAD_KILLS, task_of
from allocscope.report.windows import DAY, Grid

# Each must hold for a whole step.
THROTTLED_SHARE = 0.05
# Nomad publishes no count of all periods. There are ten in a second.
THROTTLED_PER_SECOND = 0.1
# Seconds of waiting for a CPU: in each second, and for each second on one.
WAIT_PER_SECOND, WAIT_PER_USE = 0.05, 0.5
FAULTS_PER_SECOND = 50
MEMORY_STALL_SHARE = 0.05
_MEMORY_STALLS = ours(metrics.PRESSURE) + '{resource!~"cpu|io",exported_resource!~"cpu|io"}'


@dataclass
class Distress:
    # "throttled", "starved", "thrashing", "killed" or "restarting".
    kinds: set[str] = field(default_factory=set)
    # The highest limit that it was killed at, in MB. Infinite where that limit is not known.
    killed_at: float = 0
    # MB of mapped files and shared memory in its last day. Nomad's rss leaves both out.
    mapped: float = 0

    def merge(self, other: "Distress") -> None:
        self.kinds |= other.kinds
        self.killed_at, self.mapped = max(self.killed_at, other.killed_at), max(self.mapped, other.mapped)


def read_distress(
    prometheus: Prometheus, plan: Plan, cluster: Cluster, ids: list[str]
) -> dict[tuple[GroupKey, str], Distress]:
    """By group and task."""
    grid, groups = plan.grid, plan.group_of
    found: dict[tuple[GroupKey, str], Distress] = defaultdict(Distress)

    def rate(metric: str) -> str:
        return f"rate(${metric}[{2 * grid.step if grid.step < 300 else grid.step}s])"

    def tasks(series: Iterator[Series]) -> Iterator[tuple[str, str, Series]]:
        return ((*task_of(each.labels), each) for each in series)

    def highest(metric: str, some: Sequence[str], span: int) -> Iterator[tuple[str, str, float]]:
        # In steps of a day, so that a query which is too large can be halved by time.
        days = _days(grid.end, span)
        series = plan.ask(prometheus, f"max_over_time(${metric}[{days.step}s]) > 0 < Inf", some, days)
        return (
            (alloc_id, task, float(np.fmax.reduce(each.values))) for alloc_id, task, each in tasks(series)
        )

    # Nomad publishes this running total for every task. Reading each scrape of it pays only where a quota is
    # likely, or where a look once a day shows that it has risen.
    throttled = NOMAD + "cpu_throttled_periods"
    risen = {
        each[0] for each in tasks(plan.ask(prometheus, f"${throttled} > 0", ids, _days(grid.end, grid.span)))
    }
    limited = [
        each for each in ids if each in risen or any(map(_may_have_quota, groups[each].tasks.values()))
    ]

    wait = rate(ours(metrics.CPU_WAIT_SECONDS))
    periods = rate(ours(metrics.CPU_THROTTLED_PERIODS)), rate(ours(metrics.CPU_PERIODS))
    for kind, template in (
        ("throttled", f"{periods[0]} > {THROTTLED_SHARE} * {periods[1]}"),
        ("throttled", f"{rate(throttled)} > {THROTTLED_PER_SECOND}"),
        ("starved", f"{wait} > {WAIT_PER_SECOND} > {WAIT_PER_USE} * {rate(ours(metrics.CPU_SECONDS))}"),
        ("thrashing", f"{rate(ours(metrics.MAJOR_FAULTS))} > {FAULTS_PER_SECOND}"),
        ("thrashing", f"{rate(_MEMORY_STALLS)} > {MEMORY_STALL_SHARE}"),
    ):
        for alloc_id, task, _ in tasks(
            plan.ask(prometheus, template, limited if throttled in template else ids)
        ):
            found[groups[alloc_id].key, task].kinds.add(kind)

    kills = {
        each[:2]
        for metric in (ours(metrics.OOM_KILLS), NOMAD_KILLS)
        for each in highest(metric, ids, grid.span)
    }
    limits: dict[tuple[str, str], float] = {}
    for alloc_id in ids:
        if placement := cluster.allocations.get(alloc_id):
            kills |= {(alloc_id, task) for task, at in placement.kills.items() if grid.end - at < grid.span}
            for task, at in placement.loops.items():
                if abs(grid.end - at) < DAY:
                    found[groups[alloc_id].key, task].kinds.add("restarting")
            limits |= {(alloc_id, task): each for task, each in placement.limits.items()}
    for metric in (
        ours(metrics.MEMORY_LIMIT),
        NOMAD + "memory_max_allocated",
        NOMAD + "memory_allocated",
        ours(metrics.MEMORY_RESERVED),
    ):
        unknown = sorted({alloc_id for alloc_id, _ in kills - limits.keys()})
        for alloc_id, task, size in highest(metric, unknown, grid.span):
            limits.setdefault((alloc_id, task), size / MB)
    for alloc_id, task in kills:
        distress = found[groups[alloc_id].key, task]
        distress.kinds.add("killed")
        distress.killed_at = max(distress.killed_at, limits.get((alloc_id, task), np.inf))

    for alloc_id, task, size in highest(NOMAD + "memory_mapped_file", ids, min(DAY, grid.span)):
        distress = found[groups[alloc_id].key, task]
        distress.mapped = max(distress.mapped, size / MB)
    return found


def _days(end: int, span: int) -> Grid:
    return Grid(end, min(DAY, span), max(1, span // DAY))


def _may_have_quota(task: TaskSpec) -> bool:
    return (
        task.ends
        or task.cpu_hard_limit
        or task.driver not in ("docker", "exec", "java", "podman", "raw_exec")
    )
