"""Requests, bytes and connections to a real Consul equal the callers' own counts."""

import pytest

from tests.lab import programs
from tests.lab.host import Host
from tests.lab.puppet import run_puppet, spawn_puppet
from tests.lab.support import wait_for
from tests.lab.truth import ConsulTally

KV = "/v1/kv/:key"


@pytest.fixture(scope="module")
def host(module_lab):
    # Every address of the lab, on one socket for IPv4 and IPv6.
    return Host(module_lab, consul={"client_addr": "0.0.0.0"})


@pytest.fixture
def caller(host):
    return ConsulTally(run_puppet(host.cluster))


@pytest.mark.parametrize("driver", ["raw_exec", "exec"])
def test_kept_alive_connections_to_any_address(host, driver):
    caller = ConsulTally(run_puppet(host.cluster, driver))
    addresses = ["127.0.0.1", "127.0.0.9", "::1", "::ffff:127.0.0.1"]
    for address in addresses:
        caller.puppet.connect(name=address, host=address)
        caller.request("/v1/agent/services", name=address, times=5)
        caller.request("/v1/health/service/:name", "/v1/health/service/web?passing", name=address, times=2)
        assert caller.request(KV, "/v1/kv/no/such/key", name=address)["code"] == 404
        caller.request("other", "/no/such/route", name=address)
    caller.assert_matches(host.agent)

    host.agent.expect(len(addresses), "consul_connections", **caller.puppet.labels)
    for address in addresses[1:]:
        caller.puppet.disconnect(name=address)
    host.agent.expect(1, "consul_connections", **caller.puppet.labels)
    host.agent.expect(len(addresses), "consul_connections_opened_total", **caller.puppet.labels)
    caller.assert_matches(host.agent)


def test_large_bodies_and_chunked_replies_of_megabytes(host, caller):
    caller.puppet.connect()
    for number in range(8):
        caller.request(KV, f"/v1/kv/large/{number}", "PUT", body="v" * 400_000)
    reply = caller.request(KV, "/v1/kv/large?recurse", times=3)
    assert reply["chunked"] and reply["received"] > 4_000_000
    caller.assert_matches(host.agent)


def test_bodies_that_look_like_http_are_only_bytes(host, caller):
    caller.puppet.connect()
    caller.request(KV, "/v1/kv/request", "PUT", body="GET /v1/agent/self HTTP/1.1\r\n\r\n", times=3)
    caller.request(KV, "/v1/kv/reply", "PUT", body="HTTP/1.1 500 Internal Server Error\r\n\r\n" * 5000)
    caller.request(KV, "/v1/kv/reply?raw")
    caller.request(KV, "/v1/kv/reply", "DELETE")
    caller.assert_matches(host.agent)


def test_blocking_query_counts_when_answered_and_is_not_timed(host, caller):
    caller.puppet.connect()
    caller.request(KV, "/v1/kv/watched", "PUT", body="old")
    index = caller.request(KV, "/v1/kv/watched")["index"]
    timed = caller.assert_matches(host.agent).sum("consul_request_duration_seconds_count", role="task")

    caller.puppet.send(path=f"/v1/kv/watched?index={index}&wait=5m")
    host.agent.expect(2, "consul_requests_total", **caller.puppet.labels)
    host.consul.put("/v1/kv/watched", b"new")
    caller.add(KV, caller.puppet.receive())
    assert (
        caller.assert_matches(host.agent).sum("consul_request_duration_seconds_count", role="task") == timed
    )


def test_abandoned_request_has_no_code(host, caller):
    caller.puppet.connect()
    sent = caller.puppet.send(path="/v1/kv/never?index=999999999&wait=5m")
    caller.puppet.disconnect()
    caller.add(KV, {"code": "none", "sent": sent, "received": 0})
    caller.assert_matches(host.agent)


def test_latency_is_a_histogram_of_every_other_request(host, caller):
    route = {"role": "task", "route": "/v1/status/peers"}
    caller.puppet.connect()
    replies = caller.puppet.request(path=route["route"], times=20)
    scrape = host.agent.expect(20, "consul_request_duration_seconds_count", **route)
    buckets = scrape.by("consul_request_duration_seconds_bucket", "le", **route)
    counts = [buckets[bound] for bound in sorted(buckets, key=float)]
    assert counts == sorted(counts) and buckets["+Inf"] == 20
    waited = sum(reply["seconds"] for reply in replies)
    assert 0 < scrape.value("consul_request_duration_seconds_sum", **route) < waited


