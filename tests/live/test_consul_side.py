"""Consul is watched from its own side: where the programs hang, what counts as Consul, and what it holds."""

import json
import shlex
import shutil
import socket
import ssl
from collections import Counter

import pytest

from allocscope.kernel.host import cgroup2_root
from tests.lab import flood, jobs, lender, programs, router
from tests.lab.agent import ALLOCSCOPE, Allocscope
from tests.lab.consul import Consul, Router, StandIn, in_own_cgroup, watched_cgroups
from tests.lab.nomad import Cluster
from tests.lab.puppet import spawn_puppet
from tests.lab.support import IN_GUEST, SLOWDOWN, eventually, wait_for
from tests.lab.tls import Certificates
from tests.lab.truth import ConsulTally

LEADER, KV = "/v1/status/leader", "/v1/kv/:key"
BLOCKED = "/v1/kv/never?index=999999999&wait=5m"
OWN, ROOT = {"consul-8500.service"}, {""}
CAP = 12
TOO_MANY = b"Your IP is issuing too many concurrent connections, please rate limit your calls\n"
REFUSAL = (
    b"HTTP/1.1 429 Too Many Requests\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n"
    b"Connection: close\r\n\r\n%b" % (len(TOO_MANY), TOO_MANY)
)
ONE_CALL = r"""
import socket, ssl, sys
context = ssl._create_unverified_context()
consul = socket.create_connection(("127.0.0.1", 8501))
if sys.argv[1]:
    consul = context.wrap_socket(consul)
consul.send(b"GET /v1/agent/self HTTP/1.1\r\nHost: consul\r\n\r\n")
while consul.recv(999):
    pass
"""


def new_caller(lab, **address):
    caller = ConsulTally(spawn_puppet(lab))
    caller.puppet.connect(**address)
    return caller


def expect_watched(agent, names):
    def check():
        assert watched_cgroups(agent) == names

    eventually(check)


def checked(lab, name):
    report = json.loads(lab.run([ALLOCSCOPE, "check", "--json"], check=False).stdout)
    return next(each["detail"] for each in report["checks"] if each["name"] == name)


def answer_once(listener, caller):
    caller.puppet.send(path=LEADER)
    with listener.accept()[0] as server:
        server.recv(999)
        server.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        caller.add(LEADER, caller.puppet.receive())


def web_server(lab, address, *flags, **options):
    pages = lab.make_directory("empty")
    lab.spawn([programs.system("busybox"), "httpd", "-f", "-p", address, "-h", pages, *flags], **options)
    wait_for(lambda: address in lab.run(["ss", "-Hltn"]).stdout, "a web server")


def test_the_programs_follow_consul_and_hold_no_cgroup(lab):
    agent = Allocscope(lab)
    assert watched_cgroups(agent) == set()
    consul = Consul(lab)
    caller = new_caller(lab)
    caller.request(LEADER, times=2)
    expect_watched(agent, OWN)
    assert checked(lab, "Consul's cgroup").endswith("consul-8500.service, so no other program's packets pay")

    # The restart removes the cgroup and makes it anew.
    consul.restart()
    caller.puppet.connect()
    caller.request(LEADER, times=3)
    assert not caller.assert_matches(agent).dropped()
    expect_watched(agent, OWN)
    consul.stop()
    expect_watched(agent, set())


def test_a_consul_without_a_cgroup_of_its_own_on_a_port_of_its_own(lab):
    ports = {"http": 18500, "dns": 18600, "serf_lan": 18301, "server": 18300, "grpc": -1}
    Consul(lab, 18500, {"ports": ports}, launcher=lambda argv: argv)
    idle = new_caller(lab, port=18500)
    agent = Allocscope(lab)
    caller = new_caller(lab, port=18500)
    caller.request(LEADER, times=2)
    gossip = new_caller(lab, port=18301)
    gossip.puppet.send_raw(hex="00ff00ff" * 8)
    scrape = caller.assert_matches(agent)
    callers = {each.puppet.labels["process"]: 1 for each in (idle, caller)}
    assert scrape.by("consul_connections", "process", role="host") == callers
    assert scrape.sum("consul_connections_opened_total", **caller.puppet.labels) == 1
    assert not scrape.select("consul_request_bytes_total", **gossip.puppet.labels)
    if not IN_GUEST:
        assert "a service of its own" in checked(lab, "Consul's cgroup")


