"""Turns the CPU series of a batch of allocations into readings of each task, and samples of their sums."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from allocscope.report.cluster import Cluster, Group
from allocscope.report.demand import BLIND_STEPS, Doubt, Readings
from allocscope.report.plan import Plan
from allocscope.report.prometheus import Floats, Prometheus
from allocscope.report.queries import ALLOCSCOPE, SOURCES, CpuSource
from allocscope.report.reservations import held, read_reservations
from allocscope.report.tracks import Mask, Tracks, summed, tracks_of
from allocscope.report.use import Use, UseReader


class Samples(NamedTuple):
    """One allocation, in MHz at each step. `mean` and `peak` are NaN where there is no sample."""

    mean: Floats
    peak: Floats
    # One value for all steps, or one for each. NaN where it is not known.
    reserved: Floats
    guessed: int
    sources: list[str]


class Measured(NamedTuple):
    alloc_id: str
    group: Group
    # None if none of its tasks has a figure.
    samples: Samples | None
    tasks: dict[str, Readings]


@dataclass
class Sampler:
    """For one batch, whose windows are read from the shortest to the longest."""

    prometheus: Prometheus
    cluster: Cluster
    guessed_clock: float
    _shorter: dict[CpuSource, Use] = field(default_factory=dict)
    _recorded: Tracks = field(default_factory=dict)

    def read(self, plan: Plan, ids: list[str], *, bursts: bool) -> Iterator[Measured]:
        uses: dict[CpuSource, Use] = {}
        recorded: Tracks = {}
        for source, queries in plan.queries.items():
            reader = UseReader(self.prometheus, self.cluster, plan, source, self.guessed_clock)
            use = uses[source] = reader.read(plan.having(source, ids), self._shorter.get(source), bursts)
            unknown = {
                alloc_id: use.idle.get(alloc_id, {}) | use.means.get(alloc_id, {})
                for alloc_id in ids
                if alloc_id not in recorded and (alloc_id in use.means or alloc_id in use.idle)
            }
            recorded |= read_reservations(self.prometheus, queries, plan.grid, unknown, self._recorded)
        self._recorded = recorded
        self._shorter = {source: Use(use.grid, peaks=use.peaks) for source, use in uses.items()}
        unseen = self._unseen(plan, ids, uses)

        for alloc_id in ids:
            group = plan.group_of[alloc_id]
            tasks, highest = _by_task(alloc_id, group, uses)
            samples = None
            if tasks:
                guesses = [
                    each.doubts[Doubt.GUESSED] for each in tasks.values() if Doubt.GUESSED in each.doubts
                ]
                names = {name for each in tasks.values() for name in each.sources}
                samples = Samples(
                    _together(group, {task: each.levels for task, each in tasks.items()}),
                    _together(group, highest),
                    held(
                        group, self.cluster.allocations.get(alloc_id), recorded.get(alloc_id, {}), set(tasks)
                    ),
                    int(np.count_nonzero(np.any(guesses, axis=0))) if guesses else 0,
                    [source.name for source in SOURCES if source.name in names],
                )
            for task, running in unseen.get(alloc_id, {}).items():
                nothing = np.full(plan.grid.size, np.nan)
                readings = tasks.get(task) or Readings(nothing, nothing, {}, [])
                if np.count_nonzero(blind := (running > 0) & np.isnan(readings.levels)) >= BLIND_STEPS:
                    readings.doubts[Doubt.UNMEASURED] = blind
                    tasks[task] = readings
            yield Measured(alloc_id, group, samples, tasks)

    def _unseen(self, plan: Plan, ids: list[str], uses: Mapping[CpuSource, Use]) -> Tracks:
        """Above 0 where a task ran that a source has no figure for."""

        def lacks_a_task(alloc_id: str) -> bool:
            seen = {
                task
                for use in uses.values()
                for each in (use.means, use.idle)
                for task in each.get(alloc_id, ())
            }
            return any(
                name not in seen and not task.ends for name, task in plan.group_of[alloc_id].tasks.items()
            )

        lacking = list(filter(lacks_a_task, ids))
        unseen: Tracks = {}
        for source, queries in plan.queries.items():
            if some := plan.having(source, [each for each in lacking if each not in unseen]):
                unseen |= tracks_of(
                    self.prometheus.over(queries.reserved, some, plan.grid), lambda each: each.values
                )
        for alloc_id, by_task in uses[ALLOCSCOPE].unmeasured.items() if ALLOCSCOPE in uses else ():
            unseen[alloc_id] = {task: each + 1 for task, each in by_task.items()} | unseen.get(alloc_id, {})
        return unseen


def _by_task(
    alloc_id: str, group: Group, uses: Mapping[CpuSource, Use]
) -> tuple[dict[str, Readings], dict[str, Floats]]:
    """Each step of each task takes the first source that has it. Also returns the tasks' highest scrapes."""
    layers = [(source, use, use.means) for source, use in uses.items()]
    if counters := uses.get(ALLOCSCOPE):
        layers.append((ALLOCSCOPE, counters, counters.idle))
    tasks: dict[str, Readings] = {}
    highest: dict[str, Floats] = {}
    for source, use, means in layers:
        for task, mean in means.get(alloc_id, {}).items():
            earlier = tasks.get(task)
            take: Mask = np.isfinite(mean) & np.isnan(earlier.levels) if earlier else np.isfinite(mean)
            if not take.any():
                continue
            mean = np.where(take, mean, np.nan)
            peak, burst = (
                _at_least(each.get(alloc_id, {}).get(task), mean) for each in (use.peaks, use.bursts)
            )
            doubts = {}
            if alloc_id in use.guessed and (guessed := use.guessed[alloc_id] & take).any():
                doubts[Doubt.GUESSED] = guessed
            if means is use.idle:
                if not earlier:
                    doubts[Doubt.IDLE] = take
            elif source is not ALLOCSCOPE:
                # A step at either end of a counter's life is no reason for doubt.
                at_edge = earlier and np.count_nonzero(take) < BLIND_STEPS
                if task in group.tasks and group.tasks[task].driver == "raw_exec" and not at_edge:
                    doubts[Doubt.SAMPLED] = take
                if not earlier and counters and alloc_id in counters.asked:
                    doubts[Doubt.FALLBACK] = take
            if earlier:
                mean, burst = np.fmax(earlier.levels, mean), np.fmax(earlier.peaks, burst)
                peak = np.fmax(highest[task], peak)
                doubts |= {doubt: steps | doubts.get(doubt, False) for doubt, steps in earlier.doubts.items()}
            tasks[task] = Readings(mean, burst, doubts, [*(earlier.sources if earlier else ()), source.name])
            highest[task] = peak
    return tasks, highest


def _together(group: Group, by_task: dict[str, Floats]) -> Floats:
    """The sum, except that a prestart or poststop task is not added to tasks that it never ran beside."""
    total = summed(by_task.values())
    if len(by_task) == 1 or not group.is_staged:
        return total
    return np.where(
        np.isnan(total), total, group.held({task: np.fmax(each, 0) for task, each in by_task.items()})
    )


def _at_least(peak: Floats | None, mean: Floats) -> Floats:
    """A task has a peak exactly where it has a mean."""
    return mean if peak is None else np.where(peak > mean, peak, mean)
