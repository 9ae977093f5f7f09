"""Turns the series of a batch of allocations into samples: one allocation's tasks summed at one step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocscope.report.cluster import Cluster, Group
from allocscope.report.plan import Plan, label, target_of
from allocscope.report.prometheus import Expression, Floats, Labels, Prometheus, Series
from allocscope.report.queries import ALLOCSCOPE, LOOKBACK, TICKS, Queries, Source
from allocscope.report.windows import Grid

Mask = NDArray[np.bool_]
# By allocation, then task: a value per step, NaN for none and infinite for an unreadable one.
Tracks = dict[str, dict[str, Floats]]
# Steps that need a second look are asked for in this many stretches of the window at most.
STRETCHES = 12
RESERVATION_PROBES = 6


class Samples(NamedTuple):
    """One allocation, in MHz at each step. `mean` is NaN where there is no sample."""

    mean: Floats
    peak: Floats
    # NaN where it is not known.
    reserved: Floats
    guessed: Mask
    sources: list[Source]


@dataclass
class Sampler:
    prometheus: Prometheus
    cluster: Cluster
    plan: Plan
    guessed_clock: float

    def read(self, groups: Mapping[str, Group]) -> Iterator[tuple[Group, Samples]]:
        """`groups` has the group of each allocation to read."""
        size = self.plan.grid.size
        guessed = {
            source: defaultdict[str, Mask](lambda: np.zeros(size, bool)) for source in self.plan.queries
        }
        means: dict[Source, Tracks] = {}
        peaks: dict[Source, Tracks] = {}
        reserved: Tracks = {}
        for source, queries in self.plan.queries.items():
            ids = [alloc_id for alloc_id in groups if source in self.plan.sources[alloc_id]]
            means[source], peaks[source] = self._use(queries, ids, guessed[source])
            unknown = [alloc_id for alloc_id in ids if alloc_id not in reserved]
            reserved |= self._reservations(queries, unknown, means[source])

        for alloc_id, group in groups.items():
            mean, peak, guess = np.full(size, np.nan), np.full(size, np.nan), np.zeros(size, bool)
            used: list[Source] = []
            tasks: set[str] = set()
            # Each step takes the first source that has it, so nothing counts twice.
            for source in self.plan.sources[alloc_id]:
                if not (by_task := means[source].get(alloc_id)):
                    continue
                total = _sum(by_task.values())
                take = np.isfinite(total) & np.isnan(mean)
                if take.any():
                    highest = peaks[source].get(alloc_id, {})
                    top = _sum(_at_least(highest.get(task), track) for task, track in by_task.items())
                    np.copyto(mean, total, where=take)
                    np.copyto(peak, top, where=take)
                    if alloc_id in guessed[source]:
                        guess |= guessed[source][alloc_id] & take
                    used.append(source)
                    tasks.update(by_task)
            if used:
                held = self._held(alloc_id, group, tasks, reserved.get(alloc_id, {}))
                yield group, Samples(mean, peak, np.broadcast_to(held, size), guess, used)

    def _use(self, queries: Queries, ids: list[str], guessed: dict[str, Mask]) -> tuple[Tracks, Tracks]:
        grid = self.plan.grid
        counters = queries.source is ALLOCSCOPE

        def read(expression: Expression, some: Sequence[str], start: int, stop: int, fine: bool) -> Tracks:
            part = grid.part(start, stop)
            points = len(some) * part.span // queries.scrapes.shortest if fine else 0

            def in_mhz(series: Series) -> Floats:
                factor, guess = self._clock(queries.source, series.labels, slice(start, stop))
                if guess is not False:
                    guessed[series.labels.get("alloc_id", "")][start:stop] |= guess & ~np.isnan(series.values)
                return series.values * factor

            return _tracks(self.prometheus.over(expression, some, part, points), in_mhz) if some else {}

        def revise(tracks: Tracks, careful: Expression, doubt: Callable[[Floats], Mask]) -> None:
            doubts = {
                (alloc_id, task): mask
                for alloc_id, by_task in tracks.items()
                for task, track in by_task.items()
                if (mask := doubt(track)).any()
            }
            for start, stop, keys in _stretches(doubts, grid.size):
                better = read(careful, sorted({alloc_id for alloc_id, _ in keys}), start, stop, True)
                for alloc_id, task in keys:
                    old = tracks[alloc_id][task][start:stop]
                    new = better.get(alloc_id, {}).get(task, np.full(stop - start, np.nan))
                    # A step without one sound reading stays unreadable.
                    where = doubts[alloc_id, task][start:stop] & ~(np.isinf(old) & np.isnan(new))
                    np.copyto(old, new, where=where)

        means = read(queries.mean, ids, 0, grid.size, False)
        peaks = read(queries.peak, list(means), 0, grid.size, counters)
        revise(means, queries.careful_mean, (lambda track: _at_edges(track, grid)) if counters else np.isinf)
        revise(peaks, queries.careful_peak, np.isinf)
        if counters:
            gappy = [each for each in ids if each not in means or np.isnan(_sum(means[each].values())).any()]
            for alloc_id, by_task in read(queries.idle, gappy, 0, grid.size, False).items():
                tracks = means.setdefault(alloc_id, {})
                for task, zeros in by_task.items():
                    tracks[task] = np.fmax(tracks.get(task, zeros), zeros)
        return means, peaks

    def _clock(self, source: Source, labels: Labels, steps: slice) -> tuple[float | Floats, bool | Mask]:
        """What turns the series into MHz, and where that is a guess."""
        if source is TICKS:
            return 1, False
        alloc_id = labels.get("alloc_id", "")
        if source is not ALLOCSCOPE:
            node = self.cluster.node_of(alloc_id, label(labels, "host"))
            return (node.clock if node else self.guessed_clock) / 100, node is None
        target = target_of(labels)
        node = self.cluster.node_of(alloc_id, node_id=self.plan.node_ids.get(target, ""))
        clock = node.clock if node else self.guessed_clock
        if (measured := self.plan.core_mhz.get(target)) is None:
            return clock, node is None
        missing = np.isnan(measured[steps])
        return np.where(missing, clock, measured[steps]), node is None and missing

    def _reservations(self, queries: Queries, ids: list[str], use: Tracks) -> Tracks:
        """A new reservation means a new allocation, so a few probes tell most. The rest are read whole."""
        grid = self.plan.grid

        def read(some: list[str], where: Grid) -> Tracks:
            series = self.prometheus.over(queries.reserved, some, where) if some else ()
            return _tracks(series, lambda each: each.values / queries.source.reserved_per_mhz)

        ids = [alloc_id for alloc_id in ids if alloc_id in use]
        stride = math.ceil(grid.size / RESERVATION_PROBES)
        probes = read(ids, Grid(grid.end, stride * grid.step, math.ceil(grid.size / stride)))
        reserved: Tracks = {}
        for alloc_id, by_task in probes.items():
            values = {task: set(track[np.isfinite(track)].tolist()) for task, track in by_task.items()}
            if by_task.keys() >= use.get(alloc_id, {}).keys() and all(len(v) == 1 for v in values.values()):
                reserved[alloc_id] = {task: np.array(only.pop()) for task, only in values.items()}
        for alloc_id, by_task in read([each for each in ids if each not in reserved], grid).items():
            reserved[alloc_id] = {task: _held_on(t) for task, t in by_task.items() if np.isfinite(t).any()}
        return reserved

    def _held(self, alloc_id: str, group: Group, tasks: set[str], recorded: dict[str, Floats]) -> Floats:
        """The reservation from the metrics; failing that from the allocation; failing that today's."""
        known = self.cluster.allocations.get(alloc_id)
        by_task = {task: np.array(mhz) for task, mhz in known.tasks.items()} if known else {}
        by_task |= recorded
        for task in (tasks if by_task else group.tasks.keys()) - by_task.keys():
            today = group.tasks.get(task, 0)
            by_task[task] = np.array(np.nan if today is None else today)
        return group.held(by_task) if by_task else np.array(np.nan)


