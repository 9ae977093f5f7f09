"""Processes that outlive their task or allocation. One test, since the verdict takes a minute."""

import shutil

from tests.lab import truth
from tests.lab.agent import found_in
from tests.lab.host import Host
from tests.lab.puppet import Puppet, run_puppet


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
    assert healthy.ping() and daemon.ping() and forgotten.ping()
    culprits = found_in(lab, "--seconds=1")["orphans"]["culprits"]
    assert {(each["role"], each["alloc_id"]) for each in culprits} == orphans.keys()

    lab.run(["kill", "-KILL", daemon.pid])
    host.agent.expect(0, "orphan_processes", alloc_id=parent.alloc_id)
