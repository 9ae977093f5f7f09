"""A kernel booted with `cgroup_disable=memory psi=0`: those figures are absent, and nothing else suffers."""

from pathlib import Path

import pytest

from tests.lab import cgroups, hooks, shell_task
from tests.lab.nomad import Cluster
from tests.vm.inside import docker, task_figures
from tests.vm.inside.machine import Machine
from tests.vm.inside.unit import PROBES, Unit

# Nomad then makes no cgroups, so it offers no `exec`, and a raw_exec task shares the agent's.
CONFIGS = {"raw_exec": {}, "docker": {"image": docker.IMAGE, "network_mode": "host"}}
OF_MEMORY = (shell_task.assert_memory_is_the_cgroups, shell_task.assert_a_spike_between_readings_is_kept)


@pytest.fixture(scope="module")
def tasks():
    assert "memory" not in (cgroups.ROOT / "cgroup.controllers").read_text()
    with Machine() as machine:
        agent, config = Unit(machine), docker.Docker(machine, "systemd").nomad_config
        yield shell_task.start(Cluster(machine, client_config=config, drivers=tuple(CONFIGS)), agent, CONFIGS)


@pytest.mark.parametrize("driver", CONFIGS)
def test_shared_pages_still_count_once(tasks, driver):
    task = tasks[driver]
    task.run("held=$($b printf %33554432s x); for n in 1 2 3 4; do (read line <&4) & done; echo > cached")
    children = Path(f"/proc/{task.pid}/task/{task.pid}/children").read_text().split()
    shell_task.assert_shared_pages_count_once(task.agent, [task.pid, *children], **task.owner)


@pytest.mark.parametrize("check", [each for each in task_figures.CHECKS if each not in OF_MEMORY])
def test_a_containers_other_figures_hold(tasks, check):
    check(tasks["docker"])


def test_a_task_without_a_cgroup_has_its_other_figures(tasks):
    task = tasks["raw_exec"]
    task_figures.assert_tcp_bytes_are_the_peers(task)
    scrape = task.agent.expect(5, "processes", **task.owner)
    assert not scrape.select("task_cpu_periods_total", **task.labels)


def test_what_is_missing_is_said(tasks):
    agent = tasks["docker"].agent
    scrape = agent.scrape()
    for figure in ("working_set", "unreclaimable", "cache", "shared", "limit", "peak"):
        assert hooks.is_left_out(scrape, name := f"task_memory_{figure}_bytes")
        assert "memory controller" in "".join(scrape.by("unmeasured_info", "reason", metric=name))
    assert hooks.is_left_out(scrape, "host_pressure_seconds_total")
    assert scrape.by("probe_up", "probe") == dict.fromkeys(PROBES, 1)
    assert not scrape.dropped()
    assert "Traceback" not in agent.log()


@pytest.mark.parametrize("command", [["check"], ["top", "--once"], ["diagnose", "--seconds=3"]], ids=" ".join)
def test_the_commands_work(tasks, command):
    done = tasks["docker"].agent.lab.run(["allocscope", *command], check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
