"""What the inventory cannot know, it says."""

import argparse
import os

import pytest

from allocscope.commands.checks.kernel import Trial
from allocscope.commands.checks.nomad import check
from allocscope.inventory.coverage import PATIENCE_SECONDS
from allocscope.inventory.state_files import STARTING_SECONDS
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.sample import parse
from allocscope.model.window import Window
from allocscope.nomad.access import check_access
from allocscope.nomad.api import Forbidden, Settings, Unreachable
from allocscope.nomad.node import is_unconfigured
from allocscope.settings import from_arguments
from tests.lab.fake_nomad_state import NODE_ID, StateFile, alloc_id, allocation, listed

OTHER_NODE = alloc_id("another node")


def tie(host, number):
    owner_id = host.registry.mint("task")
    host.registry.name(owner_id, Owner("task", alloc_id(number), "main"))
    return owner_id


def dropped(host):
    host.update()
    host.skip(PATIENCE_SECONDS)
    return host.scrape().by("dropped_total", "table")


def test_each_running_task_is_measured_or_said_not_to_be(file, start):
    for number, state in enumerate(["running", "running", "pending", "dead"]):
        file.put(allocation(number, f"job{number}"), state)
    file.commit()
    host = start()
    tie(host, 0)
    host.expect({alloc_id(0): 1, alloc_id(1): 0}, "task_measured", "alloc_id")
    host.expect({alloc_id(1): 1}, "task_unmeasured", "alloc_id")
    host.expect(1, "job_task_unmeasured", nomad_job="job1")
    assert [dropped(host) for _ in range(2)] == [{"tasks": 1}] * 2

    # The first task's processes have ended while Nomad is down, so its use is known to be none.
    assert host.registry.retire([])
    tie(host, 1)
    host.expect({alloc_id(0): 1, alloc_id(1): 1}, "task_measured", "alloc_id")
    host.expect(0, "node_task_unmeasured")
    host.measuring = False
    host.expect(2, "node_task_unmeasured")


@pytest.fixture
def two_clients(file, tmp_path, idle_process):
    file.put(allocation(1))
    file.commit()
    other = StateFile(tmp_path / "other", node_id=OTHER_NODE)
    pinned = allocation(2, NodeID=OTHER_NODE)
    pinned["AllocatedResources"]["Tasks"]["main"]["Cpu"]["ReservedCores"] = [0]
    other.put(pinned)
    other.commit()
    pid = idle_process(pass_fds=[other.fd])
    other.close()
    return [os.getpid(), pid]


def test_each_client_has_its_own_clock_or_none(two_clients, nomad, start):
    nomad.refuse = lambda request: 403
    host = start(two_clients)
    host.expect(2, "alloc_info")

    def clocks():
        window = Window(parse(host.scrape().text.encode(), 0))
        return [window.core_hertz, window.core_hertz_of(alloc_id(1)), window.core_hertz_of(alloc_id(2))]

    host.executor_clocks.append((alloc_id(1), 10**10))
    assert clocks() == [None, 1e10, None]
    host.executor_clocks.append((alloc_id(2), 4 * 10**9))
    assert clocks() == [None, 1e10, 4e9]
    host.expect({NODE_ID: 1e10, OTHER_NODE: 4e9}, "client_core_hertz", "node_id")
    host.expect(4e9, "task_cpu_reserved_hertz", alloc_id=alloc_id(2))
    host.executor_clocks.append((alloc_id(2), 10**10))
    assert clocks() == [1e10] * 3
    assert not host.scrape().select("alloc_core_hertz")


def test_check_gives_each_clients_clock(two_clients, nomad):
    results = check_access(two_clients, {"NOMAD_ADDR": nomad.url}, {})
    known, unknown = [each for each in results if each.name == "core clock"]
    assert (known.ok, known.detail) == (True, f"2250 MHz on node {NODE_ID[:8]}")
    assert not unknown.ok and OTHER_NODE[:8] in unknown.detail


