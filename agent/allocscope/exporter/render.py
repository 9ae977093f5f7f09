"""The ledger in Prometheus's text format."""

import os
import resource
from collections.abc import Iterator
from itertools import accumulate, chain
from pathlib import Path

from allocscope.attribution.ledger import Histogram, Ledger, Series
from allocscope.model.metrics import DURATION_BOUNDS, LEVELS, PREFIX, TABLE, Level, Metric

_BOUND_LABELS = [b"%g" % (bound / 1e9) for bound in DURATION_BOUNDS] + [b"+Inf"]
_SUMMED = {"node": " Summed by role.", "job": " Summed by job and role.", "alloc": ""}


def _header(name: str, kind: str, text: str) -> bytes:
    return f"# HELP {name} {text}\n# TYPE {name} {kind}\n".encode()


def _family(metric: Metric, series: Series, level: Level = "alloc") -> Iterator[bytes]:
    if not series:
        return
    name = f"{PREFIX}{'' if level == 'alloc' else level + '_'}{metric.name}"
    yield _header(name, metric.kind, metric.help + _SUMMED[level])
    line = name.encode() + (b"%b" if b"" in series else b"{%b}")
    # One format operation for the whole family keeps the loop over its series in C.
    if metric.unit == "seconds":
        line += b" %.9f\n"
        pairs = zip(series, map((1e-9).__mul__, series.values()), strict=True)
        yield line * len(series) % tuple(chain.from_iterable(pairs))
    else:
        yield (line + b" %d\n") * len(series) % tuple(chain.from_iterable(series.items()))


def _histograms(metric: Metric, histograms: dict[bytes, Histogram]) -> Iterator[bytes]:
    name = (PREFIX + metric.name).encode()
    yield _header(name.decode(), metric.kind, metric.help)
    for labels, histogram in histograms.items():
        counts = list(accumulate(bucket.value for bucket in histogram.buckets))
        for bound, count in zip(_BOUND_LABELS, counts, strict=True):
            yield b'%b_bucket{%b,le="%b"} %d\n' % (name, labels, bound, count)
        yield b"%b_sum{%b} %.9f\n" % (name, labels, histogram.sum.value / 1e9)
        yield b"%b_count{%b} %d\n" % (name, labels, counts[-1])


def render_ledger(ledger: Ledger, level: Level) -> Iterator[bytes]:
    levels = LEVELS[: LEVELS.index(level) + 1]
    for metric in TABLE:
        if metric in ledger.withheld:
            continue
        if sums := ledger.owned.get(metric):
            for each, series in zip(levels, (sums.node, sums.job, sums.owner), strict=False):
                yield from _family(metric, series, each)
        elif histograms := ledger.histograms.get(metric):
            yield b"".join(_histograms(metric, histograms))
        elif metric.level in levels:
            yield from _family(metric, ledger.plain.get(metric, {}))


def render_process(start_time: float) -> bytes:
    """The process_* metrics that every Prometheus client library exports."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    virtual, resident = (
        int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]
    )
    rows = (
        (
            "cpu_seconds_total",
            "User and system CPU time of allocscope.",
            round(usage.ru_utime + usage.ru_stime, 6),
        ),
        ("resident_memory_bytes", "Resident memory of allocscope.", resident),
        ("virtual_memory_bytes", "Virtual memory of allocscope.", virtual),
        ("start_time_seconds", "When allocscope started, in Unix time.", round(start_time, 3)),
        ("open_fds", "Files that allocscope has open.", len(os.listdir("/proc/self/fd"))),
        ("max_fds", "Files that allocscope may have open.", resource.getrlimit(resource.RLIMIT_NOFILE)[0]),
    )
    return b"".join(
        _header(f"process_{name}", "counter" if name.endswith("_total") else "gauge", text)
        + f"process_{name} {value}\n".encode()
        for name, text, value in rows
    )
