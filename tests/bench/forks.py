"""What the probes add to a fork, exec and exit, for a host process and for a task.

The programs on their tracepoints are attached and detached between turns of a few milliseconds, so
that a change in the machine's speed meets all settings alike. Each figure is the median of the differences
from the same round's turn with nothing attached.
"""

import argparse
import ctypes
import os
import random
import shlex
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager

from allocscope.kernel.libbpf import libbpf
from allocscope.kernel.loader import Loader
from tests.bench.measure import print_table
from tests.lab import flood
from tests.lab.sandbox import CHECKOUT, Lab

CORE = max(os.sched_getaffinity(0))
# A new address space allocates counters for each CPU.
TRACEPOINTS = ("tp_btf/sched_process_", "raw_tp/percpu_alloc_percpu")
BATCHES, BATCH = 10, 2


def load_programs(loader):
    """By name, every program that a fork, an exec or an exit runs."""
    section_of = ctypes.CDLL("libbpf.so.1").bpf_program__section_name
    section_of.argtypes, section_of.restype = [ctypes.c_void_p], ctypes.c_char_p
    sources = [path for path in (CHECKOUT / "bpf").glob("*.bpf.c") if TRACEPOINTS[0] in path.read_text()]
    names = dict.fromkeys(["owners", *(path.name.removesuffix(".bpf.c") for path in sources)])
    return {
        f"{name}: {program}": handle
        for name in names
        for program, handle in loader.load(name).programs.items()
        if section_of(handle).decode().startswith(TRACEPOINTS)
    }


@contextmanager
def attached(programs):
    with ExitStack() as links:
        for program in programs:
            links.callback(libbpf().bpf_link__destroy, libbpf().bpf_program__attach(program))
        yield


def turn(worker):
    print("spawn", BATCH, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def start_workers(lab):
    """The kernel takes whatever `sh executor` starts for a task."""
    argv = ["taskset", "-c", str(CORE), *flood.command("bench", "time", BATCHES)]
    (lab.directory / "executor").write_text(f"{shlex.join(argv)}; exit")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {"Host": lab.spawn(argv, **pipes), "Task": lab.spawn(["sh", "executor"], **pipes)}
    for worker in workers.values():
        turn(worker)
    return workers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--each", action="store_true", help="also measure each program alone")
    args = parser.parse_args()
    with Lab() as lab, closing(Loader()) as loader:
        lab.take_machine_lock()
        programs = load_programs(loader)
        settings = {"nothing": [], "all": programs.values()}
        settings |= {name: [program] for name, program in programs.items() if args.each}
        with attached(programs.values()):
            workers = start_workers(lab)
        times, end = defaultdict(list), time.monotonic() + args.seconds
        while time.monotonic() < end:
            for setting in random.sample(list(settings), len(settings)):
                with attached(settings[setting]):
                    for who, worker in workers.items():
                        times[setting, who].append(turn(worker))
        for worker in workers.values():
            worker.communicate()

    def cell(setting, who):
        bare = statistics.median(times["nothing", who])
        if setting == "nothing":
            return f"{bare:,.0f} ns in {len(times[setting, who])} rounds"
        added = statistics.median(
            a - b for a, b in zip(times[setting, who], times["nothing", who], strict=True)
        )
        return f"{added:+,.0f} ns ({added / bare:+.1%})"

    print_table(["Attached", *workers], *([each, *(cell(each, who) for who in workers)] for each in settings))


if __name__ == "__main__":
    main()
