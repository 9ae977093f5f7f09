"""Names, reservations and evaluations from real Nomad, against what its API says."""

import http.client
import json
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from allocscope.inventory.allocation_poller import POLL_SECONDS
from allocscope.nomad.access import check_access
from allocscope.nomad.bolt import Moved, Snapshot, Unreadable
from allocscope.nomad.version import release
from tests.lab import jobs, programs
from tests.lab.inventory import Driver
from tests.lab.nomad import TOTAL_COMPUTE_MHZ, Cluster
from tests.lab.support import wait_for

POLICY = (Path(__file__).parents[2] / "systemd/allocscope.policy.hcl").read_text()
SECRET = "hunter2-in-a-job"
INFO_LABELS = ("alloc_id", "namespace", "nomad_job", "task_group", "job_type", "meta_team")
# What comes from the API may wait for its next poll, and jitter lengthens that pause by up to half.
API_SECONDS = 2 * POLL_SECONDS
EVERY_RELEASE = [
    pytest.param(version, marks=() if version == programs.NEWEST_NOMAD else pytest.mark.slow)
    for version in programs.NOMAD_VERSIONS
]
SETUPS = [
    ("1.3.14", "separate"),
    ("1.11.3", "separate"),
    ("1.11.3", "dev"),
    *(
        pytest.param(version, "separate", marks=pytest.mark.slow)
        for version in ("1.4.9", "1.5.6", "1.6.3", "1.7.7", "1.9.7")
    ),
]


def dispatch(cluster, parent, count=1):
    cluster.submit(parent | {"ParameterizedJob": {"MetaOptional": ["team"]}})
    for _ in range(count):
        child = cluster.post(f"/v1/job/{parent['ID']}/dispatch", {"Meta": {"team": "dispatcher"}})
        yield parent | {"ID": child["DispatchedJobID"]}


def buckets_in(state_db):
    with state_db.open("rb") as file:
        while True:
            with suppress(Moved, Unreadable):
                snapshot = Snapshot(file.fileno())
                buckets = snapshot.read(snapshot.top().buckets[b"allocations"]).buckets
                snapshot.confirm()
                return buckets


def toggle(cluster, times=1):
    """Each time, until the servers have finished the evaluations."""
    for _ in range(times):
        cluster.set_eligible(False)
        cluster.set_eligible(True)
        wait_for(lambda: all(each["Status"] != "pending" for each in node_evaluations(cluster)))


def node_evaluations(cluster):
    return [
        each for each in cluster.get("/v1/evaluations?namespace=*") if each["TriggeredBy"] == "node-update"
    ]


def assert_equals_api(host, cluster):
    info, cpu, memory, states = {}, {}, {}, Counter()
    for each in cluster.get(f"/v1/node/{cluster.node_id}/allocations"):
        job = each["Job"]
        team = ((job["Meta"] or {}) | (job["TaskGroups"][0]["Meta"] or {})).get("team", "")
        info[
            each["ID"], each["Namespace"], job["ParentID"] or job["ID"], each["TaskGroup"], job["Type"], team
        ] = 1
        states["live" if each["ClientStatus"] == "running" else "terminal"] += 1
        for task, resources in each["AllocatedResources"]["Tasks"].items():
            if each["TaskStates"][task]["State"] != "dead":
                cpu[each["ID"], task] = resources["Cpu"]["CpuShares"] * 1e6
                # Only without ACLs does the inventory learn from the API what a core is worth.
                if (cores := resources["Cpu"]["ReservedCores"]) and not cluster.token:
                    cpu[each["ID"], task] = len(cores) * TOTAL_COMPUTE_MHZ * 1e6 / os.cpu_count()
                memory[each["ID"], task] = resources["Memory"]["MemoryMB"] << 20
    host.expect(info, "alloc_info", *INFO_LABELS)
    for state, count in states.items():
        host.expect(count, "allocations", state=state)
    for name, expected in (("task_cpu_reserved_hertz", cpu), ("task_memory_reserved_bytes", memory)):
        host.until(
            lambda name=name, expected=expected: (
                +Counter(host.scrape().by(name, "alloc_id", "task")) == expected
            )
        )
    host.expect(
        {(cluster.node_id, "client", cluster.version): 1},
        "node_info",
        "node_id",
        "node_name",
        "nomad_version",
    )


