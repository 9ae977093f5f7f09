"""Syncs and writes equal strace's count, with state.db and raft.db told apart from all other files."""

import re

import pytest

from tests.lab import hooks, jobs, programs, truth
from tests.lab.agent import Allocscope
from tests.lab.host import Host
from tests.lab.puppet import run_puppet, spawn_puppet


@pytest.fixture(scope="module")
def strace(module_lab):
    return truth.Strace(module_lab, programs.NEWEST_NOMAD, "fsync,fdatasync,pwrite64")


@pytest.fixture(scope="module")
def traced(module_lab):
    return Allocscope(module_lab, "--hooks=tracepoint", port=module_lab.free_port())


@pytest.fixture(scope="module")
def host(module_lab, strace, traced):
    # One process syncs both databases.
    return Host(module_lab, layout="combined", binary=strace.binary, drivers=["raw_exec"])


def test_agents_syncs_and_bytes_equal_strace(host, strace, traced):
    host.cluster.run(jobs.batch("brief", count=3))
    state_db, raft_db = (re.escape(str(path)) for path in (host.cluster.state_db, host.cluster.raft_db))

    def check(scrape):
        for file, path in ("state.db", state_db), ("raft.db", raft_db):
            syncs = len(strace.find(rf"^f(?:data)?sync\(\d+<{path}>\) += 0"))
            assert scrape.sum("fsyncs_total", role="agent", file=file) == syncs > 0
            assert scrape.sum("fsync_seconds_total", role="agent", file=file) > 0
            assert scrape.sum("fsync_duration_seconds_count", file=file) == scrape.sum(
                "node_fsyncs_total", file=file
            )
        assert scrape.value("statedb_size_bytes") == host.cluster.state_db.stat().st_size
        assert scrape.sum("statedb_commits_total") == truth.commits(host.cluster.state_db)

    def check_writes(scrape):
        written = strace.find(rf"^pwrite64\(\d+<{state_db}>.* = (\d+)$")
        assert scrape.value("statedb_written_bytes_total") == sum(map(int, written)) > 0
        # One tells the kinds by the pages that were written, and the other by the meta pages.
        kinds = scrape.by("statedb_commits_total", "kind")
        assert kinds == host.agent.scrape().by("statedb_commits_total", "kind")

    assert hooks.is_left_out(host.agent.eventually(check), "statedb_written_bytes_total")
    traced.eventually(check)
    traced.eventually(check_writes)


@pytest.mark.parametrize(
    "start",
    [lambda host: run_puppet(host.cluster), lambda host: spawn_puppet(host.lab)],
    ids=["task", "host"],
)
def test_files_that_only_share_a_databases_name_are_other(host, start):
    puppet = start(host)
    seconds = sum(puppet.sync(path=name, fsyncs=3, fdatasyncs=4) for name in ("state.db", "raft.db", "data"))
    scrape = host.agent.expect({"other": 21}, "fsyncs_total", "file", **puppet.labels)
    assert 0 < scrape.value("fsync_seconds_total", **puppet.labels) <= seconds


def test_nomads_own_file_is_known_under_any_name(host):
    puppet = spawn_puppet(host.lab)
    link = host.lab.directory / "backup"
    link.hardlink_to(host.cluster.state_db)
    assert puppet.execute(argv=["sync", "--data", link])["status"] == 0
    host.agent.expect(1, "fsyncs_total", role="host", process="sync", file="state.db")


def test_state_db_that_is_older_than_allocscope(host):
    client, state_db = host.cluster.client, host.cluster.state_db
    truth.wait_until_idle(state_db)
    with client.paused():
        before = truth.commits(state_db)
        late = host.another_agent()
    with late:
        host.cluster.run(jobs.batch("while-both-watch"))

        def check(scrape):
            commits = truth.commits(state_db) - before
            assert scrape.sum("statedb_commits_total") == commits > 0
            assert scrape.sum("fsyncs_total", role="agent", file="state.db") >= 2 * commits

        late.eventually(check)
