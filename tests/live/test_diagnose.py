"""top and diagnose on real Nomad."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.lab import jobs, loads, truth
from tests.lab.agent import Allocscope, found_in
from tests.lab.consul import Consul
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
        assert (result.returncode, verdict["findings"], verdict["unknown"]) == (0, [], [])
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
def test_template_watches_near_consuls_cap_make_their_allocation_a_suspect(lab):
    consul = Consul(lab, port=8599)
    cluster = Cluster(lab, client_config='consul { address = "127.0.0.1:8599" }')
    for key in range(170):
        consul.put(f"/v1/kv/{key}", b"value")
    template = {
        "EmbeddedTmpl": "".join(f'{{{{key "{key}"}}}}' for key in range(170)),
        "DestPath": "local/keys",
    }
    watcher = cluster.run(jobs.service("watcher", Templates=[template]))
    cluster.run(jobs.service("bystander"))
    finding = found_in(lab, "--seconds=2", "--consul.port=8599")["consul-connection-cap"]
    established = lab.run(["ss", "-Htn", "state", "established", "sport", "8599"]).stdout.count("\n")
    assert finding["evidence"] == [f"127.0.0.1: {established} established"]
    assert [(each["role"], each["pid"]) for each in finding["culprits"]] == [("agent", cluster.client.pid)]
    assert [each["alloc_id"] for each in finding["suspects"]] == watcher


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


def found_while(lab, disturb):
    """Nothing shows when the window has begun, so `disturb` is repeated until it has ended."""
    with ThreadPoolExecutor(1) as pool:
        found = pool.submit(found_in, lab, "--seconds=6")
        while not found.done():
            disturb()
    return found.result()


@pytest.mark.slow
def test_oom_names_the_killed_tasks(lab):
    cluster, killed = Cluster(lab), []
    cluster.run(jobs.service("bystander"))
    Allocscope(lab)

    def overflow():
        job = loads.out_of_memory() | {"ID": f"hungry-{len(killed)}"}
        killed.extend(cluster.run(job, "failed"))

    culprits = {(each["role"], each["alloc_id"]) for each in found_while(lab, overflow)["oom"]["culprits"]}
    assert culprits and culprits <= {("task", alloc) for alloc in killed}


@pytest.mark.slow
def test_overhead_names_an_agent_that_is_busier_than_its_tasks(lab):
    cluster = Cluster(lab)
    cluster.run(jobs.service("idle"))
    Allocscope(lab)
    url = f"{cluster.client.url}/v1/agent/self?pretty"
    found = found_while(lab, lambda: lab.http(url, headers={"Accept-Encoding": "gzip"}))
    assert found["nomad-overhead"]["culprits"][0]["role"] == "agent"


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
    agent, behind, *_ = findings["statedb-syncs"]["culprits"]
    assert (agent["role"], agent["pid"]) == ("agent", demo.cluster.client.pid)
    assert [behind["alloc_id"]] == demo.allocs["statedb-syncs"]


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
