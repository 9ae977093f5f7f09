"""Every signal and driver on a host as in production: systemd, cgroup v2, Docker and the shipped unit."""

import os
import re
from pathlib import Path

import pytest

from tests.lab import hooks, programs, truth
from tests.lab.consul import Consul
from tests.lab.nomad import Cluster
from tests.lab.support import wait_for
from tests.vm.inside import workload
from tests.vm.inside.docker import IMAGE, Docker, cgroup_of
from tests.vm.inside.machine import Machine, sh
from tests.vm.inside.unit import PROBES, Unit
from tests.vm.inside.workload import TASK, Worker, counted, difference

DOCKER_KINDS = [kind for kind in workload.KINDS if kind.startswith("docker")]
# Nomad's version, Docker's cgroup driver and settings, and where containers then run. One site to a boot.
SITES = {
    "systemd": (programs.NEWEST_NOMAD, "systemd", {}, "system.slice/docker-{id}.scope"),
    "cgroupfs": (programs.NEWEST_NOMAD, "cgroupfs", {"data-root": "/opt/containers"}, "docker/{id}"),
    "old-nomad": (programs.OLDEST_NOMAD, "systemd", {}, "nomad.slice/docker-{id}.scope"),
}


def as_served(truth, scrape):
    """The `events` hooks leave the opens out, and say so."""
    if hooks.hook_of(scrape, "fsync") == "events" and hooks.is_left_out(scrape, "proc_opens_total"):
        return truth | {"proc_opens_total": 0}
    return truth


class Site:
    """allocscope starts first, and then Docker, Consul, Nomad and one worker of each kind."""

    def __init__(self, machine, version, cgroup_driver, settings, container_cgroup):
        self.agent = Unit(machine)
        self.docker = Docker(machine, cgroup_driver, **settings)
        self.consul = Consul(machine, client_addr="0.0.0.0")
        drivers = ("raw_exec", "exec", "docker")
        self.cluster = Cluster(machine, version, client_config=self.docker.nomad_config, drivers=drivers)
        submitted = {kind: workload.job(kind, kind) for kind in workload.KINDS}
        for job in submitted.values():
            self.cluster.submit(job)
        self.workers = {kind: Worker(self.cluster, job) for kind, job in submitted.items()}
        self.unseen = {kind: workload.expected(0, 0) for kind in self.workers}
        self.agent_is_late = False
        container = self.workers["docker-host"].container
        expected = container_cgroup.format(id=sh("docker", "inspect", "--format={{.Id}}", container))
        assert cgroup_of(self.docker.pid(container)) == Path("/sys/fs/cgroup", expected)

    def restart_agent(self, **env):
        self.agent.env = env
        self.agent.restart()
        self.unseen = {kind: worker.truth() for kind, worker in self.workers.items()}
        self.agent_is_late = True

    def assert_exact(self, kind):
        """The worker is charged all that it did since allocscope started, and nothing else."""
        worker = self.workers[kind]
        expected = difference(worker.truth(), self.unseen[kind])

        def check(scrape):
            assert counted(scrape, **worker.owner) == as_served(expected, scrape)

        return self.agent.eventually(check, timeout=3)


@pytest.fixture(scope="module")
def machine():
    with Machine() as machine:
        yield machine


@pytest.fixture(scope="module")
def started_site(machine):
    return Site(machine, *SITES[os.environ.get("ALLOCSCOPE_GUEST_SITE", "systemd")])


@pytest.fixture(scope="module", params=["first", "late", "events", "tracepoint", "restarted"])
def site(started_site, request):
    """The site, as one allocscope after another sees it.

    The `first` started before the site, and a `late` one after it. `events` and `tracepoint` are late, and
    use those hooks. `restarted` finds containers and helpers older than dockerd, containerd and Nomad.
    """
    site = started_site
    hook = request.param if request.param in ("events", "tracepoint") else "fentry"
    if request.param == "restarted":
        # A running Nomad would end its containers when dockerd goes.
        site.cluster.client.stop()
        sh("systemctl", "restart", "containerd", "docker")
        site.cluster.client.start()
    if request.param != "first":
        site.restart_agent(ALLOCSCOPE_HOOKS="auto" if hook == "fentry" else hook)
    site.agent.expect(dict.fromkeys(PROBES, 1), "probe_up", "probe")
    for probe in ("fsync", "procscan"):
        site.agent.expect({hook: 1}, "probe_up", "hook", probe=probe)
    if hook != "tracepoint":
        hooks.wait_until_free(site.agent)
    return site


@pytest.mark.parametrize("kind", workload.KINDS)
def test_counts_are_exact(site, kind):
    worker = site.workers[kind]
    worker.work()
    scrape = site.assert_exact(kind)
    requests = scrape.by("consul_requests_total", "method", "route", "code", **worker.owner)
    assert requests.keys() == {("GET", workload.ROUTE, "200")}
    assert scrape.by("fsyncs_total", "file", **worker.owner).keys() == {"other"}
    assert scrape.sum("fsync_seconds_total", **worker.owner) > 0
    assert scrape.sum("consul_connections", **worker.owner) == 0


