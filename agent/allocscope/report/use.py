"""Reads the mean and the peak MHz of each task of a batch of allocations, from one source in one window."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from allocscope.report.cluster import Cluster
from allocscope.report.patches import patches
from allocscope.report.plan import Plan, label, target_of
from allocscope.report.prometheus import Expression, Floats, Labels, Prometheus, Series
from allocscope.report.queries import ALLOCSCOPE, LOOKBACK, TICKS, Source
from allocscope.report.tracks import Mask, Tracks, summed, tracks_of
from allocscope.report.transport import TooLarge
from allocscope.report.windows import Grid

# What a chart needs of the peaks of a task that is alone in its allocation.
PEAK_POINTS = 60


class Use(NamedTuple):
    grid: Grid
    means: Tracks
    peaks: Tracks
    # By allocation: the steps at which the node's clock is a guess.
    guessed: dict[str, Mask]


class UseReader:
    def __init__(
        self, prometheus: Prometheus, cluster: Cluster, plan: Plan, source: Source, guessed_clock: float
    ) -> None:
        self.prometheus = prometheus
        self.cluster = cluster
        self.plan = plan
        self.grid = plan.grid
        self.queries = plan.queries[source]
        self.counters = source is ALLOCSCOPE
        self.guessed_clock = guessed_clock
        self.points_per_step = max(1, self.grid.step // self.queries.scrapes.shortest)
        self.guessed: dict[str, Mask] = defaultdict(lambda: np.zeros(plan.grid.size, bool))

    def read(self, ids: list[str], shorter: Use | None) -> Use:
        """`shorter` is the same batch in a shorter window, whose peaks need not be read again."""
        grid, queries = self.grid, self.queries
        whole = slice(0, grid.size)
        means = self._read(queries.mean, ids, whole)
        if shorter and grid.step % shorter.grid.step == 0 == shorter.grid.span % grid.step:
            older = grid.size - shorter.grid.span // grid.step
            peaks = self._peaks(means, older)
            for alloc_id, by_task in shorter.peaks.items():
                for task, recent in by_task.items():
                    track = peaks.setdefault(alloc_id, {}).setdefault(task, np.full(grid.size, np.nan))
                    track[older:] = np.fmax.reduce(recent.reshape(grid.size - older, -1), axis=1)
        else:
            peaks = self._peaks(means, grid.size)
        self._revise(means, queries.careful_mean, self._at_edges if self.counters else np.isinf)
        if self.counters:
            gappy = [
                each for each in ids if each not in means or np.isnan(summed(means[each].values())).any()
            ]
            for alloc_id, by_task in self._read(queries.idle, gappy, whole).items():
                tracks = means.setdefault(alloc_id, {})
                for task, zeros in by_task.items():
                    tracks[task] = np.fmax(tracks.get(task, zeros), zeros)
        return Use(grid, means, peaks, dict(self.guessed))

    def _peaks(self, means: Tracks, stop: int) -> Tracks:
        """Those of the first `stop` steps."""
        present = {each: ~np.isnan(summed(by_task.values())[:stop]) for each, by_task in means.items()}
        ids = [each for each, steps in present.items() if steps.any()]
        peaks: Tracks = {}
        if self.counters:
            # Each allocation is one run of steps, from its first sample to its last, and so in one patch.
            lives = {each: _span(present[each]) for each in ids}
            for steps, some in patches(lives, self.points_per_step):
                peaks |= self._read(self.queries.peak, some, steps)
        elif ids:
            # Only peaks that are to be added up need a point at every step.
            alone = [each for each in ids if len(means[each]) == 1 == len(self.plan.sources.get(each, ()))]
            stride = next(
                n for n in count(min(stop, math.ceil(self.grid.size / PEAK_POINTS))) if stop % n == 0
            )
            with suppress(TooLarge):
                coarse = replace(self.queries, step=self.grid.step * stride)
                peaks = self._read(coarse.peak, alone, slice(0, stop), stride)
            peaks |= self._read(
                self.queries.peak, [each for each in ids if each not in peaks], slice(0, stop)
            )
        self._revise(peaks, self.queries.careful_peak, np.isinf)
        for by_task in peaks.values():
            for track in by_task.values():
                track[np.isinf(track)] = np.nan
        return peaks

    def _read(self, expression: Expression, ids: Sequence[str], steps: slice, stride: int = 1) -> Tracks:
        part = self.grid.part(steps.start, steps.stop)

        def in_mhz(series: Series) -> Floats:
            track = np.full(self.grid.size, np.nan)
            track[steps] = series.values.repeat(stride)
            factor, guess = self._clock(series.labels)
            if guess is not False and stride == 1:
                self.guessed[series.labels.get("alloc_id", "")] |= guess & ~np.isnan(track)
            track *= factor
            return track

        strides = Grid(part.end, part.step * stride, part.size // stride)
        return tracks_of(self.prometheus.over(expression, ids, strides) if ids else (), in_mhz)

    def _revise(self, tracks: Tracks, careful: Expression, doubt: Callable[[Floats], Mask]) -> None:
        doubts = {
            (alloc_id, task): mask
            for alloc_id, by_task in tracks.items()
            for task, track in by_task.items()
            if (mask := doubt(track)).any()
        }
        wanted: dict[str, Mask] = {}
        for (alloc_id, _), mask in doubts.items():
            wanted[alloc_id] = mask | wanted.get(alloc_id, False)
        nothing = np.full(self.grid.size, np.nan)
        for steps, some in patches(wanted, self.points_per_step):
            better = self._read(careful, some, steps)
            for alloc_id in some:
                for task, old in tracks[alloc_id].items():
                    new = better.get(alloc_id, {}).get(task, nothing)
                    # A step without one sound reading stays unreadable.
                    where = ~(np.isinf(old) & np.isnan(new)) & doubts.get((alloc_id, task), False)
                    np.copyto(old[steps], new[steps], where=where[steps])

    def _at_edges(self, track: Floats) -> Mask:
        """Steps in which a counter may have begun or ended, where rate() spreads it over the whole step."""
        trailing = 1 + math.ceil(LOOKBACK / self.grid.step)
        absent = np.concatenate(([True], np.isnan(track), np.ones(trailing, bool)))
        near = np.convolve(absent, np.ones(trailing + 2), "valid") > 0
        return np.asarray((near & ~np.isnan(track)) | np.isinf(track))

    def _clock(self, labels: Labels) -> tuple[float | Floats, bool | Mask]:
        """What turns the series into MHz, and where that is a guess."""
        if self.queries.source is TICKS:
            return 1, False
        alloc_id = labels.get("alloc_id", "")
        if not self.counters:
            node = self.cluster.node_of(alloc_id, label(labels, "host"))
            return (node.clock if node else self.guessed_clock) / 100, node is None
        target = target_of(labels)
        node = self.cluster.node_of(alloc_id, node_id=self.plan.node_ids.get(target, ""))
        clock = node.clock if node else self.guessed_clock
        if (measured := self.plan.core_mhz.get(target)) is None:
            return clock, node is None
        missing = np.isnan(measured)
        return np.where(missing, clock, measured), node is None and missing


def _span(steps: Mask) -> Mask:
    return np.logical_or.accumulate(steps) & np.logical_or.accumulate(steps[::-1])[::-1]
