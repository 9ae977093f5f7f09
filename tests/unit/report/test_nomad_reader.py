"""Clusters that the lab cannot make: old versions, odd nodes, and jobs that fail or vanish."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope import cli
from allocscope.nomad.api import Settings
from allocscope.report import options
from allocscope.report.cluster import Cluster, GroupKey
from allocscope.report.nomad_reader import node_from, read_cluster
from tests.unit.report.support import Reply, Server

SPEC = {"TaskGroups": [{"Name": "g", "Count": 1, "Tasks": [{"Name": "t", "Resources": {"CPU": 100}}]}]}


def stub(job_id, **fields):
    return {"ID": job_id, "Name": job_id, "Type": "service", "JobSummary": {"Summary": {"g": {}}}, **fields}


def read(replies):
    def answer(request):
        found = replies.get(request.path, SPEC if request.path.startswith("/v1/job/") else [])
        found = found(request) if callable(found) else found
        return found if isinstance(found, Reply) else Reply(body=found)

    with Server(answer) as server:
        return read_cluster(
            Settings(server.url), options.from_arguments(cli.parse(["report"])), lambda _: None
        )


def attributes(version="1.9.7", total="8000", frequency="2500"):
    return {
        "nomad.version": version,
        "cpu.totalcompute": total,
        "cpu.numcores": "4",
        "cpu.frequency": frequency,
    }


@pytest.mark.parametrize(
    ("given_attributes", "expected"),
    [
        (attributes(), (2000, True)),
        (attributes(frequency=""), (2000, True)),
        (attributes("1.5.7"), (2000, False)),
        (attributes("1.5.8+ent"), (2000, True)),
        (attributes("1.6.0"), (2000, False)),
        (attributes("0.10.5", total="10000"), (2500, True)),
        (attributes(total="0"), (2500, True)),
        ({}, None),
    ],
)
def test_a_nodes_clock_is_the_schedulers(given_attributes, expected):
    assert node_from(given_attributes) == expected


@given(
    st.fixed_dictionaries(dict.fromkeys(attributes(), st.text() | st.from_regex(r"[0-9.]+", fullmatch=True)))
)
def test_any_attributes_give_a_clock_or_none(found):
    node = node_from(found)
    assert node is None or node.clock > 0


def test_a_bad_node_is_skipped_and_reported_and_a_shared_host_name_names_no_node():
    nodes = {
        "/v1/node/a": {"ID": "a", "Name": "a", "Attributes": {**attributes(), "unique.hostname": "same"}},
        "/v1/node/b": {"ID": "b", "Attributes": {**attributes(total="12000"), "unique.hostname": "same"}},
        "/v1/node/c": {"ID": "c", "Name": "bare", "Attributes": None},
        "/v1/node/d": Reply(404),
    }
    cluster = read({"/v1/nodes": [{"ID": name} for name in "abcd"], **nodes})
    assert (cluster.mean_clock(), cluster.node_of("", "a").clock, cluster.node_of("", "same")) == (
        2500,
        2000,
        None,
    )
    assert (cluster.notes, cluster.errors) == (["2 of the nodes tell no clock, such as bare."], [])


def test_a_job_that_cannot_be_read_keeps_its_row_and_one_that_vanished_does_not():
    jobs = [stub("fine"), stub("broken"), stub("vanished")]
    cluster = read({"/v1/jobs": jobs, "/v1/job/broken": Reply(500), "/v1/job/vanished": Reply(404)})
    assert {key.job: group.reservation() for key, group in cluster.groups.items()} == {
        "fine": 100,
        "broken": None,
    }
    assert "job broken" in cluster.errors[0]


@pytest.mark.parametrize(
    ("hook", "sidecar", "expected"),
    [
        ("prestart", False, 700),
        ("prestart", True, 1000),
        ("poststart", False, 1000),
        ("poststop", False, 600),
    ],
)
def test_a_groups_reservation_is_its_largest_phase(hook, sidecar, expected):
    tasks = [
        {"Name": "main", "Resources": {"CPU": 300}},
        {"Name": "proxy", "Resources": {"CPU": 100}, "Lifecycle": {"Hook": "prestart", "Sidecar": True}},
        {"Name": "other", "Resources": {"CPU": 600}, "Lifecycle": {"Hook": hook, "Sidecar": sidecar}},
    ]
    cluster = read({"/v1/jobs": [stub("a")], "/v1/job/a": {"TaskGroups": [{"Name": "g", "Tasks": tasks}]}})
    assert [group.reservation() for group in cluster.groups.values()] == [expected]


@pytest.mark.parametrize(
    ("scheduler", "pool", "granted", "expected"),
    [
        (True, None, 0, True),
        (False, None, 512, False),
        (False, True, 0, True),
        (True, False, 512, False),
        (None, None, 512, True),
        (None, None, 0, False),
        (None, None, None, None),
    ],
)
def test_oversubscription_is_the_pools_or_the_schedulers_or_else_what_allocations_show(
    scheduler, pool, granted, expected
):
    task = {"Name": "t", "Resources": {"MemoryMB": 100, "MemoryMaxMB": 512}}
    shares = {"Tasks": {"t": {"Memory": {"MemoryMB": 100, "MemoryMaxMB": granted}}}}
    allocation = {"ID": "1", "JobID": "a", "TaskGroup": "g", "AllocatedResources": shares}
    settings = {"SchedulerConfig": {"MemoryOversubscriptionEnabled": scheduler}}
    cluster = read(
        {
            "/v1/jobs": [stub("a")],
            "/v1/job/a": {"NodePool": "p", "TaskGroups": [{"Name": "g", "Tasks": [task]}]},
            "/v1/allocations": [] if granted is None else [allocation],
            "/v1/operator/scheduler/configuration": Reply(403) if scheduler is None else settings,
            "/v1/node/pools": [
                {"Name": "p", "SchedulerConfiguration": {"MemoryOversubscriptionEnabled": pool}}
            ],
        }
    )
    assert [group.oversubscribed for group in cluster.groups.values()] == [expected]


@pytest.mark.parametrize(("version", "expected"), [("1.9.7", True), ("1.9.7+ent", None)])
def test_a_pool_that_cannot_be_read_may_overrule_the_scheduler_in_enterprise(version, expected):
    replies = {"/v1/jobs": [stub("a")], "/v1/job/a": {**SPEC, "NodePool": "p"}, "/v1/nodes": [{"ID": "a"}]}
    replies["/v1/node/a"] = {"ID": "a", "Attributes": attributes(version)}
    replies["/v1/operator/scheduler/configuration"] = {
        "SchedulerConfig": {"MemoryOversubscriptionEnabled": True}
    }
    assert [group.oversubscribed for group in read(replies).groups.values()] == [expected]


@pytest.mark.parametrize(("version", "least"), [("0.10.5", 20), ("", 20), ("1.0.0", 10), ("1.11.3", 10)])
def test_the_least_cpu_follows_the_version(version, least):
    node = {"ID": "a", "Attributes": attributes(version)}
    assert read({"/v1/nodes": [{"ID": "a"}], "/v1/node/a": node}).least_cpu == least


def test_a_nomad_without_the_namespace_wildcard():
    cluster = read({"/v1/jobs": lambda request: [] if request.form["namespace"] == "*" else [stub("old")]})
    assert list(cluster.groups) == [GroupKey("default", "old", "g")]


def test_a_running_child_stands_in_for_its_stopped_parent():
    jobs = [stub(name, Stop=True) for name in "ab"]
    jobs += [stub("a/dispatch-1-ff", ParentID="a"), stub("b/periodic-1", ParentID="b", Status="dead")]
    assert [key.job for key in read({"/v1/jobs": jobs}).groups] == ["a"]


@pytest.mark.parametrize(
    ("job", "root"),
    [("a/dispatch-x-1-0123abff/periodic-2", "a"), ("b/periodic-table", "b/periodic-table"), ("c/d", "c/d")],
)
def test_the_root_of_a_job(job, root):
    assert Cluster(jobs={("default", "b/periodic-table")}).root("default", job) == root
