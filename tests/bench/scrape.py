"""What the agent costs beside real allocations: CPU, memory and time to start, beside its peers.

Nomad 1.3.14 runs the allocations, ten to a job, because its helpers are small enough for 500. Scrapes ask
for gzip as Prometheus does. CPU is the whole process's, user and kernel. The probes' time is the kernel's own
statistic, which overstates it: taking it slows each run, and the walk over tasks counts twice.
"""

import argparse
import gzip
import subprocess
import sys
import time

from tests.bench import commands, hooks, measure
from tests.bench.measure import cpu_seconds, figure, map_megabytes, print_table, ratio, rss_megabytes
from tests.bench.tools import Bpftrace, ProcessExporter
from tests.lab import jobs
from tests.lab.agent import Allocscope, Scrape
from tests.lab.nomad import Cluster
from tests.lab.sandbox import CHECKOUT, Lab

SCRAPE_SECONDS = 15
HEADING = ("Measure", "allocscope", "Peer", "Its figure", "Ratio")
PUBLISH = "telemetry { prometheus_metrics = true  publish_allocation_metrics = true }"


def fetch(lab, url):
    return lab.http(url, headers={"Accept-Encoding": "gzip"})


def scrape_milliseconds(lab, service):
    before = cpu_seconds(service.pid)
    fetch(lab, f"{service.url}/metrics")
    return 1000 * (cpu_seconds(service.pid) - before)


def start_seconds(lab, agent, allocations):
    """From the exec to a scrape that names every task and every job."""
    agent.stop()
    # Entering the lab takes a while on a busy host, and is no part of the start.
    argv, stamp = agent.argv, lab.directory / "started"
    agent.argv = ["bash", "-c", f'echo $EPOCHREALTIME > {stamp}; exec "$@"', "bash", *argv]
    agent.process, agent.argv = agent.launch(), argv
    while True:
        try:
            page, arrived = fetch(lab, f"{agent.url}/metrics"), time.time()
        except OSError:
            time.sleep(0.05)
            continue
        text = gzip.decompress(page)
        if (
            min(text.count(b'process_info{role="task"'), text.count(b"\nallocscope_alloc_info{"))
            >= allocations
        ):
            return arrived - float(stamp.read_text())


def core_percent(lab, url, cost, periods):
    """The share of a core that `cost()` grows by while `url` is scraped, for each period."""
    shares = []
    for _ in range(periods):
        before, started = cost(), time.monotonic()
        if url:
            fetch(lab, url)
        time.sleep(max(0, started + SCRAPE_SECONDS - time.monotonic()))
        shares.append(100 * (cost() - before) / (time.monotonic() - started))
    return shares


def nomads_own_metrics(lab, cluster, periods):
    """What the client agent spends more with publish_allocation_metrics, scraped, than without."""
    client, config = cluster.client, lab.directory / "publish.hcl"
    config.write_text(PUBLISH)
    shares = []
    for flags, url in (([f"-config={config}"], f"{client.url}/v1/metrics?format=prometheus"), ([], None)):
        client.argv = [word for word in client.argv if str(config) not in str(word)] + flags
        client.restart()
        time.sleep(SCRAPE_SECONDS)
        shares.append(core_percent(lab, url, lambda: cpu_seconds(client.pid), periods))
    return [on - off for on, off in zip(*shares, strict=True)]


def compare(lab, allocations, periods):
    """Prints a table, and returns the agent's total CPU."""
    agent = Allocscope(lab)
    starts = [start_seconds(lab, agent, allocations) for _ in range(5)]
    with ProcessExporter(lab) as exporter:
        ours, theirs = [], []
        for _ in range(8):
            time.sleep(2)
            ours.append(scrape_milliseconds(lab, agent))
            theirs.append(scrape_milliseconds(lab, exporter))
        exporter_rss = rss_megabytes(exporter.pid)
        exporter_total = core_percent(lab, f"{exporter.url}/metrics", lambda: cpu_seconds(exporter.pid), 1)
    url = f"{agent.url}/metrics"
    with measure.bpf_statistics():
        probes = []

        def cost():
            probes.append(measure.bpf_seconds(agent.pid))
            return cpu_seconds(agent.pid) + probes[-1]

        total = core_percent(lab, url, cost, periods)
    in_probes = [
        100 * (end - start) / SCRAPE_SECONDS for start, end in zip(probes[::2], probes[1::2], strict=True)
    ]
    series = sum(map(len, Scrape(gzip.decompress(fetch(lab, url)).decode()).samples.values()))
    rss, maps = rss_megabytes(agent.pid), map_megabytes(agent.pid)
    with Bpftrace(lab) as bpftrace:
        traced = rss_megabytes(bpftrace.pid) + map_megabytes(bpftrace.pid)
    memory = f"{rss + maps:.1f} MB ({rss:.1f} + {maps:.1f})"
    print(f"### {allocations} allocations, {series:,} series\n")
    print_table(
        HEADING,
        [
            "CPU per scrape",
            figure(ours, "ms", 1),
            "process-exporter",
            figure(theirs, "ms"),
            ratio(ours, theirs),
        ],
        total_row(total, "process-exporter", exporter_total),
        ["Of it, in the probes", figure(in_probes, "%", 2), "", "", ""],
        *[
            ["RSS and maps", memory, peer, f"{megabytes:.1f} MB", ratio([rss + maps], [megabytes])]
            for peer, megabytes in (("bpftrace", traced), ("process-exporter", exporter_rss))
        ],
        ["Start to first good scrape", figure(starts, "s", 2), "", "", ""],
    )
    views = [sys.executable, "-m", "tests.bench.views", f"--agent={agent.url}"]
    subprocess.run(lab.command(views, cwd=CHECKOUT), check=True)
    print()
    agent.stop()
    return total


def total_row(ours, peer, theirs):
    return ["Total CPU, of a core", figure(ours, "%", 2), peer, figure(theirs, "%", 2), ratio(ours, theirs)]


def grow(cluster, allocations, running):
    for number in range(running // 10, allocations // 10):
        cluster.run(jobs.service(f"job-{number}", "exec sleep 86400", count=10, memory=16), timeout=300)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocations", type=int, nargs="*", default=[50, 500])
    parser.add_argument(
        "--periods", type=int, default=4, help="scrape periods for each total; 4 hold a snapshot"
    )
    args = parser.parse_args()
    with Lab(memory_mb=14_000) as lab:
        cluster = Cluster(lab, "1.3.14")
        for running, allocations in zip([0, *args.allocations], args.allocations, strict=False):
            grow(cluster, allocations, running)
            total = compare(lab, allocations, args.periods)
            nomads = nomads_own_metrics(lab, cluster, args.periods)
            print_table(HEADING, total_row(total, "Nomad's own metrics", nomads))
            hooks.report(hooks.measure(lab, 3, hooks.TOOLS, hooks.OPERATIONS))
            print_table(
                ["Command, with no agent", "Time"], *commands.rows(lab, commands.probing_commands(cluster))
            )


if __name__ == "__main__":
    main()
