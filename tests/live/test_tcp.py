"""TCP bytes, against each caller's own count."""

import os
import socket

import pytest

from tests.lab.agent import Allocscope
from tests.lab.host import Host
from tests.lab.puppet import run_puppet, spawn_puppet

NOMAD_PORT = 4646


@pytest.fixture(scope="module")
def host(module_lab):
    return Host(module_lab)


def totals(replies):
    return sum(reply["sent"] for reply in replies), sum(reply["received"] for reply in replies)


def expect_bytes(agent, labels, sent, received, *, to_nomad=False):
    names = ("tcp_sent_bytes_total", "tcp_received_bytes_total")
    if to_nomad:
        names = ("agent_api_request_bytes_total", "agent_api_response_bytes_total")
    agent.expect(sent, names[0], **labels)
    return agent.expect(received, names[1], **labels)


@pytest.mark.parametrize("driver", ["raw_exec", "exec"])
def test_a_task_that_calls_nomad_and_consul(host, driver):
    puppet = run_puppet(host.cluster, driver)
    puppet.connect(name="nomad", port=NOMAD_PORT)
    to_nomad = totals(puppet.request(name="nomad", path="/v1/agent/self", times=5))
    expect_bytes(host.agent, puppet.labels, *to_nomad)
    puppet.connect(name="consul")
    to_consul = totals(puppet.request(name="consul", path="/v1/agent/self", times=3))
    puppet.disconnect(name="nomad")
    puppet.disconnect(name="consul")
    expect_bytes(host.agent, puppet.labels, to_nomad[0] + to_consul[0], to_nomad[1] + to_consul[1])
    scrape = expect_bytes(host.agent, puppet.labels, *to_nomad, to_nomad=True)
    assert scrape.by("agent_api_connections_opened_total", "port", **puppet.labels) == {str(NOMAD_PORT): 1}


def test_a_connection_that_the_peer_ends_gains_no_byte(host):
    puppet = spawn_puppet(host.lab)
    puppet.connect(port=NOMAD_PORT)
    counts = puppet.send_raw(hex=b"GET /v1/agent/self HTTP/1.0\r\n\r\n".hex())
    expect_bytes(host.agent, puppet.labels, counts["sent"], counts["received"])


def test_accepted_sockets_belong_to_the_listener(host):
    port = host.lab.free_port()
    program = host.lab.directory / "tcp-echo"
    program.symlink_to("/usr/bin/python3")
    script = f"""
import socket
with socket.create_server(("::", {port}), family=socket.AF_INET6, dualstack_ipv6=True) as listener:
    print(flush=True)
    while True:
        peer = listener.accept()[0]
        peer.sendall(2 * peer.makefile("rb").read())
        peer.close()
"""
    server = host.lab.spawn([program, "-c", script], stdout=-1)
    server.stdout.readline()
    for address in ("127.0.0.1", "::1"):
        with host.lab.network(), socket.create_connection((address, port)) as caller:
            caller.sendall(bytes(3_000_000))
            caller.shutdown(socket.SHUT_WR)
            assert len(caller.makefile("rb").read()) == 6_000_000
    expect_bytes(host.agent, {"process": "tcp-echo"}, 12_000_000, 6_000_000)


def test_older_connections_count_from_the_start_of_allocscope(host):
    puppet = spawn_puppet(host.lab)
    puppet.connect(port=NOMAD_PORT)
    puppet.request(path="/v1/agent/self")
    later = Allocscope(host.lab, port=host.lab.free_port())
    on_older = puppet.request(path="/v1/agent/self", times=2)
    puppet.connect(name="new", port=NOMAD_PORT)
    since = totals(on_older + puppet.request(name="new", path="/v1/agent/self"))
    expect_bytes(later, puppet.labels, *since)
    scrape = expect_bytes(later, puppet.labels, *since, to_nomad=True)
    assert not scrape.dropped()
    later.stop()


def test_more_sockets_than_the_first_table_holds_count_while_they_are_open(host):
    count = 3000
    program = host.lab.directory / "crowd"
    program.symlink_to("/usr/bin/python3")
    script = f"""
import resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
listener = socket.create_server(("127.0.0.1", 0))
pairs = [(socket.create_connection(listener.getsockname()), listener.accept()[0]) for _ in range({count})]
for last in (False, False, True):
    for caller, peer in pairs:
        caller.send(b"?"), peer.recv(1), peer.send(b"!"), caller.recv(1)
    last or input("talked\\n")
"""
    holder = host.lab.spawn([program, "-c", script], stdin=-1, stdout=-1)
    for rounds in (1, 2):
        assert holder.stdout.readline() == b"talked\n"
        expect_bytes(host.agent, {"process": "crowd"}, 2 * count * rounds, 2 * count * rounds)
        os.write(holder.stdin.fileno(), b"\n")
    holder.communicate()
    scrape = expect_bytes(host.agent, {"process": "crowd"}, 6 * count, 6 * count)
    assert not scrape.sum("dropped_total", table="tcp_sockets")
