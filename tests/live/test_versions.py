"""Every packaged Nomad, as root and as an ordinary user, apart from its server, with it, and with -dev."""

import pytest

from tests.lab import jobs, loads, programs, truth
from tests.lab.host import Host
from tests.lab.puppet import run_puppet

SETUPS = {
    "root": {},
    "user": {"user": "nobody"},
    "combined": {"layout": "combined"},
    "dev": {"layout": "dev"},
}
# Other tests run the oldest and the newest as root, and the newest combined and as a user.
ON_EVERY_COMMIT = {(programs.OLDEST_NOMAD, "user"), (programs.NEWEST_NOMAD, "dev")}


@pytest.mark.parametrize(
    ("version", "setup"),
    [
        pytest.param(version, setup, marks=() if (version, setup) in ON_EVERY_COMMIT else pytest.mark.slow)
        for version in programs.NOMAD_VERSIONS
        for setup in SETUPS
    ],
)
def test_names_and_counts(lab, version, setup):
    host = Host(lab, version, **SETUPS[setup])
    agent, cluster = host.agent, host.cluster
    drivers = ["raw_exec"] if setup == "user" else ["raw_exec", "exec"]
    puppets = [run_puppet(cluster, driver, cpu=150, memory=200) for driver in drivers]
    cluster.run(jobs.batch("brief", loads.SHELL_SCAN, count=2))

    truth.assert_processes_named(agent, cluster, *puppets)
    for puppet in puppets:
        truth.assert_all_signals_counted(agent, puppet)
        agent.expect({puppet.job["ID"]: 1}, "alloc_info", "nomad_job", alloc_id=puppet.alloc_id)
        agent.expect(150e6, "task_cpu_reserved_hertz", alloc_id=puppet.alloc_id)
        agent.expect(200 << 20, "task_memory_reserved_bytes", alloc_id=puppet.alloc_id)
        agent.expect(1, "task_starts_total", **puppet.labels)
    agent.expect(2, "job_proc_scans_total", nomad_job="brief", role="task")
    agent.expect(1, "node_info", node_id=cluster.node_id, nomad_version=version)

    def check(scrape):
        assert scrape.sum("statedb_commits_total") == (
            0 if setup == "dev" else truth.commits(cluster.state_db)
        )
        assert not scrape.dropped()

    agent.eventually(check)
    assert "Traceback" not in agent.log()
