"""Turns the series of a batch of allocations into samples: one allocation's tasks summed at one step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from allocscope.report.cluster import Cluster, Group
from allocscope.report.plan import Plan
from allocscope.report.prometheus import Floats, Prometheus
from allocscope.report.queries import Source
from allocscope.report.reservations import held, read_reservations
from allocscope.report.tracks import Mask, Tracks, summed
from allocscope.report.use import Use, UseReader


class Samples(NamedTuple):
    """One allocation, in MHz at each step. `mean` and `peak` are NaN where there is no sample."""

    mean: Floats
    peak: Floats
    # One value for all steps, or one for each. NaN where it is not known.
    reserved: Floats
    guessed: int
    sources: list[Source]


@dataclass
class Sampler:
    """For one batch, whose windows are read from the shortest to the longest."""

    prometheus: Prometheus
    cluster: Cluster
    guessed_clock: float
    _shorter: dict[Source, Use] = field(default_factory=dict)
    _recorded: Tracks = field(default_factory=dict)

    def read(self, plan: Plan, groups: Mapping[str, Group]) -> Iterator[tuple[Group, Samples]]:
        """`groups` has the group of each allocation to read."""
        uses: dict[Source, Use] = {}
        recorded: Tracks = {}
        for source, queries in plan.queries.items():
            ids = [alloc_id for alloc_id in groups if source in plan.sources[alloc_id]]
            reader = UseReader(self.prometheus, self.cluster, plan, source, self.guessed_clock)
            uses[source] = use = reader.read(ids, self._shorter.get(source))
            unknown = {alloc_id: tasks for alloc_id, tasks in use.means.items() if alloc_id not in recorded}
            recorded |= read_reservations(self.prometheus, queries, plan.grid, unknown, self._recorded)
        self._recorded = recorded
        self._shorter = {source: use._replace(means={}) for source, use in uses.items()}

        for alloc_id, group in groups.items():
            mean, peak = np.full((2, plan.grid.size), np.nan)
            guessed, sources, tasks = 0, [], set[str]()
            # Each step takes the first source that has it, so nothing counts twice.
            for source, use in uses.items():
                if not (by_task := use.means.get(alloc_id)):
                    continue
                total = _together(group, by_task)
                take: Mask = np.isfinite(total) & np.isnan(mean)
                if take.any():
                    peaks = use.peaks.get(alloc_id, {})
                    top = _together(
                        group,
                        {task: _at_least(peaks.get(task, each), each) for task, each in by_task.items()},
                    )
                    np.copyto(mean, total, where=take)
                    np.copyto(peak, top, where=take)
                    if alloc_id in use.guessed:
                        guessed += int(np.count_nonzero(use.guessed[alloc_id] & take))
                    sources.append(source)
                    tasks.update(by_task)
            if sources:
                reserved = held(
                    group, self.cluster.allocations.get(alloc_id), recorded.get(alloc_id, {}), tasks
                )
                yield group, Samples(mean, peak, reserved, guessed, sources)


def _together(group: Group, by_task: dict[str, Floats]) -> Floats:
    """The sum, except that a prestart or poststop task is not added to tasks that it never ran beside."""
    total = summed(by_task.values())
    if not group.phases or len(by_task) == 1:
        return total
    return np.where(
        np.isnan(total), total, group.held({task: np.fmax(each, 0) for task, each in by_task.items()})
    )


def _at_least(peak: Floats, mean: Floats) -> Floats:
    """A task has a peak exactly where it has a mean."""
    return np.where(peak > mean, peak, mean)
