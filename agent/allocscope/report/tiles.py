"""Plans subqueries as tiles: some allocations over some steps. A tile costs its area, wanted or not."""

from collections.abc import Iterator, Mapping

import numpy as np

from allocscope.report.tracks import Mask

# Prometheus holds a subquery's points in memory, at 16 bytes each, and by default refuses 50 million.
MAX_POINTS = 5_000_000
# Up to this many, one more query costs more than the points that it would spare.
SMALL_POINTS = 100_000
# Beyond that, a tile is at most this many times as large as what is wanted of it.
MAX_WASTE = 3


def tiles(wanted: Mapping[str, Mask], points_per_step: int) -> Iterator[tuple[slice, list[str]]]:
    """Steps and allocations to ask for together, which cover all that is wanted. No run of steps is cut."""
    runs = sorted(
        (first, last, alloc_id)
        for alloc_id, mask in wanted.items()
        for first, last in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    )
    ids: set[str] = set()
    start = stop = needed = 0
    for first, last, alloc_id in runs:
        points = (len(ids) + (alloc_id not in ids)) * (max(stop, last) - start) * points_per_step
        worth = max(SMALL_POINTS, MAX_WASTE * (needed + last - first) * points_per_step)
        if ids and points > min(worth, MAX_POINTS):
            yield slice(start, stop), sorted(ids)
            ids = set()
        if not ids:
            start, stop, needed = first, last, 0
        ids.add(alloc_id)
        stop, needed = max(stop, last), needed + last - first
    if ids:
        yield slice(start, stop), sorted(ids)
