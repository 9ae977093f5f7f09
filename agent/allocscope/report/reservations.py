"""What each allocation had reserved, at the time of its samples."""

import math

import numpy as np

from allocscope.report.cluster import Allocation, Group
from allocscope.report.prometheus import Floats, Prometheus
from allocscope.report.queries import Queries
from allocscope.report.tracks import Tracks, tracks_of
from allocscope.report.windows import Grid

PROBES = 4


def read_reservations(prometheus: Prometheus, queries: Queries, grid: Grid, use: Tracks) -> Tracks:
    """A new reservation means a new allocation, so a few probes tell most. The rest are read whole."""

    def read(ids: list[str], where: Grid) -> Tracks:
        series = prometheus.over(queries.reserved, ids, where) if ids else ()
        return tracks_of(series, lambda each: each.values / queries.source.reserved_per_mhz)

    stride = max(1, (grid.size - 1) // (PROBES - 1))
    reserved: Tracks = {}
    for alloc_id, by_task in read(
        list(use), Grid(grid.end, stride * grid.step, min(PROBES, grid.size))
    ).items():
        values = {task: set(filter(math.isfinite, track.tolist())) for task, track in by_task.items()}
        steady = all(len(each) == 1 and 0 not in each for each in values.values())
        if steady and by_task.keys() >= use.get(alloc_id, {}).keys():
            reserved[alloc_id] = {task: np.array(only.pop()) for task, only in values.items()}
    for alloc_id, by_task in read([each for each in use if each not in reserved], grid).items():
        reserved[alloc_id] = {
            task: _filled(each) for task, each in by_task.items() if np.isfinite(each).any()
        }
    return reserved


def held(group: Group, known: Allocation | None, recorded: dict[str, Floats], seen: set[str]) -> Floats:
    """From the metrics; failing that from the allocation; failing that today's. NaN if none tells."""
    by_task = {task: np.array(mhz) for task, mhz in known.tasks.items()} if known else {}
    by_task |= recorded
    for task in (seen if by_task else group.tasks.keys()) - by_task.keys():
        today = group.tasks.get(task, 0)
        by_task[task] = np.array(np.nan if today is None else today)
    return group.held(by_task) if by_task else np.array(np.nan)


def _filled(track: Floats) -> Floats:
    """Each gap gets the value before it. allocscope serves 0 for a task that has ended: a gap too."""
    sound = np.isfinite(track)
    known = np.flatnonzero(sound & (track > 0) if (track[sound] > 0).any() else sound)
    return track[known[np.maximum(np.searchsorted(known, np.arange(len(track)), side="right") - 1, 0)]]
