"""The committed rules under `promtool test rules`. Series have a sample a minute, in promtool's notation."""

import json
import subprocess
from typing import NamedTuple

import pytest

from allocscope.findings import thresholds as limits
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


class Load(NamedTuple):
    """`inputs(x)` is a load of x times what it takes to fire."""

    labels: dict
    inputs: object
    minute: int = 20


def counter(name, limit, **labels):
    return lambda x: [series(name, rising(x * limit), **labels)]


def split_between_roles(name, limit, **labels):
    return lambda x: [series(name, rising(x * limit / 2), role=role, **labels) for role in ("task", "host")]


def cpu(used, reserved, **labels):
    return [
        series("node_core_hertz", steady(2000 * MHZ), **labels),
        series("job_cpu_seconds_total", rising(used / (2000 * MHZ)), role="task", **WEB, **labels),
        series("job_task_cpu_reserved_hertz", steady(reserved), role="task", **WEB, **labels),
    ]


def agent_memory(values):
    return [series("node_memory_anon_bytes", values, role="agent")]


LIST, KEY = {"route": limits.CONSUL_LIST_ROUTES[0]}, {"route": "/v1/kv/:key"}
GET = {"method": "GET", "code": "200"}
REQUESTS, RESPONSES = "node_consul_requests_total", "node_consul_response_bytes_total"
OPEN_CONNECTIONS = limits.CONSUL_CONNECTION_CAP * limits.CONSUL_CONNECTION_CAP_SHARE
LOADS = [
    Load(
        alert("consul-polling", cause="reads"),
        split_between_roles(REQUESTS, limits.CONSUL_READS_PER_SECOND, **GET, **KEY),
    ),
    Load(
        alert("consul-polling", cause="bytes"),
        split_between_roles(RESPONSES, limits.CONSUL_RESPONSE_BYTES_PER_SECOND, route="opaque"),
    ),
    Load(
        alert("consul-polling", cause="list-reads"),
        counter(REQUESTS, limits.CONSUL_LIST_REQUESTS_PER_SECOND, role="executor", **GET, **LIST),
    ),
    Load(
        alert("consul-polling", cause="list-bytes"),
        counter(RESPONSES, limits.CONSUL_LIST_BYTES_PER_SECOND, role="task", **LIST),
    ),
    Load(
        alert("consul-connection-cap", cause="open"),
        lambda x: [series("node_consul_connections", steady(x * OPEN_CONNECTIONS), role="agent")],
    ),
    Load(
        alert("proc-scans", cause="executors"),
        counter("node_proc_scans_total", limits.EXECUTOR_SCANS_PER_SECOND, role="executor"),
    ),
    Load(
        alert("proc-scans", cause="all"),
        split_between_roles("node_proc_scans_total", limits.PROC_SCANS_PER_SECOND),
    ),
    Load(
        alert("statedb-syncs", cause="rate"),
        counter("node_fsyncs_total", limits.STATEDB_SYNCS_PER_SECOND, role="agent", file="state.db"),
    ),
    Load(
        alert("statedb-syncs", cause="time"),
        counter("node_fsync_seconds_total", limits.STATEDB_SYNC_TIME_SHARE, role="agent", file="state.db"),
    ),
    Load(
        alert("cpu-over-reservation", role="task", **WEB),
        lambda x: cpu(x * limits.CPU_OVER_RATIO * 2000 * MHZ, 2000 * MHZ),
        minute=25,
    ),
    Load(
        alert("cpu-over-reservation", role="task", **WEB),
        lambda x: cpu(20 * MHZ + x * limits.CPU_OVER_EXCESS_HERTZ, 20 * MHZ),
        minute=25,
    ),
    Load(
        alert("cpu-under-reservation", role="task", **WEB),
        lambda x: cpu(limits.CPU_UNDER_RATIO * 8000 * MHZ / x, 8000 * MHZ),
        minute=365,
    ),
    Load(
        alert("cpu-under-reservation", role="task", **WEB),
        lambda x: cpu(MHZ, x * limits.CPU_UNDER_UNUSED_HERTZ),
        minute=365,
    ),
    Load(
        alert("nomad-overhead", cause="cpu"),
        counter("node_cpu_seconds_total", limits.OVERHEAD_CORES, role="agent"),
        minute=40,
    ),
    Load(
        alert("nomad-overhead", cause="cpu"),
        lambda x: [
            series("node_cpu_seconds_total", rising(x * limits.OVERHEAD_SHARE_OF_TASKS * 8), role="executor"),
            series("node_cpu_seconds_total", rising(8), role="task"),
            series("node_cpu_seconds_total", rising(8), role="host"),
        ],
        minute=40,
    ),
    Load(
        alert("nomad-overhead", cause="memory"),
        lambda x: [series("node_memory_anon_bytes", steady(x * limits.OVERHEAD_MEMORY_BYTES), role="logmon")],
        minute=40,
    ),
    Load(
        alert("agent-memory", role="agent"),
        lambda x: agent_memory(f"1e8+0x199 {1e8 + x * limits.AGENT_MEMORY_GROWTH_BYTES}+0x300"),
        minute=430,
    ),
    Load(
        alert("agent-memory", role="agent"),
        lambda x: agent_memory(f"1e9+0x199 {1e9 * x * limits.AGENT_MEMORY_GROWTH_RATIO}+0x300"),
        minute=430,
    ),
]


