"""How much a task needs, from the use of its busiest replica. `make bench` back-tests this."""

import math
from typing import NamedTuple

import numpy as np

from allocscope.report.prometheus import Floats
from allocscope.report.windows import DAY

WEEK_DAYS = 7
LIMIT_MARGIN = 1.05
# A weekly peak counts if it is this many times what the task needs otherwise.
WEEKLY_FACTOR = 2
# Growth is a line through the latest days that fits this well. It is continued for as many days.
TREND_DAYS, LEAST_TREND_DAYS, TREND_FIT = 14, 5, 0.9
# Room under a limit for the page cache that any program needs to run.
CACHE_MB = 32
MAX_FACTOR = 2


class Demand(NamedTuple):
    """One value for each step up to the report's end, NaN where there is none. At least one is known."""

    step: int
    # For CPU the mean of the step, for memory its peak.
    levels: Floats
    # For CPU the busiest five minutes of the step, for memory the same as `levels`.
    peaks: Floats
    # Whether each value stands for a whole run of a task that ends.
    by_run: bool = False

    def part(self, steps: slice) -> "Demand":
        return self._replace(levels=self.levels[steps], peaks=self.peaks[steps])

    def trimmed(self) -> "Demand":
        known = np.flatnonzero(~np.isnan(self.levels))
        return self.part(slice(known[0], known[-1] + 1))

    def folded(self, values: Floats, days: int) -> Floats:
        """A row for each whole period of so many days, counted back from the last step."""
        width = max(1, days * DAY // self.step)
        return values[len(values) % width :].reshape(-1, width)

    def daily(self, values: Floats) -> Floats:
        return np.asarray(np.fmax.reduce(self.folded(values, 1), axis=1))


class Need(NamedTuple):
    amount: float
    # What decided it, and the use that this stands for, before any margin.
    basis: str
    use: float


def known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def quantile(values: Floats, share: float) -> float:
    """The least value that this share of the known ones does not pass."""
    ordered = np.sort(known(values))
    return float(ordered[max(0, math.ceil(share * len(ordered)) - 1)])


def reservation(demand: Demand, share: float, headroom: float) -> Need:
    """For what is shared out and not enforced: CPU, and memory below a memory_max."""
    demand = demand.trimmed()
    levels, margin = demand.levels, 1 + headroom / 100
    days = known(demand.daily(demand.peaks))
    if demand.by_run or len(days) < 2:
        # No daily peak is known, or none means anything, so the percentile has to stand in for it.
        share = max(share, 0.9 if demand.by_run else 0.95)
    last_day = levels[-max(1, DAY // demand.step) :]
    usual = [
        (f"p{share * 100:.0f}", quantile(levels, share)),
        ("mean", float(known(levels).mean())),
        ("last day", quantile(last_day, 0.5)),
    ]
    needs = [Need(use * margin, basis, use) for basis, use in usual]
    if rise := _rise(demand.daily(levels)):
        recent = quantile(last_day, share)
        needs.append(Need((recent + rise) * margin, "growth", recent))
    if len(days) >= 2 and not demand.by_run:
        # Reached on two days in three, which takes in working days; or on each of the last three.
        peak = max(float(np.sort(days)[len(days) // 3]), float(days[-3:].min()))
        needs.append(Need(peak, "daily peak", peak))
        if (weekly := _weekly_peak(demand)) > WEEKLY_FACTOR * max(needs).amount:
            needs.append(Need(weekly, "weekly peak", weekly))
    return max(needs, key=lambda need: round(need.amount, 6))


def ceiling(demand: Demand, headroom: float) -> Need:
    """For CPU under a quota, which throttles whatever passes it."""
    peak = float(np.nanmax(demand.peaks))
    return Need(peak * (1 + headroom / 100), "peak", peak)


def limit(demand: Demand) -> Need:
    """For memory that the task is killed at. The further its peak is from its usual use, the more room."""
    demand = demand.trimmed()
    peak, usual = float(np.nanmax(demand.peaks)), quantile(demand.peaks, 0.5)
    swing = min(max(peak - usual, usual / 20), usual / 2)
    daily = demand.daily(demand.peaks)
    rise = _rise(daily)
    grown = max(peak, float(daily[-1]) + rise) if rise else peak
    return Need(grown * LIMIT_MARGIN + swing + CACHE_MB, "growth" if grown > peak else "peak", peak)


def generous_limit(demand: Demand) -> Need:
    """For memory_max, where room costs the scheduler nothing."""
    least = limit(demand)
    return least._replace(amount=max(least.amount, least.use * MAX_FACTOR + CACHE_MB))


def _weekly_peak(demand: Demand) -> float:
    """The most that came at the same time of every week, if there were two or more."""
    weeks = demand.folded(demand.levels, WEEK_DAYS)
    weeks = weeks[:, np.count_nonzero(~np.isnan(weeks), axis=0) >= 2]
    return float(np.fmin.reduce(weeks, axis=0).max()) if weeks.size else 0


def _rise(daily: Floats) -> float:
    """How much higher the days will be after TREND_DAYS, if they have been rising steadily."""
    daily = daily[-TREND_DAYS:]
    days = np.flatnonzero(~np.isnan(daily))
    if len(days) < LEAST_TREND_DAYS:
        return 0
    across, up = days - days.mean(), daily[days] - daily[days].mean()
    together, spread = float(across @ up), float(across @ across)
    steady = together > TREND_FIT * math.sqrt(spread * float(up @ up))
    # A short history is continued for no longer than it has lasted.
    return together / spread * len(daily) if steady else 0
