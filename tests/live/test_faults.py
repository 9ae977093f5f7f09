"""Nothing is miscounted or silently lost when something breaks, and Nomad and Consul are not disturbed."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab import loads, truth
from tests.lab.host import Host
from tests.lab.puppet import Puppet, run_puppet
from tests.lab.support import IN_GUEST, SLOWDOWN, wait_for

LEADER = "/v1/status/leader"


@pytest.fixture(scope="module")
def host(module_lab):
    return Host(module_lab)


def test_consul_killed_and_restarted(host):
    caller = truth.ConsulTally(run_puppet(host.cluster))
    caller.puppet.connect()
    caller.request(LEADER, times=2)
    sent = caller.puppet.send(path="/v1/kv/never?index=999999999&wait=5m")
    host.consul.kill()
    host.agent.expect(0, "consul_connections", **caller.puppet.labels)
    caller.puppet.disconnect()
    caller.add("/v1/kv/:key", {"code": "none", "sent": sent, "received": 0})
    assert caller.puppet.execute(argv=["/bin/busybox", "nc", "127.0.0.1", "8500"])["status"] != 0

    host.consul.start()
    caller.puppet.connect()
    caller.request(LEADER, times=3)
    caller.assert_matches(host.agent)
    host.agent.expect(2, "consul_connections_opened_total", **caller.puppet.labels)
    host.agent.expect({str(host.consul.pid): 1}, "process_info", "pid", role="consul")
    host.assert_undisturbed(caller.puppet)


def test_nomad_killed_and_restarted(host):
    puppets = [run_puppet(host.cluster, driver) for driver in ("raw_exec", "exec")]
    killed = host.cluster.client.pid
    host.cluster.client.kill()
    truth.assert_all_signals_counted(host.agent, puppets[0])
    host.agent.expect(0, "process_info", pid=str(killed))
    host.cluster.client.start()
    host.assert_undisturbed(*puppets, run_puppet(host.cluster))
    host.assert_commits_exact()
    for puppet in puppets:
        host.agent.expect(1, "task_starts_total", **puppet.labels)


def test_allocscope_killed_in_the_middle_of_a_scrape(host):
    victim = host.another_agent()
    puppet = run_puppet(host.cluster)
    puppet.connect()
    with ThreadPoolExecutor() as pool:
        traffic = pool.submit(puppet.request, path=LEADER, times=int(3000 / SLOWDOWN))
        wait_for(lambda: victim.scrape().sum("consul_requests_total", **puppet.labels), "traffic")
        with host.lab.network(), socket.create_connection(victim.address.split(":")) as scraper:
            scraper.sendall(b"GET /metrics HTTP/1.1\r\nHost: lab\r\n\r\n" * 50)
            scraper.recv(1)
            victim.kill()
        replies = traffic.result()
    assert {reply["code"] for reply in replies} == {200}
    host.agent.expect(len(replies), "consul_requests_total", **puppet.labels)

    with victim.start():
        caller = truth.ConsulTally(puppet)
        caller.request(LEADER, times=5)
        caller.assert_matches(victim)
    host.assert_undisturbed(puppet)


def test_two_allocscopes_both_count_exactly(host):
    with host.another_agent() as second:
        puppet = run_puppet(host.cluster)
        for agent in second, host.agent:
            truth.assert_processes_named(agent, host.cluster, puppet)
            truth.assert_all_signals_counted(agent, puppet)
        for agent in second, host.agent:
            agent.expect(6, "consul_requests_total", **puppet.labels)
    host.assert_undisturbed(puppet)
    host.assert_commits_exact()


def test_reused_pid_does_not_inherit_its_last_owner(host):
    first, second = run_puppet(host.cluster), run_puppet(host.cluster)
    scrape = truth.assert_processes_named(host.agent, host.cluster, first)
    pids = scrape.pids(alloc_id=first.alloc_id)
    host.cluster.stop_job(first.job)
    wait_for(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids), "the helpers to exit")

    for pid in pids:
        argv, env = loads.workload_command("scan_as_pid", pid=pid, scans=5)
        assert int(second.execute(argv=argv, env=env)["output"]) == pid
    scrape = host.agent.expect(5 * len(pids), "proc_scans_total", **second.labels)
    assert scrape.sum("proc_scans_total", alloc_id=first.alloc_id) == 0
    host.agent.expect(0, "process_info", alloc_id=first.alloc_id)
    host.assert_undisturbed(second)


def test_double_fork_stays_with_its_task(host):
    parent, daemon = run_puppet(host.cluster), Puppet(host.lab)
    parent.daemonize(socket_name=daemon.socket_name)
    daemon.labels = parent.labels
    assert int(truth.status(daemon.wait().pid)["PPid"]) != parent.pid
    truth.assert_all_signals_counted(host.agent, daemon)
    host.assert_undisturbed(parent)
    # Found after the fact, it is the task's still: it lies in the task's cgroup.
    with host.another_agent() as late:
        truth.assert_all_signals_counted(late, daemon)


def test_fork_storm(host):
    puppets = [run_puppet(host.cluster, driver, memory=512) for driver in ("raw_exec", "exec")]
    forks = int(30 / SLOWDOWN + 1) * 50
    with ThreadPoolExecutor() as pool:
        storms = [pool.submit(puppet.fork_children, count=forks, scans=1, at_once=50) for puppet in puppets]
        newcomer = run_puppet(host.cluster)
        counts = []
        while not all(storm.done() for storm in storms):
            counts.append(host.agent.scrape().sum("node_proc_scans_total", role="task"))
            time.sleep(0.2)
    assert counts == sorted(counts)
    for puppet, storm in zip(puppets, storms, strict=True):
        storm.result()
        host.agent.expect(forks, "proc_scans_total", **puppet.labels)
    host.assert_undisturbed(newcomer, *puppets)


# The clock is the whole machine's, so only a disposable guest may step it.
if IN_GUEST:

    def test_clock_stepped(host):
        puppet = run_puppet(host.cluster)
        offset = time.time() - time.monotonic()
        host.lab.on_close(lambda: time.clock_settime(time.CLOCK_REALTIME, time.monotonic() + offset))
        for step in (7200, -7200):
            before = host.agent.scrape()
            time.clock_settime(time.CLOCK_REALTIME, time.monotonic() + offset + step)
            host.assert_undisturbed(puppet)
            after = host.agent.scrape()
            assert after.sum("orphan_processes") == 0
            for name in ("cpu_seconds_total", "fsync_seconds_total"):
                assert 0 < after.sum(name, **puppet.labels) - before.sum(name, **puppet.labels) < 600
