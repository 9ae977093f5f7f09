"""`top` and `diagnose` on a real Prometheus, whose targets have labels that clash with ours."""

import json
import shlex

import pytest

from allocscope.model import metrics
from tests.lab import scraped_fleet
from tests.lab.agent import ALLOCSCOPE
from tests.lab.prometheus import Prometheus
from tests.lab.scraped_fleet import END, Target
from tests.lab.synthetic import AGENT, CORE_MHZ, Host
from tests.lab.terminal import Terminal

CLASHING = {"role": "nomad-client", "namespace": "monitoring", "process": "exporter", "version": "7"}
ODD_JOB = 'a "b"\\ [red]\x1b'
POLLING = ("consul-polling", "callers", "warning", "task", "shop", "checkout", "group", "")
BACKUP = ("disk-io", "writes", "critical", "host", "", "", "", "backup")


def node(number, findings=(), *, judges=True, down=None, clock=CORE_MHZ):
    """`checkout` uses `number` tenths of a core, and the odd job a hundredth."""
    host = Host()
    host.ledger.replace(metrics.NODE_INFO, {(f"{number:04d}cafe-0", f"node-{number}", "1.11.3"): 1})
    host.ledger.replace(metrics.CORE_HERTZ, {(): clock * 10**6} if clock else {})
    host.ledger.replace(metrics.ALLOCATIONS, {("live",): 2, ("terminal",): 9})
    host.ledger.replace(metrics.KERNEL_INFO, {("6.1",): 1} if judges else {})
    host.ledger.replace(metrics.FINDING, dict.fromkeys(findings, 1))
    checkout = host.allocate("checkout", namespace="shop", mhz=500)
    host.use_cpu(checkout.task, number / 10)
    host.use_cpu(checkout.executor, 0.02)
    host.use_cpu(host.allocate(ODD_JOB).task, 0.01)
    host.use_cpu(AGENT, 0.05)
    if down:
        host.probes[down] = 0
        host.ledger.replace(metrics.FINDING_UNKNOWN, {("consul-polling",): 1})
    else:
        host.ask_consul(checkout.task, "/v1/agent/services", 3)
    return host


@pytest.fixture(scope="module")
def prometheus(module_lab):
    def labels(number, **more):
        return {"job": "agents", "instance": f"10.0.0.{number}:14646", "env": "main", **more}

    targets = [
        Target(node(1, [POLLING]), labels(1)),
        Target(node(2, [POLLING, BACKUP], clock=2 * CORE_MHZ), labels(2, **CLASHING)),
        Target(node(3, [POLLING]), labels(3, **CLASHING), level="alloc"),
        Target(node(4, down="consul"), labels(4)),
        Target(node(5, judges=False), labels(5)),
        Target(node(6, [BACKUP]), labels(6), silent_for=600),
        Target(node(7), labels(7), silent_for=900, has_left=True),
        # The first node, before its address changed.
        Target(node(1), labels(99), silent_for=1200, has_left=True),
        *(Target(node(8, clock=None), labels(8, env="twice", replica=replica)) for replica in "ab"),
    ]
    return Prometheus(module_lab, backfill=scraped_fleet.write(module_lab.directory / "fleet.txt", targets))


@pytest.fixture
def run(prometheus):
    def run(command, *flags, label="env=main"):
        argv = [ALLOCSCOPE, command, "--prometheus", prometheus.url, "--at", END, "--prometheus-label", label]
        done = prometheus.lab.run([*argv, *flags], check=False)
        return done.returncode, json.loads(done.stdout) if "--json" in flags else done.stdout + done.stderr

    return run