@pytest.mark.parametrize("older", [False, True], ids=["new", "older-than-allocscope"])
def test_nat_to_another_port(lab, older):
    Consul(lab, client_addr="0.0.0.0")
    Router(lab, 80, 8500)
    agent = None if older else Allocscope(lab)
    first = new_caller(lab, host=router.FRONT, port=80)
    if older:
        first.puppet.request(path=LEADER)
        agent = Allocscope(lab)
    for caller in first, new_caller(lab, host=router.FRONT, port=80):
        caller.request(KV, "/v1/kv/far", "PUT", body="v" * 20_000)
        caller.request(KV, "/v1/kv/far", times=3)
        scrape = caller.assert_matches(agent)
    assert scrape.value("consul_address_connections", address=router.BACK) == 2
    expect_watched(agent, OWN)


def test_consul_in_a_container_behind_dockers_proxy(lab):
    ip, inside = programs.system("ip"), "192.0.2.2"
    holder = lab.spawn(["unshare", "--net", "sleep", "infinity"])
    wait_for(lambda: lab.inside(f"/proc/{holder.pid}/comm").read_text() == "sleep\n", "the namespace")
    enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    lab.run([ip, "link", "add", "near", "type", "veth", "peer", "far", "netns", holder.pid])
    lab.run([ip, "-batch", "-"], input="link set near up\naddress add 192.0.2.1/24 dev near\n")
    lab.run(
        [*enter, ip, "-batch", "-"],
        input=f"link set lo up\nlink set far up\naddress add {inside}/24 dev far\n",
    )
    agent = Allocscope(lab)
    proxy = shutil.copy(programs.system("busybox"), lab.directory / "docker-proxy")
    relay = f'exec -a nc {proxy} -ll -p 8500 -e sh -c "exec busybox nc {inside} 8500" "$@"'
    lab.spawn(
        in_own_cgroup(
            "docker", ["bash", "-c", relay, "-", "-container-ip", inside, "-container-port", "8500"]
        )
    )
    wait_for(lambda: ":8500" in lab.run(["ss", "-Hltn"]).stdout, "the proxy")
    Consul(lab, client_addr="0.0.0.0", launcher=lambda argv: in_own_cgroup("container", [*enter, *argv]))
    expect_watched(agent, {"docker.service", "container.service"})
    direct, relayed = new_caller(lab, host=inside), new_caller(lab)
    for caller in direct, relayed:
        caller.request("/v1/agent/self", times=3)
        scrape = caller.assert_matches(agent)
    assert (
        scrape.sum("consul_requests_total", route="/v1/agent/self", process=direct.puppet.labels["process"])
        == 3
    )


def test_a_consul_on_another_host_is_watched_at_the_root(lab):
    Consul(lab, 18500, client_addr="0.0.0.0")
    Router(lab, 8500, 18500, as_another_host=True)
    agent = Allocscope(lab)
    first = new_caller(lab, host=router.FRONT)
    expect_watched(agent, ROOT)
    for caller in first, new_caller(lab, host=router.FRONT):
        caller.request(LEADER, times=3)
        caller.request("other", "/nothing")
        scrape = caller.assert_matches(agent)
        assert scrape.sum("consul_connections", **caller.puppet.labels) == 1
        assert scrape.sum("consul_connections_opened_total", **caller.puppet.labels) == 1
    assert not scrape.dropped()
    assert "every packet on this host pays" in checked(lab, "Consul's cgroup")


@pytest.mark.parametrize("then", ["closes", "idles", "goes on"])
def test_the_first_calls_to_an_unannounced_consul_on_another_host_count(lab, then):
    Consul(lab, 18500, client_addr="0.0.0.0")
    Router(lab, 8500, 18500, as_another_host=True)
    agent, first = Allocscope(lab), ConsulTally(spawn_puppet(lab))
    # Whether the packet programs would have come in time is otherwise a matter of luck.
    with agent.paused():
        first.puppet.connect(host=router.FRONT)
        for reply in first.puppet.request(path=LEADER, times=2):
            first.add("opaque", reply | {"code": "unknown"}, "other")
        if then == "closes":
            first.puppet.disconnect()
    expect_watched(agent, ROOT)
    assert not agent.scrape().select("consul_requests_total", **first.puppet.labels)
    (first if then == "goes on" else new_caller(lab, host=router.FRONT)).request(LEADER)
    scrape = first.assert_matches(agent)
    assert scrape.sum("consul_connections_opened_total", **first.puppet.labels) == 1
    assert not scrape.dropped()


