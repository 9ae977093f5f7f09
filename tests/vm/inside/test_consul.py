"""The Consul probe under the shipped unit, with Consul as a systemd service."""

import json

from tests.lab.consul import Consul, watched_cgroups
from tests.lab.puppet import spawn_puppet
from tests.lab.support import wait_for
from tests.lab.truth import ConsulTally
from tests.vm.inside.machine import Machine, sh
from tests.vm.inside.unit import UNITS, Unit, UnitProcess

LEADER = "/v1/status/leader"


class ConsulService(Consul):
    def __init__(self, machine):
        machine.on_close(self.stop)
        super().__init__(machine, config={"limits": {"http_max_conns_per_client": 4}}, launcher=list)

    def launch(self):
        (UNITS / "consul.service").write_text(
            f"[Service]\nUser=nobody\nExecStart={' '.join(map(str, self.argv))}\n"
        )
        return UnitProcess("consul.service")

    def stop(self):
        sh("systemctl", "stop", "consul.service")


def cgroup_links():
    return [link for link in json.loads(sh("bpftool", "--json", "link")) if link["type"] == "cgroup"]


def test_counts_across_a_restart_from_consuls_cgroup_alone():
    with Machine() as machine:
        consul, caller = ConsulService(machine), ConsulTally(spawn_puppet(machine))
        labels = caller.puppet.labels
        caller.puppet.connect()
        agent = Unit(machine)
        caller.request(LEADER, times=2)
        assert caller.assert_matches(agent).value("consul_connection_limit") == 4
        assert watched_cgroups(agent) == {"consul.service"}

        consul.restart()
        for name in "abcd":
            caller.puppet.connect(name=name, host="::1")
            caller.request(LEADER, name=name)
        caller.puppet.connect(host="::1")
        caller.puppet.send_raw(hex="")
        scrape = caller.assert_matches(agent)
        assert scrape.sum("consul_held_connections", **labels) == 4
        assert scrape.sum("consul_refused_connections_total", **labels) == 1
        assert scrape.sum("dropped_total", table="consul_packets") == 0
        assert watched_cgroups(agent) == {"consul.service"}

        # While allocscope cannot react, the cgroup still goes.
        with agent.paused():
            consul.stop()
            assert sh("find", "/sys/fs/cgroup", "-name", "consul.service") == ""
        wait_for(lambda: not cgroup_links(), "the programs to be detached")
