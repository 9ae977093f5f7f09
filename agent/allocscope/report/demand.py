"""One task's use of one resource over all its allocations, with what speaks against trusting it."""

from enum import Enum
from typing import NamedTuple

import numpy as np

from allocscope.report.prometheus import Floats
from allocscope.report.rule import Demand
from allocscope.report.tracks import Mask

# Fewer steps without a figure are the edges of an allocation's life, not a blind spot.
BLIND_STEPS = 3


class Doubt(Enum):
    """The value is the warning, in which {} stands for the resource."""

    UNMEASURED = "Its {} was not measured in some allocations, or for part of the time."
    SAMPLED = (
        "Nomad's own metrics miss the {} of a raw_exec task's short-lived processes; allocscope's do not."
    )
    GUESSED = "The clock of some of its nodes was guessed, and so was its {} there."
    BRIEF = "Some of its runs were too brief for their {} to be measured."
    UPPER_BOUND = "Its {} figure includes page cache, so it is an upper bound."
    IDLE = "allocscope saw it running but has no {} counter for it, so it counts as idle."
    FALLBACK = "allocscope did not measure the {} of some of its allocations, so Nomad's figure is used."

    @property
    def hides_use(self) -> bool:
        return self in (Doubt.UNMEASURED, Doubt.SAMPLED, Doubt.GUESSED, Doubt.BRIEF)


class Readings(NamedTuple):
    """One task of one allocation, at each step. NaN where there is no figure."""

    levels: Floats
    peaks: Floats
    doubts: dict[Doubt, Mask]
    sources: list[str]


class TaskPool:
    def __init__(self, steps: int, step: int, *, by_run: bool, tolerance: float = 0) -> None:
        """`tolerance` is the share of the allocations that may be in doubt in a step that is to count."""
        self.demand = Demand(step, np.full(steps, np.nan), np.full(steps, np.nan), by_run)
        self.sources: set[str] = set()
        self.runs = self.doubtful_runs = 0
        self._tolerance = tolerance
        self._count = np.zeros(steps, np.int32)
        self._doubts: dict[Doubt, Floats] = {}

    def add(self, readings: Readings) -> None:
        levels, peaks, doubts, sources = readings
        if self.demand.by_run:
            self.runs += 1
            self.doubtful_runs += any(doubt.hides_use for doubt in doubts)
            levels, peaks, doubts = _as_one_step(readings)
        np.fmax(self.demand.levels, levels, out=self.demand.levels)
        np.fmax(self.demand.peaks, peaks, out=self.demand.peaks)
        self._count += ~np.isnan(levels)
        self.sources.update(sources)
        for doubt, steps in doubts.items():
            self._doubts[doubt] = self._doubts.get(doubt, 0) + steps.astype(float)

    @property
    def measured(self) -> Mask:
        return self._count > 0

    @property
    def doubts(self) -> list[Doubt]:
        return [doubt for doubt in Doubt if doubt in self._doubts]

    def doubted(self, *doubts: Doubt) -> Mask:
        allocations = sum((self._doubts.get(doubt, 0) for doubt in doubts), np.zeros(len(self._count)))
        return np.asarray(allocations > self._tolerance * self._count)

    def only(self, steps: Mask) -> Demand:
        demand = self.demand
        return demand._replace(
            levels=np.where(steps, demand.levels, np.nan), peaks=np.where(steps, demand.peaks, np.nan)
        )


def _as_one_step(readings: Readings) -> tuple[Floats, Floats, dict[Doubt, Mask]]:
    """A run counts once, however long it took: with its busiest step, at its last."""
    steps = np.arange(len(readings.levels))
    last = steps == np.flatnonzero(~np.isnan(readings.levels)).max(initial=-1)
    level, peak = (np.where(last, np.fmax.reduce(each), np.nan) for each in readings[:2])
    return level, peak, dict.fromkeys(readings.doubts, last)
