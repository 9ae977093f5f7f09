"""Each rule of diagnose, on loads that are charged to the real ledger."""

import contextlib
import re
import socket
from pathlib import Path

import pytest

from allocscope.commands.diagnosis import as_lines
from allocscope.findings.consul import Crowding
from allocscope.findings.verdict import judge
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.window import Window
from tests.lab.synthetic import AGENT, AGENT_PID, CORE_MHZ, BusyHost, Host

SERVICES = "/v1/agent/services"


@pytest.fixture
def host():
    return Host()


def verdict_of(window, cap=200, ports=()):
    crowding = Crowding(cap, tuple(ports))
    crowding.observe(window.first)
    crowding.observe(window.last)
    return judge(window, crowding)


def only(window, kind, **options):
    findings = verdict_of(window, **options).findings
    assert list(findings) == [kind]
    return findings[kind]


def owners(culprits):
    return [Owner(*culprit[:4]) for culprit in culprits]


def advice_text(finding):
    return " ".join(text for advice in finding.advice for text in advice)


def test_a_healthy_host_in_a_deployment_gives_no_finding(host):
    settled = [host.allocate(f"web-{number % 3}") for number in range(100)]
    with host.window() as window:
        for allocation in settled:
            host.use_cpu(allocation.task, 65 * 60 / CORE_MHZ)
            host.use_cpu(allocation.executor, 0.05)
            host.charge(metrics.PROC_OPENS, allocation.executor, 200)
            host.ask_consul(allocation.agent, "/v1/agent/check/update/:id", 13, method="PUT")
        for _ in range(10):
            host.charge(metrics.TASK_STARTS, host.allocate("new", mhz=4000).task, 1)
            host.sync(20)
        host.ask_consul(AGENT, "/v1/agent/checks", 65, 30_000)
        host.ask_consul(Owner("host", process="curl"), SERVICES, 1, 900_000)
        host.charge(metrics.PROC_SCANS, Owner("host", process="htop"), 45)
        host.ledger.count(metrics.NODE_UPDATE_EVALS, 3, "default", "web-0", "live")
    verdict = verdict_of(window)
    assert (verdict.findings, verdict.unknown, verdict.notes) == ({}, {}, [])
    assert len(verdict.healthy) == 11


def test_one_task_that_polls_a_large_list(host):
    loud, modest = host.allocate("poller"), host.allocate("web")
    with host.window() as window:
        host.ask_consul(loud.task, SERVICES, 13, 100_000)
        host.ask_consul(modest.task, "/v1/kv/:key", 13)
    finding = only(window, "consul-polling")
    [culprit] = finding.culprits
    assert culprit[:8] == (*loud.task, loud.pids[loud.task], "default", "poller", "group")
    assert culprit.evidence == "0.2 req/s, 19.5 KiB/s"
    assert not finding.suspects


def test_polling_spread_thinly_over_old_executors():
    host = Host("0.5.6")
    executors = {host.allocate("web").executor for _ in range(300)}
    with host.window() as window:
        for executor in executors:
            host.ask_consul(executor, SERVICES, 13)
    finding = only(window, "consul-polling")
    assert set(owners(finding.culprits)) == executors
    assert "0.6 or later" in advice_text(finding)


def test_a_flood_over_tls_is_seen_by_its_bytes(host):
    task = host.allocate("secure").task
    with host.window() as window:
        host.charge(metrics.CONSUL_RESPONSE_BYTES, task, 65 * 10**7, "opaque")
    finding = only(window, "consul-polling")
    assert (finding.severity, owners(finding.culprits)) == ("critical", [task])


@pytest.mark.parametrize(("route", "likelier"), [(SERVICES, "deployment"), ("/v1/kv/:key", "template")])
def test_the_agents_watches_name_suspects_and_not_culprits(host, route, likelier):
    watched = {reason: host.allocate(reason).id for reason in ("template", "deployment")}
    host.allocate("bystander")
    host.ledger.replace(metrics.ALLOC_CONSUL_WATCH_INFO, {(id, reason): 1 for reason, id in watched.items()})
    with host.window() as window:
        host.ask_consul(AGENT, route, 65 * 40)
    finding = only(window, "consul-polling")
    assert [(culprit.role, culprit.pid) for culprit in finding.culprits] == [("agent", AGENT_PID)]
    assert finding.suspects[0].alloc_id == watched[likelier]
    assert {suspect.alloc_id for suspect in finding.suspects} == set(watched.values())
    assert "SUSPECT" in "".join(as_lines(window, verdict_of(window), every_culprit=False))


def test_connections_near_the_cap(host):
    leaky = host.allocate("leaky").task
    with host.window() as window:
        host.gauges[metrics.CONSUL_CONNECTIONS] = {leaky: 150, AGENT: 10}
    finding = only(window, "consul-connection-cap")
    assert (finding.severity, owners(finding.culprits)) == ("warning", [leaky, AGENT])
    assert not verdict_of(window, cap=1000).findings


