"""`allocscope report` beside a replay of the CPU actuals script, on the same Nomad and Prometheus.

The first run records the history into the lab's cache, which takes about two minutes and 1 GB.
"""

import argparse
import os
import re
import socket
import statistics
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import openpyxl

from tests.lab import cpu_history, jobs
from tests.lab.agent import ALLOCSCOPE
from tests.lab.nomad import Cluster
from tests.lab.sandbox import CHECKOUT, Lab


class Setting(NamedTuple):
    groups: int
    scrape_seconds: int
    round_trip_ms: int = 0
    rounds: int = 3


# The report reads CPU three times, and memory and throttling besides, where the script reads CPU once. It
# gains by asking seldom and side by side: most where Prometheus has spare cores or is on another machine.
def settings_for(groups, rounds):
    # One round of the last takes as long as three of another, and most of that is the relay's steady delay.
    return [Setting(groups, 60, rounds=rounds), Setting(groups, 60, round_trip_ms=5, rounds=1)]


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
    book = openpyxl.load_workbook(workbook, read_only=True)
    if "Advice" in book:
        headings, *rows = book["Advice"].values
        assert all(row[headings.index("Recommended Memory")] for row in rows)
    headings, *rows = book.worksheets["Advice" in book].values
    assert len(rows) == groups and all(row[headings.index("30 Day Mean")] > 0 for row in rows)
    return Cost(seconds, own_cpu, cpu, queries, kilobytes * 1024 / 1e6)


def compare(lab, cluster, setting):
    """The costs of the script and those of the report, one for each round."""
    with cpu_history.serve(lab, setting.groups, setting.scrape_seconds) as prometheus:
        nomad, source = (
            delayed(lab, url, setting.round_trip_ms / 1000) if setting.round_trip_ms else url
            for url in (cluster.server.url, prometheus.url)
        )
        workbook = lab.directory / "report.xlsx"
        script = [sys.executable, "-m", "tests.lab.actuals_script", nomad, source, cpu_history.END]
        report = [ALLOCSCOPE, "report", "-nh", nomad, "-ph", source, "--end", cpu_history.END, "-o"]
        # Neither side should pay for reading the blocks from disk.
        for block_file in prometheus.data_dir.glob("*/chunks/*"):
            block_file.read_bytes()
        # The report goes first, and so meets the cold Prometheus.
        rounds = [
            [
                measure(lab, prometheus, [*argv, workbook], workbook, setting.groups)
                for argv in (report, script)
            ]
            for _ in range(setting.rounds)
        ]
    reports, scripts = zip(*rounds, strict=True)
    return scripts, reports


def median_cost(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def spread(values, digits):
    middle = f"{statistics.median(values):.{digits}f}"
    return f"{middle} ({min(values):.{digits}f}-{max(values):.{digits}f})" if values[1:] else middle


def table_row(setting, scripts, reports):
    script, report = median_cost(scripts), median_cost(reports)
    cells = [
        f"{setting.groups:,}",
        f"{setting.scrape_seconds} s",
        f"{setting.round_trip_ms} ms",
        *(spread([cost.seconds for cost in costs], 1) for costs in (scripts, reports)),
        spread([old.seconds / new.seconds for old, new in zip(scripts, reports, strict=True)], 2),
        *(
            f"{old:,.{digits}f} / {new:,.{digits}f}"
            for old, new, digits in zip(script[1:], report[1:], (1, 1, 0, 0), strict=True)
        ),
    ]
    return f"| {' | '.join(cells)} |"


def delayed(lab, url, seconds):
    """A relay that holds up each connection and each request for a round trip, with no limit on bandwidth."""
    with lab.network():
        # Any address but 127.0.0.1 is another machine to the report, which then asks for gzip.
        listener = socket.create_server(("127.0.0.2", 0))
    lab.on_close(listener.close)

    def pump(source, target, delay):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                time.sleep(delay)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def relay(client):
        time.sleep(seconds)
        with lab.network():
            server = socket.create_connection(("127.0.0.1", urlsplit(url).port))
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=pump, args=(client, server, seconds), daemon=True).start()
        pump(server, client, 0)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"http://127.0.0.2:{listener.getsockname()[1]}"


def register(cluster, group):
    name = cpu_history.name_of(group)
    task = jobs.task(name, "true", "exec", cpu=cpu_history.reservation_of(group), memory=512)
    # No node is in this datacenter, so nothing runs.
    cluster.submit(jobs.job(name, task, count=cpu_history.COUNT, group={"Name": name}, Datacenters=["none"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=2, help="without a round trip; 0 leaves that out")
    args = parser.parse_args()
    settings = [each for each in settings_for(args.groups, args.rounds) if each.rounds]
    os.nice(10)
    for setting in settings:
        cpu_history.blocks(setting.groups, setting.scrape_seconds)
    print(
        f"{cpu_history.DAYS} days, four windows, {cpu_history.COUNT} allocations a group, each replaced once."
        f" All programs share {os.cpu_count()} cores. The script's replay and allocscope report take turns:"
        f" the median (least-most) of {args.rounds} rounds, or one round where there is a round trip."
        " A pair is replay / report.\n"
    )
    print(
        "| Groups | Scraped every | Round trip | Replay s | Report s | Speed-up"
        " | Own CPU s | Prometheus CPU s | Queries | MB |"
    )
    print("|" + "---:|" * 10)
    with Lab() as lab:
        cluster = Cluster(lab)
        for group in range(args.groups):
            register(cluster, group)
        for setting in settings:
            print(table_row(setting, *compare(lab, cluster, setting)), flush=True)


if __name__ == "__main__":
    main()
