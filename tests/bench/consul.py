"""What allocscope adds to a Consul request and to other TCP traffic, beside the peers and beside nothing.

Tools take turns as in hooks.py. Consul's end of each request is a socket in a stand-in's cgroup, so that
Consul's own work does not drown the probe's.
"""

import argparse
import statistics
from contextlib import contextmanager, nullcontext

from tests.bench.hooks import measure
from tests.bench.measure import figure, print_table
from tests.bench.tools import Bpftrace, Tcpdump
from tests.lab import flood
from tests.lab.agent import Allocscope
from tests.lab.consul import StandIn
from tests.lab.hooks import wait_until_free
from tests.lab.sandbox import Lab

REQUEST, AT_ROOT = "Consul request", "allocscope on the root cgroup"
BYSTANDERS_SHARE, PEERS_SHARE = 0.02, 0.5


@contextmanager
def settled(lab, *flags):
    with Allocscope(lab, *flags) as agent:
        wait_until_free(agent)
        yield agent


TOOLS = {
    "nothing": lambda _: nullcontext(),
    "allocscope": settled,
    "allocscope without its Consul probe": lambda lab: settled(lab, "--no-collector.consul"),
    # As for a Consul on another host. The request is not to that port, and so is not counted.
    AT_ROOT: lambda lab: settled(lab, "--consul.port=18500"),
    "bpftrace": Bpftrace,
    "tcpdump": Tcpdump,
}
# The action in flood.py, and how many make a batch.
OPERATIONS = {
    REQUEST: ("consul", 100),
    "unrelated TCP round trip": ("round-trip", 100),
    "unrelated TCP, 64 KB": ("bulk", 50),
    "unrelated TCP connection": ("connection", 20),
}
TARGETS = list(OPERATIONS)[:3]
FLOODS = {"consul": 500_000, "consul-connection": 50_000}


def report(times):
    rows = []
    for name, by_tool in times.items():
        bare = by_tool.pop("nothing")
        added = {tool: [a - b for a, b in zip(each, bare, strict=True)] for tool, each in by_tool.items()}
        median = {tool: statistics.median(each) for tool, each in {"nothing": bare, **added}.items()}
        allowed = BYSTANDERS_SHARE * median["nothing"]
        if name == REQUEST:
            del added[AT_ROOT]
            allowed = PEERS_SHARE * min(median["bpftrace"], median["tcpdump"])
        for tool, each in added.items():
            verdict = f"{'met' if median[tool] <= allowed else 'missed'}: at most {allowed:,.0f}"
            target = verdict if tool == "allocscope" and name in TARGETS else ""
            share = f"{median[tool] / median['nothing']:.1%}"
            rows.append([name, f"{median['nothing']:,.0f}", tool, figure(each, ""), share, target])
    print_table(["Operation, in ns", "Bare", "Tool", "Adds", "Share", "Target"], *rows)


def count_floods(lab, share):
    """Both cores do nothing else, while the agent is scraped."""
    rows = []
    for action, full_count in FLOODS.items():
        with Allocscope(lab) as agent:
            count = int(share * full_count)
            scrapes = flood.on_two_cores(lab, agent, action, count)
            counted = scrapes[-1].sum("consul_requests_total", process="flood", code="200")
            rows.append([action, f"{2 * count:,}", f"{2 * count - counted:,.0f}", len(scrapes)])
    print_table(["Flood", "Requests", "Lost", "Scrapes meanwhile"], *rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--floods", type=float, default=1, metavar="SHARE", help="of their full size")
    args = parser.parse_args()
    with Lab() as lab:
        StandIn(lab)
        report(measure(lab, args.rounds, TOOLS, OPERATIONS))
        count_floods(lab, args.floods)


if __name__ == "__main__":
    main()
