"""The hosts on which cases are staged. Cases share one where neither changes the other's answer."""

import json
import signal
import textwrap
import threading
import time
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from allocscope.model.sample import parse
from allocscope.model.window import Window
from tests.lab import cgroups, jobs, programs
from tests.lab.agent import Allocscope
from tests.lab.consul import Consul
from tests.lab.nomad import ENDED, Cluster
from tests.lab.support import wait_for
from tests.lab.tls import Certificates

STEPS = 6
# How long a window may go on for what its cases await.
LONGEST_SECONDS = 150


class Setting(NamedTuple):
    version: str = programs.NEWEST_NOMAD
    seconds: float = 15
    mended_seconds: float = 9
    consul_tls: bool = False
    # Whether Consul has a data directory, as outside a lab.
    consul_files: bool = False
    no_cgroups: bool = False
    limits: tuple[str, ...] = ()


SCENES = {
    "tasks": Setting(),
    "crowded-cpu": Setting(seconds=9, mended_seconds=6),
    "full-cpu": Setting(seconds=4, mended_seconds=3),
    "disk-and-api": Setting(seconds=9, mended_seconds=6),
    "templates-tls": Setting(seconds=9, consul_tls=True),
    "chroots": Setting(mended_seconds=10),
    "ordinary": Setting(seconds=65),
    "no-agent": Setting(seconds=3, mended_seconds=3),
    # From 1.7 Nomad places no job with a service on the lab's Consul, and from 1.9.4 it ends a failed
    # executor.
    "services": Setting("1.6.3", seconds=35, mended_seconds=12),
    # Before 1.9.7 templates can render in a loop.
    "render-loops": Setting("1.7.7", seconds=30),
    # Before 1.11.2 servers evaluate ended jobs.
    "restart": Setting("1.9.7"),
    # Up to 1.6 an executor without a cgroup lists /proc.
    "no-cgroups": Setting(programs.OLDEST_NOMAD, seconds=11, mended_seconds=11, no_cgroups=True),
    # It lacks settings that remedies name. With these limits, its agent is large before it holds a gigabyte.
    "old-host": Setting(
        programs.OLDEST_NOMAD,
        mended_seconds=3,
        consul_tls=True,
        consul_files=True,
        limits=("agent-memory.share=0.0001", "agent-memory.least-bytes=150000000"),
    ),
}


def window_of(samples):
    return reduce(Window.extend, samples[1:], Window(samples[0]))


def jobs_in(window, values):
    return {window.allocation(alloc_id).nomad_job for alloc_id in values.by("alloc_id")}


def python_job(job_id, source, **options):
    """A service whose one task runs this Python source, and then sleeps."""
    source = f"import mmap, os, random, socket, time\n{textwrap.dedent(source)}\ntime.sleep(86400)"
    return jobs.service(job_id, [programs.system("python3"), "-ISuc", source], **options)


def templates(*texts, **fields):
    return [
        {"EmbeddedTmpl": text, "DestPath": f"local/{number}", "ChangeMode": "noop", **fields}
        for number, text in enumerate(texts)
    ]


def with_group(job, **fields):
    return job | {"TaskGroups": [job["TaskGroups"][0] | fields]}


def restarting(job, delay=1):
    policy = {"Attempts": 10**4, "Delay": int(delay * 10**9), "Interval": 10**15, "Mode": "delay"}
    return with_group(job, RestartPolicy=policy)


