"""Reads the mean and the peak MHz of each task of a batch of allocations, from one source in one window."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from allocscope.report.cluster import Cluster
from allocscope.report.index import target_of
from allocscope.report.plan import Plan
from allocscope.report.prometheus import Expression, Floats, Labels, Prometheus, Series
from allocscope.report.queries import ALLOCSCOPE, BURST_SECONDS, LOOKBACK, TICKS, CpuSource
from allocscope.report.spelling import label
from allocscope.report.tiles import tiles
from allocscope.report.tracks import Mask, Tracks, summed, tracks_of
from allocscope.report.transport import TooLarge
from allocscope.report.windows import Grid

# A task that lived for fewer scrapes is measured over its life. Below a second, Nomad's times are too rough.
BRIEF_SCRAPES, LEAST_LIFE = 8, 1


@dataclass
class Use:
    grid: Grid
    asked: set[str] = field(default_factory=set)
    means: Tracks = field(default_factory=dict)
    # The highest scrape, and the busiest five minutes.
    peaks: Tracks = field(default_factory=dict)
    bursts: Tracks = field(default_factory=dict)
    # 0 where allocscope measured a task that has no counter; and where it says that it did not measure one.
    idle: Tracks = field(default_factory=dict)
    unmeasured: Tracks = field(default_factory=dict)
    # By allocation: the steps at which the node's clock is a guess.
    guessed: dict[str, Mask] = field(default_factory=dict)


class UseReader:
    def __init__(
        self, prometheus: Prometheus, cluster: Cluster, plan: Plan, source: CpuSource, guessed_clock: float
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

    def read(self, ids: list[str], shorter: Use | None, bursts: bool) -> Use:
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
        use = Use(grid, set(ids), means, peaks)
        if bursts and grid.step > BURST_SECONDS:
            use.bursts = self._subquery(queries.burst, means, grid.size, grid.step // BURST_SECONDS)
            _drop_unreadable(use.bursts)
        if self.counters:
            self._over_lives(ids, means)
            use.unmeasured = self._read(queries.unmeasured, ids, whole, convert=False)
            for alloc_id, by_task in use.unmeasured.items():
                for task in by_task.keys() & means.get(alloc_id, {}).keys():
                    means[alloc_id][task][by_task[task] == 0] = np.nan
            use.idle = self._read(
                queries.idle, [each for each in ids if self._has_gaps(each, means)], whole, convert=False
            )
        use.guessed = dict(self.guessed)
        return use

    def _has_gaps(self, alloc_id: str, means: Tracks) -> bool:
        by_task = means.get(alloc_id, {})
        lasting = (name for name, task in self.plan.group_of[alloc_id].tasks.items() if not task.ends)
        return not by_task or any(name not in by_task or np.isnan(by_task[name]).any() for name in lasting)

    def _over_lives(self, ids: list[str], means: Tracks) -> None:
        """A counter starts at 0 with its task, so its last value over the task's life is the mean."""
        grid, scrape = self.grid, self.queries.scrapes.longest
        lives = {
            (alloc_id, task): life
            for alloc_id in ids
            if (placement := self.cluster.allocations.get(alloc_id))
            for task, life in placement.lives.items()
            if LEAST_LIFE <= life.end - life.start < BRIEF_SCRAPES * scrape
            and scrape <= grid.end - life.end < grid.span
        }
        brief = sorted({alloc_id for alloc_id, _ in lives})
        totals = self._read(self.queries.highest(ALLOCSCOPE.use), brief, slice(0, grid.size))
        for (alloc_id, task), life in lives.items():
            if (total := totals.get(alloc_id, {}).get(task)) is not None:
                track = means.setdefault(alloc_id, {})[task] = np.full(grid.size, np.nan)
                step = math.ceil((life.end - grid.first) / grid.step)
                track[step] = np.fmax.reduce(total) / (life.end - life.start)

    def _subquery(self, expression: Expression, means: Tracks, stop: int, points_per_step: int) -> Tracks:
        """Each allocation is one run of steps, from its first sample to its last, and so in one tile."""
        lives = {each: _span(~np.isnan(summed(by_task.values())[:stop])) for each, by_task in means.items()}
        found: Tracks = {}
        for steps, some in tiles(lives, points_per_step):
            found |= self._read(expression, some, steps)
        return found

    def _peaks(self, means: Tracks, stop: int) -> Tracks:
        """Those of the first `stop` steps."""
        peaks: Tracks = {}
        if self.counters:
            peaks = self._subquery(self.queries.peak, means, stop, self.points_per_step)
        elif ids := [
            each for each, by_task in means.items() if not np.isnan(summed(by_task.values())[:stop]).all()
        ]:
            # Only peaks that are to be added up need a point at every step. For the others one for each point
            # of the chart will do, if it lies within that point.
            alone = [each for each in ids if len(means[each]) == 1 == len(self.plan.found[each].sources)]
            stride = math.gcd(self.grid.steps_per_point, stop, self.grid.size)
            with suppress(TooLarge):
                coarse = replace(self.queries, step=self.grid.step * stride)
                peaks = self._read(coarse.peak, alone, slice(0, stop), stride)
            peaks |= self._read(
                self.queries.peak, [each for each in ids if each not in peaks], slice(0, stop)
            )
        self._revise(peaks, self.queries.careful_peak, np.isinf)
        _drop_unreadable(peaks)
        return peaks

    def _read(
        self,
        expression: Expression,
        ids: Sequence[str],
        steps: slice,
        stride: int = 1,
        *,
        convert: bool = True,
    ) -> Tracks:
        part = self.grid.part(steps.start, steps.stop)

        def in_mhz(series: Series) -> Floats:
            track = np.full(self.grid.size, np.nan)
            track[steps] = series.values.repeat(stride)
            factor, guess = self._clock(series.labels) if convert else (1, False)
            if guess is not False and stride == 1:
                self.guessed[label(series.labels, "alloc_id")] |= guess & ~np.isnan(track)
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
        for steps, some in tiles(wanted, self.points_per_step):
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
        alloc_id = label(labels, "alloc_id")
        if not self.counters:
            node = self.cluster.node_of(alloc_id, self.plan.found[alloc_id].host)
            return (node.clock if node else self.guessed_clock) / 100, node is None
        target = target_of(labels)
        node = self.cluster.node_of(alloc_id, node_id=self.plan.node_ids.get(target, ""))
        clock = node.clock if node else self.guessed_clock
        clocks = [self.plan.core_mhz[whose] for whose in (alloc_id, target) if whose in self.plan.core_mhz]
        if not clocks:
            return clock, node is None
        measured = np.fmax.reduce(clocks)
        missing = np.isnan(measured)
        return np.where(missing, clock, measured), node is None and missing


def _span(steps: Mask) -> Mask:
    return np.logical_or.accumulate(steps) & np.logical_or.accumulate(steps[::-1])[::-1]


def _drop_unreadable(tracks: Tracks) -> None:
    for by_task in tracks.values():
        for track in by_task.values():
            track[np.isinf(track)] = np.nan
