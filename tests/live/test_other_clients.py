"""Hosts that are not one ordinary client: two clients, one from before state.db, and a task that is lost."""

import json
import os
import signal

import pytest

from tests.lab import jobs
from tests.lab.agent import ALLOCSCOPE, Allocscope
from tests.lab.fake_nomad_api import FakeNomad
from tests.lab.fake_nomad_state import alloc_id, allocation, listed
from tests.lab.nomad import TOTAL_COMPUTE_MHZ, Cluster
from tests.lab.stand_ins import puppet_as_nomad

pytestmark = pytest.mark.slow


def printed(lab, *arguments, env=None):
    return json.loads(lab.run([ALLOCSCOPE, *arguments, "--json"], env=env, check=False).stdout)


def checked(lab, name, env=None):
    return [
        (each["status"], each["detail"])
        for each in printed(lab, "check", env=env)["checks"]
        if each["name"] == name
    ]


def test_two_clients_have_a_clock_each(lab):
    # ACLs and no token: only the executors tell the clocks.
    cluster = Cluster(lab, acl=True, drivers=("raw_exec",))
    totals = {
        cluster.node_id: TOTAL_COMPUTE_MHZ,
        cluster.add_client("client { cpu_total_compute = 8000 }"): 8000,
    }
    agent = Allocscope(lab)
    by_allocation = {}
    for node_id, total in totals.items():
        here = {"LTarget": "${node.unique.id}", "Operand": "=", "RTarget": node_id}
        [running] = cluster.run(jobs.service(f"on-{total}") | {"Constraints": [here]})
        by_allocation[running] = total * 10**6 // os.cpu_count()
        assert not agent.expect(by_allocation, "alloc_core_hertz", "alloc_id").select("node_core_hertz")
    with Allocscope(lab, port=lab.free_port()) as late:
        late.expect(by_allocation, "alloc_core_hertz", "alloc_id")
    assert set(checked(lab, "core clock")) == {
        ("ok", f"{total / os.cpu_count():g} MHz on node {node_id[:8]}") for node_id, total in totals.items()
    }


def test_client_from_before_state_db(lab):
    """Those releases are not packaged, so stand-ins have their processes and their API."""
    lab.take_machine_lock()
    task_dir = lab.make_directory(f"data/alloc/{alloc_id(1)}/main")
    puppet_as_nomad(lab, "agent")
    executor = puppet_as_nomad(lab, "executor", f"{task_dir}/main-executor.out")
    with lab.network(), FakeNomad() as nomad:
        nomad.version = "0.4.2"
        nomad.add(listed(allocation(1)))
        env = {"NOMAD_ADDR": nomad.url}
        with Allocscope(lab, env=env) as agent:
            agent.expect({"web": 100e6}, "job_task_cpu_reserved_hertz", "nomad_job")
            agent.expect({"0.4.2": 1}, "node_info", "nomad_version")
            agent.expect({str(executor.pid): 1}, "process_info", "pid", alloc_id=alloc_id(1))
        assert "before 0.6" in checked(lab, "state.db", env)[0][1]

    unknown = {each["kind"] for each in printed(lab, "diagnose", "--seconds=5", env=env)["unknown"]}
    assert unknown >= {"cpu-over-reservation", "cpu-under-reservation", "terminal-evals"}
    assert checked(lab, "Nomad API")[0][0] == "warning"
    [(status, detail)] = checked(lab, "job names")
    assert status == "warning" and alloc_id(1)[:8] in detail


def test_running_task_without_a_process_is_named_by_check(lab):
    cluster = Cluster(lab, drivers=("raw_exec",))
    [lost], [kept] = (cluster.run(jobs.service(name)) for name in ("lost", "kept"))
    with Allocscope(lab) as agent:
        pids = agent.expect(2, "task_measured").by("process_info", "pid", alloc_id=lost)
    os.kill(cluster.client.pid, signal.SIGSTOP)
    for pid in pids:
        os.kill(int(pid), signal.SIGKILL)
    env = {"NOMAD_ADDR": cluster.server.url}
    with Allocscope(lab, env=env) as agent:
        agent.expect({lost: 0, kept: 1}, "task_measured", "alloc_id")
        assert agent.scrape("job").by("job_task_unmeasured", "nomad_job") == {"lost": 1}
    [(status, detail)] = checked(lab, "tasks", env)
    assert status == "warning" and "1 of 2" in detail and "lost/main (raw_exec)" in detail