class Scene:
    """Consul, Nomad and allocscope."""

    def __init__(self, lab, setting):
        self.lab = lab
        self._chores = {}
        lab.on_close(lambda: [self.stop_repeating(name) for name in list(self._chores)])
        # Whatever else the machine runs must not decide who gets the CPU.
        for group in lab.groups:
            for name, weight in (("cpu.shares", 16384), ("cpu.weight", 1600)):
                if (group / name).exists():
                    (group / name).write_text(str(weight))
        consul_config, client_config = {}, ""
        self.tls = tls = Certificates(lab.make_directory("consul-tls")) if setting.consul_tls else None
        if tls:
            ports = {"http": 8500, "https": 8501, "dns": -1, "grpc": -1}
            consul_config = {"cert_file": str(tls.cert), "key_file": str(tls.key), "ports": ports}
            client_config = f'consul {{ address = "127.0.0.1:8501"  ssl = true  ca_file = "{tls.ca}" }}'
        self.consul = Consul(lab, config=consul_config, persistent=setting.consul_files)
        self.agent = Allocscope(lab, *(f"--finding.limit={limit}" for limit in setting.limits))
        self.cluster = Cluster(
            lab, setting.version, client_config=client_config, no_cgroups=setting.no_cgroups
        )
        # What `diagnose --json` said of the trouble, for a remedy that needs its PIDs.
        self.answer = None

    def run(self, *to_run):
        """The allocation ids of the first."""
        for job in to_run:
            self.cluster.submit(job)
        return [self.cluster.wait(job) for job in to_run][0]  # noqa: RUF015

    def replace(self, job):
        """Run a new version of a job in new allocations."""
        old = {each["ID"] for each in self.cluster.allocations(job)}
        self.cluster.submit(job | {"Meta": {"replaces": str(len(old))}})

        def replaced():
            status = {each["ID"]: each["ClientStatus"] for each in self.cluster.allocations(job)}
            new = [status[id] for id in status.keys() - old]
            return new and "pending" not in new and all(status.get(id, "lost") in ENDED for id in old)

        wait_for(replaced, f"{job['ID']} to be replaced")

    def pid(self, alloc_id, role="task"):
        [pid] = wait_for(lambda: self.agent.scrape().pids(role=role, alloc_id=alloc_id), f"the {role}'s PID")
        return pid

    def signal(self, pid, how=signal.SIGKILL):
        if pid in self.lab.pids():
            self.lab.run(["kill", f"-{int(how)}", pid])

    def end_orphans(self, job_id):
        """The finding gives one PID for each owner, so ask again until none is left."""
        owners = [each for each in self.answer.findings["orphans"]["culprits"] if each["nomad_job"] == job_id]

        def ended():
            scrape = self.agent.scrape()
            pids = [
                pid for each in owners for pid in scrape.pids(role=each["role"], alloc_id=each["alloc_id"])
            ]
            for pid in pids:
                self.signal(pid)
            return not pids

        wait_for(ended, "the orphans to end")

    def set_quota(self, alloc_id, cores):
        """As a container's cpu_hard_limit would. None removes it."""
        lines = Path(f"/proc/{self.pid(alloc_id)}/cgroup").read_text().splitlines()
        paths = {name: line.split(":", 2)[2] for line in lines for name in line.split(":")[1].split(",")}
        if cgroups.is_unified():
            Path(f"{cgroups.ROOT}{paths['']}/cpu.max").write_text(f"{cores * 1e5:.0f}" if cores else "max")
        else:
            quota = f"{cores * 1e5:.0f}" if cores else "-1"
            Path(f"{cgroups.ROOT}/cpu{paths['cpu']}/cpu.cfs_quota_us").write_text(quota)

    def configure_client(self, text, instead_of=None):
        """Restart the client with more configuration, or with `text` in place of some that it has."""
        if instead_of:
            for path in (self.lab.directory / "client").glob("*.hcl"):
                path.write_text(path.read_text().replace(instead_of, text))
        else:
            (path := self.lab.directory / "client/more.hcl").write_text(text)
            self.cluster.client.argv.append(f"-config={path}")
        self.cluster.client.restart()

    def collect_garbage(self):
        self.cluster.server.request("/v1/system/gc", method="PUT")
        self.agent.expect(0, "allocations", state="terminal", timeout=60)

    def raise_consuls_cap(self):
        path = self.lab.directory / "consul-8500.json"
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"limits": {"http_max_conns_per_client": 2000}})
        )
        self.consul.process.send_signal(signal.SIGHUP)
        self.agent.expect(2000, "consul_connection_limit", timeout=75)

    def repeat(self, name, chore, seconds):
        """Do something again and again in the background."""
        stop = threading.Event()

        def loop():
            while not stop.wait(seconds):
                with suppress(OSError):
                    chore()

        self._chores[name] = stop, threading.Thread(target=loop)
        self._chores[name][1].start()

    def stop_repeating(self, name):
        stop, thread = self._chores.pop(name)
        stop.set()
        thread.join()

    def sample(self):
        return parse(self.lab.http(f"{self.agent.url}/metrics"), time.time(), time.monotonic())

    def watch(self, seconds, meanwhile=lambda: None, until=lambda window: True):
        """Readings over at least `seconds`, and for as long as `until` takes."""
        samples = [self.sample()]
        meanwhile()
        for step in range(1, STEPS + 1):
            due = max(samples[0].steady_time + seconds * step / STEPS, samples[-1].steady_time + 0.5)
            time.sleep(max(0, due - time.monotonic()))
            samples.append(self.sample())
        while not until(window_of(samples)) and samples[-1].time - samples[0].time < LONGEST_SECONDS:
            time.sleep(2)
            samples.append(self.sample())
        # A recording needs no more readings than the agent's own minute has.
        return [samples[(len(samples) - 1) * step // STEPS] for step in range(STEPS + 1)]
