"""The time that the probes add to one operation, beside the peers and beside nothing attached.

Tools take turns, round after round. In each turn a process pinned to one core repeats an operation in short
batches, and its CPU time for the quickest tenth of them counts. What a tool adds is that, less the same
round's figure with nothing attached. One process serves every turn: two differ by more than a probe costs.
"""

import argparse
import os
import statistics
import subprocess
from collections import defaultdict
from contextlib import nullcontext

from tests.bench.measure import figure, print_table, ratio
from tests.bench.tools import Bpftrace, Tcpdump, empty_programs
from tests.lab import flood
from tests.lab.agent import Allocscope
from tests.lab.sandbox import Lab

CORE = max(os.sched_getaffinity(0))
BATCHES = 100
OTHER_PROBES = "allocscope without its Consul probe"
TOOLS = {
    "nothing": lambda _: nullcontext(),
    "allocscope": Allocscope,
    OTHER_PROBES: lambda lab: Allocscope(lab, "--no-collector.consul"),
    "bpftrace": Bpftrace,
    "tcpdump": Tcpdump,
    "empty programs": empty_programs,
}
ACTIONS_OF = {"tcpdump": ["consul"], OTHER_PROBES: ["consul", "round-trip", "bulk"]}
# The action in flood.py, and how many make a batch.
OPERATIONS = {
    "Consul request": ("consul", 100),
    "fsync": ("fsync", 1000),
    "/proc listing": ("scan-start", 500),
    "open in /proc": ("proc-open", 300),
    "fork, exec and exit": ("spawn", 3),
    "unrelated getppid": ("getppid", 5000),
    "unrelated write": ("write", 3000),
    "unrelated open and close": ("open", 500),
    "unrelated TCP round trip": ("round-trip", 100),
    "unrelated TCP, 64 KB": ("bulk", 50),
}


def measure(lab, rounds, tools, operations):
    """Nanoseconds by operation and tool, one for each round."""
    times = defaultdict(lambda: defaultdict(list))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    worker = lab.spawn(["taskset", "-c", CORE, *flood.command("bench", "time", BATCHES)], **pipes)
    for _ in range(rounds):
        for tool, start in tools.items():
            with start(lab) as running:
                for name, (action, batch) in operations.items():
                    if action in ACTIONS_OF.get(tool, [action]):
                        print(action, batch, file=worker.stdin, flush=True)
                        times[name][tool].append(float(worker.stdout.readline()))
            if tool == "bpftrace" and operations == OPERATIONS:
                # A peer that saw nothing would look cheap.
                assert all(
                    f"@{sums}[" in running.log() for sums in ("codes", "syncs", "scans", "opens", "cpu")
                )
    worker.communicate()
    return times


def report(times):
    rows, consul_rows = [], []
    for name, by_tool in times.items():
        bare = by_tool.pop("nothing")
        added = {tool: [a - b for a, b in zip(each, bare, strict=True)] for tool, each in by_tool.items()}
        ours, floor = added.pop("allocscope"), added.pop("empty programs", None)
        if others := added.pop(OTHER_PROBES, None):
            alone = [a - b for a, b in zip(ours, others, strict=True)]
            consul_rows.append([f"{name}: the Consul probe's part", "", figure(alone, ""), "", ""])
        peers = [f"{tool} {figure(each, '')}: {ratio(ours, each)}" for tool, each in added.items()]
        bare_median = f"{statistics.median(bare):,.0f}"
        rows.append(
            [name, bare_median, figure(ours, ""), figure(floor, "") if floor else "", "; ".join(peers)]
        )
    print_table(
        ["Operation, in ns", "Bare", "allocscope adds", "Empty programs add", "Peer adds: ratio"],
        *rows,
        *consul_rows,
    )


def count_floods(lab):
    """Both cores do nothing else, while the agent is scraped."""
    rows = []
    with Allocscope(lab) as agent:
        for action, counter in flood.COUNTERS.items():
            count = 2000 if action == "scan" else 500_000
            scrapes = flood.on_two_cores(lab, agent, action, count)
            counted = scrapes[-1].sum(counter, process="flood")
            rows.append([counter, f"{2 * count:,}", f"{counted:,.0f}", len(scrapes)])
    print_table(["Flood", "Done", "Counted", "Scrapes meanwhile"], *rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("actions", nargs="*", help="only these actions of tests/lab/flood.py")
    args = parser.parse_args()
    tools = dict(list(TOOLS.items())[:2]) if args.alone else TOOLS
    operations = {
        name: each for name, each in OPERATIONS.items() if each[0] in args.actions or not args.actions
    }
    with Lab() as lab:
        lab.take_machine_lock()
        report(measure(lab, args.rounds, tools, operations))
        if not args.alone:
            count_floods(lab)


if __name__ == "__main__":
    main()
