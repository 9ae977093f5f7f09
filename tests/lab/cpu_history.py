"""A month of Nomad's metrics for many task groups, as Prometheus blocks that are made once and cached.

They go in by remote write: promtool's text import would take ten times as long at this size.
"""

import os
import shutil
import uuid
from typing import NamedTuple

import numpy as np

from tests.lab import programs
from tests.lab.prometheus import Prometheus
from tests.lab.sandbox import Lab

END = 1_767_225_600
DAYS = 30
COUNT = 2
NODES = 50
CLOCK_MHZ = 2300
# The size that blocks reach under a month's retention. Fixing it keeps compaction out of the measurement.
FLAGS = ("--storage.tsdb.min-block-duration=54h", "--storage.tsdb.max-block-duration=54h")
_SLICE_SECONDS = 6 * 3600
_ALLOCATIONS_PER_WRITE = 200


class Allocation(NamedTuple):
    group: int
    id: str
    node: int
    start: int
    stop: int


def name_of(group):
    return f"service-{group:04}"


def reservation_of(group):
    return 100 * (1 + group % 20)


def allocations(groups):
    """Each group is deployed once during the month, which replaces its allocations."""
    start = END - DAYS * 86400
    for group in range(groups):
        deployed = int(np.random.default_rng(group).integers(start, END))
        for number, (since, until) in enumerate([(start, deployed), (deployed, END)] * COUNT):
            alloc_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{group}/{number}"))
            yield Allocation(group, alloc_id, (group * 7 + number) % NODES, since, until)


def blocks(groups, scrape_seconds):
    # One level down, as the guest gets a copy of everything at the top of the cache.
    (programs.CACHE / "cpu-history").mkdir(parents=True, exist_ok=True)
    name = f"cpu-history/{groups}x{COUNT}-{DAYS}d-{scrape_seconds}s-memory"
    return programs.cached(name, lambda directory: _record(groups, scrape_seconds, directory))


def serve(lab, groups, scrape_seconds):
    """A Prometheus that holds the month."""
    prometheus = Prometheus(lab, flags=FLAGS)
    prometheus.stop()
    for meta in blocks(groups, scrape_seconds).glob("*/meta.json"):
        shutil.copytree(meta.parent, prometheus.data_dir / meta.parent.name, copy_function=os.symlink)
    return prometheus.start()


def _record(groups, scrape_seconds, directory):
    everyone = list(allocations(groups))
    random = np.random.default_rng(0)
    with Lab() as lab:
        flags = [*FLAGS, "--web.enable-remote-write-receiver", "--web.enable-admin-api"]
        prometheus = Prometheus(lab, flags=flags)
        for start in range(END - DAYS * 86400, END, _SLICE_SECONDS):
            for first in range(0, len(everyone), _ALLOCATIONS_PER_WRITE):
                some = everyone[first : first + _ALLOCATIONS_PER_WRITE]
                message = b"".join(
                    series for each in some for series in _series(each, start, scrape_seconds, random)
                )
                lab.http(f"{prometheus.url}/api/v1/write", _snappy(message), timeout=600)
        lab.http(f"{prometheus.url}/api/v1/admin/tsdb/snapshot", b"", timeout=600)
        prometheus.stop()
        (snapshot,) = (prometheus.data_dir / "snapshots").iterdir()
        shutil.copytree(snapshot, directory, dirs_exist_ok=True)


def _series(allocation, start, scrape_seconds, random):
    times = np.arange(start + 1 + allocation.node, start + _SLICE_SECONDS, scrape_seconds)
    times = times[(times > allocation.start) & (times <= allocation.stop)]
    if not len(times):
        return
    reserved = reservation_of(allocation.group)
    level = reserved * (0.03, 0.1, 0.25, 0.5, 0.7, 0.95, 1.6)[allocation.group % 7]
    daily = 1 + 0.4 * np.sin(2 * np.pi * times / 86400 + allocation.group)
    mhz = level * daily * random.lognormal(0, 0.2, len(times))
    # The script finds a group only if its task has the same name.
    name = name_of(allocation.group)
    labels = {
        "alloc_id": allocation.id,
        "exported_job": name,
        "host": f"node-{allocation.node}",
        "instance": f"node-{allocation.node}:4646",
        "job": "nomad",
        "namespace": "default",
        "task": name,
        "task_group": name,
    }
    readings = {
        "cpu_total_ticks": mhz,
        "cpu_total_percent": mhz / CLOCK_MHZ * 100,
        "cpu_allocated": reserved + 0 * mhz,
        "cpu_throttled_periods": 0 * mhz,
        "memory_rss": 4096 * np.round(256 * (20 + allocation.group % 400) * (0.9 + daily / 10) + mhz),
    }
    for metric, values in readings.items():
        pairs = {"__name__": f"nomad_client_allocs_{metric}", **labels}.items()
        head = b"".join(_field(1, _field(1, key.encode()) + _field(2, text.encode())) for key, text in pairs)
        # Nomad's gauges are 32-bit.
        yield _field(1, head + _samples(times * 1000, values.astype(np.float32)))


def _samples(milliseconds, values):
    """Protobuf: field 2, of a double and a varint that has six bytes at these times."""
    rows = np.empty((len(values), 18), np.uint8)
    rows[:, :3] = 0x12, 16, 0x09
    rows[:, 3:11] = values.astype("<f8").view(np.uint8).reshape(-1, 8)
    rows[:, 11] = 0x10
    rows[:, 12:] = (milliseconds[:, None] >> (7 * np.arange(6))) & 0x7F | (np.arange(6) < 5) * 0x80
    return rows.tobytes()


def _varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _snappy(content):
    """One literal, not compressed."""
    return _varint(len(content)) + b"\xfc" + (len(content) - 1).to_bytes(4, "little") + content