def test_each_finding_is_shown_once_and_silent_nodes_are_listed(run):
    status, document = run("diagnose", "--json")
    backup, polling = document["findings"]
    assert (status, polling["nodes"], backup["nodes"]) == (1, ["node-1", "node-2", "node-3"], ["node-2"])
    assert [list(each.values()) for each in polling["culprits"]] == [[*POLLING[3:], 3]]
    assert [list(each.values()) for each in backup["culprits"]] == [[*BACKUP[3:], 1]]
    assert {each["node_name"]: each["reason"] for each in document["silent"]} == {
        "node-6": "its scrapes fail",
        "node-7": "no longer scraped",
    }
    assert document["unknown"] == [
        {"kind": "", "nodes": ["node-5"]},
        {"kind": "consul-polling", "nodes": ["node-4"]},
    ]
    assert run("diagnose", "--json", "--since", END - 1800)[1]["findings"][0]["nodes"] == ["node-2", "node-6"]
    status, text = run("diagnose", "--node", "node-4")
    assert (status, text.splitlines()[0]) == (0, "No harm was found, but 1 node could not judge everything.")


def test_by_node(run):
    rows = {row["node_name"]: row for row in run("top", "--json")[1]["rows"]}
    assert [rows[f"node-{number}"]["cpu_cores"] for number in range(1, 8)] == pytest.approx(
        [0.18, 0.28, 0.38, 0.48, 0.58, None, None]
    )
    assert [rows[f"node-{number}"]["consul_requests_per_second"] for number in (2, 4)] == pytest.approx(
        [3, None]
    )
    assert rows["node-2"]["cpu_reservation_ratio"] == pytest.approx(0.21 * 2 * CORE_MHZ / 600)
    assert (rows["node-2"]["allocations"], rows["node-2"]["memory_used_bytes"]) == (2, (80 + 2 * 51) << 20)


def test_by_job(run):
    document = run("top", "--json", "--by", "job")[1]
    checkout, odd = document["rows"]
    assert (checkout["namespace"], checkout["nodes"], odd["nomad_job"]) == ("shop", 5, ODD_JOB)
    assert checkout["cpu_cores"] == pytest.approx(1.6)
    assert checkout["cpu_reservation_ratio"] == pytest.approx(1.7 * CORE_MHZ / 2500)
    assert document["unknown"] == ["figures of the consul probe on 1 node"]
    assert [" 555M " in run("top", "--by", "job", "--sort", each)[1] for each in ("rss", "cpu")] == [
        True,
        False,
    ]
    (checkout, _) = run("top", "--json", "--by", "job", label="replica=a")[1]["rows"]
    assert (checkout["cpu_cores"], checkout["cpu_hertz"]) == (pytest.approx(0.82), None)


def test_down_to_one_node_as_far_as_it_is_scraped(run):
    assert [row["cpu_cores"] for row in run("top", "--json", "--node", "0002")[1]["rows"]] == pytest.approx(
        [0.22, 0.01]
    )
    assert "level=alloc" in run("top", "--node", "node-2", "--by", "owner")[1]
    first = run("top", "--json", "--node", "10.0.0.3")[1]["rows"][0]
    assert (first["role"], first["namespace"], first["process"], first["pid"]) == ("task", "shop", "", 1002)
    assert first["cpu_cores"] == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("label", "flags", "message"),
    [
        ("env=twice", [], "--prometheus-label replica=a"),
        ("env=none", [], "has no series from allocscope"),
        ("env=main", ["--node", "node"], "matches no node"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused(run, label, flags, message):
    status, text = run("top", *flags, label=label)
    assert (status, message in text) == (2, True)


def test_the_screen_leads_from_a_job_to_its_nodes_and_into_one(prometheus, tmp_path):
    argv = [ALLOCSCOPE, "top", "--prometheus", prometheus.url, "--at", END, "--prometheus-label", "env=main"]
    terminal = Terminal(tmp_path / "tmux", shlex.join(prometheus.lab.command(argv)))
    try:
        assert "Silent: node-6, node-7" in terminal.expect("1-7 of 7")
        terminal.expect(r'a "b"\ [red]\x1b', after=["Tab"])
        terminal.expect("among 5 nodes", after=["Down", "Enter"])
        terminal.expect("1-5 of 5")
        terminal.expect("1002 task", after=["/", "node-3", "Enter", "Enter"])
        terminal.expect("1-5 of 5", after=["Escape"])
        terminal.expect("exit status 0", after=["q"])
    finally:
        terminal.tmux("kill-server")
