"""top and diagnose on real Nomad."""

import contextlib
import json
import subprocess

import pytest

from tests.lab import jobs, loads, truth
from tests.lab.agent import Allocscope, found_in
from tests.lab.nomad import Cluster
from tests.lab.scenario import CORE_MHZ
from tests.lab.support import SLOWDOWN, wait_for


def test_a_quiet_cluster_gives_no_finding_with_or_without_an_agent(lab):
    cluster = Cluster(lab)
    allocs = cluster.run(jobs.service("web", count=2, cpu=100))

    def diagnose():
        truth.wait_until_idle(cluster.state_db)
        result = lab.run(["allocscope", "diagnose", "--json", "--seconds=3"], check=False)
        verdict = json.loads(result.stdout)
        # Whatever else the machine runs may fill its CPUs or its disk, and that is rightly found.
        ours = [
            each for each in verdict["findings"] if any(it["role"] != "host" for it in each["culprits"][:1])
        ]
        assert (ours, verdict["unknown"]) == ([], [])
        assert result.returncode == any(each["severity"] != "info" for each in verdict["findings"])
        assert verdict["nodes"][0]["node_id"] == cluster.node_id

    def top():
        rows = json.loads(lab.run(["allocscope", "top", "--json", "--seconds=1", "--filter=web"]).stdout)[
            "rows"
        ]
        return {(row["role"], row["alloc_id"], row["pid"], row["cpu_reserved_hertz"]) for row in rows}

    diagnose()
    with_temporary_probes = top()
    assert {row[:2] for row in with_temporary_probes} == {
        (role, alloc) for role in ("task", "executor", "logmon") for alloc in allocs
    }
    agent = Allocscope(lab)
    wait_for(lambda: agent.scrape().sum("probe_up", probe="evals"), "the evals probe")
    diagnose()
    assert top() == with_temporary_probes


@pytest.mark.slow
def test_the_agent_serves_what_diagnose_says_and_both_honour_its_settings(lab):
    cluster = Cluster(lab)
    settings = ["--finding.silence=proc-scans:excused", "--finding.limit=proc-scans.all=0.5"]
    agent = Allocscope(lab, *settings)
    scans = f"while :; do {loads.SHELL_SCAN}; sleep 0.05; done"
    cluster.run(jobs.service("excused", scans))
    cluster.run(jobs.service("scanner", scans))

    def served(scrape):
        assert scrape.by("finding", "nomad_job", "severity", kind="proc-scans") == {
            ("scanner", "critical"): 1
        }

    wait_for(
        lambda: agent.scrape("node").select("finding", nomad_job="scanner", severity="critical"), timeout=90
    )
    served(agent.scrape("node"))
    assert not agent.scrape().select("finding_unknown", kind="proc-scans")
    finding = found_in(lab)["proc-scans"]
    assert finding["severity"] == "critical"
    assert "excused" not in {each["nomad_job"] for each in finding["culprits"]}
    assert "keeps listing all processes" in lab.http(agent.url).decode()


@pytest.mark.slow
def test_a_rootless_clients_pgrep_is_its_executors(lab):
    telemetry = "telemetry { publish_allocation_metrics = true }"
    cluster = Cluster(lab, user="nobody", drivers=("raw_exec",), client_config=telemetry)
    allocs = cluster.run(jobs.service("rootless", count=4))
    finding = found_in(lab, "--seconds=11")["proc-scans"]
    assert sorted((each["role"], each["alloc_id"]) for each in finding["culprits"]) == [
        ("executor", id) for id in allocs
    ]
    assert "pgrep" in finding["cause"]


@pytest.fixture(scope="module")
def findings(demo):
    # The demo's own agent has seen the node change so often that it now looks for evaluations seldom.
    agent = Allocscope(demo.lab, port=demo.lab.free_port())
    agent.eventually(lambda scrape: scrape.value("node_core_hertz"))
    argv = ["allocscope", "diagnose", "--json", f"--agent={agent.url}", f"--seconds={12 * SLOWDOWN**0.5}"]
    with agent, demo.lab.spawn(argv, stdout=subprocess.PIPE) as diagnose:
        # Evaluations count only inside the window, and nothing shows when that has begun.
        output = None
        while output is None:
            demo.toggle_eligibility(1)
            with contextlib.suppress(subprocess.TimeoutExpired):
                output = diagnose.communicate(timeout=3)[0]
    assert diagnose.returncode == 1
    return {finding["kind"]: finding for finding in json.loads(output)["findings"]}


@pytest.mark.parametrize(
    ("kind", "role", "load"),
    [
        ("consul-polling", "task", "consul-polling"),
        ("proc-scans", "executor", "proc-scans"),
        ("cpu-over-reservation", "task", "cpu-over-reservation"),
        ("cpu-under-reservation", "task", "cpu-under-reservation"),
        ("restart-loop", "task", "statedb-syncs"),
        ("statedb-syncs", "agent", "statedb-syncs"),
        ("memory-near-limit", "task", "memory-near-limit"),
    ],
)
def test_names_exactly_the_allocations_behind_a_load(demo, findings, kind, role, load):
    named = {(each["role"], each["alloc_id"], each["nomad_job"]) for each in findings[kind]["culprits"]}
    assert named == {(role, alloc, demo.jobs[load]["ID"]) for alloc in demo.allocs[load]}


def test_gives_each_scanning_executors_pid_and_the_cause_for_its_version(demo, findings):
    for culprit in findings["proc-scans"]["culprits"]:
        with open(f"/proc/{culprit['pid']}/cmdline") as cmdline:
            _, subcommand, config, _ = cmdline.read().split("\0")
        assert subcommand == "executor" and culprit["alloc_id"] in config
    assert "1.3.14" in findings["proc-scans"]["cause"]


def test_syncs_are_the_agents_on_behalf_of_the_crash_loop(demo, findings):
    assert findings["statedb-syncs"]["culprits"][0]["pid"] == demo.cluster.client.pid
    assert findings["statedb-syncs"]["part_of"] == "restart-loop"


def test_evaluations_name_the_ended_jobs(demo, findings):
    named = {each["nomad_job"]: each["alloc_id"] for each in findings["terminal-evals"]["culprits"]}
    assert named.keys() == {demo.jobs[kind]["ID"] for kind in ("terminal-evals", "oom")}
    assert named[demo.jobs["terminal-evals"]["ID"]] in demo.allocs["terminal-evals"]


def test_top_agrees_with_the_kernel_on_the_busy_task(demo):
    argv = ["allocscope", "top", "--json", "--seconds=2", "--sort=reservation"]
    row = json.loads(demo.lab.run(argv).stdout)["rows"][0]
    assert [row["alloc_id"]] == demo.allocs["cpu-over-reservation"]
    assert row["cpu_reservation_ratio"] == pytest.approx(row["cpu_cores"] * CORE_MHZ / 100)
    with open(f"/proc/{row['pid']}/status") as status:
        [kibibytes] = [int(line.split()[1]) for line in status if line.startswith("RssAnon")]
    assert row["memory_anon_bytes"] == pytest.approx(1024 * kibibytes, rel=0.1)
