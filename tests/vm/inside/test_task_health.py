"""What a task's cgroups say on cgroup v2, for every driver, under the shipped unit."""

import pytest

from tests.lab import jobs, shell_task
from tests.lab.nomad import Cluster
from tests.lab.shell_task import ShellTask
from tests.vm.inside import docker
from tests.vm.inside.machine import Machine
from tests.vm.inside.unit import Unit

CONFIGS = {"raw_exec": {}, "exec": {}, "docker": {"image": docker.IMAGE, "network_mode": "host"}}


class Site:
    def __init__(self, machine):
        self.agent = Unit(machine)
        config = docker.Docker(machine, "systemd").nomad_config
        self.cluster = Cluster(machine, client_config=config, drivers=tuple(CONFIGS))
        argv = ["/bin/busybox", "sh", "-c", shell_task.SCRIPT]
        submitted = {
            driver: jobs.service(driver, argv, driver, memory=shell_task.LIMIT_MB, config=config)
            for driver, config in CONFIGS.items()
        }
        for job in submitted.values():
            self.cluster.submit(job)
        self.tasks = {
            driver: ShellTask(self.cluster, self.agent, job, self.cluster.alloc_dir)
            for driver, job in submitted.items()
        }


@pytest.fixture(scope="module")
def site():
    with Machine() as machine:
        yield Site(machine)


@pytest.fixture(params=CONFIGS)
def task(site, request):
    return site.tasks[request.param]


def test_memory(task):
    shell_task.assert_memory_is_the_cgroups(task)


def test_processes_threads_zombies_and_open_files(task):
    shell_task.assert_processes_are_counted(task)


def test_major_faults(task):
    shell_task.assert_major_faults_are_those_of_proc(task)


def test_a_spike_between_readings(task):
    shell_task.assert_a_spike_between_readings_is_kept(task)


def test_throttling_and_pressure(task):
    shell_task.assert_throttling_is_the_cgroups(task)
    shell_task.assert_pressure_is_the_cgroups(task)


def test_disks(task):
    shell_task.assert_only_growth_fills_the_disk(task)


def test_shared_pages_count_once_without_a_cgroup(site):
    shell_task.assert_shared_pages_count_once(site.cluster.lab, site.agent, "sessions")


def test_an_ended_task_gives_no_zeros(site, task):
    shell_task.assert_an_ended_task_leaves_only_its_peak(task, site.cluster)
    assert "Traceback" not in site.agent.log() and " is down" not in site.agent.log()
