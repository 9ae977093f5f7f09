"""A group's samples in one window, reduced to the figures of the report."""

import math
from collections.abc import Sequence

import numpy as np

from allocscope.report.model import Chart, Figures, Gap, Levels
from allocscope.report.prometheus import Floats
from allocscope.report.queries import SOURCES
from allocscope.report.samples import Samples
from allocscope.report.windows import Grid

# A store that is fed by remote write may still lack the readings of this long.
LATE_SECONDS = 90


class Pool:
    """The samples of one group."""

    def __init__(self, grid: Grid) -> None:
        steps = grid.size
        self._grid = grid
        self._recent = math.ceil(LATE_SECONDS / grid.step)
        # Set where a task or an allocation ran that the samples lack.
        self.partial = False
        self._means: list[Floats] = []
        self._reserved: list[Floats] = []
        self._sources: set[str] = set()
        self._guessed = 0
        self._peak_share = 0.0
        self._count = np.zeros(steps)
        self._at_end = np.zeros(min(steps, self._recent))
        self._use_sum = np.zeros(steps)
        self._reserved_sum = np.zeros(steps)
        self._peak = np.full(steps, np.nan)

    def add(self, samples: Samples, *, ended: bool = False) -> bool:
        """Returns whether the allocation ran at the end. `ended` is set where Nomad knows that it did not."""
        there = ~np.isnan(samples.mean)
        if not ended:
            self._at_end += there[-self._recent :]
        reserved = np.where(there, samples.reserved, 0)
        self._means.append(samples.mean[there])
        self._reserved.append(reserved[there])
        self._sources.update(samples.sources)
        self._guessed += samples.guessed
        shares = samples.peak / np.where(reserved > 0, reserved, np.nan)
        self._peak_share = float(np.fmax.reduce(shares, initial=self._peak_share))
        self._count += there
        self._use_sum += np.fmax(samples.mean, 0)
        self._reserved_sum += reserved
        np.fmax(self._peak, samples.peak, out=self._peak)
        return not ended and bool(there[-self._recent :].any())

    @property
    def most_at_once(self) -> int:
        return int(self._count.max())

    def figures(self) -> Figures | Gap:
        if not self._means:
            return "no data"
        use, reserved = np.concatenate(self._means), np.concatenate(self._reserved)
        mean = float(use.mean())
        p50, p95 = percentiles(use, (0.5, 0.95))
        shares = None
        if (held := reserved > 0).any():
            share_of_mean = float(use[held].sum() / reserved[held].sum())
            share_of_p50, share_of_p95 = percentiles(use[held] / reserved[held], (0.5, 0.95))
            shares = Levels(share_of_mean, share_of_p50, share_of_p95, self._peak_share)
        known = reserved[~np.isnan(reserved)]
        last = np.flatnonzero(self._count)[-1]
        latest = float(self._reserved_sum[last] / self._count[last])
        std_dev, skewness, kurtosis = moments(use)
        return Figures(
            use=Levels(mean, p50, p95, float(np.fmax.reduce(self._peak))),
            shares=shares,
            std_dev=std_dev,
            skewness=skewness,
            kurtosis=kurtosis,
            miss_rate=self._guessed / len(use),
            coverage=int(np.count_nonzero(self._count)) / len(self._count),
            samples=len(use),
            allocations=len(self._means),
            allocations_at_end=int(self._at_end.max()),
            partial=self.partial,
            reserved=float(known.mean()) if len(known) else None,
            latest_reserved=None if math.isnan(latest) else latest,
            sources=[source.name for source in SOURCES if source.name in self._sources],
            chart=self._chart(),
        )

    def _chart(self) -> Chart:
        starts = self._grid.point_starts()
        count = np.add.reduceat(self._count, starts)
        count[count == 0] = np.nan
        lines = (
            np.add.reduceat(self._use_sum, starts) / count,
            np.fmax.reduceat(self._peak, starts),
            np.add.reduceat(self._reserved_sum, starts) / count,
        )
        return Chart(self._grid.steps_per_point, np.array(lines))


def percentiles(values: Floats, fractions: Sequence[float]) -> list[float]:
    """Interpolated between neighbours, as by PERCENTILE.INC. np.percentile takes five times as long."""
    ordered = np.sort(values)
    results = []
    for fraction in fractions:
        part, whole = math.modf(fraction * (len(ordered) - 1))
        low, high = ordered[int(whole)], ordered[int(whole) + (part > 0)]
        results.append(float(low + part * (high - low)))
    return results


def moments(values: Floats) -> tuple[float | None, float | None, float | None]:
    """STDEV.S, SKEW and KURT, each None where a spreadsheet would divide by zero."""
    n = len(values)
    if n < 2:
        return None, None, None
    mean = float(values.mean())
    deviations = values - mean
    std_dev = math.sqrt(float(np.square(deviations).sum()) / (n - 1))
    # Averaging a constant leaves rounding errors, whose shape means nothing.
    if std_dev <= 1e-11 * abs(mean):
        return 0.0, None, None
    scores = deviations / std_dev
    squares = np.square(scores)
    skewness = kurtosis = None
    if n > 2:
        skewness = n / ((n - 1) * (n - 2)) * float((squares * scores).sum())
    if n > 3:
        fourth = n * (n + 1) / (n - 1) * float(np.square(squares).sum())
        kurtosis = (fourth - 3 * (n - 1) ** 2) / ((n - 2) * (n - 3))
    return std_dev, skewness, kurtosis
