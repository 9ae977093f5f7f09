"""Nomad's real Podman driver, with root's Podman and with a user's, and allocscope under the shipped unit."""

import re

import pytest

from tests.lab import jobs, programs, shell_task, truth
from tests.lab.consul import Consul
from tests.lab.nomad import Cluster
from tests.lab.support import wait_for
from tests.vm.inside import task_figures, workload
from tests.vm.inside.docker import cgroup_of
from tests.vm.inside.machine import Machine, sh
from tests.vm.inside.podman import IMAGE, Podman
from tests.vm.inside.unit import Unit
from tests.vm.inside.workload import TASK, Worker, counted, difference


class Site:
    def __init__(self, machine, user):
        self.machine, self.agent = machine, Unit(machine)
        self.podman = Podman(machine, user)
        Consul(machine, client_addr="0.0.0.0")
        self.cluster = cluster = Cluster(machine, client_config=self.podman.nomad_config, drivers=("podman",))
        # A user's Podman has to reach the allocations' directories.
        sh("chmod", "o+x", cluster.client.data_dir, cluster.alloc_dir)
        wait_for(lambda: cluster.get("/v1/nodes")[0]["Drivers"]["podman"]["Healthy"], "the driver")
        self.config = {"image": IMAGE, "network_mode": "host"}
        if self.podman.rootless:
            # Only root may open the task's FIFOs.
            self.config["logging"] = [{"driver": "journald"}]
        self.worker = self.start("worker")

    def start(self, job_id, script=workload.WORKER, type="service"):
        task = jobs.task(TASK, ["/bin/busybox", "sh", "-c", script], "podman", cpu=100, config=self.config)
        self.cluster.submit(job := jobs.job(job_id, task, type=type))
        return Worker(self.cluster, job)

    def assert_exact(self, worker, unseen=None):
        def check(scrape):
            assert counted(scrape, **worker.owner) == difference(
                worker.truth(), unseen or workload.expected(0, 0)
            )

        return self.agent.eventually(check, timeout=3)


@pytest.fixture(scope="module", params=["root", "rootless"])
def site(request):
    with Machine() as machine:
        yield Site(machine, request.param)


def assert_named(site):
    worker = site.worker
    task = {"alloc_id": worker.alloc_id, "task": TASK}
    pid = site.podman.pid(worker.container)

    def check(scrape):
        assert scrape.pids(**worker.owner) == {pid}
        assert scrape.pids(role="logmon", **task) == truth.helper_pids(
            site.machine, "logmon", worker.alloc_id
        )
        assert scrape.sum("memory_rss_bytes", role="runtime", **task) > 0
        assert not scrape.dropped()

    site.agent.eventually(check, timeout=3)


def test_a_container_is_its_task_exactly(site):
    site.worker.work()
    assert site.assert_exact(site.worker).sum("task_starts_total", **site.worker.owner) == 1
    assert_named(site)


def test_alloc_exec_is_beside_the_task_and_the_cpu_is_the_cgroups(site):
    worker = site.worker
    statistics = cgroup_of(site.podman.pid(worker.container)) / "cpu.stat"

    def figures():
        scrape = site.agent.scrape()
        return {
            "cgroup": int(re.search(r"usage_usec (\d+)", statistics.read_text())[1]) / 1e6,
            "task": scrape.sum("cpu_seconds_total", **worker.owner),
            "beside": scrape.sum("task_exec_cpu_seconds_total", alloc_id=worker.alloc_id),
        }

    before = figures()
    spin = "n=0; while [ $n -lt 30000 ]; do n=$((n+1)); done"
    command = ["/bin/busybox", "sh", "-c", f"{spin}; {workload.ROUND}"]
    site.machine.run([programs.nomad(), "alloc", "exec", "-i=false", worker.alloc_id, *command])
    scrape = site.assert_exact(worker)
    assert scrape.sum("task_execs_total", alloc_id=worker.alloc_id) == 1
    assert scrape.sum("task_starts_total", **worker.owner) == 1
    rise = difference(figures(), before)
    assert rise["task"] == pytest.approx(rise["cgroup"], rel=0.05)
    assert rise["beside"] == pytest.approx(rise["task"], rel=0.01)


def test_memory_throttling_and_the_rest_are_the_kernels(site):
    [task] = shell_task.start(site.cluster, site.agent, {"podman": site.config}).values()
    for check in (*shell_task.CHECKS, task_figures.assert_tcp_bytes_are_the_peers):
        check(task)
    shell_task.assert_an_ended_task_leaves_only_its_peak(task, site.cluster)


def test_a_brief_container_is_its_task(site):
    brief = site.start("brief", workload.ROUND, "batch")
    assert site.assert_exact(brief).sum("task_starts_total", **brief.owner) == 1


def test_a_container_that_nomad_did_not_start_is_the_hosts(site):
    """One has a task's name. Another user's has its directory too."""
    alloc_id, stranger = site.worker.alloc_id, {"role": "host", "process": "busybox"}
    own = site.machine.make_directory(f"forged/{alloc_id}/forged/local")
    trials = [(site.podman, [])]
    if not site.podman.rootless:
        trials.append((Podman(site.machine, "stranger"), [f"--volume={own}:/local"]))
    for podman, options in trials:
        before = site.agent.scrape().sum("proc_scans_total", **stranger)
        options += ["--rm", "--network=host", f"--name=forged-{alloc_id}"]
        podman.run("run", *options, IMAGE, "/bin/busybox", "ls", "/proc")
        scrape = site.agent.expect(before + 1, "proc_scans_total", timeout=3, **stranger)
        assert 'task="forged"' not in scrape.text


def test_a_container_older_than_allocscope_is_its_task(site):
    site.agent.restart()
    unseen = site.worker.truth()
    site.worker.work()
    site.podman.run("exec", site.worker.container, "/bin/busybox", "sh", "-c", workload.ROUND)
    scrape = site.assert_exact(site.worker, unseen)
    assert scrape.sum("task_starts_total", **site.worker.owner) == 0
    assert scrape.sum("task_execs_total", alloc_id=site.worker.alloc_id) == 1
    assert_named(site)
