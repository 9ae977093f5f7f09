import time

import pytest

from allocscope.nomad import evaluations
from allocscope.nomad.api import ApiError, Client, Settings
from allocscope.nomad.evaluations import EvaluationLog
from tests.lab.fake_nomad_api import FakeNomad
from tests.lab.fake_nomad_state import LONG_AGO, NODE_ID, allocation, listed


@pytest.fixture
def nomad():
    with FakeNomad() as nomad:
        yield nomad


@pytest.fixture
def look(nomad):
    client = Client(Settings(nomad.url))
    log = EvaluationLog(NODE_ID, time.time())

    def look():
        found = log.count_new(client, len(nomad.allocations))
        log.count_revivals(client, found)
        return found

    return look


def finished(number, job, **fields):
    return listed(allocation(number, job, type="batch", **fields), LONG_AGO)


def children(count):
    return [finished(number, f"etl/dispatch-1-{number:08x}", parent="etl") for number in range(count)]


def test_each_evaluation_of_this_node_is_counted_once_by_kind(nomad, look):
    nomad.add(finished(1, "done"), listed(allocation(2, "web")), finished(3, "web"))
    nomad.add(listed(allocation(4, "agent", type="system")))
    nomad.evaluate("done", CreateTime=LONG_AGO * 10**9)
    assert not look().evaluations
    nomad.update_node()
    nomad.evaluate("other", NodeID="another node")
    nomad.evaluate("other", TriggeredBy="job-register")
    nomad.update_node()
    found = look()
    kinds = {"done": "terminal", "web": "live", "agent": "system"}
    assert found.evaluations == {("default", job, kind): 2 for job, kind in kinds.items()}
    assert found.revivals == {("default", "done"): 2}
    assert not look().evaluations


def test_allocations_are_judged_as_they_were_then(nomad, look):
    later = {"ModifyIndex": 10**6}
    nomad.add(listed(allocation(1, "ended-since", **later), time.time() + 3600))
    nomad.add(finished(2, "modified-since", **later))
    nomad.add(finished(3, "run-again"), listed(allocation(4, "run-again", CreateIndex=10**6)))
    nomad.update_node()
    kinds = {job: kind for _, job, kind in look().evaluations}
    assert kinds == {"ended-since": "live", "modified-since": "terminal", "run-again": "terminal"}


def test_only_a_dead_job_is_revived(nomad, look):
    jobs = ("dead", "runs-elsewhere", "pending", "purged")
    nomad.add(*(finished(number, job) for number, job in enumerate(jobs)))
    nomad.elsewhere.append(listed(allocation(9, "runs-elsewhere")))
    nomad.evaluate("pending", NodeID="another node", finish=False)
    nomad.purged.add("purged")
    nomad.update_node(finish=False)
    nomad.update_node()
    found = look()
    assert found.evaluations == {("default", job, "terminal"): 2 for job in jobs}
    assert found.revivals == {("default", "dead"): 1}


@pytest.mark.parametrize("max_page", [10**6, 700])
def test_burst_of_thousands_of_children_takes_few_requests(nomad, look, max_page):
    nomad.max_page = max_page
    nomad.add(*children(2000))
    nomad.update_node(finish=False)
    found = look()
    assert (found.evaluations, found.revivals) == (
        {("default", "etl", "terminal"): 2000},
        {("default", "etl"): 2000},
    )
    assert len(nomad.requests) <= 7
    # The servers have not yet finished the first burst, so the jobs are pending already.
    nomad.update_node()
    found = look()
    assert (found.evaluations.total(), found.revivals.total(), found.dropped) == (2000, 0, {})


def test_questions_about_many_jobs_are_spread_out_and_bounded(nomad, look, monkeypatch):
    monkeypatch.setattr(evaluations, "MAX_WAITING_JOBS", 25)
    nomad.add(*(finished(number, f"job{number}") for number in range(30)))
    nomad.update_node()
    found = look()
    assert (found.evaluations.total(), found.dropped) == (30, {"job_revivals": 5})
    assert len(nomad.requests) == 3 + 3 * evaluations.JOBS_PER_ROUND
    assert [found.revivals.total(), *(look().revivals.total() for _ in range(3))] == [10, 10, 5, 0]


def test_burst_past_the_page_limit_is_counted_as_dropped(nomad, look):
    nomad.max_page = 2
    nomad.add(*(finished(number, f"job{number}") for number in range(30)))
    nomad.update_node()
    found = look()
    assert (found.evaluations.total(), found.dropped["evaluations"]) == (2 * evaluations.MAX_PAGES, 1)


def test_failure_part_way_loses_and_doubles_nothing(nomad, look):
    nomad.add(finished(1, "done"))
    nomad.update_node()
    nomad.refuse = lambda request: request.path.endswith("/allocations") and 500
    with pytest.raises(ApiError):
        look()
    nomad.refuse = lambda request: None
    assert look().evaluations.total() == 1


def test_job_that_cannot_be_asked_about_holds_up_no_other(nomad, look):
    nomad.add(finished(1, "a"), finished(2, "odd/dispatch"), finished(3, "z"))
    nomad.refuse = lambda request: request.path == "/v1/job/odd/dispatch" and 405
    nomad.update_node()
    found = look()
    assert (found.revivals.total(), found.dropped) == (2, {"job_revivals": 1})


def test_counting_goes_on_after_the_servers_are_restored(nomad, look):
    nomad.add(finished(1, "done"))
    nomad.update_node()
    look()
    nomad.index, nomad.evaluations = 10, []
    nomad.update_node()
    assert [look().evaluations.total() for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("has_wildcard", [False, True], ids=["before 1.2.4", "before 1.3"])
def test_old_servers(nomad, has_wildcard):
    nomad.has_wildcard, nomad.has_order = has_wildcard, False
    nomad.add(finished(1, "a"), finished(2, "b", Namespace="other"))
    client, log = Client(Settings(nomad.url)), EvaluationLog(NODE_ID, time.time())

    def look():
        return log.count_new(client, 2, ["other"]).evaluations

    assert not look()
    for _ in range(3):
        for _ in range(300):
            nomad.index += 1
            nomad.evaluate("earlier", CreateTime=LONG_AGO * 10**9, NodeID="another node")
        nomad.update_node()
        nomad.requests.clear()
        assert look() == {("default", "a", "terminal"): 1, ("other", "b", "terminal"): 1}
    assert sum(each.path == "/v1/evaluations" for each in nomad.requests) == (1 if has_wildcard else 2)