@pytest.mark.parametrize(("version", "layout"), SETUPS)
def test_inventory_equals_the_api(lab, version, layout, caplog):
    # With a state.db the inventory gets no token, and so no answer from the API.
    cluster = Cluster(lab, version, layout, acl=layout != "dev", drivers=("raw_exec",))
    host = Driver.of(cluster, {"NOMAD_ADDR": cluster.client.url}, meta_keys=["team"])
    cluster.post("/v1/namespace/other", {"Name": "other"})
    template = {"EmbeddedTmpl": SECRET, "DestPath": "local/file"}
    main = jobs.task("web.1", "sleep 600", cpu=123, Env={"PASSWORD": SECRET}, Templates=[template])
    setup = jobs.task("setup", "true", Lifecycle={"Hook": "prestart"})
    web = jobs.job('wéb"1"', main, setup, Namespace="other", Meta={"team": "a", "key": SECRET})
    pinned = jobs.job("pinned", jobs.task("main", "sleep 600", Resources={"Cores": 1, "MemoryMB": 100}))
    update = {"MaxParallel": 1, "MinHealthyTime": 200 * 10**9}
    deploying = jobs.job(
        "deploying", jobs.task("main", "sleep 600"), group={"Update": update, "Meta": {"team": "b"}}
    )
    system = jobs.job("everywhere", jobs.task("main", "sleep 600"), type="system")
    everything = [web, pinned, deploying, system]
    for job in everything:
        cluster.submit(job)
    [child] = dispatch(cluster, jobs.batch("etl"))
    ids = {job["ID"]: cluster.wait(job)[0] for job in [*everything, child]}
    web_id = ids[web["ID"]]

    def web_states():
        states = cluster.get(f"/v1/allocation/{web_id}")["TaskStates"]
        return {task: each["State"] for task, each in states.items()}

    # An allocation counts as running as soon as its prestart task does.
    wait_for(lambda: web_states() == {"setup": "dead", "web.1": "running"}, "web's main task")
    assert_equals_api(host, cluster)
    # None of these jobs uses Consul, though one has a template and one is being deployed.
    scrape = host.expect({}, "alloc_consul_watch_info", "alloc_id", "reason")
    assert scrape.value("alloc_disk_reserved_bytes", alloc_id=web_id) == 10 << 20
    assert scrape.by("task_driver_info", "task", "driver", namespace="other").keys() == {
        ("web.1", "raw_exec"),
        ("setup", "raw_exec"),
    }
    assert SECRET not in scrape.text + caplog.text
    assert 0 <= host.inventory.ended_for(web_id, "setup") < 300
    assert host.inventory.ended_for(web_id, "web.1") is host.inventory.ended_for(web_id, "") is None
    cluster.stop_job(web)
    assert_equals_api(host, cluster)
    host.until(lambda: host.inventory.ended_for(web_id, "") is not None)
    host.inventory.ended_for("an allocation that went earlier", "main")
    if layout == "dev":
        cluster.stop_job(system)
    host.until(lambda: host.inventory.ended_for("an allocation that went earlier", "main"))


