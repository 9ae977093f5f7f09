"""The columns of `top`, and which of them a terminal has room for."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from allocscope.commands.top_rows import Row
from allocscope.model.units import compact

# A figure takes four cells and the space before it.
FIGURE_WIDTH = 5
_MEGABYTE = 1 << 20


class Column(NamedTuple):
    # Neighbours share the upper line; the lower has four characters.
    heading: tuple[str, str]
    figure: str
    show: Callable[[float], str]
    # From this value a figure stands out.
    notable: float = math.inf
    # Whether it then means that a task is being held back, or is close to that.
    harm: bool = False

    def stands_out(self, row: Row) -> bool:
        return (row.figures.get(self.figure) or 0) >= self.notable


def _whole(value: float) -> str:
    return f"{value:.0f}" if value < 9999.5 else compact(value)


def _percent(ratio: float) -> str:
    return compact(100 * ratio) if ratio < 1 else _whole(100 * ratio)


def _bytes(value: float) -> str:
    return compact(value, 1024)


COLUMNS = {
    "cpu": Column(("CPU", "%"), "cpu_cores", _percent),
    "mhz": Column(("CPU", "MHz"), "cpu_hertz", lambda hertz: _whole(hertz / 1e6)),
    "reservation": Column(("CPU", "RSV%"), "cpu_reservation_ratio", _percent, 2),
    "wait": Column(("CPU", "WAIT"), "cpu_wait_cores", _percent, 0.25, harm=True),
    "throttled": Column(("CPU", "THR%"), "cpu_throttled_ratio", _percent, 0.1, harm=True),
    "memory": Column(("MEM", "USED"), "memory_used_bytes", _bytes),
    "limit": Column(("MEM", "LIM%"), "memory_limit_ratio", _percent, 0.8, harm=True),
    "rss": Column(("MEM", "RSS"), "memory_rss_bytes", _bytes),
    "faults": Column(("MEM", "FLTS"), "major_faults_per_second", compact, 100, harm=True),
    "received": Column(("TCP", "IN"), "tcp_received_bytes_per_second", _bytes, _MEGABYTE),
    "sent": Column(("TCP", "OUT"), "tcp_sent_bytes_per_second", _bytes, _MEGABYTE),
    "read": Column(("DISK", "READ"), "disk_read_bytes_per_second", _bytes, _MEGABYTE),
    "written": Column(("DISK", "WRIT"), "disk_written_bytes_per_second", _bytes, _MEGABYTE),
    "disk": Column(("DISK", "B/s"), "disk_bytes_per_second", _bytes),
    "requests": Column(("CONSUL", "RQ/s"), "consul_requests_per_second", compact, 1),
    "bytes": Column(("CONSUL", "B/s"), "consul_bytes_per_second", _bytes, 20_000),
    "connections": Column(("CONSUL", "CONN"), "consul_connections", _whole, 50),
    "syncs": Column(("SYNC", "/s"), "fsyncs_per_second", compact, 5),
    "scans": Column(("SCAN", "/s"), "proc_scans_per_second", compact, 0.2),
    "processes": Column(("NUM", "PROC"), "processes", _whole, 200),
    "threads": Column(("NUM", "THRD"), "threads", _whole, 2000),
    "zombies": Column(("NUM", "ZOMB"), "zombie_processes", _whole, 10),
    "files": Column(("NUM", "FILE"), "open_files", _whole, 5000),
}
# The order in which columns take the room that is left. The sum of reads and writes shows only to sort by.
_ORDINARY = (
    *(
        "reservation",
        "limit",
        "written",
        "read",
        "sent",
        "received",
        "requests",
        "syncs",
        "scans",
        "throttled",
    ),
    *("wait", "bytes", "mhz", "processes", "rss", "connections", "faults", "threads", "files", "zombies"),
)


def standing_out(rows: Sequence[Row]) -> list[str]:
    """The columns in which a figure stands out: Nomad's before the host's, by harm, and by how far."""
    ranks = {}
    for of_nomad in (False, True):
        figures = [row.figures for row in rows if (row.key.role != "host") == of_nomad]
        for name, column in COLUMNS.items():
            highest = max((each.get(column.figure) or 0 for each in figures), default=0)
            if highest >= column.notable:
                ranks[name] = of_nomad, column.harm, highest / column.notable
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


def choose(sort: str, notable: Collection[str], most: float, comfortable: float) -> dict[str, Column]:
    """Up to `most` columns for what is `notable`, and others up to `comfortable`."""
    shown = {"cpu", "memory", sort} & COLUMNS.keys()
    for names, room in (notable, most), (_ORDINARY, comfortable):
        for name in names:
            if len(shown) < room:
                shown.add(name)
    return {name: column for name, column in COLUMNS.items() if name in shown}
