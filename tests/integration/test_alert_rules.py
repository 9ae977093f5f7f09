"""The committed rules under `promtool test rules`. Series have a sample a minute, in promtool's notation."""

import json
import subprocess

import pytest

from allocscope.findings.kinds import KINDS
from tests.lab import grafana, programs

RULES = grafana.DIRECTORY / "prometheus"
MINUTES = 500
LONG_AGO = -86400
WEB = {"namespace": "default", "nomad_job": "web", "task_group": "app"}
ODD_NAME = {**WEB, "nomad_job": 'a&b "c" #1'}
MHZ = 10**6


def braces(labels):
    return "{" + ",".join(f"{name}={json.dumps(value)}" for name, value in labels.items()) + "}"


def target(instance="a:14646"):
    return {"job": "allocscope", "instance": instance, "datacenter": "dc1"}


def series(name, values, instance="a:14646", **labels):
    name = name if name in ("up", "process_start_time_seconds") else f"allocscope_{name}"
    return {"series": name + braces(target(instance) | labels), "values": values}


def steady(value):
    return f"{value:f}+0x{MINUTES}"


def rising(per_second):
    return f"0+{60 * per_second:f}x{MINUTES}"


def scraped(pattern="1+0x500", started=None, instance="a:14646"):
    """What every scrape of a target brings. `pattern` has a 1 for each one that worked."""
    started = started or " ".join(
        part.replace("1", str(LONG_AGO), part[0] == "1") for part in pattern.split()
    )
    return [
        series("build_info", pattern, instance, version="1"),
        series("process_start_time_seconds", started, instance),
    ]


