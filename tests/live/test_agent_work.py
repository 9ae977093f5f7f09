"""What the agent does for each task, against what the tasks and their servers saw."""

import json
import sys
import time
from operator import methodcaller

import pytest

from tests.lab import jobs, programs
from tests.lab.agent import ALLOCSCOPE, Allocscope
from tests.lab.consul import Consul
from tests.lab.hooks import hook_of, is_left_out
from tests.lab.host import Host
from tests.lab.nomad import Cluster
from tests.lab.support import wait_for

RENDERS = "template_renders_total"
# Anything but the allocation's own id.
OTHER_ID = "00000000-0000-4000-8000-000000000000"


def template(text, destination):
    return {"EmbeddedTmpl": text, "DestPath": destination, "ChangeMode": "noop"}


def connections_to_consul(lab):
    return lab.run(["ss", "-Htn", "state", "established", "sport", "8500"]).stdout.count("\n")


# Before 1.7.4 the agent writes templates itself, as it does with the sandbox switched off.
@pytest.mark.parametrize(
    ("version", "sandbox"),
    [
        (programs.NEWEST_NOMAD, True),
        (programs.NEWEST_NOMAD, False),
        pytest.param("1.6.3", False, marks=pytest.mark.slow),
    ],
)
def test_templates_and_artifacts_by_task(lab, version, sandbox):
    quick = 'wait { min = "10ms"  max = "20ms" }'
    config = f"client {{ template {{ disable_file_sandbox = {str(not sandbox).lower()}\n{quick} }} }}"
    host = Host(
        lab, version, client_config=config, drivers=("raw_exec",), alloc_dir=lab.make_directory("allocs")
    )
    cluster, agent = host.cluster, host.agent
    for key in ("busy", "a", "list/1", "c"):
        host.consul.put(f"/v1/kv/{key}", b"0")
    served, port = lab.make_directory("served"), lab.free_port()
    (served / "file").write_text("x" * 100_000)
    lab.spawn([sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", served, port])
    url = f"http://127.0.0.1:{port}/file"
    wait_for(lambda: lab.run(["ss", "-Hltn", "sport", port]).stdout, "the server of artifacts")
    three_queries = '{{key "a"}}{{range ls "list"}}{{end}}{{keyOrDefault "c" ""}}{{keyExists "c"}}{{key "a"}}'
    tasks = [
        jobs.task("busy.1", "sleep 600", Templates=[template('{{key "busy"}}', f"local/{OTHER_ID}/x/out")]),
        jobs.task("calm", "sleep 600", Templates=[template(three_queries, "local/out")]),
        jobs.task(
            "fetches", "sleep 600", Artifacts=[{"GetterSource": url, "RelativeDest": each} for each in "ab"]
        ),
    ]
    job = jobs.job("web", *tasks)
    [alloc_id] = cluster.run(job)
    output = lab.inside(cluster.alloc_dir / alloc_id / f"busy.1/local/{OTHER_ID}/x/out")
    wait_for(lambda: agent.scrape().sum("node_task_measured") == 3, "every task")
    before = agent.scrape().by(RENDERS, "task", role="agent", alloc_id=alloc_id)
    assert before == {"busy.1": 1, "calm": 1}
    for value in "123":
        host.consul.put("/v1/kv/busy", value.encode())
        wait_for(lambda value=value: output.read_text() == value, "the render")
    scrape = agent.expect(before | {"busy.1": 4}, RENDERS, "task", alloc_id=alloc_id)
    assert scrape.sum(f"node_{RENDERS}") == sum(before.values()) + 3
    assert scrape.by("artifact_downloads_total", "alloc_id", "task") == {(alloc_id, "fetches"): 2}
    assert scrape.sum("tcp_received_bytes_total", role="agent", task="fetches") > 200_000
    assert (scrape.sum("cpu_seconds_total", role="agent", task="busy.1") > 0) == sandbox
    assert scrape.by("task_template_consul_calls", "task") == {"busy.1": 1, "calm": 3}
    assert OTHER_ID not in scrape.text and not scrape.dropped()

    # The agent's other connections to Consul come and go.
    wait_for(lambda: connections_to_consul(lab) in range(4, 8), "the queries")
    cluster.stop_job(job)
    agent.expect({"web": 4}, "job_task_lingering_consul_calls", "nomad_job")
    assert connections_to_consul(lab) >= 4

    # A sync in secrets/, which is a tmpfs, has no event.
    traced = Allocscope(lab, "--hooks=tracepoint", port=lab.free_port())
    secret = jobs.task("secret", "sleep 600", Templates=[template("text", "${NOMAD_SECRETS_DIR}/out")])
    [alloc_id] = cluster.run(jobs.job("secretive", secret))
    traced.expect({"secret": 1}, RENDERS, "task", alloc_id=alloc_id)
    if sandbox or hook_of(agent.scrape(), "agentwork") == "fentry":
        agent.expect({"secret": 1}, RENDERS, "task", alloc_id=alloc_id)
    else:
        assert is_left_out(agent.expect(1, "unmeasured_info", metric=RENDERS), RENDERS)


@pytest.mark.slow
def test_renders_on_a_file_system_without_events_are_unknown(lab):
    """tmpfs stands for ZFS."""
    allocs = lab.make_directory("allocs")
    lab.run(["mount", "-t", "tmpfs", "none", allocs])
    config = "client { template { disable_file_sandbox = true } }"
    cluster = Cluster(lab, client_config=config, drivers=("raw_exec",), alloc_dir=allocs)
    agent = Allocscope(lab, "--hooks=events")
    assert not is_left_out(agent.scrape(), RENDERS)
    cluster.run(jobs.job("web", jobs.task("main", "sleep 600", Templates=[template("text", "local/out")])))
    assert is_left_out(agent.expect(1, "unmeasured_info", metric=RENDERS), RENDERS)


def test_time_spent_on_chroots(lab):
    many = lab.make_directory("many")
    for number in range(15_000):
        (many / str(number)).touch()
    agent = Allocscope(lab)
    cluster = Cluster(lab, client_config=f'client {{ chroot_env {{ "{many}" = "/many" }} }}')
    cluster.run(jobs.batch("plain"))
    built = {}
    for name, logs in ("jailed", {}), ("without-logs", {"Disabled": True}):
        logs = {"MaxFiles": 1, "MaxFileSizeMB": 1, **logs}
        [alloc_id] = cluster.run(jobs.service(name, driver="exec", LogConfig=logs))
        built[alloc_id, "main"] = 1
        agent.expect(built, "chroot_builds_total", "alloc_id", "task")
        events = cluster.get(f"/v1/allocation/{alloc_id}")["TaskStates"]["main"]["Events"]
        times = {event["Type"]: event["Time"] / 1e9 for event in events}
        last_link = lab.inside(cluster.alloc_dir / alloc_id / "main/many").stat().st_mtime
        agent.eventually(methodcaller("value", "chroot_build_seconds_total", alloc_id=alloc_id))
        seconds = agent.scrape().value("job_chroot_build_seconds_total", nomad_job=name)
        # The kernel gives a process's start in hundredths of a second.
        assert last_link - times["Task Setup"] - 0.01 <= seconds <= times["Started"] - times["Task Setup"]


# Later Nomads register no service with the packaged Consul.
@pytest.mark.slow
def test_exactly_the_allocations_whose_health_is_polled(lab):
    Consul(lab)
    agent, cluster = Allocscope(lab), Cluster(lab, "1.6.3", drivers=("raw_exec",))
    check = {"Name": "fails", "Type": "tcp", "AddressMode": "host", "Interval": 10**9, "Timeout": 10**9}
    failing = {
        "Networks": [{"DynamicPorts": [{"Label": "http"}]}],
        "Services": [{"Name": "web", "PortLabel": "http", "Checks": [check]}],
    }
    by_states = {"MaxParallel": 1, "HealthCheck": "task_states", "MinHealthyTime": 200 * 10**9}
    groups = {
        "outside": failing,
        "deploying": failing | {"Update": {"MaxParallel": 1}},
        "deploying-by-states": failing | {"Update": by_states},
        "migrating-by-states": failing | {"Migrate": by_states},
        "without-consul": {"Update": by_states | {"HealthCheck": "checks"}},
    }
    ids = {
        name: cluster.run(jobs.job(name, jobs.task("main", "sleep 600"), group=each))[0]
        for name, each in groups.items()
    }
    polled = {(ids["outside"], "migrate"): 1, (ids["deploying"], "deployment"): 1}
    agent.expect(polled, "alloc_consul_watch_info", "alloc_id", "reason")

    def polls():
        return agent.scrape().sum("consul_requests_total", role="agent", route="/v1/agent/checks")

    # Each is polled twice a second. The periodic sync of services adds at most one.
    before, began = polls(), time.monotonic()
    time.sleep(5)
    assert (polls() - before) / (time.monotonic() - began) == pytest.approx(2 * len(polled), abs=0.9)


def test_default_install_beside_mutual_tls_and_acls(lab):
    cluster = Cluster(lab, acl=True, tls=True, drivers=("raw_exec",))
    cluster.run(jobs.service("web"))
    agent = Allocscope(lab)
    scrape = agent.expect(1, "unmeasured_info", metric="node_update_evals_total")
    assert all(scrape.by("probe_up", "probe").values()) and not scrape.select("probe_up", probe="evals")
    assert scrape.by("job_task_measured", "nomad_job") == {"web": 1}
    checks = json.loads(lab.run([ALLOCSCOPE, "check", "--json"]).stdout)["checks"]
    results = {each["name"]: each for each in checks}
    assert results["Nomad API"]["status"] == "skipped" and "would add" in results["Nomad API"]["detail"]
    assert results["tasks"]["detail"] == "every running task is measured (1)"
