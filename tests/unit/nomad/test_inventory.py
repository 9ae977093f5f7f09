import logging
import os
import socket
import sys
import threading
import time

import pytest

from allocscope.errors import UserError
from allocscope.inventory.state_files import RETIRE_SECONDS
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.nomad import complaints
from allocscope.nomad.access import check_access
from allocscope.nomad.agents import find_state_db
from allocscope.nomad.version import nomad_version
from tests.lab.fake_nomad_state import LONG_AGO, NODE_ID, SECRET, StateFile, alloc_id, allocation, listed
from tests.lab.inventory import SPEED
from tests.lab.support import wait_for


def warnings(caplog):
    assert SECRET not in caplog.text
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def let_pass(host, seconds):
    """In the API's hurried time."""
    time.sleep(seconds / SPEED)
    return host.scrape()


def test_metrics_from_state_db_alone(file, nomad, start, caplog):
    nomad.refuse = lambda request: 403
    record = allocation(1, 'we"b\n', tasks=("a", "b"), job_fields={"Meta": {"cost-unit": "7"}})
    file.put(record)
    file.put(allocation(2, "done", type="batch"), "dead")
    file.commit()
    host = start(meta_keys=["cost-unit"])
    host.expect(
        {('we"b\n', "service", "7"): 1, ("done", "batch", ""): 1},
        "alloc_info",
        "nomad_job",
        "job_type",
        "meta_cost_unit",
    )
    host.expect({"live": 1, "terminal": 1}, "allocations", "state")
    host.expect({"a": 100e6, "b": 100e6}, "task_cpu_reserved_hertz", "task")
    host.expect({'we"b\n': 128 << 20}, "job_task_memory_reserved_bytes", "nomad_job")
    host.expect({(NODE_ID, "worker"): 1}, "node_info", "node_id", "node_name")
    host.expect(file.path.stat().st_size, "statedb_size_bytes")
    file.put(record, "dead")
    file.commit()
    host.expect({(alloc_id(1), "task"): 1}, "statedb_alloc_rewrites_total", "alloc_id", "cause", role="agent")
    host.expect(0, "task_cpu_reserved_hertz")
    host.until(lambda: not host.inventory.probes()["evals", "api"])
    scrape = let_pass(host, 300)
    assert not scrape.select("alloc_consul_watch_info") + scrape.select("node_core_hertz")
    assert SECRET not in scrape.text
    assert host.inventory.probes() == {("statedb", "pread"): True, ("evals", "api"): False}
    [line] = warnings(caplog)
    assert "node:read" in line


def test_allocation_collected_between_two_walks_is_named_and_then_forgotten(file, start):
    host = start(pace={"walk_seconds": 1.5})
    file.put(allocation(1, "brief"))
    file.commit()
    host.expect(1, "alloc_info")
    file.allocations.clear()
    file.commit()
    host.expect({"live": 0, "terminal": 0, "collected": 0}, "allocations", "state")
    host.ledger.expire()
    host.ledger.charge(metrics.FSYNCS, Owner("task", alloc_id(1), "main"), 3, "other")
    host.expect({"brief": 3}, "job_fsyncs_total", "nomad_job")
    host.expect(1, "alloc_info")
    host.skip(301)
    host.expect(0, "alloc_info")


def test_ended_for(file, start):
    file.put(allocation(1, tasks=("main", "init")))
    file.allocations[alloc_id(1)][b"task-init"] = file_task = dict(
        file.allocations[alloc_id(1)][b"task-main"]
    )
    file.put(allocation(2), "dead")
    file_task.update(file.allocations[alloc_id(2)][b"task-main"])
    file.put(allocation(3), "pending")
    file.put(allocation(4))
    file.commit()
    host = start()
    host.expect(4, "alloc_info")
    ended_for = host.inventory.ended_for
    age = pytest.approx(time.time() - LONG_AGO, abs=600)
    assert [ended_for(alloc_id(1), task) for task in ("main", "init", "")] == [None, age, None]
    assert [ended_for(alloc_id(2), task) for task in ("main", "")] == [age, age]
    assert ended_for(alloc_id(3), "main") is None
    assert host.inventory.whole_allocations() == {alloc_id(3), alloc_id(4)}
    assert ended_for(alloc_id(99), "main") is None
    del file.allocations[alloc_id(4)]
    file.commit()
    host.expect(3, "allocations")
    for _ in range(2):
        host.skip(200)
        host.until(lambda: all(ended_for(alloc_id(number), "main") for number in (4, 99)))
    assert min(ended_for(alloc_id(number), "main") for number in (4, 99)) >= 400
    host.expect(1, "alloc_info", alloc_id=alloc_id(4))


