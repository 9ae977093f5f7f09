"""Nomad's own metrics, really scraped: their labels, units and stale markers are what the report assumes."""

import json
import time
from statistics import fmean

import pytest

from tests.lab import jobs
from tests.lab.agent import ALLOCSCOPE
from tests.lab.nomad import Cluster
from tests.lab.prometheus import Prometheus, scrape_config

TELEMETRY = (
    "telemetry { prometheus_metrics = true  publish_allocation_metrics = true  publish_node_metrics = true }"
)
# No real CPU has the clock that follows from this, however many cores share it.
COMPUTE = "client { cpu_total_compute = 10000000 }"
TICKS, PERCENT = "nomad_client_allocs_cpu_total_ticks", "nomad_client_allocs_cpu_total_percent"
SPIN = "while :; do :; done"


# 1.3 measures ticks with the CPU's own clock, and schedules with cpu_total_compute.
@pytest.mark.parametrize(("version", "source"), [("1.11.3", "nomad ticks"), ("1.3.14", "nomad percent")])
def test_a_running_job(lab, version, source):
    cluster = Cluster(lab, version, client_config=f"{TELEMETRY}\n{COMPUTE}", drivers=("raw_exec",))
    nomad = scrape_config(
        "127.0.0.1:4646", job="nomad", metrics_path="/v1/metrics", params={"format": ["prometheus"]}
    )
    prometheus = Prometheus(lab, [nomad])
    tasks = [
        jobs.task("main", SPIN, cpu=300),
        jobs.task("setup", "true", cpu=700, Lifecycle={"Hook": "prestart"}),
        jobs.task("proxy", "sleep 600", cpu=50, Lifecycle={"Hook": "prestart", "Sidecar": True}),
    ]
    cluster.run(jobs.job("spin", *tasks, Name="The spinner"))
    attributes = cluster.get(f"/v1/node/{cluster.node_id}")["Attributes"]
    clock = int(attributes["cpu.totalcompute"]) / int(attributes["cpu.numcores"])
    metric, mhz_per_unit = (TICKS, 1) if source == "nomad ticks" else (PERCENT, clock / 100)

    def readings(name, tasks, **when):
        found = prometheus.api("query", query=f"{name}{{{tasks}}}[1h]", **when)["result"]
        return [{moment: float(value) for moment, value in each["values"]} for each in found]

    def scrapes_in_the_schedulers_mhz():
        """Nomad sets its gauges one by one, so any one scrape may hold a new percentage and old ticks."""
        used, percent = (readings(name, 'task="main"') for name in (metric, PERCENT))
        return sum(
            value > 0 and value * mhz_per_unit == pytest.approx(shares.get(moment, 0) * clock / 100, rel=0.01)
            for values, shares in zip(used, percent, strict=False)
            for moment, value in values.items()
        )

    prometheus.wait_for(lambda: scrapes_in_the_schedulers_mhz() > 2, "some use")
    # A failed scrape makes Prometheus mark every series as stale. After it, no reading is under way.
    cluster.client.kill()
    failed = f"timestamp(up) > {time.time()} and up == 0"
    ((_, failed_at),) = prometheus.wait_for(lambda: prometheus.query(failed), "a failed scrape")
    assert not prometheus.query(metric)

    end = int(failed_at) + 1
    hosts = ["-nh", cluster.server.url, "-ph", prometheus.url]
    lab.run([ALLOCSCOPE, "report", *hosts, "--end", end, "-o", "report.json"])
    (row,) = json.loads((lab.directory / "report.json").read_bytes())["environments"][0]["rows"]
    assert (row["Job"], row["Source"], row["Container Count"], row["1 Hr Miss Rate"]) == (
        "spin",
        source,
        1,
        0,
    )
    assert row["Allocated"] == row["30 Day Reserved"] == 750

    by_task = [list(each.values()) for each in readings(metric, 'task!="setup"', time=end)]
    assert row["30 Day Mean"] == pytest.approx(sum(map(fmean, by_task)) * mhz_per_unit, rel=0.01)
    assert row["30 Day Max"] == pytest.approx(sum(map(max, by_task)) * mhz_per_unit, rel=0.01)
