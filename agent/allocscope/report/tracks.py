"""A task's values at each step of a window: NaN where there is none, infinite where it is unreadable."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from allocscope.report.prometheus import Floats, Labels, Series
from allocscope.report.spelling import task_of

Mask = NDArray[np.bool_]
# By allocation, then task.
Tracks = dict[str, dict[str, Floats]]


def tracks_of(found: Iterable[Series], convert: Callable[[Series], Floats]) -> Tracks:
    """A task may have several series: from two replicas, two scrape jobs, or a change of labels."""
    twins: dict[tuple[str, str], list[tuple[Labels, Floats]]] = defaultdict(list)
    for series in found:
        twins[task_of(series.labels)].append((series.labels, convert(series)))
    tracks: Tracks = {}
    for (alloc_id, task), each in twins.items():
        if len(each) > 1:
            each.sort(key=lambda twin: sorted(twin[0].items()))
        merged = each[0][1]
        for _, other in each[1:]:
            merged = np.where(np.isfinite(merged) | np.isnan(other), merged, other)
        tracks.setdefault(alloc_id, {})[task] = merged
    return tracks


def summed(tracks: Iterable[Floats]) -> Floats:
    """Of the tasks that are there: NaN only where none is."""
    total, *rest = tracks
    for track in rest:
        total = np.fmax(total + track, np.fmax(total, track))
    return total
