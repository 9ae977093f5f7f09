"""What each allocation had reserved, at the time of its samples."""

import math
from collections.abc import Iterator

import numpy as np

from allocscope.report.cluster import Group, Placement
from allocscope.report.prometheus import Floats, Prometheus
from allocscope.report.queries import Queries
from allocscope.report.tracks import Tracks, tracks_of
from allocscope.report.windows import Grid

PROBES = 4
# A step is not worth a query of its own if it tells of less than this share of the allocations.
LEAST_SHARE = 0.1


def read_reservations(
    prometheus: Prometheus, queries: Queries, grid: Grid, use: Tracks, earlier: Tracks
) -> Tracks:
    """A new reservation means a new allocation, so one reading tells it, also one from another window.

    Each probe is a query of its own, as Prometheus 2 reads every scrape between the steps of one query.
    """

    def read(ids: list[str], where: Grid) -> Tracks:
        series = prometheus.over(queries.reserved, ids, where) if ids else ()
        return tracks_of(series, lambda each: each.values / queries.source.reserved_per_mhz)

    def tells(alloc_id: str, by_task: dict[str, Floats]) -> bool:
        steady = all(mhz.size == 1 and 0 < mhz.item() < math.inf for mhz in by_task.values())
        return steady and by_task.keys() >= use.get(alloc_id, {}).keys()

    reserved = {each: earlier[each] for each in use if tells(each, earlier.get(each, {}))}
    for step, ids in _probes({each: tasks for each, tasks in use.items() if each not in reserved}):
        for alloc_id, by_task in read(ids, grid.part(step, step + 1)).items():
            if tells(alloc_id, by_task):
                reserved[alloc_id] = {task: mhz.squeeze() for task, mhz in by_task.items()}
    for alloc_id, by_task in read([each for each in use if each not in reserved], grid).items():
        reserved[alloc_id] = {
            task: _filled(each) for task, each in by_task.items() if np.isfinite(each).any()
        }
    return reserved


def _probes(use: Tracks) -> Iterator[tuple[int, list[str]]]:
    """The steps at which the most allocations run all of their tasks, each with those not yet met."""
    ids = np.array(list(use), object)
    running = np.array([~np.isnan(sum(by_task.values())) for by_task in use.values()])
    for _ in range(PROBES if use else 0):
        step = int(running.sum(axis=0).argmax())
        met = running[:, step]
        if met.sum() < LEAST_SHARE * len(use):
            return
        yield step, ids[met].tolist()
        ids, running = ids[~met], running[~met]


def held(group: Group, known: Placement | None, recorded: dict[str, Floats], seen: set[str]) -> Floats:
    """From the metrics; failing that from the allocation; failing that today's. NaN if none tells."""
    by_task = {task: np.array(mhz) for task, mhz in known.cpu.items()} if known else {}
    by_task |= recorded
    for task in (seen if by_task else group.tasks.keys()) - by_task.keys():
        today = group.tasks[task].cpu if task in group.tasks else 0
        by_task[task] = np.array(np.nan if today is None else today)
    return group.held(by_task) if by_task else np.array(np.nan)


def _filled(track: Floats) -> Floats:
    """Each gap gets the value before it. allocscope serves 0 for a task that has ended: a gap too."""
    sound = np.isfinite(track)
    known = np.flatnonzero(sound & (track > 0) if (track[sound] > 0).any() else sound)
    return track[known[np.maximum(np.searchsorted(known, np.arange(len(track)), side="right") - 1, 0)]]
