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
from contextlib import contextmanager, nullcontext
from functools import partial

from tests.bench.measure import figure, print_table, ratio
from tests.bench.tools import Bpftrace
from tests.lab import flood, hooks
from tests.lab.agent import Allocscope
from tests.lab.sandbox import Lab

CORE = max(os.sched_getaffinity(0))
BATCHES = 100
TARGET_PERCENT = 2
# The action in flood.py, and how many make a batch.
WATCHED = {"fsync": ("fsync", 50), "/proc listing": ("scan-start", 200), "open in /proc": ("proc-open", 300)}
BYSTANDERS = {
    "fork, exec and exit": ("spawn", 3),
    "unrelated getppid": ("getppid", 5000),
    "unrelated write": ("write", 3000),
    "unrelated open and close": ("open", 500),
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


NOTHING = {"nothing": lambda _: nullcontext()}
TOOLS = NOTHING | agents("auto", "tracepoint") | {"bpftrace": Bpftrace}


def measure(lab, rounds, tools, operations):
    """Nanoseconds by operation and tool, one for each round."""
    times = defaultdict(lambda: defaultdict(list))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    worker = lab.spawn(["taskset", "-c", CORE, *flood.command("bench", "time", BATCHES)], **pipes)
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
                    print(action, batch, file=worker.stdin, flush=True)
                    times[name][tool].append(float(worker.stdout.readline()))
            if tool == "bpftrace" and operations == OPERATIONS:
                # A peer that saw nothing would look cheap.
                assert all(f"@{sums}[" in running.log() for sums in ("syncs", "scans", "opens", "cpu"))
    worker.communicate()
    return times


def report(times):
    rows = []
    for name, by_tool in times.items():
        bare = by_tool.pop("nothing")
        added = {tool: [a - b for a, b in zip(each, bare, strict=True)] for tool, each in by_tool.items()}
        peer = added.pop("bpftrace", None)
        for tool, ours in added.items():
            percent = 100 * statistics.median(ours) / statistics.median(bare)
            has_target = name in BYSTANDERS and "tracepoint" not in tool
            verdict = ("met" if percent < TARGET_PERCENT else "missed") if has_target else ""
            beside = f"{figure(peer, '')}: {ratio(ours, peer)}" if peer else ""
            figures = [f"{statistics.median(bare):,.0f}", figure(ours, ""), f"{percent:.1f}%"]
            rows.append([name, tool, *figures, verdict, beside])
    heading = ["Operation, in ns", "allocscope", "Bare", "Adds", "Share", f"Under {TARGET_PERCENT}%"]
    print_table([*heading, "bpftrace adds: ratio"], *rows)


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
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--floods", type=float, default=1, metavar="SHARE", help="of their full size")
    parser.add_argument("--hooks", nargs="+", metavar="KIND", help="only these kinds, and no peer")
    parser.add_argument("actions", nargs="*", help="only these actions of tests/lab/flood.py")
    args = parser.parse_args()
    tools = NOTHING | agents(*args.hooks) if args.hooks else TOOLS
    operations = {
        name: each for name, each in OPERATIONS.items() if each[0] in args.actions or not args.actions
    }
    with Lab() as lab:
        lab.take_machine_lock()
        report(measure(lab, args.rounds, tools, operations))
        if args.floods:
            count_floods(lab, args.floods)


if __name__ == "__main__":
    main()