@pytest.mark.parametrize("kind", DOCKER_KINDS)
def test_usage_is_that_of_the_container(site, kind):
    worker = site.workers[kind]
    pid = site.docker.pid(worker.container)

    def kernel_says():
        microseconds = re.search(r"usage_usec (\d+)", (cgroup_of(pid) / "cpu.stat").read_text())[1]
        written = re.search(r"^write_bytes: (\d+)", Path(f"/proc/{pid}/io").read_text(), re.MULTILINE)[1]
        return {"cpu_seconds_total": int(microseconds) / 1e6, "disk_written_bytes_total": int(written)}

    def agent_says(scrape):
        return {name: scrape.sum(name, **worker.owner) for name in kernel_before}

    kernel_before = kernel_says()
    agent_before = agent_says(site.agent.scrape())
    worker.work()

    def check(scrape):
        rise = difference(kernel_says(), kernel_before)
        assert rise["disk_written_bytes_total"] >= workload.WRITTEN_BYTES
        assert difference(agent_says(scrape), agent_before) == pytest.approx(rise, rel=0.02)
        assert scrape.sum("memory_anon_bytes", **worker.owner) == pytest.approx(
            int(truth.status(pid)["RssAnon"]) * 1024, abs=2**18
        )

    site.agent.eventually(check, timeout=3)


@pytest.mark.parametrize("kind", DOCKER_KINDS)
def test_container_and_its_loggers_are_named(site, kind):
    worker = site.workers[kind]
    task = {"alloc_id": worker.alloc_id, "task": TASK}
    pid = site.docker.pid(worker.container)

    def check(scrape):
        assert scrape.pids(**worker.owner) == {pid}
        assert scrape.by("alloc_info", "nomad_job", alloc_id=worker.alloc_id) == {kind: 1}
        assert scrape.sum("task_memory_reserved_bytes", **task) == 128 * 2**20
        assert scrape.sum("task_starts_total", **task) == (0 if site.agent_is_late else 1)
        for role in ("logmon", "docker_logger"):
            [helper] = truth.helper_pids(site.cluster.lab, role, worker.alloc_id)
            assert scrape.pids(role=role, **task) == {helper}
            assert scrape.sum("cpu_seconds_total", role=role, **task) > 0
            assert scrape.sum("memory_anon_bytes", role=role, **task) == pytest.approx(
                int(truth.status(helper)["RssAnon"]) * 1024, rel=0.05
            )

    site.agent.eventually(check, timeout=3)


def test_docker_exec_belongs_to_the_task(site):
    worker = site.workers["docker-cni"]
    rounds, execs = worker.rounds(), site.agent.scrape().sum("task_execs_total")
    sh("docker", "exec", worker.container, "/bin/busybox", "sh", "-c", workload.ROUND)
    assert worker.rounds() == rounds + 1
    scrape = site.assert_exact("docker-cni")
    assert scrape.by("task_execs_total", "alloc_id") == {worker.alloc_id: execs + 1}
    assert scrape.by("task_exec_cpu_seconds_total", "alloc_id").keys() == {worker.alloc_id}
    assert scrape.sum("task_starts_total", **worker.owner) == (0 if site.agent_is_late else 1)


@pytest.mark.slow
def test_docker_exec_into_a_container_with_cgroups_of_its_own(site):
    """As when systemd runs in it. This one names its cgroup after another container."""
    worker, other = site.workers["docker-cni"], site.workers["docker-host"]
    outer = cgroup_of(site.docker.pid(worker.container))
    inner = outer / f"docker-{sh('docker', 'inspect', '--format={{.Id}}', other.container)}.scope"
    inner.mkdir()

    def move(source, target):
        for pid in (source / "cgroup.procs").read_text().split():
            (target / "cgroup.procs").write_text(pid)
        return not (source / "cgroup.procs").read_text()

    wait_for(lambda: move(outer, inner), "the processes to move")
    # Now the outer cgroup takes no process, and runc falls back on that of the container's first one.
    (outer / "cgroup.subtree_control").write_text("+memory")
    rounds = worker.rounds()
    script = f"/bin/busybox cat /proc/self/cgroup; {workload.ROUND}"
    assert inner.name in sh("docker", "exec", worker.container, "/bin/busybox", "sh", "-c", script)
    assert worker.rounds() == rounds + 1
    site.assert_exact("docker-cni")
    site.assert_exact("docker-host")
    (outer / "cgroup.subtree_control").write_text("-memory")
    wait_for(lambda: move(inner, outer), "the processes to move back")
    inner.rmdir()


