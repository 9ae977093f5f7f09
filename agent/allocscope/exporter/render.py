"""The ledger in Prometheus's text format."""

import functools
import os
import resource
from collections.abc import Iterator
from itertools import chain, islice, repeat
from operator import truediv

from allocscope.attribution import served
from allocscope.attribution.ledger import Histogram, Ledger, Series
from allocscope.kernel.small_files import read_small_file
from allocscope.model.metrics import PREFIX, TABLE, Level, Metric

# Their text is compressed while it is in the processor's cache, and its room is used again.
_LINES_AT_ONCE = 128
_SUMMED = {"node": " Summed by role.", "job": " Summed by job and role.", "alloc": ""}
_PROCESS_HELP = {
    "process_cpu_seconds_total": "User and system CPU time of allocscope.",
    "process_resident_memory_bytes": "Resident memory of allocscope.",
    "process_virtual_memory_bytes": "Virtual memory of allocscope.",
    "process_start_time_seconds": "When allocscope started, in Unix time.",
    "process_open_fds": "Files that allocscope has open.",
    "process_max_fds": "Files that allocscope may have open.",
}


def _header(name: str, kind: str, text: str) -> bytes:
    return f"# HELP {name} {text}\n# TYPE {name} {kind}\n".encode()


@functools.cache
def _forms(metric: Metric, level: Level, has_labels: bool) -> tuple[bytes, bytes]:
    """A family's header, and the format of one of its lines."""
    name = served.name_at(metric, level)
    line = name + ("{%b}" if has_labels else "%b") + (" %.9f\n" if metric.unit == "seconds" else " %d\n")
    return _header(name, metric.kind, metric.help + _SUMMED[level]), line.encode()


def _family(metric: Metric, series: Series, level: Level) -> Iterator[bytes]:
    header, line = _forms(metric, level, b"" not in series)
    yield header
    values = map(truediv, series.values(), repeat(1e9)) if metric.unit == "seconds" else series.values()
    fields = chain.from_iterable(zip(series, values, strict=True))
    # One format operation for many lines keeps the loop over them in C.
    while some := tuple(islice(fields, 2 * _LINES_AT_ONCE)):
        yield line * (len(some) // 2) % some


def _histograms(metric: Metric, histograms: dict[bytes, Histogram]) -> Iterator[bytes]:
    name = (PREFIX + metric.name).encode()
    yield _header(name.decode(), metric.kind, metric.help)
    for labels, histogram in histograms.items():
        counts = served.cumulative(histogram)
        for bound, count in zip(served.BOUND_LABELS, counts, strict=True):
            yield b'%b_bucket{%b,le="%b"} %d\n' % (name, labels, bound, count)
        yield b"%b_sum{%b} %.9f\n" % (name, labels, histogram.sum.value / 1e9)
        yield b"%b_count{%b} %d\n" % (name, labels, counts[-1])


def render_metric(ledger: Ledger, metric: Metric, finest: Level) -> Iterator[bytes]:
    for level, series in served.families_of(ledger, metric, finest):
        if metric.kind == "histogram":
            yield b"".join(_histograms(metric, ledger.histograms[metric]))
        else:
            yield from _family(metric, series, level)


def render_ledger(ledger: Ledger, finest: Level) -> Iterator[bytes]:
    for metric in TABLE:
        yield from render_metric(ledger, metric, finest)


def process_figures(start_time: float) -> dict[str, float]:
    """The process_* metrics that every Prometheus client library exports."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    virtual, resident = (
        int(pages) * resource.getpagesize() for pages in read_small_file("/proc/self/statm").split()[:2]
    )
    return {
        "process_cpu_seconds_total": round(usage.ru_utime + usage.ru_stime, 3),
        "process_resident_memory_bytes": resident,
        "process_virtual_memory_bytes": virtual,
        "process_start_time_seconds": round(start_time, 3),
        # Its size is their number from Linux 6.2, and 0 before.
        "process_open_fds": os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd")),
        "process_max_fds": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    }


def render_process(start_time: float) -> bytes:
    return b"".join(
        _header(name, "counter" if name.endswith("_total") else "gauge", _PROCESS_HELP[name])
        + f"{name} {value}\n".encode()
        for name, value in process_figures(start_time).items()
    )
