"""Real Nomad, with ACLs and mutual TLS, and a real Prometheus with a history for each hard case."""

import json
import os
import subprocess
from itertools import count
from typing import NamedTuple

import numpy as np

from tests.integration.report.history import DAY, END, HOUR, MINUTE, History, scrapes
from tests.lab import jobs
from tests.lab.agent import ALLOCSCOPE
from tests.lab.nomad import Cluster
from tests.lab.prometheus import Prometheus

WEB = ("default", "web", "frontend")
TEAM_WEB = ("team", "web", "frontend")
API = ("default", "api", "frontend")
HOSTILE = ("default", '=1+1,"é"<b>\\?%2F#', "<r>'+grüppe\",=</r>")
HOSTILE_NAME = '</script><img src=x onerror="document.title=1"> \x1b[31m[bold]'
BURST_MHZ = 9000
_runs = count()
READ_ONLY = """
namespace "*" { capabilities = ["list-jobs", "read-job"] }
node { policy = "read" }
operator { policy = "read" }
"""


def key_of(job):
    return ("default", job, "group")


class Result(NamedTuple):
    process: subprocess.CompletedProcess
    document: dict | None

    @property
    def environment(self):
        return self.document["environments"][0]

    @property
    def tasks(self):
        return {(task["job"], task["task"]): task for task in self.environment["tasks"]}

    @property
    def rows(self):
        return {(row["Namespace"], row["Job"], row["Task Group"]): row for row in self.environment["rows"]}


def run_report(lab, nomad, prometheus, flags, env=None, status=0):
    path = lab.directory / "tmp" / f"report-{next(_runs)}.json"
    argv = [ALLOCSCOPE, "report", "-nh", nomad, "-ph", prometheus, "--end", END, "-o", path, *flags]
    process = lab.run(argv, env=env, check=False)
    assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
    assert "Warning" not in process.stderr, process.stderr
    return Result(process, json.loads(path.read_bytes()) if os.path.exists(path) else None)


