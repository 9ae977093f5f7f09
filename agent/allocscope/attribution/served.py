"""Which series the ledger gives at a level, under the names that /metrics and history have for them."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from allocscope.attribution.ledger import Histogram, Ledger, Series
from allocscope.model.metrics import (
    DECLARED_IF_EMPTY,
    DURATION_BOUNDS,
    EMPTY_INFO,
    LEVELS,
    PREFIX,
    Level,
    Metric,
)

BOUND_LABELS = [b"%g" % (bound / 1e9) for bound in DURATION_BOUNDS] + [b"+Inf"]
_LEVELS_UP_TO = {level: LEVELS[: index + 1] for index, level in enumerate(LEVELS)}


def name_at(metric: Metric, level: Level) -> str:
    return PREFIX + metric.name_at(level)


def families_of(ledger: Ledger, metric: Metric, finest: Level) -> list[tuple[Level, Series]]:
    """A histogram comes without series; they are in `ledger.histograms`."""
    if metric in ledger.withheld:
        return []
    levels = _LEVELS_UP_TO[finest]
    if sums := ledger.owned.get(metric):
        return [each for each in zip(levels, (sums.node, sums.job, sums.owner), strict=False) if each[1]]
    if ledger.histograms.get(metric):
        return [("alloc", {})]
    series = ledger.plain.get(metric)
    return [("alloc", series)] if series and metric.level in levels else []


def declare_empty(ledger: Ledger) -> None:
    """Call last in a reading. What is empty at the node's level is named only there."""
    names = []
    for metric in DECLARED_IF_EMPTY:
        if metric in ledger.withheld:
            continue
        if not (levels := dict(families_of(ledger, metric, "alloc"))):
            names.append(metric.name_at("node"))
        elif metric.owner_labels:
            names += [metric.name_at(level) for level in LEVELS if level not in levels]
    ledger.replace(EMPTY_INFO, {(name,): 1 for name in names})


def cumulative(histogram: Histogram) -> list[int]:
    """The count up to each of `BOUND_LABELS`."""
    return list(accumulate(bucket.value for bucket in histogram.buckets))


def histogram_series(
    metric: Metric, histograms: Mapping[bytes, Histogram]
) -> Iterator[tuple[str, Series, int]]:
    """The name, series and scale of each of its three parts."""
    counts = {labels: cumulative(histogram) for labels, histogram in histograms.items()}
    buckets = {
        b'%b,le="%b"' % (labels, bound): count
        for labels in counts
        for bound, count in zip(BOUND_LABELS, counts[labels], strict=True)
    }
    name = PREFIX + metric.name
    yield f"{name}_bucket", buckets, 1
    yield f"{name}_sum", {labels: each.sum.value for labels, each in histograms.items()}, metric.scale
    yield f"{name}_count", {labels: each[-1] for labels, each in counts.items()}, 1