@pytest.mark.parametrize("flags", [(), ("-server",)], ids=["client", "server and client"])
def test_client_from_before_state_db_is_named_by_the_api(nomad, start, idle_process, flags):
    nomad.version = "0.4.2"
    record = listed(allocation(1))
    record |= {"AllocatedResources": None, "TaskResources": {"main": {"CPU": 500, "MemoryMB": 256}}}
    del record["Namespace"], record["NodeName"], record["Job"]["Namespace"]
    nomad.add(record)
    pid = idle_process(*flags)
    host = start([pid])
    tie(host, 1)
    host.skip(STARTING_SECONDS)
    host.expect({"web": 500e6}, "job_task_cpu_reserved_hertz", "nomad_job")
    host.expect({"0.4.2": 1}, "node_info", "nomad_version")
    host.expect({str(pid): 1}, "client_info", "pid")
    assert (list(host.inventory.unmeasured()), dropped(host)) == ([metrics.ARTIFACT_DOWNLOADS], {})
    state_db, api, clock = check_access([pid], {"NOMAD_ADDR": nomad.url}, {}, has_tasks=True)
    assert "before 0.6" in state_db.detail and api.ok and clock.ok


def test_client_that_nothing_describes_has_unknown_reservations(nomad, start, idle_process):
    nomad.refuse = lambda request: 500
    host = start([idle_process()])
    tie(host, 1)
    assert dropped(host) == {"allocations": 1}
    assert metrics.CPU_RESERVED in host.inventory.unmeasured()
    host.until(lambda: not host.inventory.probes()["evals", "api"])
    _, api, _ = check_access(host.pids, {"NOMAD_ADDR": nomad.url}, {})
    assert api.ok is False and "no job names" in api.detail


def test_check_names_an_allocation_that_has_no_job(nomad, idle_process, monkeypatch):
    nomad.refuse = lambda request: 500
    monkeypatch.setenv("NOMAD_ADDR", nomad.url)
    line = f'allocscope_process_info{{role="executor",alloc_id="{alloc_id(1)}",task="main",pid="7"}} 1'
    trial = Trial(sample=parse(line.encode(), 0), nomad_pids=[idle_process()])
    results = {each.name: each for each in check(from_arguments(argparse.Namespace()), trial)}
    assert results["Nomad API"].status == results["job names"].status == "warning"
    assert alloc_id(1)[:8] in results["job names"].detail


def test_orphan_is_not_a_lost_name(file, start):
    host = start()
    host.expect({"live": 0, "terminal": 0, "collected": 0}, "allocations", "state")
    tie(host, 1)
    host.until(lambda: host.inventory.ended_for(alloc_id(1), ""))
    assert dropped(host) == {}


def test_api_that_nobody_gave_a_token_for_is_no_failure(file, nomad, start, caplog):
    nomad.refuse = lambda request: 403
    host = start(token="")
    host.until(lambda: host.inventory.probes() == {("statedb", "pread"): True})
    assert host.inventory.unmeasured().keys() == {metrics.NODE_UPDATE_EVALS, metrics.JOB_REVIVALS}
    assert not caplog.records
    _, api, _ = check_access(host.pids, {"NOMAD_ADDR": nomad.url}, {})
    assert api.ok is None and "would add evaluation counts" in api.detail
    nomad.refuse = lambda request: None
    host.until(lambda: host.inventory.probes().get(("evals", "api")))
    assert metrics.NODE_UPDATE_EVALS not in host.inventory.unmeasured()


@pytest.mark.parametrize(
    ("settings", "error", "has_worked", "expected"),
    [
        (Settings(), Unreachable(""), False, True),
        (Settings(), Unreachable(""), True, False),
        (Settings("https://nomad:4646"), Unreachable(""), False, False),
        (Settings(token="given"), Unreachable(""), False, False),
        (Settings(token="given"), Forbidden(""), False, False),
        (Settings(token="a.workload.identity"), Forbidden(""), False, True),
        (Settings(token="a.workload.identity"), Forbidden(""), True, False),
        (Settings(), KeyError(), False, False),
    ],
)
def test_what_counts_as_not_set_up(settings, error, has_worked, expected):
    assert is_unconfigured(settings, error, has_worked=has_worked) == expected
