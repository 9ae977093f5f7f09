"""The Consul probe under the shipped unit, with Consul as a systemd service."""

import itertools
import json

import pytest

from tests.lab.consul import Consul, watched_cgroups
from tests.lab.puppet import spawn_puppet
from tests.lab.support import wait_for
from tests.lab.truth import ConsulTally
from tests.vm.inside.docker import IMAGE, Docker
from tests.vm.inside.machine import ADDRESS, Machine, sh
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


@pytest.mark.slow
def test_consul_in_docker_with_a_published_port():
    def in_docker(argv):
        mounts = [f"--volume={path}:{path}:ro" for path in (argv[0], machine.directory)]
        return ["docker", "run", "--rm", "--publish=18500:8500", "--publish=8500:8500", *mounts, IMAGE, *argv]

    with Machine() as machine:
        agent = Unit(machine)
        Docker(machine, "systemd")
        Consul(machine, client_addr="0.0.0.0", launcher=in_docker)
        # Docker's proxy serves the loopback address, and NAT the other.
        for host, port in itertools.product(["127.0.0.1", ADDRESS], [8500, 18500]):
            caller = ConsulTally(spawn_puppet(machine))
            caller.puppet.connect(host=host, port=port)
            caller.request("/v1/agent/self", times=2)
            scrape = caller.assert_matches(agent)
        assert scrape.sum("consul_requests_total", route="/v1/agent/self") == 8
        assert "" not in watched_cgroups(agent)
