"""Syncs, commits and scans on each file system, with each free kind of hook, under the shipped unit."""

import pytest

from tests.lab import hooks, jobs, truth
from tests.lab.nomad import Cluster
from tests.lab.puppet import run_puppet, spawn_puppet
from tests.lab.support import wait_for
from tests.vm.inside.machine import Machine, mount_new, sh
from tests.vm.inside.unit import Unit

HOOKS = {"fentry": "auto", "events": "events"}


def test_file_systems_that_are_mounted_later():
    with Machine() as machine:
        agent, puppet = Unit(machine, ALLOCSCOPE_HOOKS="events"), spawn_puppet(machine)
        point = machine.make_directory("volume")
        mount_new("vfat", point)
        agent.expect({"tracepoint": 1}, "probe_up", "hook", probe="fsync")
        puppet.sync(path=f"{point}/data", fsyncs=2)
        puppet.sync(path="data", fsyncs=1)
        sh("umount", point)
        hooks.wait_until_free(agent)
        agent.expect(3, "fsyncs_total", **puppet.labels)

        mount_new("xfs", point)
        wait_for(lambda: hooks.is_left_out(agent.scrape(), "fsync_seconds_total"), "XFS to be noticed")
        puppet.sync(path=f"{point}/data", fdatasyncs=4)
        agent.expect(7, "fsyncs_total", **puppet.labels)
        sh("umount", point)


def test_service_with_a_procfs_of_its_own():
    with Machine() as machine:
        agent = Unit(machine, ALLOCSCOPE_HOOKS="events")
        hooks.wait_until_free(agent)
        program = machine.directory / "busybox-service"
        program.symlink_to("/bin/busybox")
        sh("systemd-run", "--wait", "--property=ProtectProc=invisible", program, "ls", "/proc")
        agent.expect(1, "proc_scans_total", process=program.name)
        hooks.wait_until_free(agent)


# From here on a Nomad runs until the module ends, and the last one keeps the tracepoints attached.
@pytest.fixture(scope="module", params=["ext4", "xfs", "btrfs", "overlay"])
def site(request):
    """Nomad and a task, with all their files on one file system."""
    with Machine() as machine:
        mount_new(request.param, machine.directory)
        machine.make_directory("tmp").chmod(0o1777)
        cluster = Cluster(machine, layout="combined", drivers=["raw_exec"])
        yield request.param, machine, cluster, run_puppet(cluster)
    sh("umount", "--lazy", machine.directory)


@pytest.mark.parametrize("hook", HOOKS)
def test_counts_are_exact(site, hook):
    kind, machine, cluster, puppet = site
    with cluster.client.paused():
        agent = Unit(machine, ALLOCSCOPE_HOOKS=HOOKS[hook])
        before = truth.commits(cluster.state_db)
    falls_back = (kind, hook) == ("overlay", "events")
    agent.expect({"tracepoint" if falls_back else hook: 1}, "probe_up", "hook", probe="fsync")
    if not falls_back:
        hooks.wait_until_free(agent)

    seconds = puppet.sync(path="data", fsyncs=3, fdatasyncs=4)
    puppet.shell('cd "$NOMAD_TASK_DIR"; /bin/busybox sync .; /bin/dd if=data of=copy oflag=dsync')
    puppet.list_directory(times=5)
    cluster.run(jobs.batch(f"commits-{hook}"))
    agent.expect({"other": 8}, "fsyncs_total", "file", **puppet.labels)
    scrape = agent.expect(5, "proc_scans_total", **puppet.labels)
    is_timed = hook == "fentry" or kind not in ("xfs", "btrfs")
    for name in ("fsync_seconds_total", "fsync_duration_seconds"):
        assert hooks.is_left_out(scrape, name) != is_timed
    assert not is_timed or scrape.value("fsync_seconds_total", **puppet.labels) > seconds / 2

    def check(scrape):
        commits = truth.commits(cluster.state_db) - before
        assert scrape.sum("statedb_commits_total") == commits > 0
        assert scrape.sum("fsyncs_total", role="agent", file="state.db") >= 2 * commits
        assert scrape.sum("fsyncs_total", role="agent", file="raft.db") > 0
        assert not scrape.dropped()

    agent.eventually(check, timeout=3)
    agent.stop()
