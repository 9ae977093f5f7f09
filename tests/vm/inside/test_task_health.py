"""What a task's cgroups say on cgroup v2, for every driver, under the shipped unit."""

import pytest

from tests.lab import shell_task
from tests.lab.nomad import Cluster
from tests.lab.support import wait_for
from tests.vm.inside import docker, podman
from tests.vm.inside.machine import Machine
from tests.vm.inside.unit import Unit

CONFIGS = {
    "raw_exec": {},
    "exec": {},
    "docker": {"image": docker.IMAGE, "network_mode": "host"},
    "podman": {"image": podman.IMAGE, "network_mode": "host"},
}


class Site:
    def __init__(self, machine):
        self.agent = Unit(machine)
        config = docker.Docker(machine, "systemd").nomad_config + podman.Podman(machine).nomad_config
        self.cluster = cluster = Cluster(machine, client_config=config, drivers=tuple(CONFIGS))
        wait_for(lambda: cluster.get("/v1/nodes")[0]["Drivers"]["podman"]["Healthy"], "the Podman driver")
        self.tasks = shell_task.start(cluster, self.agent, CONFIGS)


@pytest.fixture(scope="module")
def site():
    with Machine() as machine:
        yield Site(machine)


@pytest.mark.parametrize("driver", CONFIGS)
@pytest.mark.parametrize("check", shell_task.CHECKS)
def test_against_the_kernel(site, driver, check):
    check(site.tasks[driver])


def test_shared_pages_count_once_without_a_cgroup(site):
    pids = shell_task.spawn_python(site.cluster.lab, "sessions", shell_task.SHARERS["sessions"])
    shell_task.assert_shared_pages_count_once(site.agent, pids, process="sessions")


def test_a_later_agent_and_a_cgroup_with_pressure_switched_off(site):
    without, other = site.tasks["raw_exec"], site.tasks["exec"]
    (without.cgroup("") / "cgroup.pressure").write_text("0")
    site.agent.restart()
    for task in (without, other):
        task.run("for n in 1 2 3; do $b timeout 1 $b sh -c 'while :; do :; done' & done; $b sleep 1")

    def check(scrape):
        assert scrape.by("task_pressure_seconds_total", "alloc_id", **without.labels) == {}
        assert other.value(scrape, "task_pressure_seconds_total", resource="cpu", extent="some") > 0
        assert len(scrape.select("task_memory_limit_bytes")) == len(CONFIGS)
        assert scrape.sum("task_memory_peak_bytes") < 64 * shell_task.MB, "the spikes came before its start"

    site.agent.eventually(check)


@pytest.mark.parametrize("driver", CONFIGS)
def test_an_ended_task_gives_no_zeros(site, driver):
    shell_task.assert_an_ended_task_leaves_only_its_peak(site.tasks[driver], site.cluster)