def test_daemons_shims_and_pause_containers_are_runtime(site):
    bridged = site.workers["docker-cni"]
    pause = f"nomad_init_{bridged.alloc_id}"
    pause_owner = {"role": "runtime", "alloc_id": bridged.alloc_id, "task": ""}
    pids = [*sh("pgrep", "^(dockerd|containerd)").split(), site.docker.pid(pause)]
    assert len(pids) == 2 + len(DOCKER_KINDS) + 2
    scans = site.agent.scrape().sum("proc_scans_total", **pause_owner)
    sh("docker", "exec", pause, "/bin/busybox", "ls", "/proc")

    def check(scrape):
        private = sum(int(truth.status(pid)["RssAnon"]) * 1024 for pid in pids)
        assert scrape.sum("node_memory_anon_bytes", role="runtime") == pytest.approx(private, rel=0.02)
        assert scrape.sum("proc_scans_total", **pause_owner) == scans + 1
        for kind in DOCKER_KINDS:
            shim = {**site.workers[kind].owner, "role": "runtime"}
            assert scrape.sum("memory_anon_bytes", **shim) > 0
        host_processes = scrape.by("cpu_seconds_total", "process", role="host")
        assert not [name for name in host_processes if name.startswith(("dockerd", "containerd", "runc"))]

    site.agent.eventually(check, timeout=3)


def test_other_containers_are_the_hosts_whatever_their_environment(site):
    claimed = site.workers["docker-host"]
    env = {"NOMAD_ALLOC_ID": claimed.alloc_id, "NOMAD_TASK_NAME": TASK, "NOMAD_TASK_DIR": "/"}
    options = [f"--env={name}={value}" for name, value in env.items()]
    stranger = {"role": "host", "process": "busybox"}
    before = counted(site.agent.scrape(), **stranger)
    script = f"{{ {workload.ROUND}; }} >/dev/null; /bin/busybox wc -c < replies"
    replies = sh(
        "docker", "run", "--rm", "--network=host", *options, IMAGE, "/bin/busybox", "sh", "-c", script
    )

    def check(scrape):
        assert difference(counted(scrape, **stranger), before) == as_served(
            workload.expected(1, int(replies)), scrape
        )

    site.agent.eventually(check, timeout=3)
    site.assert_exact("docker-host")


def test_brief_container_is_itself_whatever_its_job_claims(site):
    """It is removed as soon as it ends, and with it the files that name it."""
    claimed = site.workers["docker-host"]
    env = {"NOMAD_ALLOC_ID": claimed.alloc_id, "NOMAD_TASK_NAME": "another"}
    job = workload.job(f"brief-{site.agent.pid}", "docker-host", workload.ROUND, "batch", Env=env)
    labels = {"com.hashicorp.nomad.alloc_id": claimed.alloc_id, "com.hashicorp.nomad.task_name": "another"}
    job["TaskGroups"][0]["Tasks"][0]["Config"]["labels"] = [labels]
    site.cluster.submit(job)
    brief = Worker(site.cluster, job)
    wait_for(lambda: brief.alloc_id not in sh("docker", "ps", "--all"), "the container's removal")

    def check(scrape):
        assert counted(scrape, **brief.owner) == as_served(brief.truth(), scrape)
        assert scrape.sum("task_starts_total", **brief.owner) == 1
        assert scrape.by("cpu_seconds_total", "role", alloc_id=brief.alloc_id).keys() >= {
            "logmon",
            "docker_logger",
        }

    site.agent.eventually(check, timeout=3)
    site.assert_exact("docker-host")


@pytest.mark.slow
def test_restarts_and_oom_kills_of_a_container(site):
    hog = "/bin/busybox dd if=/dev/zero of=/dev/null bs=64M count=1"
    job = workload.job(f"hog-{site.agent.pid}", "docker-host", f"exec {hog}", memory=32)
    job["TaskGroups"][0]["RestartPolicy"] = {
        "Attempts": 1,
        "Delay": 10**9,
        "Interval": 10**13,
        "Mode": "fail",
    }
    [alloc_id] = site.cluster.run(job, "failed")
    owner = {"role": "task", "alloc_id": alloc_id, "task": TASK}
    site.agent.expect(2, "task_starts_total", timeout=3, **owner)
    site.agent.expect(2, "oom_kills_total", timeout=3, **owner)


def test_state_db_is_followed(site):
    def unseen_commits():
        """Constant if the agent misses none. None if Nomad committed during the scrape."""
        commits = truth.commits(site.cluster.state_db)
        seen = site.agent.scrape().sum("statedb_commits_total")
        return [commits - seen] if truth.commits(site.cluster.state_db) == commits else None

    [before] = wait_for(unseen_commits)
    assert site.agent_is_late or before == 0
    syncs = site.agent.scrape().sum("fsyncs_total", role="agent", file="state.db")
    site.cluster.run(workload.job(f"commits-{site.agent.pid}", "raw_exec", "true", "batch"))
    wait_for(lambda: unseen_commits() == [before], "every commit to be counted", timeout=3)
    scrape = site.agent.scrape()
    assert scrape.sum("fsyncs_total", role="agent", file="state.db") > syncs
    assert scrape.sum("fsyncs_total", role="agent", file="raft.db") > 0
    assert scrape.sum("allocations", state="live") >= len(site.workers)


def test_nothing_was_dropped_or_left_over(site):
    scrape = site.agent.scrape()
    assert not scrape.dropped()
    assert not scrape.select("orphan_processes")
    assert not scrape.select("cpu_seconds_total", role="task", alloc_id="")
    assert "Traceback" not in site.agent.log()