def test_a_consul_on_another_host_refuses_and_has_older_connections(lab):
    Consul(lab, 18500, {"limits": {"http_max_conns_per_client": 2}}, client_addr="0.0.0.0")
    Router(lab, 8500, 18500, as_another_host=True)
    idle, caller = (new_caller(lab, host=router.FRONT) for _ in range(2))
    agent = Allocscope(lab)
    caller.request(LEADER, times=2)
    assert caller.assert_matches(agent).sum("consul_connections", **idle.puppet.labels) == 1
    caller.puppet.connect(name="third", host=router.FRONT)
    caller.puppet.send_raw(name="third", hex="")
    agent.expect({caller.puppet.labels["process"]: 1}, "consul_refused_connections_total", "process")


def test_the_first_call_to_the_consul_in_nomads_configuration_counts(lab):
    """The server answers nothing useful, but at an address and port that only the configuration names."""
    agent = Allocscope(lab)
    log = lab.directory / "served"
    with log.open("w") as output:
        web_server(lab, "0.0.0.0:9000", "-vv", stderr=output)
    Router(lab, 18500, 9000, as_another_host=True)
    config = f'consul {{ address = "{router.FRONT}:18500" }}'
    Cluster(lab, layout="combined", drivers=("raw_exec",), client_config=config)

    def check(scrape):
        served = log.read_text().count("url:/v1/agent/self")
        assert scrape.sum("consul_requests_total", role="agent", route="/v1/agent/self") == served > 0

    scrape = agent.eventually(check)
    assert "consul_held_connections" in scrape.by("unmeasured_info", "metric")
    assert not scrape.dropped()


def test_a_consul_outside_our_cgroup_namespace_is_counted_at_the_callers(lab):
    Consul(lab)
    root = cgroup2_root()
    mount = f'umount {root}; mount -t cgroup2 none {root}; exec "$@"'
    apart = in_own_cgroup("apart", ["unshare", "--cgroup", "--mount", "sh", "-ec", mount, "-", ALLOCSCOPE])
    agent = Allocscope(lab, program=lab.make_script("apart", f'exec {shlex.join(map(str, apart))} "$@"'))
    caller = ConsulTally(spawn_puppet(lab))
    [group] = lab.inside(root).glob("**/apart.service")
    (group / "cgroup.procs").write_text(str(caller.puppet.pid))
    caller.puppet.connect()
    caller.request(LEADER, times=3)
    assert caller.assert_matches(agent).sum("consul_connections", **caller.puppet.labels) == 1


@pytest.mark.parametrize("older", [False, True], ids=["new", "older-than-allocscope"])
def test_a_listener_with_multipath_tcp_as_in_later_consuls(lab, older):
    StandIn(lab)
    agent = None if older else Allocscope(lab)
    with lab.network(), lender.borrow("127.0.0.1", 8500, socket.IPPROTO_MPTCP) as listener:
        agent = agent or Allocscope(lab)
        caller = new_caller(lab)
        answer_once(listener, caller)
        caller.assert_matches(agent)


@pytest.mark.slow
def test_consul_as_a_nomad_task(lab):
    agent, cluster = Allocscope(lab), Cluster(lab, layout="combined", drivers=("raw_exec",))
    argv = [programs.consul(), "agent", "-dev", "-hcl=disable_update_check = true"]
    cluster.run(jobs.service("consul", argv, memory=512))
    wait_for(lambda: lab.http(f"http://127.0.0.1:8500{LEADER}"), "Consul")
    caller = new_caller(lab)
    caller.request(LEADER, times=3)
    assert caller.assert_matches(agent).value("consul_connection_limit") == 200


def test_calls_to_a_consul_on_a_unix_socket_are_unknown(lab):
    class OnUnixSocket(Consul):
        def is_ready(self):
            return "agent running" in self.log()

    OnUnixSocket(lab, config={"addresses": {"http": f"unix://{lab.directory}/consul.sock"}})
    assert "consul_requests_total" in Allocscope(lab).scrape().by("unmeasured_info", "metric")


def test_a_web_app_on_consuls_ports_is_not_consul(lab):
    web_server(lab, "127.0.0.1:8501")
    web_server(lab, "0.0.0.0:9000")
    Router(lab, 8501, 9000, as_another_host=True)
    visitor = spawn_puppet(lab)
    visitor.connect(name="older", port=8501)
    agent = Allocscope(lab)
    Consul(lab)
    visitor.request(name="older", path=LEADER)
    for host, path in [("127.0.0.1", LEADER)] * 3 + [(router.FRONT, "/v1/models/x:predict")] * 12:
        visitor.connect(host=host, port=8501)
        visitor.request(path=path)
    expect_watched(agent, OWN)
    scrape = agent.scrape()
    assert [
        name for name in scrape.samples if "consul" in name and scrape.select(name, **visitor.labels)
    ] == []