def test_each_load_fires_above_its_threshold_and_not_below(tmp_path):
    cases = {}
    for number, load in enumerate(LOADS):
        name = f"load {number}, {load.labels['kind']}"
        cases[f"{name}, above"] = (scraped() + load.inputs(1.05), {5: [], load.minute: [load.labels]})
        cases[f"{name}, below"] = (scraped() + load.inputs(0.95), {load.minute: []})
    expect_each(tmp_path, cases, every="5m")


QUIET = {
    "the agent's own lists": [series(REQUESTS, rising(4), role="agent", **GET, **LIST)],
    "check updates": [series(REQUESTS, rising(100), role="agent", method="PUT", code="200", **KEY)],
    "syncs of other files": [series("node_fsyncs_total", rising(99), role="agent", file="raft.db")],
    "a burst of syncs": [series("node_fsyncs_total", "0+0x9 5000+0x99", role="agent", file="state.db")],
    "a job that has ended": cpu(0, 0),
    "processes without a reservation": cpu(1000 * MHZ, 0),
    "no figure for a core": cpu(4000 * MHZ, 100 * MHZ)[1:],
    "many new allocations": [series("job_task_starts_total", "_x9 1+20x99", role="task", **WEB)],
    "evaluations of live jobs": [
        series("node_update_evals_total", "_x9 1+1x99", namespace="default", nomad_job="web", allocs=state)
        for state in ("live", "system")
    ],
    "orphans that have gone": [series("job_orphan_processes", "1+0x4 0+0x99", role="task", **WEB)],
    "a skipped probe": [series("dropped_total", "0+1x99", table="hook_runs")],
    "nothing dropped": [series("dropped_total", "_x9 0+0x99", table="series")],
    "working probes": [series("probe_up", "1+0x99", probe="fsync", hook="fentry")],
    "one failed scrape": [series("up", "1+0x9 0 1+0x99")],
    "another exporter down": [{"series": 'up{job="node",instance="a:9100"}', "values": "0+0x99"}],
}


def test_normal_life_stays_quiet(tmp_path):
    never = {minute: [] for minute in range(8, 30)}
    expect_each(tmp_path, {name: (scraped() + inputs, never) for name, inputs in QUIET.items()})


def test_memory_that_does_not_keep_growing_stays_quiet(tmp_path):
    shapes = {
        "a new agent": "5e7 6e8+0x500",
        "an agent that was stopped": "0+0x99 6e8+0x400",
        "the garbage collector's saw": " ".join(["4e8+4e7x9"] * 50),
    }
    never = {minute: [] for minute in range(360, 480, 5)}
    cases = {name: (scraped() + agent_memory(values), never) for name, values in shapes.items()}
    expect_each(tmp_path, cases, every="5m")


