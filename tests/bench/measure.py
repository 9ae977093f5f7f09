"""What the benchmarks share: reading a process's cost, and printing a figure with its spread."""

import ctypes
import statistics
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.lab import truth


def cpu_seconds(pid):
    """User and kernel time of all its threads, to the nanosecond."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def rss_megabytes(pid):
    return int(truth.status(pid)["VmRSS"]) * 1024 / 1e6


def bpf_objects(pid, kind):
    """The fdinfo of each map, program or link that the process holds."""
    objects = {}
    for entry in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            fields = dict(line.split(":", 1) for line in entry.read_text().splitlines() if ":" in line)
            if f"{kind}_type" in fields:
                objects[fields[f"{kind}_id"]] = fields
    return objects.values()


def map_megabytes(pid):
    return sum(int(fields["memlock"]) for fields in bpf_objects(pid, "map")) / 1e6


def bpf_seconds(pid):
    """The run time of its hooks, while `bpf_statistics` is on. An iterator's counts as the process's."""
    iterators = {link["prog_id"] for link in bpf_objects(pid, "link") if link["link_type"].strip() == "iter"}
    hooks = (program for program in bpf_objects(pid, "prog") if program["prog_id"] not in iterators)
    return sum(int(program["run_time_ns"]) for program in hooks) / 1e9


@contextmanager
def bpf_statistics():
    """On for as long as the descriptor is open, so no setting of the machine is left changed."""
    with open(ctypes.CDLL("libbpf.so.1").bpf_enable_stats(0), "rb"):
        yield


def figure(values, unit, digits=0):
    """The median, with the lowest and the highest."""
    low, middle, high = (f"{each(values):,.{digits}f}" for each in (min, statistics.median, max))
    return f"{middle} {unit}".strip() + f" ({low} to {high})"


def ratio(ours, theirs):
    share = statistics.median(ours) / statistics.median(theirs)
    return f"1/{1 / share:.1f}" if 0 < share < 0.67 else f"{share:.2f}"


def print_table(heading, *rows):
    for row in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
