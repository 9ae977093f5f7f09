"""Loggers are named by their open files, which those of a brief allocation hold only for a moment."""

import pytest

from tests.lab import jobs
from tests.lab.agent import Allocscope
from tests.lab.nomad import Cluster
from tests.lab.support import wait_for


def test_every_logmon_of_brief_allocations_is_named(lab):
    agent, cluster = Allocscope(lab), Cluster(lab)
    allocs = cluster.run(jobs.batch("together", count=8)) + cluster.run(jobs.batch("alone"))
    # This one fails before it has an executor.
    allocs += cluster.run(jobs.batch("misconfigured", config={"no_such_option": 1}), "failed")

    def check(scrape):
        named = scrape.by("cpu_seconds_total", "alloc_id", role="logmon")
        assert named.keys() == set(allocs)
        assert sum(named.values()) == pytest.approx(scrape.sum("node_cpu_seconds_total", role="logmon"))

    agent.eventually(check)


def test_the_logmon_of_a_finished_task_is_named_by_a_later_agent(lab):
    """It stays until the whole allocation ends."""
    cluster = Cluster(lab)
    first = jobs.task("first", "true", Lifecycle={"Hook": "prestart"})
    [alloc_id] = cluster.run(jobs.job("two", first, jobs.task("main", "sleep 86400")))
    wait_for(lambda: cluster.get(f"/v1/allocation/{alloc_id}")["TaskStates"]["main"]["State"] == "running")
    Allocscope(lab).expect({"first": 1, "main": 1}, "process_info", "task", role="logmon")