def kills(values, **labels):
    return [
        series("job_oom_kills_total", values, role="task", **WEB, **labels),
        series("node_oom_kills_total", values, role="task", **labels),
    ]


KILLED = [alert("oom", role="task", **WEB)]
NEVER = {minute: [] for minute in range(20, 60)}
AT_30 = {29: [], 30: KILLED, 38: KILLED, 42: []}
EVENTS = {
    "the first kill": (scraped(), "_x30 1+0x99", AT_30),
    "a later kill": (scraped(), "1+0x29 2+0x99", AT_30),
    "an old kill": (scraped(), "1+0x99", NEVER),
    "an old kill that expires": (scraped(), "1+0x29 stale", NEVER),
    "a kill after the series had expired": (scraped(), "1+0x9 stale _x19 1+0x99", AT_30),
    "an old kill on a new target": (scraped("_x30 1+0x99"), "_x30 3+0x99", NEVER),
    "an old kill that expires on a new target": (scraped("_x30 1+0x99"), "_x30 3 3 stale", NEVER),
    "a first kill soon after the target is added": (scraped("_x28 1+0x99"), "_x30 1+0x99", AT_30),
    "a later kill soon after the target is added": (scraped("_x28 1+0x99"), "_x28 3 3 4+0x99", AT_30),
    "an old kill after Prometheus restarts": (scraped("1+0x21 _x2 1+0x99"), "1+0x21 _x2 1+0x99", NEVER),
    "an old kill after Prometheus was long down": (
        scraped("1+0x9 _x20 1+0x99"),
        "1+0x9 _x20 1+0x99",
        {minute: [] for minute in range(30, 60)},
    ),
    "a kill while Prometheus restarts": (scraped("1+0x26 _x3 1+0x99"), "_x30 1+0x99", AT_30),
    "an old kill after failed scrapes": (scraped("1+0x21 stale _ 1+0x99"), "1+0x21 stale _ 1+0x99", NEVER),
    "a kill during failed scrapes": (
        scraped("1+0x27 stale _ 1+0x99"),
        "_x30 1+0x99",
        {30: KILLED, 36: KILLED},
    ),
    "a kill before a new host's first scrape": (
        scraped("_x30 1+0x99", started="_x30 1790+0x99"),
        "_x30 1+0x99",
        {30: KILLED, 38: KILLED, 42: []},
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
    "no kill after allocscope restarts": (
        scraped(started=f"{LONG_AGO}+0x29 1790+0x99"),
        "5+0x29 stale",
        NEVER,
    ),
}


def test_only_new_events_fire(tmp_path):
    cases = {name: (scrapes + kills(values), firing) for name, (scrapes, values, firing) in EVENTS.items()}
    expect_each(tmp_path, cases)


FIRST = "_x30 1+0x99"
OTHERS = [
    (alert("oom", role="agent"), [series("node_oom_kills_total", FIRST, role="agent")], 30),
    (alert("oom", role="task"), kills(FIRST)[1:], 30),
    (
        alert("terminal-evals", namespace="default", nomad_job="web"),
        [series("node_update_evals_total", FIRST, namespace="default", nomad_job="web", allocs="terminal")],
        30,
    ),
    (alert("restart-loop", **WEB), [series("job_task_loop_starts_total", FIRST, role="task", **WEB)], 30),
    (
        alert("consul-connection-cap", cause="refused"),
        [series(REQUESTS, FIRST, role="agent", method="GET", code="429", **KEY)],
        30,
    ),
    (alert("counts-dropped", table="owners"), [series("dropped_total", FIRST, table="owners")], 30),
    (
        alert("orphans", role="task", **WEB),
        [
            series("job_orphan_processes", FIRST, role="task", **WEB),
            series("node_orphan_processes", FIRST, role="task"),
        ],
        40,
    ),
    (alert("orphans", role="executor"), [series("node_orphan_processes", FIRST, role="executor")], 40),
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


def test_every_rule_has_a_case_that_fires():
    tested = [load.labels for load in LOADS] + [labels for labels, _, _ in OTHERS]
    covered = {(labels["kind"], labels.get("cause")) for labels in tested} | {("allocscope-down", "absent")}
    assert {
        (rule["labels"]["kind"], rule["labels"].get("cause")) for rule in grafana.rules("alerts")
    } == covered


def test_two_allocscopes_with_two_nomad_agents_each_fire_without_error(tmp_path):
    inputs, firing = [], []
    for instance in ("a:14646", "a:14647"):
        inputs += scraped(instance=instance) + kills(FIRST, instance=instance)
        inputs += cpu(4000 * MHZ, 100 * MHZ, instance=instance)
        inputs += [series("node_info", steady(1), instance, node_id=node) for node in ("one", "two")]
        firing += [alert(kind, instance, role="task", **WEB) for kind in ("oom", "cpu-over-reservation")]
    inputs.append(series("build_info", "_x28 1+0x99", version="2"))
    expect(tmp_path, inputs, {30: firing})


NODE_PAGE = "/d/allocscope-node?var-node=a%3A14646"
MESSAGES = {
    "AllocscopeOom": (
        [series("job_oom_kills_total", FIRST, role="task", **ODD_NAME)],
        alert("oom", role="task", **ODD_NAME),
        'The OOM killer ended 1 process(es) of job default/a&b "c" #1 on a:14646.',
        "Compare its memory with its limit, and the host's with what is reserved.",
        NODE_PAGE,
    ),
    "AllocscopeTerminalEvals": (
        [
            series(
                "node_update_evals_total", "_x28 7 300+0x99", namespace="n", nomad_job="j", allocs="terminal"
            )
        ],
        alert("terminal-evals", namespace="n", nomad_job="j"),
        "Updates of a:14646 caused 300 evaluation(s) of job n/j, whose allocations there had ended.",
        "Upgrade servers that are older than Nomad 1.11.3, or purge finished jobs.",
        NODE_PAGE,
    ),
    "AllocscopeRestartLoop": (
        [series("job_task_loop_starts_total", FIRST, role="task", **ODD_NAME)],
        alert("restart-loop", **ODD_NAME),
        'A task in group app of job default/a&b "c" #1 keeps restarting on a:14646.',
        "Read the task's events with `nomad alloc status`.",
        "/d/allocscope-job?var-namespace=default&var-nomad_job=a%26b+%22c%22+%231",
    ),
    "AllocscopeProcScans": (
        [
            series("node_proc_scans_total", rising(3), role="executor"),
            series("job_proc_scans_total", rising(1), role="executor", **ODD_NAME),
            series("job_proc_scans_total", rising(2), role="executor", **WEB),
            series(
                "job_proc_scans_total", rising(9), "b:14646", role="executor", **WEB | {"nomad_job": "far"}
            ),
        ],
        alert("proc-scans", cause="executors"),
        "Executors on a:14646 list all of /proc 3.0 times a second.",
        'Run `allocscope explain` on a scanner\'s PID. Busiest jobs: default/web, default/a&b "c" #1.',
        NODE_PAGE,
    ),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_messages_name_the_job_and_link_to_the_runbook(tmp_path, name):
    inputs, labels, summary, description, page = MESSAGES[name]
    annotations = {
        "summary": summary,
        "description": description,
        "runbook_url": f"docs/runbook.md#{labels['kind']}",
        "dashboard": page,
    }
    expected = {"exp_labels": labels | {"severity": "warning"}, "exp_annotations": annotations}
    check = {"alertname": name, "eval_time": "30m", "exp_alerts": [expected]}
    run_promtool(
        tmp_path, RULES / "alerts.yaml", {"input_series": [*scraped(), *inputs], "alert_rule_test": [check]}
    )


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
