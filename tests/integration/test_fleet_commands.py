"""`top` and `diagnose` on a real Prometheus, whose targets have labels that clash with ours."""

import json
import shlex
import subprocess

import pytest

from allocscope.commands.fleet import loads
from allocscope.commands.top_rows import SHOWN_METRICS
from allocscope.model import metrics
from tests.lab import scraped_fleet
from tests.lab.agent import ALLOCSCOPE, Scrape
from tests.lab.prometheus import Prometheus
from tests.lab.scraped_fleet import END, Target
from tests.lab.synthetic import AGENT, CORE_MHZ, Host
from tests.lab.terminal import Terminal
from tests.unit.report.support import Reply, Server

CLASHING = {"role": "nomad-client", "namespace": "monitoring", "process": "exporter", "version": "7"}
ODD_JOB = 'a "b"\\ [red]\x1b'
POLLING = ("consul-polling", "callers", "warning", "task", "shop", "checkout", "group", "")
BACKUP = ("disk-io", "writes", "critical", "host", "", "", "", "backup")
OWNED = [metric for metric in metrics.DECLARED_IF_EMPTY if metric.owner_labels]


def node(number, findings=(), *, down=None, clock=CORE_MHZ, own_job=None):
    """`checkout` uses `number` tenths of a core, and the odd job a hundredth."""
    host = Host()
    host.ledger.replace(metrics.NODE_INFO, {(f"{number:04d}cafe-0", f"node-{number}", "1.11.3"): 1})
    host.ledger.replace(metrics.CORE_HERTZ, {(): clock * 10**6} if clock else {})
    host.ledger.replace(metrics.ALLOCATIONS, {("live",): 2, ("terminal",): 9})
    host.ledger.replace(metrics.FINDING, dict.fromkeys(findings, 1))
    checkout = host.allocate("checkout", namespace="shop", mhz=500)
    host.use_cpu(checkout.task, number / 10)
    host.use_cpu(checkout.executor, 0.02)
    host.use_cpu(host.allocate(ODD_JOB).task, 0.01)
    host.use_cpu(AGENT, 0.05)
    if own_job:
        host.use_cpu(host.allocate(own_job).task, 0.01)
    if down:
        host.probes[down] = 0
        host.ledger.withheld = {each for each in metrics.TABLE if each.probe == down}
        host.ledger.replace(metrics.FINDING_UNKNOWN, {("consul-polling",): 1})
    else:
        host.ask_consul(checkout.task, "/v1/agent/services", 3)
    return host


def loaded(number):
    """Every figure is above zero."""
    host = node(1)
    host.ledger.replace(metrics.NODE_INFO, {(f"{number}", "loaded", "1.11.3"): 1})
    task = host.allocate("loaded").task
    for metric in OWNED:
        if metric.kind == "counter":
            host.charge(metric, task, metric.scale, *metric.labels)
        elif metric != metrics.TASK_UNMEASURED:
            host.gauges[metric].setdefault(task, 40 << 20)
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
        Target(node(5), labels(5), drops="allocscope_(finding.*|empty_info)"),
        Target(node(6, [BACKUP]), labels(6), silent_for=600),
        Target(node(7), labels(7), silent_for=900, has_left=True),
        # The first node, before its address changed.
        Target(node(1), labels(99), silent_for=1200, has_left=True),
        *(Target(node(8, clock=None), labels(8, env="twice", replica=replica)) for replica in "ab"),
        Target(node(11, own_job="whole"), labels(11, env="partly")),
        Target(node(12, own_job="blind", down="consul"), labels(12, env="partly", metric="clashing")),
        Target(node(13, own_job="cut"), labels(13, env="partly"), drops="allocscope_job_cpu_seconds_total"),
        Target(node(14), labels(14, env="partly"), level="node"),
        Target(node(15, [POLLING]), labels(15, env="mute"), drops="allocscope_finding"),
        Target(node(16, down="consul"), labels(16, env="mute"), drops="allocscope_finding_unknown"),
        *(
            Target(
                loaded(number),
                labels(number, env=metric.name),
                "alloc",
                drops=f"allocscope_(job_|node_)?{metric.name}",
            )
            for number, metric in enumerate(OWNED, 100)
        ),
        Target(node(17, down="consul"), labels(17, env="mended"), silent_for=600, has_left=True),
        Target(node(17), labels(17, env="mended")),
        Target(loaded(200), labels(200, env="all"), "alloc"),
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
    assert document["unknown"][0] == "figures of the consul probe on 1 node"
    assert [" 555M " in run("top", "--by", "job", "--sort", each)[1] for each in ("rss", "cpu")] == [
        True,
        False,
    ]
    (checkout, _) = run("top", "--json", "--by", "job", label="replica=a")[1]["rows"]
    assert (checkout["cpu_cores"], checkout["cpu_hertz"]) == (pytest.approx(0.82), None)