def run_promtool(tmp_path, rule_file, test, every="1m"):
    path = tmp_path / "test.json"
    tests = [{"interval": "1m", **test}]
    path.write_text(
        json.dumps({"rule_files": [str(rule_file)], "evaluation_interval": every, "tests": tests})
    )
    result = subprocess.run([programs.promtool(), "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def checks_of(firing, instance=".*"):
    """`firing` lists, for some minutes, the labels of all the alerts that then fire."""
    alerts = f'ALERTS{{alertstate="firing", instance=~"{instance}"}}'
    return [
        {
            "expr": f"sum without (alertstate, severity, alertname) ({alerts})",
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": braces(labels), "value": 1} for labels in expected],
        }
        for minute, expected in firing.items()
    ]


def expect(tmp_path, inputs, firing):
    test = {"input_series": inputs, "promql_expr_test": checks_of(firing)}
    run_promtool(tmp_path, RULES / "alerts.yaml", test)


def expect_each(tmp_path, cases, every="1m"):
    """Runs many cases of (inputs, firing) at once, each on a node that is named after it."""
    test = {"input_series": [], "promql_expr_test": []}
    for name, (inputs, firing) in cases.items():
        test["input_series"] += json.loads(json.dumps(inputs).replace("a:14646", name))
        renamed = {
            minute: [each | {"instance": name} for each in alerts] for minute, alerts in firing.items()
        }
        test["promql_expr_test"] += checks_of(renamed, name)
    run_promtool(tmp_path, RULES / "alerts.yaml", test, every)


def alert(kind, instance="a:14646", **labels):
    return {**target(instance), "kind": kind, **labels}


def cpu(used, reserved, **labels):
    return [
        series("node_core_hertz", steady(2000 * MHZ), **labels),
        series("job_cpu_seconds_total", rising(used / (2000 * MHZ)), role="task", **WEB, **labels),
        series("job_task_cpu_reserved_hertz", steady(reserved), role="task", **WEB, **labels),
    ]


LIST, KEY = {"route": "/v1/agent/services"}, {"route": "/v1/kv/:key"}
GET = {"method": "GET", "code": "200"}
REQUESTS, RESPONSES = "node_consul_requests_total", "node_consul_response_bytes_total"
FIRST = "_x30 1+0x99"
MINUTES_OF = {"10m": 10, "15m": 15, "30m": 30, "1h": 60, "6h": 360}


def finding(kind, cause, values, **labels):
    return series("finding", values, **{"kind": kind, "cause": cause, "severity": "warning", **labels})


@pytest.mark.parametrize("long_waits", [False, True])
def test_every_cause_of_every_kind_fires_on_time(tmp_path, long_waits):
    cases = {}
    for kind in KINDS.values():
        for cause in kind.causes:
            wait = 0 if cause in kind.events else MINUTES_OF[kind.alert_after]
            if (wait > 15) == long_waits:
                inputs = [*scraped(), finding(kind.name, cause, "_x10 1+0x400", role="task", **WEB)]
                firing = {9 + wait: [], 10 + wait: [alert(kind.name, cause=cause, role="task", **WEB)]}
                cases[f"{kind.name} {cause}"] = inputs, firing
    expect_each(tmp_path, cases, every="10m" if long_waits else "1m")


def test_a_single_event_fires_and_a_brief_load_does_not(tmp_path):
    killed, scans = [alert("oom", cause="limit")], [alert("proc-scans", cause="all")]
    never = {minute: [] for minute in range(8, 30)}
    cases = {
        "one scrape of a kill": ([finding("oom", "limit", "_x10 1 stale")], {9: [], 10: killed, 17: []}),
        "a load for three minutes": ([finding("proc-scans", "all", "_x10 1 1 1 stale")], never),
        "a load every third minute": ([finding("proc-scans", "all", "1 stale _ " * 9)], {9: [], 10: scans}),
    }
    expect_each(tmp_path, {name: (scraped() + inputs, firing) for name, (inputs, firing) in cases.items()})


QUIET = {
    "a kind that is unknown": [series("finding_unknown", "1+0x99", kind="oom")],
    "a skipped probe": [series("dropped_total", "0+1x99", table="hook_runs")],
    "nothing dropped": [series("dropped_total", "_x9 0+0x99", table="series")],
    "working probes": [series("probe_up", "1+0x99", probe="fsync", hook="fentry")],
    "one failed scrape": [series("up", "1+0x9 0 1+0x99")],
    "another exporter down": [{"series": 'up{job="node",instance="a:9100"}', "values": "0+0x99"}],
}


def test_normal_life_stays_quiet(tmp_path):
    never = {minute: [] for minute in range(8, 30)}
    expect_each(tmp_path, {name: (scraped() + inputs, never) for name, inputs in QUIET.items()})


DROPPED = [alert("counts-dropped", table="series")]
NEVER = {minute: [] for minute in range(20, 60)}
AT_30 = {29: [], 30: DROPPED, 38: DROPPED, 42: []}
EVENTS = {
    "the first drop": (scraped(), "_x30 1+0x99", AT_30),
    "a later drop": (scraped(), "1+0x29 2+0x99", AT_30),
    "an old drop": (scraped(), "1+0x99", NEVER),
    "an old drop that expires": (scraped(), "1+0x29 stale", NEVER),
    "a drop after the series had expired": (scraped(), "1+0x9 stale _x19 1+0x99", AT_30),
    "an old drop on a new target": (scraped("_x30 1+0x99"), "_x30 3+0x99", NEVER),
    "an old drop that expires on a new target": (scraped("_x30 1+0x99"), "_x30 3 3 stale", NEVER),
    "a first drop soon after the target is added": (scraped("_x28 1+0x99"), "_x30 1+0x99", AT_30),
    "a later drop soon after the target is added": (scraped("_x28 1+0x99"), "_x28 3 3 4+0x99", AT_30),
    "an old drop after Prometheus restarts": (scraped("1+0x21 _x2 1+0x99"), "1+0x21 _x2 1+0x99", NEVER),
    "an old drop after Prometheus was long down": (
        scraped("1+0x9 _x20 1+0x99"),
        "1+0x9 _x20 1+0x99",
        {minute: [] for minute in range(30, 60)},
    ),
    "a drop while Prometheus restarts": (scraped("1+0x26 _x3 1+0x99"), "_x30 1+0x99", AT_30),
    "an old drop after failed scrapes": (scraped("1+0x21 stale _ 1+0x99"), "1+0x21 stale _ 1+0x99", NEVER),
    "a drop during failed scrapes": (
        scraped("1+0x27 stale _ 1+0x99"),
        "_x30 1+0x99",
        {30: DROPPED, 36: DROPPED},
    ),
    "a drop before a new host's first scrape": (
        scraped("_x30 1+0x99", started="_x30 1790+0x99"),
        "_x30 1+0x99",
        {30: DROPPED, 38: DROPPED, 42: []},
    ),
    "the same count after allocscope restarts": (
        scraped(started=f"{LONG_AGO}+0x29 1790+0x99"),
        "1+0x99",
        AT_30,
    ),
    "a lower count after allocscope restarts": (
        scraped(started=f"{LONG_AGO}+0x29 1790+0x99"),
        "5+0x29 1+0x99",
        AT_30,
    ),
    "no drop after allocscope restarts": (
        scraped(started=f"{LONG_AGO}+0x29 1790+0x99"),
        "5+0x29 stale",
        NEVER,
    ),
}


def test_only_new_drops_fire(tmp_path):
    cases = {
        name: ([*scrapes, series("dropped_total", values, table="series")], firing)
        for name, (scrapes, values, firing) in EVENTS.items()
    }
    expect_each(tmp_path, cases)


OTHERS = [
    (
        alert("probe-down", probe="consul"),
        [series("probe_up", "1+0x29 0+0x99", probe="consul", hook="x")],
        40,
    ),
    (alert("allocscope-down", cause="unreachable"), [series("up", "1+0x29 0+0x99")], 35),
    (
        alert("allocscope-down", cause="unreachable") | {"job": "nomad-clients"},
        [
            series("up", "1+0x29 0+0x99", job="nomad-clients"),
            series("build_info", "1+0x29", job="nomad-clients"),
        ],
        35,
    ),
]


def test_events_and_states_fire_on_time(tmp_path):
    cases = {
        f"case {number}, {labels['kind']}": (scraped() + inputs, {minute - 1: [], minute: [labels]})
        for number, (labels, inputs, minute) in enumerate(OTHERS)
    }
    expect_each(tmp_path, cases)


def test_losing_every_target_fires(tmp_path):
    expect(tmp_path, scraped("1+0x9 stale"), {19: [], 20: [{"kind": "allocscope-down", "cause": "absent"}]})


NODE_PAGE = "/d/allocscope-node?var-node=a%3A14646"
JOB_PAGE = "/d/allocscope-job?var-namespace=default&var-nomad_job=a%26b+%22c%22+%231"
CULPRITS = {
    "a job": ({"role": "task", **ODD_NAME}, 'job default/a&b "c" #1', JOB_PAGE),
    "a process": ({"role": "host", "process": "mysqld"}, "process mysqld", NODE_PAGE),
    "a role": ({"role": "agent"}, "role agent", NODE_PAGE),
    "nobody": ({}, "no single culprit", NODE_PAGE),
}
CLASHES = ["role", "task", "namespace", "process", "kind", "cause", "severity"]


@pytest.mark.parametrize("clashes", [[], CLASHES[:4], CLASHES], ids=["alone", "owner's labels", "all labels"])
def test_messages_name_the_culprit_whatever_labels_the_target_has(tmp_path, clashes):
    inputs, expected = [], []
    for number, (culprit, named, page) in enumerate(CULPRITS.values()):
        ours = {"kind": "oom", "cause": "limit", "severity": "critical"}
        # As Prometheus stores it: the target's label wins, and ours is renamed unless it is empty.
        labels = {
            f"exported_{name}" if name in clashes else name: text for name, text in (ours | culprit).items()
        }
        labels |= dict.fromkeys(clashes, "theirs") | {"rack": str(number)}
        inputs.append(series("finding", FIRST, **labels))
        annotations = {
            "summary": f"A process was killed for lack of memory on a:14646: {named}.",
            "description": (
                "Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy."
            ),
            "runbook_url": "docs/runbook.md#oom",
            "dashboard": page,
        }
        expected.append({"exp_labels": target() | labels | ours, "exp_annotations": annotations})
    check = {"alertname": "AllocscopeOom", "eval_time": "30m", "exp_alerts": expected}
    run_promtool(tmp_path, RULES / "alerts.yaml", {"input_series": inputs, "alert_rule_test": [check]})


def test_recording_rules_sum_over_nodes_and_count_each_once(tmp_path):
    inputs = []
    for instance, node in (("a:14646", "a"), ("a:14647", "a"), ("b:14646", "b")):
        inputs += [
            series("node_info", steady(1), instance, node_id=node),
            *cpu(500 * MHZ, 100 * MHZ, instance=instance),
        ]
        inputs += [
            series("job_memory_anon_bytes", steady(7), instance, role=role, **WEB)
            for role in ("task", "logmon")
        ]
        inputs += [
            series("job_task_memory_reserved_bytes", steady(9), instance, role="task", **WEB),
            series("job_proc_scans_total", rising(1), instance, role="executor", **WEB),
            series("job_consul_response_bytes_total", rising(5), instance, role="task", **WEB, **KEY),
        ]
    inputs += [
        series("node_cpu_seconds_total", rising(2), role="task"),
        series("node_cpu_seconds_total", rising(0.5), role="agent"),
        *(series(REQUESTS, rising(2), role="task", **GET, **route) for route in (KEY, LIST)),
        series(RESPONSES, rising(64), role="task", **KEY),
        series("node_proc_scans_total", rising(3), role="task"),
        *(series("node_fsyncs_total", rising(8), role="agent", file=file) for file in ("state.db", "other")),
    ]
    task, agent = target() | {"role": "task"}, target() | {"role": "agent"}
    expected = {
        "instance_role:allocscope_cpu_seconds:rate5m": [(task, 2), (agent, 0.5)],
        "instance_role:allocscope_consul_requests:rate5m": [(task, 4)],
        "instance_role:allocscope_consul_response_bytes:rate5m": [(task, 64)],
        "instance_role:allocscope_proc_scans:rate5m": [(task, 3)],
        "instance_role:allocscope_statedb_syncs:rate5m": [(agent, 8)],
        "instance:allocscope_overhead_cpu_per_task_cpu:ratio_rate5m": [(target(), 0.25)],
        "task_group:allocscope_task_cpu_hertz:rate5m": [(WEB, 1000 * MHZ)],
        "task_group:allocscope_task_cpu_reserved_hertz:sum": [(WEB, 200 * MHZ)],
        "task_group:allocscope_task_memory_anon_bytes:sum": [(WEB, 14)],
        "task_group:allocscope_task_memory_reserved_bytes:sum": [(WEB, 18)],
        "task_group:allocscope_consul_response_bytes:rate5m": [(WEB, 10)],
        "task_group:allocscope_proc_scans:rate5m": [(WEB, 2)],
    }
    assert expected.keys() == {rule["record"] for rule in grafana.rules("recording")}
    checks = [
        {
            "expr": name,
            "eval_time": "10m",
            "exp_samples": [{"labels": name + braces(labels), "value": value} for labels, value in samples],
        }
        for name, samples in expected.items()
    ]
    run_promtool(tmp_path, RULES / "recording.yaml", {"input_series": inputs, "promql_expr_test": checks})