def test_a_refusal_is_critical_however_few_connections_are_left(host):
    task = host.allocate("web").task
    with host.window() as window:
        host.ask_consul(task, "/v1/kv/:key", 1, code="429")
    finding = only(window, "consul-connection-cap")
    assert (finding.severity, owners(finding.culprits)) == ("critical", [task])


@pytest.mark.parametrize(
    ("addresses", "crowded"), [(["127.0.0.1"], True), (["127.0.0.1", "127.0.0.2"], False)]
)
def test_the_cap_counts_by_source_address(host, addresses, crowded):
    with contextlib.ExitStack() as stack:
        consul = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for address in addresses * (10 // len(addresses)):
            stack.enter_context(socket.create_connection(consul.getsockname(), source_address=(address, 0)))
        with host.window() as window:
            host.gauges[metrics.CONSUL_CONNECTIONS] = {AGENT: 10}
        findings = verdict_of(window, cap=12, ports=[consul.getsockname()[1]]).findings
    assert [finding.evidence for finding in findings.values()] == [["127.0.0.1: 10 established"]] * crowded


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.9.2", "even if it has a cgroup"),
        ("1.3.14", "no_cgroups"),
        ("1.8.4+ent", "before an upgrade"),
        ("1.10.1", "collection_interval"),
        ("1.11.3", "publish_allocation_metrics"),
        ("", "An executor without a cgroup"),
    ],
)
def test_scanning_executors_get_the_cause_for_their_version(version, expected):
    host = Host(version)
    allocations = [host.allocate("web") for _ in range(3)]
    with host.window() as window:
        for allocation in allocations:
            host.charge(metrics.PROC_SCANS, allocation.executor, 13)
        host.charge(metrics.PROC_SCANS, Owner("host", process="top"), 20)
    finding = only(window, "proc-scans")
    assert {culprit.pid for culprit in finding.culprits} == {each.pids[each.executor] for each in allocations}
    assert expected in advice_text(finding)


def test_a_task_that_scans_is_not_blamed_on_nomad(host):
    task = host.allocate("watchdog").task
    with host.window() as window:
        host.charge(metrics.PROC_SCANS, task, 650)
    finding = only(window, "proc-scans")
    assert owners(finding.culprits) == [task]
    assert "executor" not in advice_text(finding)


def test_a_crash_loop_is_behind_the_syncs(host):
    crashing, steady = host.allocate("crashing"), host.allocate("steady")
    with host.window() as window:
        host.sync(270)
        host.charge(metrics.TASK_STARTS, crashing.task, 50)
        host.charge(metrics.TASK_LOOP_STARTS, crashing.task, 48)
        host.charge(metrics.TASK_STARTS, steady.task, 1)
        host.charge(metrics.STATEDB_REWRITES, crashing.agent, 30, "task")
        host.charge(metrics.STATEDB_REWRITES, steady.agent, 1, "alloc")
    findings = verdict_of(window).findings
    assert findings.keys() == {"statedb-syncs", "restart-loop"}
    assert owners(findings["statedb-syncs"].culprits) == [AGENT, crashing.agent]
    assert owners(findings["restart-loop"].culprits) == [crashing.task]


def test_ended_allocations_are_behind_the_snapshots_syncs():
    host = Host("0.12.12")
    ended = {host.allocate("batch", running=False).agent for _ in range(200)}
    live = host.allocate("web").agent
    with host.window() as window:
        host.sync(201)
        for owner in (*ended, live):
            host.charge(metrics.STATEDB_REWRITES, owner, 1, "alloc")
    finding = only(window, "statedb-syncs")
    assert set(owners(finding.culprits)) == {AGENT, *ended}
    assert "a commit of its own" in advice_text(finding)


@pytest.mark.parametrize(("kept", "expected"), [(50, {}), (300, {"statedb-syncs": "info"})])
def test_a_batched_snapshot_is_worth_a_mention_with_many_ended_allocations(host, kept, expected):
    ended = [host.allocate("batch", running=False).agent for _ in range(kept)]
    host.ledger.replace(metrics.ALLOCATIONS, {("terminal",): kept})
    with host.window() as window:
        host.sync(1)
        for owner in ended:
            host.charge(metrics.STATEDB_REWRITES, owner, 1, "alloc")
    assert {kind: finding.severity for kind, finding in verdict_of(window).findings.items()} == expected


def test_few_syncs_on_a_slow_disk(host):
    with host.window() as window:
        host.sync(10, seconds_each=1)
    assert "client.state_dir" in advice_text(only(window, "statedb-syncs"))