@pytest.mark.parametrize("version", EVERY_RELEASE)
def test_nomad_restarts_and_collects_while_we_read(lab, version):
    cluster = Cluster(lab, version, client_config="client { gc_max_allocs = 1 }", drivers=("raw_exec",))
    host = Driver.of(cluster, evals=False)
    loop = jobs.crash_loop("loop")
    cluster.submit(loop)
    [looping] = wait_for(lambda: cluster.allocations(loop))
    for stop in (cluster.client.stop, cluster.client.kill):
        host.expect(1, "alloc_info")
        stop()
        host.pids = [cluster.server.pid]
        host.update()
        time.sleep(0.3)
        assert host.scrape().sum("alloc_info", alloc_id=looping["ID"]) == 1
        started_at = time.time()
        cluster.client.start()
        host.pids = [cluster.server.pid, cluster.client.pid]
        before = host.scrape().sum("statedb_alloc_rewrites_total", cause="task")
        host.until(
            lambda before=before: host.scrape().sum("statedb_alloc_rewrites_total", cause="task") > before
        )
    scrape = host.expect({cluster.node_id: 2}, "client_restarts_total", "node_id")
    assert scrape.value("client_start_time_seconds") == pytest.approx(started_at, abs=2)
    # From here on only state.db can supply a name, and the client deletes each allocation as it ends.
    alone = Driver.of(cluster, {"NOMAD_ADDR": f"http://127.0.0.1:{lab.free_port()}"})
    brief = {cluster.run(jobs.batch("single"))[0], *cluster.run(jobs.batch("many", count=20))}
    alone.expect({"live": 1, "terminal": 0}, "allocations", "state")
    assert alone.scrape().by("alloc_info", "alloc_id").keys() == {looping["ID"], *brief}
    collected = {("single", "collected"): 1, ("many", "collected"): 20}
    host.expect(collected, "ended_allocations", "nomad_job", "state", timeout=API_SECONDS)
    host.expect({version: 1}, "servers", "nomad_version")

    # From 1.6 on the client writes to an allocation's bucket once more after it has deleted it.
    cluster.server.request("/v1/system/gc", method="PUT")
    assert len(buckets_in(cluster.state_db)) > 1 or release(version) < (1, 6)
    for each in alone, Driver.of(cluster, {"NOMAD_ADDR": f"http://127.0.0.1:{lab.free_port()}"}):
        each.expect({"live": 1, "terminal": 0}, "allocations", "state")
        assert each.expect(100e6, "node_task_cpu_reserved_hertz").by("dropped_total", "table").keys() <= {
            "tasks"
        }
    with lab.network():
        assert check_access(host.pids, cluster.environment(), {})[0].ok


@pytest.mark.parametrize(("version", "needless"), [("1.4.9", 3), ("1.11.3", 0)])
def test_evaluations_with_exactly_the_shipped_policy_and_mutual_tls(lab, version, needless, caplog):
    cluster = Cluster(lab, version, acl=True, tls=True, drivers=("raw_exec",))
    cluster.post("/v1/namespace/other", {"Name": "other"})
    everything = [jobs.batch("a"), jobs.batch("b") | {"Namespace": "other"}, jobs.service("web")]
    everything.append(jobs.job("everywhere", jobs.task("main", "sleep 600"), type="system"))
    for job in everything:
        cluster.submit(job)
    for job in everything:
        cluster.wait(job)
    toggle(cluster)
    earlier = len(node_evaluations(cluster))
    environ = cluster.environment(cluster.create_token(POLICY))
    host = Driver.of(cluster, environ)
    attributes = cluster.get(f"/v1/node/{cluster.node_id}")["Attributes"]
    assert attributes["cpu.totalcompute"] == "20000"
    host.expect(20_000e6 / int(attributes["cpu.numcores"]), "node_core_hertz")
    toggle(cluster, 3)
    ended = dict.fromkeys([("default", "a"), ("other", "b")], needless) if needless else {}
    expected = {("default", "web", "live"): 3, ("default", "everywhere", "system"): 3}
    expected |= {(*job, "terminal"): count for job, count in ended.items()}
    host.expect(expected, "node_update_evals_total", "namespace", "nomad_job", "allocs", timeout=API_SECONDS)
    scrape = host.expect(ended, "job_revivals_total", "namespace", "nomad_job", timeout=API_SECONDS)
    assert scrape.sum("node_update_evals_total", allocs="terminal") == 2 * needless
    assert scrape.sum("node_update_evals_total") == len(node_evaluations(cluster)) - earlier
    assert all(host.inventory.probes().values())
    assert not caplog.records

    # Neither half of the policy can be left out.
    node_half, _, job_half = POLICY.partition('namespace "*"')
    halves = {POLICY: None, node_half: "read-job", f'namespace "*"{job_half}': "node:read"}
    for number, (rules, missing) in enumerate(halves.items()):
        environ = cluster.environment(cluster.create_token(rules, f"half{number}"))
        with lab.network():
            results = check_access(host.pids, environ, {})
        failed = [each.detail for each in results if each.name != "core clock" and not each.ok]
        assert [missing in detail for detail in failed] == ([True] if missing else [])
        if missing:
            caplog.clear()
            partial = Driver.of(cluster, environ)
            partial.until(lambda partial=partial: not partial.inventory.probes()["evals", "api"], API_SECONDS)
            assert [missing in record.getMessage() for record in caplog.records] == [True]


