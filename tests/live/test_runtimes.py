"""Tasks without an executor, and processes that cannot be named, by stand-ins for Nomad and its drivers."""

import json
import uuid

import pytest

from tests.lab import cgroups, loads
from tests.lab.agent import Allocscope
from tests.lab.puppet import Puppet
from tests.lab.stand_ins import HIERARCHY, in_cgroup, nomad_task_cgroup, puppet_as_nomad, run_under_shim

SCAN = ["/bin/busybox", "sh", "-c", loads.SHELL_SCAN]


@pytest.fixture(scope="module")
def agent(module_lab):
    return Allocscope(module_lab)


def new_puppet(lab):
    """A puppet that has not started, with the argv and the environment that start it."""
    puppet = Puppet(lab)
    puppet.alloc_id = str(uuid.uuid4())
    puppet.labels = {"role": "task", "alloc_id": puppet.alloc_id, "task": "web.v2"}
    return puppet, *loads.workload_command("serve", socket_name=puppet.socket_name)


def assert_named_early_and_late(agent, puppet):
    puppet.wait()
    with Allocscope(agent.lab, port=agent.lab.free_port()) as late:
        before = agent.scrape().sum("proc_scans_total", **puppet.labels)
        puppet.execute(argv=SCAN)
        assert agent.expect(before + 1, "proc_scans_total", **puppet.labels).pids(**puppet.labels) == {
            puppet.pid
        }
        assert late.expect(1, "proc_scans_total", **puppet.labels).pids(**puppet.labels) == {puppet.pid}


def test_a_driver_that_starts_tasks_in_nomads_cgroup(agent):
    """As exec2 does. A restart uses the same cgroup."""
    lab = agent.lab
    driver = puppet_as_nomad(lab, "agent")
    puppet, argv, env = new_puppet(lab)
    cgroup = nomad_task_cgroup(puppet.alloc_id, "web.v2")
    driver.execute(argv=in_cgroup(cgroup, SCAN))
    driver.execute(argv=in_cgroup(cgroup, argv), env=lab.environment(env), wait=False)
    assert_named_early_and_late(agent, puppet)
    scrape = agent.expect(2, "proc_scans_total", **puppet.labels)
    assert scrape.sum("proc_scans_total", role="agent") == 0

    # Joining the cgroup by hand is no third start.
    lab.run(in_cgroup(cgroup, SCAN))
    assert agent.expect(3, "proc_scans_total", **puppet.labels).sum("task_starts_total", **puppet.labels) == 2


def test_the_containerd_driver(agent):
    lab = agent.lab
    puppet, argv, env = new_puppet(lab)
    namespace, name = "nomad", f"web.v2-{puppet.alloc_id}"
    if cgroups.is_unified():
        namespace, name = "nomad.slice", f"{puppet.alloc_id}.web.v2.scope"
    shim = run_under_shim(lab, namespace, name, f"{namespace}/{name}", argv, env=env)
    assert_named_early_and_late(agent, puppet)
    run_under_shim(lab, namespace, name, f"{namespace}/{name}", SCAN).wait()
    scrape = agent.expect(2, "proc_scans_total", **puppet.labels)
    assert scrape.sum("task_starts_total", **puppet.labels) == 1
    assert scrape.sum("task_execs_total", alloc_id=puppet.alloc_id) == 1
    assert shim.pid in scrape.pids(**puppet.labels | {"role": "runtime"})


@pytest.mark.parametrize("how", ["another-namespace", "a-users-own-cgroups"])
def test_a_name_like_a_tasks_makes_no_task(agent, how):
    lab = agent.lab
    puppet, (python, *arguments), env = new_puppet(lab)
    program = lab.directory / how[:12]
    program.symlink_to(python)
    if how == "another-namespace":
        name = f"web-{puppet.alloc_id}"
        run_under_shim(lab, "default", name, f"default/{name}", [program, *arguments], env=env)
    else:
        home, cgroup = HIERARCHY / "delegated", f"delegated/nomad.slice/{puppet.alloc_id}.web.scope"
        lab.run(["sh", "-ec", f"mkdir {home}; chown -R nobody {home}"])
        lab.run(["mkdir", "-p", HIERARCHY / cgroup], user="nobody")
        lab.spawn(in_cgroup(cgroup, [program, *arguments]), env=env)
    puppet.wait()

    def check(scrape):
        puppet.list_directory()
        assert scrape.sum("proc_scans_total", role="host", process=program.name)

    with Allocscope(lab, port=lab.free_port()) as late:
        for each in agent, late:
            assert puppet.alloc_id not in each.eventually(check).text


def test_what_cannot_be_named_is_said(agent):
    lab = agent.lab
    executor = puppet_as_nomad(lab, "executor", '{"log_file": "in a form of the future"}')
    logger = puppet_as_nomad(lab, "logmon")
    shim = run_under_shim(lab, "moby", "d0" * 32, f"docker/{'d0' * 32}", ["sleep", "3600"])
    executor.execute(argv=SCAN)
    logger.process.kill()

    unnamed = {("executor", "arguments"): 1, ("runtime", "container"): 1}
    agent.expect(unnamed, "unnamed_processes", "role", "reason")
    agent.expect(3, "dropped_total", table="owners")
    assert f"cannot tie the executor with PID {executor.pid}" in agent.log()

    def check(scrape):
        named = scrape.sum("proc_scans_total", role="task")
        assert scrape.sum("node_proc_scans_total", role="task") == named + 1

    agent.eventually(check)
    checks = json.loads(lab.run(["allocscope", "check", "--json"], check=False).stdout)["checks"]
    said = [each for each in checks if each["name"] == "Nomad's processes"]
    assert [(each["status"], each["detail"][:9]) for each in said] == [("warning", "1 cannot ")] * 2

    executor.process.kill()
    shim.kill()
    agent.expect(0, "unnamed_processes")
