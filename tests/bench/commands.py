"""How long the commands take that the other benchmarks leave out, less any time that they spend watching."""

import time

from tests.bench.measure import figure, print_table
from tests.lab import jobs
from tests.lab.agent import ALLOCSCOPE
from tests.lab.nomad import Cluster
from tests.lab.sandbox import Lab

RUNS = 3
WINDOW = "--seconds=1"


def seconds(lab, argv):
    started = time.perf_counter()
    result = lab.run([ALLOCSCOPE, *argv], check=False)
    assert result.returncode in (0, 1), result.stderr
    return time.perf_counter() - started - (WINDOW in argv)


def rows(lab, commands):
    return [
        [f"`{name}`", figure([seconds(lab, argv) for _ in range(RUNS)], "s", 2)]
        for name, argv in commands.items()
    ]


def probing_commands(cluster):
    """No agent runs, so each of these loads probes of its own."""
    return {
        "check": ["check"],
        "top --once": ["top", "--once", WINDOW],
        "diagnose": ["diagnose", WINDOW],
        "explain PID": ["explain", cluster.client.pid, WINDOW],
    }


def main():
    with Lab() as lab:
        cluster = Cluster(lab)
        cluster.run(jobs.service("idle", count=10, memory=16))
        helps = {f"{name} --help".strip(): [*name.split(), "--help"] for name in ("", "run", "top", "report")}
        print_table(["Command, with 10 allocations", "Time"], *rows(lab, helps | probing_commands(cluster)))


if __name__ == "__main__":
    main()