def _tracks(found: Iterable[Series], convert: Callable[[Series], Floats]) -> Tracks:
    """A task may have several series: from two replicas, two scrape jobs, or a change of labels."""
    twins: dict[tuple[str, str], list[tuple[Labels, Floats]]] = defaultdict(list)
    for series in found:
        key = series.labels.get("alloc_id", ""), label(series.labels, "task")
        twins[key].append((series.labels, convert(series)))
    tracks: Tracks = defaultdict(dict)
    for (alloc_id, task), each in twins.items():
        if len(each) > 1:
            each.sort(key=lambda twin: sorted(twin[0].items()))
        merged = each[0][1]
        for _, other in each[1:]:
            merged = np.where(np.isfinite(merged) | np.isnan(other), merged, other)
        tracks[alloc_id][task] = merged
    return dict(tracks)


def _sum(tracks: Iterable[Floats]) -> Floats:
    """Of the tasks that are there: NaN only where none is."""
    total, *rest = tracks
    for track in rest:
        total = np.fmax(total + track, np.fmax(total, track))
    return total


def _at_least(peak: Floats | None, mean: Floats) -> Floats:
    return mean if peak is None else np.where(np.isfinite(peak) & (peak > mean), peak, mean)


def _at_edges(track: Floats, grid: Grid) -> Mask:
    """Steps in which a counter may have begun or ended, where rate() would spread it over the whole step."""
    trailing = 1 + math.ceil(LOOKBACK / grid.step)
    absent = np.concatenate(([True], np.isnan(track), np.ones(trailing, bool)))
    near = np.lib.stride_tricks.sliding_window_view(absent, trailing + 2).any(axis=1)
    return np.asarray((near & ~np.isnan(track)) | np.isinf(track))


def _stretches(
    doubts: Mapping[tuple[str, str], Mask], size: int
) -> Iterator[tuple[int, int, list[tuple[str, str]]]]:
    """Runs of steps that cover the doubts, each with the tasks that have one there."""
    if not doubts:
        return
    keys, masks = list(doubts), np.array(list(doubts.values()))
    length = math.ceil(size / STRETCHES)
    for start in range(0, size, length):
        rows, steps = np.nonzero(masks[:, start : start + length])
        if len(rows):
            yield start + int(steps.min()), start + int(steps.max()) + 1, [keys[r] for r in np.unique(rows)]


def _held_on(track: Floats) -> Floats:
    """Fills each gap with the value before it. allocscope serves 0 for a task that has ended."""
    sound = np.isfinite(track)
    known = np.flatnonzero(sound & (track > 0) if (track[sound] > 0).any() else sound)
    return track[known[np.maximum(np.searchsorted(known, np.arange(len(track)), side="right") - 1, 0)]]
