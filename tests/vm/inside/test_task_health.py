"""What a task's cgroups say, on cgroup v1 or v2, for every driver, under the shipped unit."""

from pathlib import Path

import pytest

from tests.lab import cgroups, hooks, shell_task
from tests.lab.nomad import Cluster
from tests.lab.support import wait_for
from tests.vm.inside import docker, podman, task_figures
from tests.vm.inside.machine import Machine
from tests.vm.inside.unit import PROBES, Unit

CONFIGS = {
    "raw_exec": {},
    "exec": {},
    "docker": {"image": docker.IMAGE, "network_mode": "host"},
    "podman": {"image": podman.IMAGE, "network_mode": "host"},
}
HAS_PRESSURE = Path("/proc/pressure").exists()


class Site:
    def __init__(self, machine):
        self.agent = Unit(machine)
        # As Docker chooses by default.
        cgroup_driver = "systemd" if cgroups.is_unified() else "cgroupfs"
        config = docker.Docker(machine, cgroup_driver).nomad_config + podman.Podman(machine).nomad_config
        self.cluster = cluster = Cluster(machine, client_config=config, drivers=tuple(CONFIGS))
        wait_for(lambda: cluster.get("/v1/nodes")[0]["Drivers"]["podman"]["Healthy"], "the Podman driver")
        self.tasks = shell_task.start(cluster, self.agent, CONFIGS)


@pytest.fixture(scope="module")
def site():
    with Machine() as machine:
        yield Site(machine)


@pytest.mark.parametrize("driver", CONFIGS)
@pytest.mark.parametrize("check", task_figures.CHECKS)
def test_against_the_kernel(site, driver, check):
    check(site.tasks[driver])


def test_shared_pages_count_once_without_a_cgroup(site):
    pids = shell_task.spawn_python(site.cluster.lab, "sessions", shell_task.SHARERS["sessions"])
    shell_task.assert_shared_pages_count_once(site.agent, pids, process="sessions")


def test_only_pressure_can_be_missing(site):
    scrape = site.agent.scrape()
    assert hooks.is_left_out(scrape, "host_pressure_seconds_total") != HAS_PRESSURE
    missing = scrape.by("unmeasured_info", "metric")
    assert not [name for name in missing if name.startswith(("task_", "host_")) and "pressure" not in name]
    assert scrape.by("probe_up", "probe") == dict.fromkeys(PROBES, 1)
    assert not scrape.dropped()


def test_a_later_agent_and_a_cgroup_with_pressure_switched_off(site):
    without, other = site.tasks["raw_exec"], site.tasks["exec"]
    tasks_have_pressure = HAS_PRESSURE and cgroups.is_unified()
    if tasks_have_pressure:
        (without.cgroup("") / "cgroup.pressure").write_text("0")
    site.agent.restart()
    for task in (without, other):
        task.run("for n in 1 2 3; do $b timeout 1 $b sh -c 'while :; do :; done' & done; $b sleep 1")

    def check(scrape):
        assert scrape.by("task_pressure_seconds_total", "alloc_id", **without.labels) == {}
        stalled = scrape.sum("task_pressure_seconds_total", resource="cpu", extent="some", **other.labels)
        assert (stalled > 0) == tasks_have_pressure
        assert len(scrape.select("task_memory_limit_bytes")) == len(CONFIGS)
        assert scrape.sum("task_memory_peak_bytes") < 64 * shell_task.MB, "the spikes came before its start"

    site.agent.eventually(check)


@pytest.mark.parametrize("driver", CONFIGS)
def test_an_ended_task_gives_no_zeros(site, driver):
    shell_task.assert_an_ended_task_leaves_only_its_peak(site.tasks[driver], site.cluster)
