"""The time that the probes add to one operation, beside the peers and beside nothing attached.

Tools take turns, round after round. In each turn a process pinned to one core repeats an operation in short
batches, and its CPU time for the quickest tenth of them counts. What a tool adds is that, less the same
round's figure with nothing attached. One process serves every turn: two differ by more than a probe costs.

The target for bystanders is too fine for that. For it, the agent's programs are put on and taken off between
turns of a few milliseconds, in random order.
"""

import argparse
import os
import random
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial

from tests.bench.measure import figure, print_table, ratio
from tests.bench.replica import Replica
from tests.bench.tools import Bpftrace
from tests.lab import flood, hooks
from tests.lab.agent import Allocscope
from tests.lab.sandbox import Lab
from tests.lab.support import SLOWDOWN

CORE = max(os.sched_getaffinity(0))
BATCHES, BRIEF_BATCHES = 100, 10
TARGET_PERCENT = 2
# The action in flood.py, and how many make a batch.
WATCHED = {"fsync": ("fsync", 50), "/proc listing": ("scan-start", 200), "open in /proc": ("proc-open", 300)}
BYSTANDERS = {
    "fork, exec and exit": ("spawn", 3),
    "unrelated getppid": ("getppid", 5000),
    "unrelated write": ("write", 3000),
    "unrelated open and close": ("open", 500),
    "unrelated write of a new page to a file": ("append", 100),
    "unrelated overwrite of a page": ("overwrite", 500),
}
OPERATIONS = WATCHED | BYSTANDERS
FLOODS = {"scan": 2000, "scan-start": 500_000, "fsync": 100_000, "proc-open": 500_000}


@contextmanager
def settled(hook, lab):
    with Allocscope(lab, f"--hooks={hook}") as agent:
        if hook != "tracepoint":
            hooks.wait_until_free(agent)
        yield agent


def agents(*kinds):
    return {f"--hooks={hook}": partial(settled, hook) for hook in kinds}


TOOLS = {"nothing": lambda _: nullcontext()} | agents("auto", "tracepoint") | {"bpftrace": Bpftrace}


def start_worker(lab, batches):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return lab.spawn(["taskset", "-c", CORE, *flood.command("bench", "time", batches)], **pipes)


def take_turn(worker, action, batch):
    print(action, batch, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def measure(lab, rounds, tools, operations):
    """Nanoseconds by operation and tool, one for each round."""
    times = defaultdict(lambda: defaultdict(list))
    worker = start_worker(lab, BATCHES)
    for _ in range(rounds):
        for tool, start in tools.items():
            with start(lab) as running:
                scrape = isinstance(running, Allocscope) and running.scrape("node")
                for name, (action, batch) in operations.items():
                    # Not measuring it would look cheap.
                    if (
                        scrape
                        and action in flood.COUNTERS
                        and hooks.is_left_out(scrape, flood.COUNTERS[action])
                    ):
                        continue
                    times[name][tool].append(take_turn(worker, action, batch))
            if tool == "bpftrace" and operations == OPERATIONS:
                # A peer that saw nothing would look cheap.
                assert all(f"@{sums}[" in running.log() for sums in ("syncs", "scans", "opens", "cpu"))
    worker.communicate()
    return times


def measure_briefly(lab, seconds, kinds, operations):
    """Like `measure`, with as many rounds as fit."""
    settings = {"nothing": nullcontext}
    for tool, start in agents(*kinds).items():
        with start(lab) as agent:
            settings[tool] = Replica(agent).attached
    times, worker = defaultdict(lambda: defaultdict(list)), start_worker(lab, BRIEF_BATCHES)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for tool in random.sample(list(settings), len(settings)):
            with settings[tool]():
                for name, (action, batch) in operations.items():
                    times[name][tool].append(take_turn(worker, action, max(1, batch // int(SLOWDOWN) ** 2)))
    worker.communicate()
    return times


def added_to(bare, by_tool):
    return {tool: [a - b for a, b in zip(each, bare, strict=True)] for tool, each in by_tool.items()}


def report_beside_peer(times):
    rows = []
    for name, by_tool in times.items():
        added = added_to(bare := by_tool.pop("nothing"), by_tool)
        peer = added.pop("bpftrace")
        for tool, ours in added.items():
            beside = f"{figure(peer, '')}: {ratio(ours, peer)}"
            rows.append([name, tool, f"{statistics.median(bare):,.0f}", figure(ours, ""), beside])
    print_table(["Operation, in ns", "allocscope", "Bare", "Adds", "bpftrace adds: ratio"], *rows)


def report_bystanders(times):
    rows = []
    for name, by_tool in times.items():
        typical = statistics.median(bare := by_tool.pop("nothing"))
        for tool, added in added_to(bare, by_tool).items():
            # The true median lies between these two ranks 19 times in 20.
            reach = min(round(len(added) ** 0.5), (len(added) - 1) // 2)
            low, high = (100 * sorted(added)[len(added) // 2 + step] / typical for step in (-reach, reach))
            verdict = (
                "met" if high < TARGET_PERCENT else "missed" if low >= TARGET_PERCENT else "too close to tell"
            )
            share = f"{statistics.median(added) / typical:.1%} ({low:.1f} to {high:.1f})"
            figures = [f"{typical:,.0f}", f"{statistics.median(added):,.0f}", share, len(added)]
            rows.append([name, tool, *figures, "" if "tracepoint" in tool else verdict])
    heading = ["Bystander, in ns", "allocscope", "Bare", "Adds", "Share (95% confidence)", "Rounds"]
    print_table([*heading, f"Under {TARGET_PERCENT}%"], *rows)


def count_floods(lab, share):
    """Both cores do nothing else, while the agent is scraped."""
    rows = []
    for tool, start in agents("auto", "tracepoint").items():
        with start(lab) as agent:
            for action, full_count in FLOODS.items():
                counter, count = flood.COUNTERS[action.removesuffix("-start")], int(share * full_count)
                if hooks.is_left_out(before := agent.scrape(), counter):
                    continue
                scrapes = flood.on_two_cores(lab, agent, action, count)
                counted = scrapes[-1].sum(counter, process="flood") - before.sum(counter, process="flood")
                rows.append([action, tool, f"{2 * count:,}", f"{2 * count - counted:,.0f}", len(scrapes)])
    print_table(["Flood", "allocscope", "Done", "Lost", "Scrapes meanwhile"], *rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="beside the peer")
    parser.add_argument("--seconds", type=float, default=60, help="of brief turns for the bystanders")
    parser.add_argument("--floods", type=float, default=1, metavar="SHARE", help="of their full size")
    parser.add_argument(
        "--hooks", nargs="+", metavar="KIND", default=["auto", "tracepoint"], help="for those"
    )
    parser.add_argument("actions", nargs="*", help="only these actions of tests/lab/flood.py")
    args = parser.parse_args()
    operations = {
        name: each for name, each in OPERATIONS.items() if each[0] in args.actions or not args.actions
    }
    with Lab() as lab:
        lab.take_machine_lock()
        if args.rounds:
            report_beside_peer(measure(lab, args.rounds, TOOLS, operations))
        bystanders = {name: each for name, each in operations.items() if name in BYSTANDERS}
        if bystanders and args.seconds:
            report_bystanders(measure_briefly(lab, args.seconds, args.hooks, bystanders))
        if args.floods:
            count_floods(lab, args.floods)


if __name__ == "__main__":
    main()
