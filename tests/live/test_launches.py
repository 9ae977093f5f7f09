"""What runs beside a task's main process, and a Nomad with another user's directories or in a container."""

import json
from functools import partial

import pytest

from tests.lab import jobs, loads, programs, truth
from tests.lab.agent import Allocscope
from tests.lab.nomad import Cluster
from tests.lab.puppet import run_puppet
from tests.lab.stand_ins import run_under_shim
from tests.lab.support import wait_for


@pytest.fixture(scope="module")
def cluster(module_lab):
    return Cluster(module_lab)


@pytest.fixture(scope="module")
def agent(cluster):
    return Allocscope(cluster.lab)


def alloc_exec(puppet, action, **keywords):
    argv, env = loads.workload_command(action, **keywords)
    command = ["/bin/busybox", "env", f"WORKLOAD={env['WORKLOAD']}", *argv]
    return puppet.lab.run([programs.nomad(), "alloc", "exec", puppet.alloc_id, *command]).stdout


@pytest.mark.parametrize("driver", ["raw_exec", "exec"])
def test_commands_beside_a_task_are_counted_with_their_cpu(cluster, agent, driver):
    puppet = run_puppet(cluster, driver)
    task = {"alloc_id": puppet.alloc_id, "task": "main"}
    with Allocscope(cluster.lab, port=cluster.lab.free_port()) as late:
        puppet.fork_children(count=1, seconds=0.3)
        puppet.shell("/bin/busybox true")
        assert not agent.scrape().select("task_execs_total", **task)
        alloc_exec(puppet, "fork_children", count=2, seconds=0.2)
        alloc_exec(puppet, "ping")
        for each in agent, late:
            scrape = each.expect(2, "task_execs_total", **task)
            beside = scrape.value("task_exec_cpu_seconds_total", **task)
            assert beside > 0.4
            main = scrape.value("cpu_seconds_total", **puppet.labels) - beside
            assert 0.3 < main < puppet.usage()["cpu"] * 1.05 + 0.1


def test_a_change_script_is_beside_its_task(cluster, agent):
    def put(value):
        cluster.server.request("/v1/var/nomad/jobs/changing", {"Items": {"key": value}}, "PUT")

    put("first")
    template = {
        "EmbeddedTmpl": '{{ with nomadVar "nomad/jobs/changing" }}{{ .key }}{{ end }}',
        "DestPath": "local/rendered",
        "ChangeMode": "script",
        "ChangeScript": {"Command": "/bin/true", "Timeout": 30 * 10**9},
        "Splay": 0,
        "Wait": {"Min": 10**7, "Max": 10**8},
    }
    [alloc_id] = cluster.run(jobs.service("changing", Templates=[template]))
    put("second")
    agent.expect(1, "task_execs_total", alloc_id=alloc_id, timeout=30)


def test_all_is_named_after_the_data_directory_was_given_away(cluster):
    lab = cluster.lab
    puppets = [run_puppet(cluster, driver) for driver in ("raw_exec", "exec")]
    cluster.client.stop()
    # Not the host's programs, which are mounted in the chroot of an exec task.
    lab.run(["find", cluster.client.data_dir, "-maxdepth", "3", "-exec", "chown", "-h", "nobody", "{}", "+"])
    cluster.client.start()
    with Allocscope(lab, port=lab.free_port()) as late:
        assert truth.assert_processes_named(late, cluster, *puppets).sum("dropped_total", table="owners") == 0
    checks = json.loads(lab.run(["allocscope", "check", "--json"], check=False).stdout)["checks"]
    assert [each["status"] for each in checks if each["name"] == "Nomad's processes"] == ["ok"]


def child_of(lab, pid):
    return next((str(each) for each in lab.pids() if truth.status(each)["PPid"] == str(pid)), None)


def test_nomad_in_a_container_is_found_again_after_a_restart(cluster, agent):
    """It is the container's first program. The second start finds the container's cgroup known."""
    lab, container_id = cluster.lab, "c0" * 32
    cluster.client.stop()
    for _ in range(2):
        shim = run_under_shim(lab, "k8s.io", container_id, f"docker/{container_id}", cluster.client.argv)
        pid = wait_for(partial(child_of, lab, shim.pid), "the container")
        agent.expect(1, "client_info", timeout=30, pid=pid)
        agent.expect(1, "process_info", role="agent", pid=pid)
        lab.run(["kill", "-KILL", pid])
        shim.wait()
    cluster.client.start()
