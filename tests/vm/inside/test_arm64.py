"""A known load on arm64 before Linux 6.4, which has no fentry. Nomad is not packaged for it."""

import pytest

from tests.lab import hooks
from tests.lab.puppet import spawn_puppet
from tests.vm.inside.machine import Machine, mount_new, sh
from tests.vm.inside.unit import PROBES, Unit


@pytest.mark.parametrize(("setting", "hook"), [("auto", "events"), ("tracepoint", "tracepoint")])
def test_known_load(setting, hook):
    with Machine() as machine:
        volumes = {kind: machine.make_directory(kind) for kind in ("ext4", "xfs", "btrfs")}
        for kind, point in volumes.items():
            mount_new(kind, point)
        agent, puppet = Unit(machine, ALLOCSCOPE_HOOKS=setting), spawn_puppet(machine)
        scrape = agent.scrape()
        assert scrape.by("probe_up", "probe") == dict.fromkeys(PROBES, 1), agent.log()
        assert [hooks.hook_of(scrape, probe) for probe in ("fsync", "procscan")] == [hook, hook]
        if hook == "events":
            hooks.wait_until_free(agent)

        for point in volumes.values():
            puppet.sync(path=f"{point}/data", fsyncs=2, fdatasyncs=3)
        puppet.list_directory(times=4)
        puppet.fork_children(count=6, scans=1, seconds=0.1)
        assert puppet.open_files(paths=["/proc/1/stat"] * 7) == 7
        puppet.hold_memory(megabytes=50)

        agent.expect(15, "fsyncs_total", **puppet.labels)
        scrape = agent.expect(10, "proc_scans_total", **puppet.labels)
        if hook == "events":
            assert all(
                hooks.is_left_out(scrape, name) for name in ("proc_opens_total", "fsync_seconds_total")
            )
        else:
            assert scrape.sum("proc_opens_total", **puppet.labels) == 7
            assert scrape.sum("fsync_seconds_total", **puppet.labels) > 0
        assert scrape.sum("cpu_seconds_total", **puppet.labels) == pytest.approx(
            puppet.usage()["cpu"], rel=0.1
        )
        assert 50 << 20 < scrape.sum("memory_anon_bytes", **puppet.labels) < 70 << 20
        assert not scrape.dropped()
        sh("umount", *volumes.values())
