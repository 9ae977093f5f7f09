"""The whole circle on real programs: run the demo's jobs, report on them, apply the advice and watch them."""

import json
import os
import time

import pytest

from tests.lab import jobs, loads
from tests.lab.agent import ALLOCSCOPE
from tests.lab.host import Host
from tests.lab.prometheus import Prometheus, scrape_config

pytestmark = pytest.mark.slow
CLOCK = 2500
HOLDS_100_MB = "import time; held = b'x' * (100 << 20); time.sleep(86400)"
BURNS_TWO_SECONDS = {"seconds": 2}


def oversubscribe(cluster, enabled):
    settings = cluster.get("/v1/operator/scheduler/configuration")["SchedulerConfig"]
    cluster.post(
        "/v1/operator/scheduler/configuration", settings | {"MemoryOversubscriptionEnabled": enabled}
    )


def with_blocks(cluster, job, tasks):
    """Nomad itself parses each block."""
    for task in job["TaskGroups"][0]["Tasks"]:
        if block := tasks[job["ID"], task["Name"]]["resources"]:
            text = f'job "j" {{\ngroup "g" {{\ntask "t" {{\n{block}\n}}\n}}\n}}'
            parsed = cluster.post("/v1/jobs/parse", {"JobHCL": text})
            task["Resources"] = parsed["TaskGroups"][0]["Tasks"][0]["Resources"]
    return job


def test_nomad_takes_the_advice_and_the_tasks_live_with_it(lab):
    host = Host(lab, client_config=f"client {{ cpu_total_compute = {CLOCK * os.cpu_count()} }}")
    cluster = host.cluster
    # This target's labels clash with ours.
    static = [{"targets": [host.agent.address], "labels": {"role": "worker", "task": "agent"}}]
    prometheus = Prometheus(lab, [scrape_config(static_configs=static)])
    cache = jobs.task("main", ["/usr/bin/python3", "-c", HOLDS_100_MB], "exec", cpu=500, memory=1024)
    cache["Resources"]["SecretsMB"] = 8
    setup = jobs.task("setup", "true", "exec", cpu=100, Lifecycle={"Hook": "prestart"})
    services = [
        loads.consul_polling(count=1),
        loads.cpu_over_reservation(),
        jobs.service("warehouse", driver="exec", cpu=2000, memory=512),
        jobs.job("cache", jobs.with_host_programs(cache), setup),
    ]
    brief = jobs.job("brief", loads.workload_task("main", "burn", BURNS_TWO_SECONDS, cpu=100), type="batch")
    killed = loads.out_of_memory()
    for job in (*services, brief, killed):
        cluster.submit(job)
    for job in (*services, brief):
        cluster.wait(job)
    cluster.wait(killed, "failed")

    def scraped_for(seconds):
        since = time.time()
        prometheus.wait_for(lambda: prometheus.query(f"timestamp(up) > {since + seconds}"), "scrapes", 60)

    def report():
        hosts = ["-nh", cluster.server.url, "-ph", prometheus.url]
        print(lab.run([ALLOCSCOPE, "report", *hosts, "--min-history=10s", "-o", "report.json"]).stdout)
        (found,) = json.loads((lab.directory / "report.json").read_bytes())["environments"]
        return {(task["job"], task["task"]): task for task in found["tasks"]}, {
            row["Job"]: row for row in found["rows"]
        }

    scraped_for(12)
    tasks, rows = report()
    assert tasks["transcoder", "encode"]["recommended_cpu"] > 100
    assert tasks["warehouse", "main"]["recommended_cpu"] < 200
    assert tasks["warehouse", "main"]["recommended_memory"] == 64
    assert 132 < tasks["cache", "main"]["recommended_memory"] < 220
    assert tasks["thumbnailer", "resize"]["recommended_memory"] >= 40
    (run,) = cluster.allocations(brief)
    life = run["TaskStates"]["main"]["Events"]
    seconds = (life[-1]["Time"] - next(each["Time"] for each in life if each["Type"] == "Started")) / 1e9
    if seconds < 7:
        assert rows["brief"]["1 Day Mean"] == pytest.approx(2 / seconds * CLOCK, rel=0.2)
    assert rows["brief"]["Container Count"] == 0

    for enabled in (False, True):
        oversubscribe(cluster, enabled)
        tasks, _ = report()
        assert (tasks["cache", "main"]["recommended_memory_max"] is not None) == enabled
        for job in services:
            cluster.submit(with_blocks(cluster, job, tasks))
        for job in services:
            cluster.server.wait_for(lambda job=job: runs_as_written(cluster, job), f"the new {job['ID']}", 60)
        scraped_for(5)
        for job in services:
            assert runs_as_written(cluster, job)
            assert not any(each["ClientStatus"] == "failed" for each in cluster.allocations(job))
        scrape = host.agent.scrape()
        assert scrape.by("job_oom_kills_total", "nomad_job").keys() <= {"thumbnailer"}
        print(lab.run([ALLOCSCOPE, "diagnose", "--since=5s"], check=False).stdout)


def runs_as_written(cluster, job):
    version = cluster.get(f"/v1/job/{job['ID']}")["Version"]
    return any(
        (each["JobVersion"], each["ClientStatus"]) == (version, "running")
        for each in cluster.allocations(job)
    )
