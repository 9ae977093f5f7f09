"""Nomad's own metrics, really scraped: their labels, units and stale markers are what the report assumes."""

import json
import time

import pytest

from tests.lab import jobs
from tests.lab.agent import ALLOCSCOPE
from tests.lab.nomad import Cluster
from tests.lab.prometheus import Prometheus, scrape_config

TELEMETRY = (
    "telemetry { prometheus_metrics = true  publish_allocation_metrics = true  publish_node_metrics = true }"
)
SPIN = "while :; do :; done"


# 1.3 measures ticks with the CPU's own clock, and schedules with the lab's cpu_total_compute.
@pytest.mark.parametrize(("version", "source"), [("1.11.3", "nomad ticks"), ("1.3.14", "nomad percent")])
def test_a_running_job(lab, version, source):
    cluster = Cluster(lab, version, client_config=TELEMETRY, drivers=("raw_exec",))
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
    percent = 'nomad_client_allocs_cpu_total_percent{task="main"}'
    prometheus.wait_for(lambda: prometheus.query(f"count_over_time(({percent} > 0)[1m:1s]) > 2"), "some use")
    attributes = cluster.get(f"/v1/node/{cluster.node_id}")["Attributes"]
    # A failed scrape makes Prometheus mark every series as stale.
    cluster.client.kill()
    prometheus.wait_for(lambda: not prometheus.query(percent), "the stale marker")

    end = int(time.time()) + 1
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

    clock = int(attributes["cpu.totalcompute"]) / int(attributes["cpu.numcores"])
    everything = percent.replace('task="main"', 'task!="setup"') + "[1h]"
    readings = [
        [float(value) for _, value in each["values"]]
        for each in prometheus.api("query", query=everything, time=end)["result"]
    ]
    assert row["30 Day Mean"] == pytest.approx(
        sum(sum(each) / len(each) for each in readings) * clock / 100, rel=0.01
    )
    assert row["30 Day Max"] == pytest.approx(sum(map(max, readings)) * clock / 100, rel=0.01)