def test_abandoned_queries_fill_the_cap_and_others_are_refused(lab):
    consul = Consul(lab, config={"limits": {"http_max_conns_per_client": CAP}})
    consul.put("/v1/agent/service/register", {"Name": "web", "Check": {"TTL": "1h", "Status": "warning"}})
    agent = Allocscope(lab)
    aside = new_caller(lab, host="::1")
    assert (
        aside.request("/v1/agent/health/service/name/:x", "/v1/agent/health/service/name/web")["code"] == 429
    )
    culprit, victim = spawn_puppet(lab), spawn_puppet(lab)
    for number in range(CAP):
        culprit.connect(name=str(number))
        culprit.send(name=str(number), path=BLOCKED)
    for number in range(CAP - 2):
        culprit.disconnect(name=str(number))
    agent.expect({"open": 2, "abandoned": CAP - 2}, "consul_held_connections", "state", **culprit.labels)
    for _ in range(5):
        victim.connect()
        assert victim.send_raw(hex="")["received"] == 0

    scrape = agent.expect({victim.labels["process"]: 5}, "consul_refused_connections_total", "process")
    sockets = lab.run(["ss", "-Htn", "sport = :8500", "dst", "127.0.0.1"]).stdout.splitlines()
    states = Counter(line.split()[0] for line in sockets)
    assert (states["ESTAB"], states["CLOSE-WAIT"]) == (2, CAP - 2)
    assert scrape.by("consul_address_connections", "address") == {"127.0.0.1": CAP, "::1": 1}
    assert scrape.value("consul_connection_limit") == CAP
    assert scrape.sum("consul_held_connections", source="busiest", **culprit.labels) == CAP
    assert scrape.by("consul_held_connections", "source", **aside.puppet.labels) == {"other": 1}
    assert scrape.sum("consul_connections", **culprit.labels) == 2

    # What Consul holds outlives the process that opened it.
    culprit.process.kill()
    agent.expect(CAP, "consul_held_connections", state="abandoned", **culprit.labels)
    consul.kill()
    agent.expect(0, "node_consul_held_connections")


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "TLS"])
def test_a_later_consul_refuses_with_a_429(lab, tls):
    StandIn(lab)
    agent, puppet = Allocscope(lab), spawn_puppet(lab)
    program = lab.directory / puppet.labels["process"]
    # Only a prompt answer is a refusal, so the keys are made before the call.
    certificates = Certificates(lab.make_directory("tls"))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates.cert, certificates.key)
    with lab.network(), lender.borrow("127.0.0.1", 8501) as listener:
        listener.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)  # as Go does
        for reply in REFUSAL, REFUSAL.replace(b"429", b"200") + b"!":
            puppet.execute(argv=[program, "-c", ONE_CALL, "wrap" * tls], wait=False)
            server = listener.accept()[0]
            if tls:
                server = context.wrap_socket(server, server_side=True)
            with server:
                server.recv(999)
                server.sendall(reply)
    agent.expect(2, "consul_connections_opened_total", **puppet.labels)
    agent.expect(1, "consul_refused_connections_total", **puppet.labels)


def test_two_floods_of_brief_connections_lose_nothing(lab):
    StandIn(lab)
    agent, count = Allocscope(lab), int(5000 / SLOWDOWN)
    scrape = flood.on_two_cores(lab, agent, "consul-connection", count)[-1]
    assert scrape.by("consul_requests_total", "code", process="flood") == {"200": 2 * count}
    assert scrape.sum("consul_connections_opened_total", process="flood") == 2 * count
    assert scrape.sum("consul_refused_connections_total") == scrape.sum("consul_held_connections") == 0
    assert not scrape.dropped()


def test_a_request_that_waits_for_room_in_the_backlog(lab):
    StandIn(lab)
    agent, caller = Allocscope(lab), ConsulTally(spawn_puppet(lab))
    with lab.network(), lender.borrow("127.0.0.1", 8500) as listener:
        # As with a full backlog, the handshake is then completed by the first request.
        listener.setsockopt(socket.SOL_TCP, socket.TCP_DEFER_ACCEPT, 30)
        for _ in range(2):
            caller.puppet.connect()
            answer_once(listener, caller)
        assert caller.assert_matches(agent).sum("consul_connections_opened_total") == 2
