"""What the agent costs beside real allocations: CPU, memory and time to start, beside its peers.

Nomad 1.3.14 runs the allocations, ten to a job, because its helpers are small enough for 500. They are `exec`
tasks, so that each has cgroups of its own. Scrapes come every 15 s and ask for gzip, as Prometheus does. CPU
is the whole process's, user and kernel, with the readings for its history. The probes' time is the kernel's
own statistic, which includes the time to take it. A total is the mean over all its periods, since a median
would leave out what comes once a minute.

Single scrapes and memory are measured after the totals, a second apart and in turns with process-exporter. By
then the agent has made verdicts, and its recent readings fill up. Most of these scrapes are not history's
reading for their 10 s, so history counts in the totals and hardly in a scrape's median.
"""

import argparse
import gzip
import statistics
import subprocess
import sys
import time
from collections import Counter
from functools import partial

from tests.bench import commands, hooks, measure
from tests.bench.measure import cpu_seconds, figure, map_megabytes, print_table, ratio, rss_megabytes
from tests.bench.tools import Bpftrace, Cadvisor, ProcessExporter
from tests.lab import jobs
from tests.lab.agent import Allocscope, Scrape
from tests.lab.nomad import Cluster
from tests.lab.sandbox import CHECKOUT, Lab

SCRAPE_SECONDS = 15
SINGLE_SCRAPES = 15
# A new agent judges three times in this time, and from then on once a minute.
WARMING_PERIODS = 3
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


def core_percent(lab, urls, costs, periods):
    """For each of `costs`, the share of a core that it grows by in each period, while `urls` are scraped."""
    shares = []
    for _ in range(periods):
        before, started = [cost() for cost in costs], time.monotonic()
        for url in urls:
            fetch(lab, url)
        time.sleep(max(0, started + SCRAPE_SECONDS - time.monotonic()))
        spent = [cost() - earlier for cost, earlier in zip(costs, before, strict=True)]
        shares.append([100 * each / (time.monotonic() - started) for each in spent])
    return list(zip(*shares, strict=True))


def nomads_own_metrics(lab, cluster, periods):
    """What the client agent spends more with publish_allocation_metrics, scraped, than without."""
    client, config = cluster.client, lab.directory / "publish.hcl"
    config.write_text(PUBLISH)
    shares = []
    for flags, urls in (([f"-config={config}"], [f"{client.url}/v1/metrics?format=prometheus"]), ([], [])):
        client.argv = [word for word in client.argv if str(config) not in str(word)] + flags
        client.restart()
        time.sleep(SCRAPE_SECONDS)
        shares += core_percent(lab, urls, [lambda: cpu_seconds(client.pid)], periods)
    return [on - off for on, off in zip(*shares, strict=True)]


def megabytes(service):
    return rss_megabytes(service.pid) + map_megabytes(service.pid)


def series_by_allocation(scrape):
    samples = (sample for family in scrape.samples.values() for sample in family)
    return list(Counter(filter(None, (sample.labels.get("alloc_id") for sample in samples))).values())


def compare(lab, agent, allocations, periods):
    """Prints a table, and returns the agent's total CPU."""
    starts = [start_seconds(lab, agent, allocations) for _ in range(3)]
    with ProcessExporter(lab) as exporter, Cadvisor(lab, SCRAPE_SECONDS) as cadvisor:
        services = agent, exporter, cadvisor
        urls = [f"{service.url}/metrics" for service in services]
        costs = [
            *(partial(cpu_seconds, each.pid) for each in services),
            partial(measure.bpf_seconds, agent.pid),
        ]
        core_percent(lab, urls, costs, WARMING_PERIODS)
        with measure.bpf_statistics():
            shares = core_percent(lab, urls, costs, periods)
        in_process, exporter_total, cadvisor_total, in_probes = ([statistics.fmean(each)] for each in shares)
        ours, theirs, rss = [], [], []
        for _ in range(SINGLE_SCRAPES):
            time.sleep(1)
            ours.append(scrape_milliseconds(lab, agent))
            theirs.append(scrape_milliseconds(lab, exporter))
            rss.append(rss_megabytes(agent.pid))
        with Bpftrace(lab) as bpftrace:
            memory, traced, exported, advised = (
                [megabytes(each)] for each in (agent, bpftrace, *services[1:])
            )
        scrape, _, cadvisors = (Scrape(gzip.decompress(fetch(lab, url)).decode()) for url in urls)
    assert len(scrape.select("task_memory_working_set_bytes")) == allocations
    assert len(cadvisors.select("container_memory_working_set_bytes")) > allocations
    total = [sum(parts) for parts in zip(in_process, in_probes, strict=True)]
    print(f"### {allocations} allocations, {sum(map(len, scrape.samples.values())):,} series\n")
    print_table(
        HEADING,
        row("CPU per scrape", "ms", ours, "process-exporter", theirs),
        row("Total CPU, of a core", "%", total, "process-exporter", exporter_total),
        row("Total CPU, of a core", "%", total, "cAdvisor", cadvisor_total),
        row("Of it, in the process", "%", in_process),
        row("Of it, in the probes", "%", in_probes),
        row("RSS", "MB", rss),
        row("RSS and maps", "MB", memory, "bpftrace", traced),
        row("RSS and maps", "MB", memory, "process-exporter", exported),
        row("RSS and maps", "MB", memory, "cAdvisor", advised),
        row("Series of an idle allocation", "", series_by_allocation(scrape)),
        row("Start to first good scrape", "s", starts),
    )
    return total


def row(name, unit, ours, peer="", theirs=()):
    digits = 2 if unit in ("%", "s") else 1
    beside = [peer, figure(theirs, unit, digits), ratio(ours, theirs)] if peer else ["", "", ""]
    return [name, figure(ours, unit, digits), *beside]


def grow(cluster, allocations, running):
    added = [
        jobs.service(f"job-{number}", ["/bin/busybox", "sleep", "86400"], "exec", count=10, memory=16)
        for number in range(running // 10, allocations // 10)
    ]
    for job in added:
        cluster.run(job, timeout=300)


def compare_more(lab, agent, cluster):
    views = [sys.executable, "-m", "tests.bench.views", f"--agent={agent.url}"]
    subprocess.run(lab.command(views, cwd=CHECKOUT), check=True)
    print()
    agent.stop()
    hooks.report(hooks.measure(lab, 3, hooks.TOOLS, hooks.OPERATIONS))
    print_table(["Command, with no agent", "Time"], *commands.rows(lab, commands.probing_commands(cluster)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocations", type=int, nargs="*", default=[100, 500])
    parser.add_argument(
        "--periods",
        type=int,
        default=4,
        help="scrape periods for each total; 4 hold all that comes once a minute",
    )
    parser.add_argument(
        "--more",
        action="store_true",
        help="also the hooks and the commands at each size",
    )
    args = parser.parse_args()
    with Lab(memory_mb=14_000) as lab:
        cluster = Cluster(lab, "1.3.14")
        for running, allocations in zip([0, *args.allocations], args.allocations, strict=False):
            grow(cluster, allocations, running)
            with Allocscope(lab) as agent:
                total = compare(lab, agent, allocations, args.periods)
                if args.more:
                    compare_more(lab, agent, cluster)
        nomads = nomads_own_metrics(lab, cluster, args.periods)
        print_table(HEADING, row("Total CPU, of a core", "%", total, "Nomad's own metrics", nomads))


if __name__ == "__main__":
    main()
