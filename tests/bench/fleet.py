"""How fast `top` and `diagnose` answer from a real Prometheus with many made-up nodes, at level=job."""

import argparse
import time

from allocscope.model import metrics
from tests.bench.measure import figure, print_table
from tests.lab import scraped_fleet
from tests.lab.agent import ALLOCSCOPE
from tests.lab.prometheus import Prometheus
from tests.lab.sandbox import Lab
from tests.lab.scraped_fleet import END, Target
from tests.lab.working_host import WorkingHost

COMMANDS = (["diagnose"], ["top"], ["top", "--by", "job"], ["top", "--node", "node-7"])
RUNS = 3


def target(number, jobs):
    """One node in ten has a finding, and one in a hundred is silent."""
    host = WorkingHost(jobs, jobs, seed=number)
    host.work(1)
    host.ledger.replace(metrics.NODE_INFO, {(f"{number:08x}-0", f"node-{number}", "1.11.3"): 1})
    host.ledger.replace(metrics.KERNEL_INFO, {("6.1",): 1})
    finding = (
        "consul-polling",
        "callers",
        "warning",
        "task",
        "default",
        f"service-{number % 7}",
        "group",
        "",
    )
    host.ledger.replace(metrics.FINDING, {} if number % 10 else {finding: 1})
    labels = {"job": "allocscope", "instance": f"node-{number}:14646"}
    return Target(host, labels, silent_for=600 * (number % 100 == 99))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=10, help="on each node")
    args = parser.parse_args()
    with Lab() as lab:
        targets = (target(number, args.jobs) for number in range(args.nodes))
        prometheus = Prometheus(
            lab, backfill=scraped_fleet.write(lab.directory / "fleet.txt", targets, scrapes=10)
        )

        def seconds(command):
            started = time.perf_counter()
            done = lab.run([ALLOCSCOPE, *command, "--prometheus", prometheus.url, "--at", END], check=False)
            assert done.returncode in (0, 1) and done.stdout, done.stderr
            return time.perf_counter() - started

        print_table(
            [f"{args.nodes:,} nodes with {args.jobs} jobs each", "Time"],
            *(
                [f"`{' '.join(each)}`", figure([seconds(each) for _ in range(RUNS)], "s", 2)]
                for each in COMMANDS
            ),
        )


if __name__ == "__main__":
    main()