class World:
    def __init__(self, lab):
        self.lab = lab
        self.cluster = Cluster(lab, acl=True, tls=True, drivers=("raw_exec",))
        attributes = self.cluster.get(f"/v1/node/{self.cluster.node_id}")["Attributes"]
        self.clock = int(attributes["cpu.totalcompute"]) / int(attributes["cpu.numcores"])
        self.hostname = attributes["unique.hostname"]
        self.cluster.post("/v1/namespace/team", {"Name": "team"})
        self.token = self.cluster.create_token(READ_ONLY)
        self.history = History()
        self._random = np.random.default_rng(5)
        self._add_services()
        self._add_other_jobs()
        self._add_flawed_series()
        self._add_counters()
        self.prometheus = Prometheus(lab, backfill=self.history.write(lab.directory / "history.txt"))

    def report(self, *flags, env=None, status=0, label="env=main"):
        """Later flags override these. Both hosts are always named, and the lab has no other network."""
        settings = self.cluster.environment(self.token) if env is None else env
        flags = ["--prometheus-label", label, "--min-history=1h", *flags]
        return run_report(self.lab, self.cluster.server.url, self.prometheus.url, flags, settings, status)

    def _register(self, key, *tasks, cpu=100, **fields):
        """In a datacenter without nodes, so nothing runs."""
        namespace, job_id, group = key
        tasks = tasks or [jobs.task("main", "sleep 86400", cpu=cpu)]
        fields = {"Namespace": namespace, "Datacenters": ["nowhere"], **fields}
        if fields["Datacenters"] == ["nowhere"]:
            tasks = [{**task, "Driver": "exec"} for task in tasks]
        job = jobs.job(job_id, *tasks, group={"Name": group}, **fields)
        self.cluster.submit(job)
        return job

    def _noise(self, times, level):
        return self._random.gamma(2, level / 2, len(times)) * (1.2 + np.sin(times / DAY * 2 * np.pi))

    def _add_services(self):
        add = self.history.task
        tasks = jobs.task("app", "true", cpu=500), jobs.task("proxy", "true", cpu=100)
        self._register(WEB, *tasks, count=3, Name="Web shop")
        times = np.concatenate([scrapes(91 * DAY, 2 * HOUR, 20 * MINUTE), scrapes(2 * HOUR)])
        for alloc in "ab":
            for task, level, reserved in (("app", 120, 500), ("proxy", 20, 100)):
                mhz = self._noise(times, level)
                if (alloc, task) == ("a", "app"):
                    mhz[np.searchsorted(times, END - 20 * DAY)] = BURST_MHZ
                add(WEB, alloc, times, mhz, reserved=reserved, task=task, exported_job="Web shop")

        times = scrapes(3 * HOUR)
        self._register(TEAM_WEB, cpu=200)
        add(TEAM_WEB, "a", times, self._noise(times, 900), reserved=200, task="frontend")
        # With honor_labels, and from two replicas.
        self._register(API, cpu=300)
        mhz = self._noise(times, 280)
        for replica in "ab":
            labels = {"job": "api", "exported_job": "", "replica": replica}
            add(API, "a", times, mhz, reserved=300, counted=replica == "a", **labels)
        self._register(HOSTILE, cpu=5000, Name=HOSTILE_NAME)
        add(HOSTILE, "a", times, self._noise(times, 30), exported_job=HOSTILE_NAME, alloc_id='a|"b\\.*')

        self._register(key_of("resized"), cpu=1000)
        add(key_of("resized"), "old", scrapes(3 * HOUR, 10 * MINUTE), 150, reserved=100)
        add(key_of("resized"), "brief", scrapes(9 * MINUTE, 7 * MINUTE), 300, reserved=200)
        add(key_of("resized"), "new", scrapes(6 * MINUTE), 150, reserved=1000)
        setup = jobs.task("setup", "true", cpu=900, Lifecycle={"Hook": "prestart"})
        proxy = jobs.task("proxy", "true", cpu=50, Lifecycle={"Hook": "prestart", "Sidecar": True})
        self._register(key_of("staged"), setup, proxy, jobs.task("main", "true", cpu=600))
        add(key_of("staged"), "a", scrapes(20 * MINUTE, 19 * MINUTE), 800, reserved=900, task="setup")
        add(key_of("staged"), "a", scrapes(20 * MINUTE), 10, reserved=50, task="proxy")
        add(key_of("staged"), "a", scrapes(19 * MINUTE), 500, reserved=600)
        self._register(key_of("silent"), cpu=700, count=3)
        self._register(key_of("rare"))
        times = scrapes(2 * HOUR, every=2 * MINUTE)
        add(key_of("rare"), "a", times, self._noise(times, 50), env="rare")

    def _add_other_jobs(self):
        add, times = self.history.task, scrapes(HOUR)
        self.cluster.stop_job(self._register(key_of("stopped")))
        add(key_of("stopped"), "a", times, 10)
        self._register(key_of("daemon"), type="system")
        add(key_of("daemon"), "a", times, 20)
        periodic = {"Enabled": True, "SpecType": "cron", "Spec": "0 0 29 2 *"}
        self._register(key_of("cron"), type="batch", Periodic=periodic)
        self.cluster.post("/v1/job/cron/periodic/force")
        add(key_of("cron"), "a", times[:40], 30, exported_job="cron/periodic-1", parent_id="cron")
        add(key_of("cron"), "b", times[80:120], 50, exported_job="cron/periodic-2")
        for twin in ("twin-1", "twin-2"):
            self._register(key_of(twin), Name="twin")
        add(key_of("twin"), "gone", times, 60)
        (self.twin_alloc,) = self.cluster.run(
            self._register(key_of("twin-3"), Name="twin", Datacenters=["dc1"])
        )
        add(key_of("twin"), "known", times, 70, alloc_id=self.twin_alloc)
        pinned = jobs.task("main", "sleep 86400", Resources={"Cores": 1, "MemoryMB": 64})
        job = self._register(key_of("pinned"), pinned, Datacenters=["dc1"])
        (pinned_alloc,) = self.cluster.server.wait_for(lambda: self.cluster.allocations(job), "a placement")
        add(key_of("pinned"), "a", times, self.clock / 2, alloc_id=pinned_alloc["ID"])

    def _add_flawed_series(self):
        add, times = self.history.task, scrapes(2 * HOUR)
        for job in ("percent", "departed", "nan", "zero"):
            self._register(key_of(job))
        add(key_of("percent"), "a", times, 400, clock=self.clock, host="client")
        add(key_of("percent"), "b", times, 400, clock=self.clock, host=self.hostname)
        for alloc in "ab":
            add(key_of("departed"), alloc, times, self.clock / 10, clock=self.clock, host="client")
        add(key_of("departed"), "c", times, 230, clock=2300)
        mhz = self._noise(times, 50)
        mhz[::7], mhz[300:310], mhz[400] = np.nan, np.nan, np.inf
        add(key_of("nan"), "a", times, mhz, reserved=100)
        add(key_of("zero"), "a", times, 25, reserved=0)

    def _add_counters(self):
        history, times = self.history, scrapes(3 * HOUR)
        elapsed = times - times[0]
        history.node("a", times, mhz=2000)
        history.node("b", times, node_id=self.cluster.node_id)
        history.node("c", times, node_id="departed")
        history.node("d", times, mhz=2000, measuring=0)

        def add(job, when, seconds, instance="a", reserved=1000, **more):
            self._register(key_of(job), cpu=1000)
            history.counter(key_of(job), "a", when, seconds, reserved=reserved, instance=instance, more=more)

        # It starts again from 0 at one scrape, and runs a whole core between two others.
        add("reset", times, (elapsed % 9000 + 15) * 0.25)
        add("spike", times, elapsed * 0.1 + (times > END - 1000) * 13.5)
        add("by-node-id", times, elapsed * 0.1, "b")
        add("by-guess", times, elapsed * 0.1, "c")
        add("idle", times, None, memory_rss_bytes=10**6)
        add("unmeasured", times, None, "d")
        # It runs for ten minutes, and is served for five more.
        brief = scrapes(100 * MINUTE, 85 * MINUTE)
        ran = brief - brief[0]
        add("brief", brief, np.minimum(ran, 600) * 0.5, reserved=np.where(ran <= 600, 1000, 0))
        # allocscope is installed half an hour before the end, and sees more than Nomad's samples did.
        late = scrapes(30 * MINUTE)
        add("both", late, (late - late[0]) * 0.3)
        history.task(key_of("both"), "a", times, 400, reserved=1000)
