"""`allocscope report` beside a replay of the CPU actuals script, on the same Nomad and Prometheus.

The first run records the history into the lab's cache, which takes some minutes and about 1.5 GB.
"""

import argparse
import os
import re
import statistics
import sys
import time
from typing import NamedTuple

import openpyxl

from tests.lab import cpu_history, jobs
from tests.lab.agent import ALLOCSCOPE
from tests.lab.nomad import Cluster
from tests.lab.sandbox import CHECKOUT, Lab


class Cost(NamedTuple):
    seconds: float
    own_cpu: float
    prometheus_cpu: float
    queries: float
    megabytes: float


def prometheus_totals(lab, prometheus):
    """Its CPU seconds and the API requests that it has answered."""
    text = lab.http(f"{prometheus.url}/metrics").decode()
    patterns = (
        r"process_cpu_seconds_total",
        r'prometheus_http_requests_total\{code="200",handler="/api/.*\}',
    )
    return [sum(map(float, re.findall(rf"^{pattern} (\S+)$", text, re.MULTILINE))) for pattern in patterns]


def measure(lab, prometheus, argv, workbook, groups):
    before = prometheus_totals(lab, prometheus)
    usage_file = lab.directory / "usage"
    started = time.perf_counter()
    # A child of this process would inherit its peak memory, so a small one stands between.
    watcher = (
        "import os, sys; _, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[2], sys.argv[2:]), 0);"
        " print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=open(sys.argv[1], 'w'));"
        " sys.exit(status != 0)"
    )
    lab.run([sys.executable, "-S", "-c", watcher, usage_file, *argv], cwd=CHECKOUT, timeout=900)
    seconds = time.perf_counter() - started
    cpu, queries = (new - old for new, old in zip(prometheus_totals(lab, prometheus), before, strict=True))
    own_cpu, kilobytes = map(float, usage_file.read_text().split())
    headings, *rows = openpyxl.load_workbook(workbook, read_only=True).worksheets[0].values
    assert len(rows) == groups and all(row[headings.index("30 Day Mean")] > 0 for row in rows)
    return Cost(seconds, own_cpu, cpu, queries, kilobytes * 1024 / 1e6)


def compare(groups, runs):
    """The median cost of the script and of the report, taking turns."""
    with Lab() as lab:
        prometheus = cpu_history.serve(lab, groups)
        cluster = Cluster(lab)
        for group in range(groups):
            name = cpu_history.name_of(group)
            task = jobs.task(name, "true", cpu=cpu_history.reservation_of(group))
            # No node is in this datacenter, so nothing runs.
            job = jobs.job(name, task, count=cpu_history.COUNT, group={"Name": name}, Datacenters=["nowhere"])
            cluster.submit(job)
        nomad, workbook = cluster.server.url, lab.directory / "report.xlsx"
        script = [sys.executable, "-m", "tests.lab.actuals_script", nomad, prometheus.url, cpu_history.END]
        report = [ALLOCSCOPE, "report", "-nh", nomad, "-ph", prometheus.url, "--end", cpu_history.END, "-o"]
        # Neither side should pay for reading the blocks from disk.
        measure(lab, prometheus, [*report, workbook], workbook, groups)
        turns = [
            [measure(lab, prometheus, [*argv, workbook], workbook, groups) for argv in (script, report)]
            for _ in range(runs)
        ]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*turns, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    os.nice(10)
    print(
        f"{cpu_history.DAYS} days scraped every {cpu_history.SCRAPE_SECONDS} s;"
        f" {cpu_history.COUNT} allocations a group, replaced once; four windows; median of {args.runs}.\n"
    )
    print("| Groups | Program | End to end | Its CPU | Prometheus's CPU | Queries | Peak memory |")
    print("|---:|---|---:|---:|---:|---:|---:|")
    results = {}
    for groups in args.groups:
        results[groups] = compare(groups, args.runs)
        for name, cost in zip(("the script's queries", "allocscope report"), results[groups], strict=True):
            print(
                f"| {groups:,} | {name} | {cost.seconds:.1f} s | {cost.own_cpu:.1f} s"
                f" | {cost.prometheus_cpu:.1f} s | {cost.queries:,.0f} | {cost.megabytes:.0f} MB |",
                flush=True,
            )
    fewest, most = min(results), max(results)
    script, report = results[most]
    print(
        f"\nAt {most:,} groups the report is {script.seconds / report.seconds:.1f}x as fast, with"
        f" 1/{script.queries / report.queries:.0f} of the queries. {most / fewest:g}x the groups take"
        f" {report.seconds / results[fewest][1].seconds:.1f}x the time."
    )


if __name__ == "__main__":
    main()
