"""Nomad in unusual places, and with its binary, its state.db or its disk changed under it."""

import os
import shutil

import pytest

from tests.lab import jobs, programs, truth
from tests.lab.agent import ALLOCSCOPE, Allocscope
from tests.lab.consul import Consul
from tests.lab.host import Host
from tests.lab.nomad import Cluster
from tests.lab.puppet import run_puppet
from tests.lab.support import wait_for


@pytest.mark.parametrize("version", [programs.OLDEST_NOMAD, programs.NEWEST_NOMAD])
def test_owners_hold_through_any_order_of_starts_and_restarts(lab, version):
    binary = lab.directory / "scheduler-v2"
    shutil.copy(programs.nomad(version), binary)
    consul = Consul(lab)
    early = Allocscope(lab)
    assert "Nomad" in early.log()
    cluster = Cluster(
        lab,
        version,
        binary=binary,
        state_dir=lab.make_directory("some where/état"),
        alloc_dir=lab.make_directory("some where/jobs.d"),
    )
    puppets = [
        run_puppet(cluster, "raw_exec", task="wëb.v2-世界.stdout"),
        run_puppet(cluster, "exec", task="11111111-2222-3333-4444-555555555555.é"),
    ]

    def assert_all_known(agent):
        scrape = truth.assert_processes_named(agent, cluster, *puppets)
        assert consul.pid in scrape.pids(role="consul")
        for puppet in puppets:
            truth.assert_all_signals_counted(agent, puppet)
            agent.expect({puppet.job["ID"]: 1}, "alloc_info", "nomad_job", alloc_id=puppet.alloc_id)

    assert_all_known(early)
    with Allocscope(lab, port=lab.free_port()) as late:
        assert_all_known(late)

    # Now the helpers are nobody's children, and run a binary that is no longer there.
    cluster.client.stop()
    binary.unlink()
    cluster.client.argv[0] = programs.nomad(version)
    cluster.client.start()
    puppets.append(run_puppet(cluster))
    assert_all_known(early)
    assert_all_known(early.restart())


def test_nomad_upgraded_in_place(lab):
    binary = lab.directory / "nomad"
    shutil.copy(programs.nomad("1.9.7"), binary)
    host = Host(lab, binary=binary)
    old = [run_puppet(host.cluster, driver) for driver in ("raw_exec", "exec")]
    os.replace(shutil.copy(programs.nomad(), lab.directory / "nomad.new"), binary)
    # Until it restarts, the old agent starts helpers from the new file.
    mixed = run_puppet(host.cluster)
    host.cluster.client.restart()
    host.assert_undisturbed(*old, mixed, run_puppet(host.cluster))
    host.assert_commits_exact()
    host.agent.expect({programs.NEWEST_NOMAD: 1}, "node_info", "nomad_version", timeout=90)
    host.agent.restart()
    host.assert_undisturbed(*old, mixed)


def test_state_db_replaced_by_a_copy_and_then_by_a_new_one(lab):
    host = Host(lab)
    client, state_db = host.cluster.client, host.cluster.state_db
    client.stop()
    shutil.copy(state_db.rename(state_db.with_name("old.db")), state_db)
    client.start()
    host.assert_undisturbed(run_puppet(host.cluster))
    host.assert_commits_exact()

    client.stop()
    earlier = truth.commits(state_db)
    state_db.unlink()
    client.start()
    host.assert_undisturbed(run_puppet(host.cluster))
    host.assert_commits_exact(earlier)


def test_full_disk(lab):
    disk = lab.make_directory("small")
    lab.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", disk])
    host = Host(lab, state_dir=disk / "state")
    puppet = run_puppet(host.cluster)
    assert "No space" in lab.run(["cp", "/dev/zero", disk / "filler"], check=False).stderr

    # A second allocscope has nowhere to write, not even its log.
    script = lab.make_script("on-full-disk", f'exec {ALLOCSCOPE} "$@" >> {disk}/log 2>&1')
    starved = host.another_agent(program=script, env={"TMPDIR": str(disk), "HOME": str(disk)})
    host.cluster.submit(jobs.batch("too-large", Meta={"padding": "x" * 500_000}))
    wait_for(lambda: "no space left" in host.cluster.client.log(), "Nomad to fail a write")
    truth.assert_all_signals_counted(starved, puppet)
    host.assert_undisturbed(puppet)
    host.assert_commits_exact()

    lab.inside(disk / "filler").unlink()
    host.assert_undisturbed(puppet, run_puppet(host.cluster))
    host.assert_commits_exact()