def test_news_is_told_until_it_is_taken(file, start):
    file.put(allocation(1))
    file.commit()
    host = start()
    has_news = host.inventory.has_news
    host.expect(1, "alloc_info")
    host.until(lambda: not has_news(host.pids))
    assert has_news([])
    host.registry.name(host.registry.mint("task"), Owner("task", alloc_id(1), "main"))
    assert has_news(host.pids)
    host.until(lambda: not has_news(host.pids))
    file.put(allocation(2))
    file.commit()
    wait_for(lambda: has_news(host.pids), "news of an allocation")


def test_damaged_file_keeps_names_proves_no_absence_and_heals(file, nomad, start, caplog):
    file.put(allocation(1))
    file.commit()
    nomad.add(listed(allocation(2, "from-api")))
    host = start()
    host.expect({"web": 1}, "alloc_info", "nomad_job")
    sound = file.path.read_bytes()
    os.ftruncate(file.fd, 10)
    host.expect({"web": 1, "from-api": 1}, "alloc_info", "nomad_job")
    assert not host.inventory.probes()["statedb", "pread"]
    host.inventory.ended_for(alloc_id(99), "main")
    let_pass(host, 60)
    assert host.inventory.ended_for(alloc_id(99), "main") is None
    os.pwrite(file.fd, sound, 0)
    host.until(lambda: host.inventory.probes()["statedb", "pread"])
    [line] = warnings(caplog)
    assert str(file.path) in line


