"""What the running agent learns from a real state.db."""

import pytest

from tests.lab import jobs, truth
from tests.lab.agent import Allocscope
from tests.lab.nomad import Cluster
from tests.lab.support import eventually

REWRITES = "statedb_alloc_rewrites_total"


@pytest.mark.slow
def test_idle_client_shows_only_alloc_rewrites_and_a_crash_loop_leads_the_task_ones(lab):
    cluster = Cluster(lab, drivers=("raw_exec",))
    # Nomad's minutely snapshot rewrites a value only if a map comes out in a new order. One has few orders.
    keys = {f"key{number}": "" for number in range(100)}
    idle = cluster.run(jobs.batch("done", count=4, Env=keys, Meta=keys) | {"Meta": keys})
    idle += cluster.run(jobs.service("web", Env=keys, Meta=keys) | {"Meta": keys})
    truth.wait_until_idle(cluster.state_db)

    def start_between_commits():
        before = truth.commits(cluster.state_db)
        agent = Allocscope(lab)
        agent.expect(5, "alloc_info")
        if truth.commits(cluster.state_db) != before:
            agent.stop()
            raise AssertionError("Nomad committed while allocscope started")
        return agent, before

    agent, commits_before = eventually(start_between_commits, timeout=60)

    def snapshot_has_rewritten_each(scrape):
        assert scrape.sum(f"job_{REWRITES}", nomad_job="done") == 4
        assert scrape.by(REWRITES, "alloc_id", "cause").keys() == {(alloc_id, "alloc") for alloc_id in idle}

    scrape = agent.eventually(snapshot_has_rewritten_each, timeout=75)
    assert scrape.by("client_info", "node_id", "pid") == {(cluster.node_id, str(cluster.client.pid)): 1}
    assert scrape.by("allocations", "state") == {"live": 1, "terminal": 4, "collected": 0}
    assert scrape.value("statedb_size_bytes") == cluster.state_db.stat().st_size

    loop = jobs.crash_loop("loop")
    cluster.submit(loop)

    def loop_leads(scrape):
        by_job = scrape.by(f"job_{REWRITES}", "nomad_job", cause="task")
        assert by_job.keys() == {"loop"}
        assert by_job["loop"] >= 3

    agent.eventually(loop_leads, timeout=30)
    cluster.stop_job(loop)

    def commits_equal_the_txids_rise(scrape):
        assert scrape.sum("statedb_commits_total") == truth.commits(cluster.state_db) - commits_before

    scrape = agent.eventually(commits_equal_the_txids_rise)
    assert scrape.sum(REWRITES, cause="task") <= scrape.sum("statedb_commits_total", kind="data")


def test_job_totals_are_exact_when_the_client_deletes_each_allocation_as_it_ends(lab):
    # ACLs and no token: state.db alone must supply the names.
    config = "client { gc_max_allocs = 1 }"
    cluster = Cluster(lab, acl=True, client_config=config, drivers=("raw_exec",))
    cluster.run(jobs.service("web"))
    agent = Allocscope(lab)
    singles = [jobs.batch(f"single{number}") for number in range(5)]
    for job in (*singles, jobs.batch("many", count=15)):
        cluster.run(job)
    expected = {job["ID"]: 1 for job in singles} | {"many": 15}
    agent.expect(expected, "job_task_starts_total", "nomad_job")
    scrape = agent.expect({"live": 1, "terminal": 0}, "allocations", "state")
    assert not scrape.dropped()
    agent.expect(1, "node_task_measured")
    [line] = [line for line in agent.log().splitlines() if "node:read" in line]
    assert "allocscope.policy.hcl" in line