def test_a_job_has_a_figure_only_if_every_node_that_runs_it_has(run):
    document = run("top", "--json", "--by", "job", label="env=partly")[1]
    figures = {
        row["nomad_job"]: (row["cpu_cores"], row["consul_requests_per_second"], row["fsyncs_per_second"])
        for row in document["rows"]
    }
    little = pytest.approx(0.01)
    assert figures == {
        "whole": (little, 0, 0),
        "blind": (little, None, 0),
        "cut": (None, 0, 0),
        "checkout": (None, None, 0),
        ODD_JOB: (None, None, 0),
    }
    assert document["unknown"] == [
        "figures of the consul probe on 1 node",
        "the jobs of 1 node, which may be scraped with level=node",
        "Prometheus lacks cpu_seconds_total of 1 node (dropped, or an older agent)",
    ]


@pytest.mark.parametrize("flags", [(), ("--by", "job"), ("--node", "loaded")], ids=["node", "job", "owner"])
@pytest.mark.parametrize(
    "dropped", [OWNED[::10], pytest.param(OWNED, marks=pytest.mark.slow)], ids=["some", "each"]
)
def test_whichever_metric_prometheus_drops_a_figure_stays_right_or_is_unknown(prometheus, flags, dropped):
    def shown(env):
        argv = ["top", "--json", "--prometheus", prometheus.url, "--at", str(END), *flags]
        document = json.loads(
            prometheus.lab.run([ALLOCSCOPE, *argv, "--prometheus-label", f"env={env}"]).stdout
        )
        (row,) = (
            each
            for each in document["rows"]
            if "loaded" in (each.get("node_name"), each.get("nomad_job"))
            and each.get("role", "task") == "task"
        )
        return document["unknown"], {name: row[name] for name in row if name != "instance"}

    unknown, whole = shown("all")
    assert unknown == []
    for metric in dropped:
        unknown, row = shown(metric.name)
        wrong = {name for name in row if row[name] not in (whole[name], None)}
        # Without its cgroup's figure, a task's memory is that of its processes.
        assert wrong <= ({"memory_used_bytes"} if metric == metrics.MEMORY_UNRECLAIMABLE else set()), (
            metric.name
        )
        assert row == whole or unknown, metric.name


def test_a_fleet_whose_verdicts_are_dropped_is_not_called_healthy(run):
    document = run("diagnose", "--json", label="env=mute")[1]
    assert document["unknown"] == [{"kind": "", "nodes": ["node-15", "node-16"]}]
    assert document["headline"] == "Nothing is known."
    assert run("diagnose", "--json", label="env=all")[1]["headline"] == "No harm was found."


def test_over_a_span_a_node_that_could_not_judge_for_a_part_of_it_is_listed(run):
    now, span = (
        run("diagnose", "--json", *flags, label="env=mended")[1] for flags in ([], ["--since", END - 1800])
    )
    assert (now["unknown"], span["unknown"]) == ([], [{"kind": "consul-polling", "nodes": ["node-17"]}])


@pytest.mark.parametrize("command", [["diagnose"], ["top"], ["top", "--by", "job"]], ids=" ".join)
def test_seven_nodes_take_as_many_queries_as_one(prometheus, run, command):
    def asked():
        served = Scrape(prometheus.lab.http(f"{prometheus.url}/metrics").decode())
        return served.sum("prometheus_http_requests_total", handler="/api/v1/query")

    counts = [asked()]
    for label in ("env=main", "env=all"):
        run(*command, label=label)
        counts.append(asked())
    assert 0 < counts[1] - counts[0] == counts[2] - counts[1] < 40


@pytest.mark.parametrize("command", ["top", "diagnose"])
def test_they_connect_as_the_report_does_and_take_no_partial_answer(tmp_path, command):
    (tmp_path / "token").write_text("sesame\n")
    flags = "--prometheus-token-file", tmp_path / "token", "--prometheus-header", "X-Scope-OrgID: ops"
    with Server(lambda _: Reply(body={"data": {"result": []}})) as server:
        done = subprocess.run([ALLOCSCOPE, command, "--prometheus", server.url, *flags], capture_output=True)
    assert b"has no series from allocscope" in done.stderr
    assert {
        (each.headers["Authorization"], each.headers["X-Scope-OrgID"], each.form["partial_response"])
        for each in server.requests
    } == {("Bearer sesame", "ops", "false")}


def test_the_agent_declares_every_metric_that_a_table_shows():
    assert {*SHOWN_METRICS, *loads.QUERIED} <= {*metrics.DECLARED_IF_EMPTY}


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