def test_file_made_later_then_let_go_then_replaced(tmp_path, start):
    def open_files():
        return [
            path
            for path in (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
            if "state.db" in path and str(tmp_path) in path
        ]

    host = start()
    assert host.inventory.ended_for(alloc_id(1), "main") is None
    for number in (1, 2):
        file = StateFile(tmp_path)
        file.put(allocation(number, f"job{number}"))
        file.commit()
        host.expect(
            {f"job{number}": 64 << 20},
            "job_task_memory_reserved_bytes",
            "nomad_job",
            nomad_job=f"job{number}",
        )
        file.close()
        host.until(lambda: not open_files())
        host.expect(1, "allocations", state="live")
        file.path.unlink()
    host.until(lambda: host.inventory.ended_for(alloc_id(1), "main"))
    host.expect(0, "statedb_alloc_rewrites_total")


def test_two_clients_and_the_retirement_of_one(file, tmp_path, start, idle_process):
    file.put(allocation(1, "first"))
    file.commit()
    host = start()
    host.expect(1, "alloc_info")
    other = StateFile(tmp_path / "other", node_id=alloc_id("another node"))
    other.put(allocation(1, "impostor"))
    other.put(allocation(2, "second"))
    other.commit()
    pid = idle_process(pass_fds=[other.fd])
    other.close()
    host.pids = [os.getpid(), pid]
    host.expect({NODE_ID: 1, alloc_id("another node"): 1}, "node_info", "node_id")
    host.expect({"first": 1, "second": 1}, "alloc_info", "nomad_job")
    host.pids = [os.getpid()]
    host.expect({NODE_ID: 1}, "client_info", "node_id")
    host.skip(RETIRE_SECONDS + 1)
    host.expect({NODE_ID: 1}, "node_info", "node_id")
    host.expect({"first": 100e6}, "job_task_cpu_reserved_hertz", "nomad_job")


def test_only_the_locked_file_is_the_agents(tmp_path):
    with open(tmp_path / "state.db", "w"):
        assert find_state_db(os.getpid()) is None
        file = StateFile(tmp_path / "client")
        assert find_state_db(os.getpid()).directory == str(tmp_path / "client")
        file.close()
    assert find_state_db(2**22 + 1) is None


def test_server_alone_costs_no_request(nomad, start, idle_process, caplog):
    host = start([idle_process("-server")])
    assert not let_pass(host, 60).select("allocations")
    assert all(host.inventory.probes().values())
    assert (nomad.requests, warnings(caplog)) == ([], [])


@pytest.mark.parametrize("why", ["-dev", "switched off"])
def test_names_from_the_api(file, nomad, start, idle_process, why):
    nomad.max_page = 2
    nomad.add(listed(allocation(1)), *(listed(allocation(number, "done"), LONG_AGO) for number in (2, 3, 4)))
    host = start([idle_process("-dev")]) if why == "-dev" else start(statedb=False)
    host.expect({"web": 1, "done": 3}, "alloc_info", "nomad_job")
    host.expect({"live": 1, "terminal": 3}, "allocations", "state")
    host.expect({("from-api", "1.4.9"): 1}, "node_info", "node_name", "nomad_version")
    assert host.inventory.ended_for(alloc_id(1), "main") is None
    assert host.inventory.ended_for(alloc_id(2), "main") > 60
    host.expect({(NODE_ID, str(host.pids[0])): 1}, "client_info", "node_id", "pid")
    nomad.add(listed(allocation(5)))
    host.expect(200e6, "task_cpu_reserved_hertz")
    assert not host.scrape().select("statedb_size_bytes")


def test_collected_allocations_and_the_core_clock(file, nomad, start):
    file.put(allocation(1), "dead")
    file.commit()
    nomad.add(*(listed(allocation(number), LONG_AGO) for number in (1, 2, 3)), listed(allocation(4)))
    host = start()
    host.expect({"live": 0, "terminal": 1, "collected": 2}, "allocations", "state")
    host.expect(1, "alloc_info")
    host.expect(2250e6, "node_core_hertz")
    host.expect(
        {("default", "web", "terminal"): 1, ("default", "web", "collected"): 2},
        "ended_allocations",
        "namespace",
        "nomad_job",
        "state",
    )
    host.expect({"1.4.9": 2}, "servers", "nomad_version")
    host.executor_clocks.append((alloc_id(1), 3000 * 10**6))
    host.expect(3000e6, "node_core_hertz")
    flagged = start(core_mhz=1500.5)
    flagged.executor_clocks.append((alloc_id(1), 3000 * 10**6))
    flagged.expect(1500.5e6, "node_core_hertz")


@pytest.mark.parametrize("blocks", [True, False])
def test_request_budget_when_nothing_changes(file, nomad, start, blocks):
    nomad.blocks = blocks
    nomad.add(listed(allocation(1), LONG_AGO))
    host = start()
    host.expect(1, "allocations", state="collected")
    began, before = time.monotonic(), len(nomad.requests)
    let_pass(host, 400)
    made = len(nomad.requests) - before
    assert made <= 6 * (time.monotonic() - began) * SPEED / 60
    assert nomad.most_held <= 2
    assert all("stale" in request.query for request in nomad.requests)


def test_flapping_node_is_counted_exactly_with_few_requests(file, nomad, start):
    nomad.add(listed(allocation(1)))
    host = start()
    host.expect(2250e6, "node_core_hertz")
    began = time.monotonic()
    for _ in range(200):
        nomad.update_node()
        time.sleep(1 / SPEED)
    host.expect({"live": 200}, "node_update_evals_total", "allocs")
    assert len(nomad.requests) <= 40 + 8 * (time.monotonic() - began) * SPEED / 60


def test_forced_evaluation_is_found_by_the_slow_poll(file, nomad, start):
    nomad.add(listed(allocation(1), LONG_AGO))
    host = start()
    wait_for(lambda: any(request.path == "/v1/evaluations" for request in nomad.requests))
    nomad.update_node(wake=False)
    host.expect({"terminal": 1}, "node_update_evals_total", "allocs")
    host.expect({"web": 1}, "job_revivals_total", "nomad_job")


def test_evals_switched_off(file, nomad, start):
    host = start(evals=False)
    host.expect(2250e6, "node_core_hertz")
    nomad.update_node()
    let_pass(host, 60)
    assert "/v1/evaluations" not in {request.path for request in nomad.requests}
    assert list(host.inventory.probes()) == [("statedb", "pread")]


@pytest.mark.parametrize("status", [403, 429, 500, "slow"])
def test_failing_api_costs_one_line_and_no_evaluation(file, nomad, start, caplog, status):
    healed = threading.Event()
    nomad.refuse = lambda request: None if healed.wait(None if status == "slow" else 0) else status
    nomad.add(listed(allocation(1), LONG_AGO))
    file.put(allocation(1), "dead")
    file.commit()
    began = time.monotonic()
    host = start(pace={"api_timeout_seconds": 0.3} if status == "slow" else {})
    host.until(lambda: not host.inventory.probes()["evals", "api"])
    nomad.update_node()
    assert let_pass(host, 120).sum("alloc_info") == 1
    assert len(nomad.requests) <= 7 + (time.monotonic() - began) * SPEED / 60
    healed.set()
    host.expect(1, "node_update_evals_total")
    host.until(lambda: host.inventory.probes()["evals", "api"])
    assert len(warnings(caplog)) == 1


def test_the_reason_is_logged_before_a_probe_is_down(file, nomad, start, caplog, monkeypatch):
    logging_began, may_log = threading.Event(), threading.Event()

    def hold(record):
        logging_began.set()
        return may_log.wait(30)

    monkeypatch.setattr(complaints.log, "filters", [hold])
    nomad.refuse = lambda request: 403
    host = start()
    host.until(logging_began.is_set)
    up_meanwhile = host.inventory.probes()["evals", "api"]
    may_log.set()
    host.until(lambda: not host.inventory.probes()["evals", "api"])
    assert (up_meanwhile, len(warnings(caplog))) == (True, 1)


def test_absent_api(file, start, caplog):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        host = start(address=f"http://127.0.0.1:{bound.getsockname()[1]}")
        host.until(lambda: not host.inventory.probes()["evals", "api"])
        let_pass(host, 120)
    [line] = warnings(caplog)
    assert "NOMAD_ADDR" in line


def test_namespace_that_is_left_out_in_silence_is_named(file, nomad, start, caplog):
    nomad.refuse = lambda request: request.query.get("namespace") == "hidden" and 403
    file.put(allocation(1, Namespace="hidden"))
    file.commit()
    host = start()
    host.until(lambda: not host.inventory.probes()["evals", "api"])
    [line] = warnings(caplog)
    assert "read-job in the namespace 'hidden'" in line
    results = check_access([os.getpid()], {"NOMAD_ADDR": nomad.url, "NOMAD_TOKEN": SECRET}, {})
    assert [(each.name, each.ok) for each in results] == [
        ("state.db", True),
        ("api", False),
        ("core clock", True),
    ]
    assert "read-job in the namespace 'hidden'" in results[1].detail


def test_check_without_a_client_or_with_bad_settings(file, nomad):
    assert [each.ok for each in check_access([], {"NOMAD_ADDR": nomad.url}, {})] == [None] * 3
    os.ftruncate(file.fd, 0)
    assert [each.ok for each in check_access([os.getpid()], {"NOMAD_ADDR": "nonsense"}, {})] == [False] * 3
    assert not nomad.requests


@pytest.mark.parametrize(
    "options",
    [{"meta_keys": ["a-b", "a.b"]}, {"meta_keys": [""]}, {"core_mhz": float("nan")}, {"core_mhz": 0}],
)
def test_malformed_options(start, options):
    with pytest.raises(UserError, match=r"--job\.meta|--node\.core-mhz"):
        start(**options)


def test_version_of_something_other_than_nomad(tmp_path):
    with open(sys.executable, "rb") as python:
        (tmp_path / "cut").write_bytes(python.read(200))
    assert [nomad_version(path) for path in (sys.executable, __file__, tmp_path / "cut", tmp_path)] == [
        ""
    ] * 4


def test_a_starting_process_cuts_the_pause_short(file, start):
    file.put(allocation(1, "web"))
    file.commit()
    host = start(pace={"walk_seconds": 3600, "peek_seconds": 3600})
    host.expect({"web": 1}, "alloc_info", "nomad_job")
    file.put(allocation(2, "short", type="batch"))
    file.commit()
    assert host.scrape().by("alloc_info", "nomad_job") == {"web": 1}
    host.inventory.expect_allocation()
    host.expect({"web": 1, "short": 1}, "alloc_info", "nomad_job")
