"""Measures a batch of whole groups in each window, and advises on their tasks. Only the results are kept."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from allocscope.report import wording
from allocscope.report.advice import CUT_RUN_SHARE, Evidence, Policy, advise, no_advice
from allocscope.report.cluster import Cluster, Group, GroupKey
from allocscope.report.demand import Doubt, Readings, TaskPool
from allocscope.report.distress import Distress, read_distress
from allocscope.report.memory import PEAK, read_memory
from allocscope.report.model import Figures, Gap, TaskAdvice
from allocscope.report.options import Options
from allocscope.report.plan import Plan
from allocscope.report.prometheus import Prometheus
from allocscope.report.queries import ALLOCSCOPE, PERCENT, TICKS
from allocscope.report.resources import CPU, MEMORY, Resource
from allocscope.report.samples import Measured, Sampler
from allocscope.report.spelling import task_of
from allocscope.report.statistics import Pool
from allocscope.report.windows import DAY, ReportWindow

# A reply about this many takes up to about 20 MB for each task that they have.
BATCH_ALLOCATIONS = 1000
# A system job runs on every node, and in a large fleet some node is always out of sight.
SYSTEM_TOLERANCE = 0.1
# Nomad goes on publishing a task's last reading for a minute, and its first may be 0.
BRIEF_SECONDS = 180

TaskKey = tuple[GroupKey, str]


class Batch:
    def __init__(
        self, prometheus: Prometheus, cluster: Cluster, options: Options, keys: list[GroupKey], clock: float
    ) -> None:
        self.prometheus, self.cluster, self.options, self.keys = prometheus, cluster, options, keys
        self.figures: dict[ReportWindow, dict[GroupKey, Figures | Gap]] = {}
        self._new_sampler = partial(Sampler, prometheus, cluster, clock)
        self._sampler = self._new_sampler()
        self._pools: dict[tuple[ReportWindow, Resource], dict[TaskKey, TaskPool]] = defaultdict(dict)
        self._distress: dict[TaskKey, Distress] = defaultdict(Distress)
        self._missing: dict[GroupKey, str] = {}
        self._contested: set[GroupKey] = set()

    def measure(self, window: ReportWindow, plan: Plan) -> None:
        """The windows come from the shortest to the longest."""
        sizing = window == self.options.sizing_window
        members = [each for key in self.keys for each in plan.groups.get(key, ())]
        pools: dict[GroupKey, Pool] = defaultdict(lambda: Pool(plan.grid))
        at_end = set()
        for start in range(0, len(members), BATCH_ALLOCATIONS):
            ids = members[start : start + BATCH_ALLOCATIONS]
            # A group that is larger than a batch is read in parts, which keep nothing for the next window.
            sampler = self._sampler if len(members) <= BATCH_ALLOCATIONS else self._new_sampler()
            measured = list(sampler.read(plan, ids, bursts=sizing))
            for alloc_id, group, samples, tasks in measured:
                pool, placement = pools[group.key], self.cluster.allocations.get(alloc_id)
                pool.partial |= any(Doubt.UNMEASURED in each.doubts for each in tasks.values())
                if samples and pool.add(samples, ended=bool(placement and placement.ended < plan.grid.end)):
                    at_end.add(alloc_id)
            if sizing:
                self._read_for_sizing(window, plan, measured)
            for each in measured:
                # Runs are told apart by their allocations, which the longest window has all of.
                lasting = {
                    name: readings
                    for name, readings in each.tasks.items()
                    if sizing or not _ends(each.group, name)
                }
                self._pool(window, plan, CPU, each.group, lasting)
        if not self.figures:
            self._find_missing(pools, at_end)
        if sizing:
            self._find_missing_runs(plan)
        for key in self._missing.keys() & pools.keys():
            pools[key].partial = True
        self._contested |= plan.contested
        self.figures[window] = {key: pool.figures() for key, pool in pools.items()}

    def advice(self) -> dict[GroupKey, list[TaskAdvice]]:
        policy = Policy(self.options.headroom, self.options.min_history, self.cluster.least_cpu)
        return {key: self._advise(self.cluster.groups[key], policy) for key in self.keys}

    def _advise(self, group: Group, policy: Policy) -> list[TaskAdvice]:
        if group.key in self._contested:
            return [no_advice(task, "several clusters", wording.CONTESTED) for task in group.tasks.values()]
        advice = []
        for name, task in group.tasks.items():
            key = group.key, name
            pools = {
                CPU: self._cpu_pool(key),
                MEMORY: self._pools[self.options.sizing_window, MEMORY].get(key),
            }
            known = {resource: pool for resource, pool in pools.items() if pool}
            advice.append(
                advise(
                    group,
                    task,
                    Evidence(known, self._distress[key], self._missing.get(group.key, "")),
                    policy,
                )
            )
        return advice

    def _cpu_pool(self, key: TaskKey) -> TaskPool | None:
        """The sizing window's, or for a task under a day old that of the finest window which holds it."""
        longest = self._pools[self.options.sizing_window, CPU].get(key)
        age = 0
        if longest and longest.measured.any():
            age = (len(longest.measured) - int(longest.measured.argmax())) * longest.demand.step
        for window in self.options.windows:
            if age <= window.span <= DAY and (pool := self._pools[window, CPU].get(key)):
                return pool
        return longest

    def _read_for_sizing(self, window: ReportWindow, plan: Plan, measured: list[Measured]) -> None:
        ids = [each.alloc_id for each in measured]
        memory = read_memory(self.prometheus, plan, {each.alloc_id: each.tasks for each in measured})
        brief = self._brief_runs(plan, measured)
        nothing = np.full(plan.grid.size, np.nan)
        for alloc_id, group, _, tasks in measured:
            for name, task in group.tasks.items():
                for found, exact in ((tasks, ALLOCSCOPE.name), (memory[alloc_id], PEAK.name)):
                    if group.is_batch and task.phase == "main":
                        found.setdefault(name, Readings(nothing, nothing, {}, []))
                    readings = found.get(name)
                    unsure = readings and (
                        not readings.sources or ((alloc_id, name) in brief and exact not in readings.sources)
                    )
                    if task.ends and readings and unsure:
                        readings.doubts[Doubt.BRIEF] = ~np.isnan(readings.levels)
            self._pool(window, plan, MEMORY, group, memory[alloc_id])
        for key, distress in read_distress(self.prometheus, plan, self.cluster, ids).items():
            self._distress[key].merge(distress)

    def _brief_runs(self, plan: Plan, measured: list[Measured]) -> set[tuple[str, str]]:
        """The runs that scrapes alone cannot tell much about."""
        runs = {(each.alloc_id, name) for each in measured for name in each.tasks if _ends(each.group, name)}
        ids = sorted({alloc_id for alloc_id, _ in runs})
        for source in (TICKS, PERCENT, ALLOCSCOPE):
            if (queries := plan.queries.get(source)) and (some := plan.having(source, ids)):
                for series in self.prometheus.over(queries.readings, some, plan.grid):
                    if np.nansum(series.values) * queries.scrapes.shortest >= BRIEF_SECONDS:
                        runs.discard(task_of(series.labels))
        return runs

    def _pool(
        self,
        window: ReportWindow,
        plan: Plan,
        resource: Resource,
        group: Group,
        tasks: Mapping[str, Readings],
    ) -> None:
        pools = self._pools[window, resource]
        for name in tasks.keys() & group.tasks.keys():
            if (key := (group.key, name)) not in pools:
                pools[key] = TaskPool(
                    plan.grid.size, plan.grid.step, by_run=_ends(group, name), tolerance=_tolerance(group)
                )
            pools[key].add(tasks[name])

    def _find_missing(self, pools: Mapping[GroupKey, Pool], at_end: set[str]) -> None:
        """Allocations of which Prometheus has nothing at all, as when only some nodes are scraped."""
        for key in self.keys:
            group = self.cluster.groups[key]
            if group.is_batch:
                continue
            seen, expected = len(at_end.intersection(group.settled)), len(group.settled)
            lacking = expected - seen > _tolerance(group) * expected
            if not group.settled and key in pools:
                # Nomad cannot tell what ran at that time, and the count may have changed since.
                seen, expected = pools[key].most_at_once, group.wanted or group.running
                lacking = 0 < 2 * seen <= expected
            if lacking:
                self._missing[key] = wording.missing(seen, expected)

    def _find_missing_runs(self, plan: Plan) -> None:
        """The same for a batch job, from the runs that Nomad remembers."""
        for key in self.keys:
            group = self.cluster.groups[key]
            runs = group.settled + group.finished
            if group.is_batch and (seen := sum(each in plan.group_of for each in runs)) < CUT_RUN_SHARE * len(
                runs
            ):
                self._missing[key] = wording.missing(seen, len(runs))


def _ends(group: Group, task: str) -> bool:
    return task in group.tasks and group.tasks[task].ends


def _tolerance(group: Group) -> float:
    return SYSTEM_TOLERANCE if group.job_type == "system" else 0