def test_revivals_of_children_equal_the_event_streams(lab):
    """Nomad's event stream shows each change of a job's status, however brief."""
    # From 1.11.2 on, a finished job is not evaluated.
    cluster = Cluster(lab, "1.4.9", drivers=("raw_exec",))
    for child in list(dispatch(cluster, jobs.batch("etl"), 12)):
        cluster.wait(child)
    purged = jobs.batch("purged")
    cluster.run(purged)
    cluster.stop_job(purged, purge=True)
    host = Driver.of(cluster)
    host.expect(13, "alloc_info")
    wait_for(lambda: all(each["Status"] == "complete" for each in cluster.get("/v1/evaluations")))
    settled = max(each["ModifyIndex"] for each in cluster.get("/v1/evaluations"))
    with lab.network():
        stream = http.client.HTTPConnection(cluster.server.url.removeprefix("http://"), timeout=30)
        stream.request("GET", f"/v1/event/stream?topic=Job&index={settled}")
        events = stream.getresponse()
    toggle(cluster, 2)
    cluster.submit(jobs.batch("last"))
    pending = Counter()
    for line in events:
        changed = [event["Payload"]["Job"] for event in json.loads(line).get("Events", [])]
        if any(job["ID"] == "last" for job in changed):
            break
        pending.update(job["ParentID"] or job["ID"] for job in changed if job["Status"] == "pending")
    stream.close()
    assert pending == {"etl": 24}
    evaluated = {"etl": 24, "purged": 2}
    host.expect(evaluated, "node_update_evals_total", "nomad_job", allocs="terminal", timeout=API_SECONDS)
    host.expect(pending, "job_revivals_total", "nomad_job", timeout=API_SECONDS)


@pytest.mark.parametrize("version", EVERY_RELEASE)
def test_why_tasks_restart_or_never_start(lab, version):
    oversubscribed = "server { default_scheduler_config { memory_oversubscription_enabled = true } }"
    cluster = Cluster(lab, version, drivers=("raw_exec",), server_config=oversubscribed)
    host = Driver.of(cluster)
    policy = {"RestartPolicy": {"Attempts": 1, "Delay": 10**9, "Interval": 10**12, "Mode": "fail"}}
    roomy = jobs.task("main", "sleep 600", Resources={"CPU": 10, "MemoryMB": 64, "MemoryMaxMB": 512})
    parent = jobs.task(
        "main", "test -e local/ran || { touch local/ran; sleep 1; kill -9 $PPID; exit; }; sleep 600"
    )
    artifact = {"GetterSource": f"http://127.0.0.1:{lab.free_port()}/absent"}
    for job_id, task in {
        "exits": jobs.task("main", "sleep 1; exit 1"),
        "loses-executor": parent,
        "cannot-start": jobs.task("main", "true", Artifacts=[artifact]),
    }.items():
        cluster.submit(jobs.job(job_id, task, group=policy))
    [by_hand] = cluster.run(jobs.job("by-hand", roomy))
    host.expect({by_hand: 512 << 20}, "task_memory_max_bytes", "alloc_id")
    cluster.client.request(f"/v1/client/allocation/{by_hand}/restart", {}, "POST")
    causes = {
        "exits": "exit",
        "loses-executor": "executor_lost",
        "cannot-start": "failed_start",
        "by-hand": "operator",
    }
    host.expect(dict.fromkeys(causes.items(), 1), "job_task_restarts_total", "nomad_job", "cause")
    host.expect({"cannot-start": 1}, "job_task_never_started", "nomad_job")
