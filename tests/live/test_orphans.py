"""Processes that outlive their task or allocation. Few tests, since the verdict takes a minute."""

import shutil

import pytest

from tests.lab import cgroups, jobs, truth
from tests.lab.agent import found_in
from tests.lab.host import Host
from tests.lab.puppet import Puppet, run_puppet


@pytest.mark.slow
def test_survivors_become_orphans_and_live_tasks_do_not(lab):
    host = Host(lab, user="nobody", drivers=("raw_exec",))
    cluster = host.cluster

    # A client that has lost its state knows nothing of what it left running.
    forgotten = run_puppet(cluster)
    host.agent.expect(1, "alloc_info", alloc_id=forgotten.alloc_id)
    cluster.client.kill()
    cluster.state_db.unlink()
    shutil.rmtree(cluster.alloc_dir / forgotten.alloc_id)
    cluster.delete(f"/v1/job/{forgotten.job['ID']}?purge=true")
    cluster.client.start()

    # A rootless client has no cgroups, so Nomad cannot find a daemon when it stops the task.
    healthy, parent, daemon = run_puppet(cluster), run_puppet(cluster), Puppet(lab)
    parent.daemonize(socket_name=daemon.socket_name)
    daemon.wait().labels = parent.labels
    late = host.another_agent()
    truth.assert_all_signals_counted(late, daemon)
    cluster.stop_job(parent.job)
    assert host.agent.scrape().sum("orphan_processes", alloc_id=parent.alloc_id) == 0

    orphans = {(role, forgotten.alloc_id): 1 for role in ("task", "executor", "logmon")}
    orphans["task", parent.alloc_id] = 1
    for agent in host.agent, late:
        agent.expect(orphans, "orphan_processes", "role", "alloc_id", timeout=90)
        causes = {(forgotten.alloc_id, "abandoned"): 3, (parent.alloc_id, "no_cgroup"): 1}
        agent.expect(causes, "orphan_info", "alloc_id", "cause")
    assert healthy.ping() and daemon.ping() and forgotten.ping()
    culprits = found_in(lab, "--seconds=1")["orphans"]["culprits"]
    assert {(each["role"], each["alloc_id"]) for each in culprits} == orphans.keys()

    lab.run(["kill", "-KILL", daemon.pid])
    host.agent.expect(0, "orphan_processes", alloc_id=parent.alloc_id)


@pytest.mark.slow
def test_each_orphan_has_its_cause(lab):
    # Later releases end an executor whose task failed to start, and empty the cgroup of one that died.
    host = Host(lab, "1.6.3")
    cluster = host.cluster
    not_allowed = jobs.service("never", driver="exec", config={"cap_add": ["sys_time"]})
    [never_started] = cluster.run(not_allowed, "failed")
    bereft, parent, daemon = run_puppet(cluster), run_puppet(cluster), Puppet(lab)
    parent.daemonize(socket_name=daemon.socket_name)
    daemon.wait()
    late = host.another_agent()

    outside = cgroups.ROOT / (cgroups.LEAF if cgroups.is_unified() else "freezer")
    lab.inside(outside / "cgroup.procs").write_text(str(daemon.pid))
    cluster.stop_job(parent.job)
    lab.run(["kill", "-KILL", *truth.helper_pids(lab, "executor", bereft.alloc_id)])

    causes = {
        ("executor", never_started, "never_started"): 1,
        ("task", bereft.alloc_id, "executor_died"): 1,
        ("task", parent.alloc_id, "left_cgroup"): 1,
    }
    for agent in host.agent, late:
        agent.expect(causes, "orphan_info", "role", "alloc_id", "cause", timeout=90)