@pytest.mark.parametrize("payload", [b"\x16\x03\x01\x00\x05hello\r\n\r\n", b"SSH-2.0-OpenSSH_9.2\r\n\r\n"])
def test_bytes_that_are_not_http_are_opaque(host, caller, payload):
    caller.puppet.connect()
    caller.add("opaque", caller.puppet.send_raw(hex=payload.hex()))
    caller.assert_matches(host.agent)


def test_caller_in_another_network_namespace(host, caller):
    lab, ip = host.lab, programs.system("ip")
    holder = lab.spawn(["unshare", "--net", "sleep", "infinity"])
    network = f"/proc/{holder.pid}/ns/net"
    wait_for(lambda: lab.inside(f"/proc/{holder.pid}/comm").read_text() == "sleep\n", "the namespace")
    lab.run([ip, "link", "add", "near", "type", "veth", "peer", "far", "netns", holder.pid])
    setup = (
        "link set {0} up\naddress add 192.0.2.{1}/24 dev {0}\naddress add 2001:db8::{1}/64 dev {0} nodad\n"
    )
    lab.run([ip, "-batch", "-"], input=setup.format("near", 1))
    lab.run(["nsenter", f"--net={network}", ip, "-batch", "-"], input=setup.format("far", 2))
    host.consul.put("/v1/kv/far", b"v" * 300_000)

    for address in ("192.0.2.1", "2001:db8::1"):
        caller.puppet.connect(name=address, host=address, network=network)
        caller.request(KV, "/v1/kv/far", name=address, times=3)
        caller.request(KV, "/v1/kv/near", "PUT", body="v" * 300_000, name=address)
    caller.assert_matches(host.agent)


def test_process_outside_nomad_is_named_by_its_command(host):
    caller = ConsulTally(spawn_puppet(host.lab))
    caller.puppet.connect()
    caller.request("/v1/catalog/nodes", times=4)
    caller.assert_matches(host.agent)


def test_connections_older_than_allocscope(host, caller):
    for name in ("idle", "waiting"):
        caller.puppet.connect(name=name)
    caller.puppet.request(name="idle", path="/v1/kv/older", method="PUT", body="old")
    [reply] = caller.puppet.request(name="idle", path="/v1/kv/older")
    caller.puppet.send(name="waiting", path=f"/v1/kv/older?index={reply['index']}&wait=5m")

    with host.another_agent() as late:
        late.expect(2, "consul_connections", **caller.puppet.labels)
        caller.request("/v1/agent/self", name="idle", times=2)
        host.consul.put("/v1/kv/older", b"new")
        caller.add("opaque", {"sent": 0, "received": caller.puppet.receive(name="waiting")["received"]})
        caller.request("/v1/agent/checks", name="waiting")
        scrape = caller.assert_matches(late)
        assert scrape.sum("consul_connections_opened_total", **caller.puppet.labels) == 0


def test_only_the_chosen_ports_are_watched(host, caller):
    lab = host.lab
    other_port = lab.free_port()
    pages = lab.make_directory("empty")
    for port in (8501, other_port):
        lab.spawn([programs.system("busybox"), "httpd", "-f", "-p", f"127.0.0.1:{port}", "-h", pages])
        wait_for(lambda port=port: str(port) in lab.run(["ss", "-Hltn"]).stdout, "a web server")

    with host.another_agent(f"--consul.port={other_port}") as elsewhere:
        for port, route in (8500, "/v1/agent/self"), (8501, "/v1/agent/checks"), (other_port, "/v1/txn"):
            caller.puppet.connect(name=route, port=port)
            caller.puppet.request(name=route, path=route)
        labels = caller.puppet.labels
        elsewhere.expect({"/v1/txn": 1}, "consul_requests_total", "route", **labels)
        host.agent.expect({"/v1/agent/self": 1}, "consul_requests_total", "route", **labels)