def test_use_against_reservation(host):
    greedy, idle, fitting = (
        host.allocate("greedy"),
        host.allocate("idle", mhz=2000),
        host.allocate("fit", mhz=2000),
    )
    for _ in range(50):
        host.allocate("default-sized")
    with host.window() as window:
        host.use_cpu(greedy.task, 65)
        host.use_cpu(fitting.task, 40)
        host.use_cpu(idle.executor, 10)
    findings = verdict_of(window).findings
    assert {
        kind: [(each.alloc_id, each.evidence) for each in found.culprits] for kind, found in findings.items()
    } == {
        "cpu-over-reservation": [(greedy.id, "2,500 of 100 MHz")],
        "cpu-under-reservation": [(idle.id, "0 of 2,000 MHz")],
    }


def test_small_gaps_add_up(host):
    over = [host.allocate("over", mhz=20) for _ in range(20)]
    for _ in range(5):
        host.allocate("under", mhz=300)
    with host.window() as window:
        for allocation in over:
            host.use_cpu(allocation.task, 65 * 40 / CORE_MHZ)
    findings = verdict_of(window).findings
    assert [len(finding.culprits) for finding in findings.values()] == [20, 5]


def test_a_first_evaluation_for_an_ended_allocation(host):
    ended = host.allocate("backup", running=False)
    with host.window() as window:
        host.ledger.count(metrics.NODE_UPDATE_EVALS, 1, "default", "backup", "terminal")
    finding = only(window, "terminal-evals")
    assert [(culprit.nomad_job, culprit.alloc_id) for culprit in finding.culprits] == [("backup", ended.id)]
    assert "1.11.3" in advice_text(finding)


def test_orphans(host):
    task = host.allocate("daemon", running=False).task
    host.gauges[metrics.ORPHANS][task] = 2
    with host.window() as window:
        pass
    assert owners(only(window, "orphans").culprits) == [task]


def test_a_kill_outlives_its_series_in_a_long_window(host):
    task = host.allocate("brief", running=False).task
    window = Window(host.sample())
    host.charge(metrics.OOM_KILLS, task, 1)
    for host.clock in (15, 600):
        window.extend(host.sample())
    assert not window.now(metrics.OOM_KILLS).total()
    assert [culprit.nomad_job for culprit in only(window, "oom").culprits] == ["brief"]


def test_earlier_events_and_dropped_counts_are_notes(host):
    host.charge(metrics.OOM_KILLS, host.allocate("leaky").task, 2)
    with host.window() as window:
        host.ledger.drop("series")
    verdict = verdict_of(window)
    assert not verdict.findings
    assert verdict.notes == [
        "The agent dropped counts (series), so culprits may be missing.",
        "Before this watch, the agent counted 2 OOM kills (leaky).",
    ]


def test_helpers_that_outweigh_their_tasks(host):
    allocations = [host.allocate("tiny") for _ in range(200)]
    with host.window() as window:
        for allocation in allocations:
            host.use_cpu(allocation.executor, 0.3)
    finding = only(window, "nomad-overhead")
    assert finding.evidence[0].startswith("executor (200): 92.3% of a core")
    assert len(finding.culprits) == 200


@pytest.mark.parametrize("state", ["down", "switched off"])
@pytest.mark.parametrize(
    ("probe", "kinds"),
    [
        ("consul", {"consul-polling", "consul-connection-cap"}),
        ("procscan", {"proc-scans"}),
        ("fsync", {"statedb-syncs"}),
        ("evals", {"terminal-evals"}),
        ("usage", {"cpu-over-reservation", "cpu-under-reservation", "orphans", "oom", "nomad-overhead"}),
    ],
)
def test_a_missing_signal_is_unknown_and_never_healthy(host, probe, kinds, state):
    host.allocate("busy", mhz=2000 if probe == "usage" else 100)
    host.probes[probe] = 0
    if state == "switched off":
        del host.probes[probe]
    with host.window() as window:
        if state == "down":
            host.probes[probe] = 1
    verdict = verdict_of(window)
    assert verdict.unknown == dict.fromkeys(kinds, f"the {probe} probe is {state}")
    assert not verdict.findings and not kinds & set(verdict.healthy)


def test_without_the_speed_of_a_core_reservations_are_unknown(host):
    host.allocate("idle", mhz=2000)
    host.ledger.replace(metrics.CORE_HERTZ, {})
    with host.window() as window:
        pass
    assert verdict_of(window).unknown.keys() == {"cpu-over-reservation", "cpu-under-reservation"}


def test_the_worst_comes_first_and_the_text_fits(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    host = BusyHost(30)
    with host.window(2) as window:
        host.charge(metrics.OOM_KILLS, host.allocate("j" * 200, "t" * 200).task, 1)
    verdict = verdict_of(window)
    severities = [finding.severity for finding in verdict.findings.values()]
    assert (next(iter(verdict.findings)), severities[-1]) == ("oom", "info")
    assert max(map(len, as_lines(window, verdict, every_culprit=False))) <= 80


def test_the_runbook_has_a_section_for_each_kind(host):
    with host.window() as window:
        pass
    headings = re.findall(
        r"^## (.+)", (Path(__file__).parents[2] / "docs/runbook.md").read_text(), re.MULTILINE
    )
    assert set(verdict_of(window).healthy) <= set(headings)
