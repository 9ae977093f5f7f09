"""Other people's Prometheus: the same history with clashing labels, other names, strangers and gaps."""

import time

import pytest

from allocscope import cli
from allocscope.report import environment, options
from allocscope.report.formats.json import task_record
from allocscope.report.progress import TerminalProgress
from allocscope.report.survey import Survey
from allocscope.report.totals import lines_of
from tests.integration.report.fleet import CLOCK, NODE, Fleet, task
from tests.integration.report.history import END, HOUR, MB, MINUTE, History, scrapes
from tests.integration.report.world import key_of

TIMES = scrapes(2 * HOUR, every=2 * MINUTE)
ELAPSED = TIMES - TIMES[0]
SHORT = ("-d1h", "-d7d", "-d30d", "--min-history=1h")
CLASHES = ["role", "task", "alloc_id", "process", "namespace", "nomad_job", "task_group", "node_id", "host"]


def clean_history():
    """In each job one replica, which Nomad has forgotten, uses far more than the other."""
    history = History()
    history.node("a", TIMES, mhz=2 * CLOCK, node_id=NODE["ID"])
    history.node("b", TIMES, mhz=2 * CLOCK, node_id="departed")
    for alloc, share, instance in (("leader", 1, "b"), ("follower", 0.1, "a")):
        peak, usual = 900 * MB * share, 500 * MB * share
        more = {"task_measured": 1, "task_memory_peak_bytes": peak, "task_memory_unreclaimable_bytes": usual}
        for job, figures in (("ours", more), ("old", {"memory_rss_bytes": usual})):
            history.counter(
                key_of(job), alloc, TIMES, ELAPSED * share / 2, reserved=5000, instance=instance, more=figures
            )
        more = {"memory_rss": usual, "memory_usage": peak}
        history.task(
            key_of("nomads"), alloc, TIMES, 2000 * share, reserved=5000, more=more, instance=instance
        )
        history.task(
            key_of("percent"), alloc, TIMES, 2000 * share, reserved=5000, clock=CLOCK, host=NODE["Name"]
        )
    waits = {"cpu_wait_seconds_total": ELAPSED / 2}
    history.counter(key_of("starved"), "a", TIMES, ELAPSED / 10, reserved=5000, instance="a", more=waits)
    return history.stored


SERIES = clean_history()


def with_target_label(labels, name, value="of-the-target"):
    exported = {f"exported_{name}": labels[name]} if name in labels else {}
    return {**labels, **exported, name: value}


@pytest.fixture(scope="module")
def now():
    """A constant would be taken when the tests are collected, which can be long ago."""
    return int(time.time())


@pytest.fixture(scope="module")
def fleet(module_lab, now):
    fleet = Fleet(module_lab)
    fleet.job("starved", task(cpu=5000))
    for name in ("ours", "old", "nomads", "percent"):
        fleet.job(name, task(cpu=5000, memory=4096), count=2)

    def copy(name, change=lambda metric, labels: (metric, labels), without=None):
        for place, (metric, labels, times, values) in enumerate(SERIES):
            if place != without:
                metric, labels = change(metric, labels)
                fleet.history.series(metric, {**labels, "env": name}, times, values)

    def renamed(metric, labels):
        if not metric.startswith("nomad_"):
            return metric, labels
        node = labels["host"].replace("-", "_").replace(".", "_")
        return metric.replace("nomad_", f"nomad_{node}_"), {**labels, "host": ""}

    copy("clean")
    copy("renamed", renamed)
    copy("honoured", lambda metric, labels: (metric, dict.fromkeys(CLASHES[:-1], "of-the-target") | labels))
    copy("role-task", lambda metric, labels: (metric, with_target_label(labels, "role", "task")))
    for name in CLASHES:
        copy(name, lambda metric, labels, name=name: (metric, with_target_label(labels, name)))
    copy(
        "some",
        lambda metric, labels: (
            metric,
            with_target_label(labels, "role") if labels.get("instance") == "a" else labels,
        ),
    )
    for place in range(len(SERIES)):
        copy(f"without-{place}", without=place)

    key = fleet.job("shared", count=2)
    for name, shift, ours, theirs in (
        ("labelled", 0, {"cluster": "a", "host": NODE["Name"]}, {"cluster": "b"}),
        (
            "same-hosts-known",
            0,
            {"cluster": "a", "host": NODE["Name"]},
            {"cluster": "b", "host": NODE["Name"]},
        ),
        ("unlabelled-now", now - END, {"host": NODE["Name"]}, {}),
        ("unlabelled", 0, {"host": NODE["Name"]}, {}),
        ("same-hosts", 0, {"cluster": "a", "host": NODE["Name"]}, {"cluster": "b", "host": NODE["Name"]}),
        ("no-hosts", 0, {"cluster": "a"}, {"cluster": "b"}),
    ):
        for number in range(12):
            mhz, labels = (100, ours) if number < 2 else (1800, theirs)
            fleet.history.task(key, (name, number), TIMES + shift, mhz, env=name, **labels)
    fleet.remember(key, ("same-hosts-known", 0), end=END + HOUR)
    return fleet.start()


def survey(fleet, name):
    """In this process, as there are many. Returns the tasks and the notes."""
    hosts = ["-nh", fleet.nomad.url, "-ph", fleet.prometheus.url]
    args = cli.parse(["report", *hosts, f"--end={END}", f"--prometheus-label=env={name}", *SHORT])
    with fleet.lab.network():
        place = environment.resolve("default", args, {})
        sheet = Survey("default", place, options.from_arguments(args), TerminalProgress()).run()
    assert not sheet.errors
    return {line.row.group.key.job: task_record(line) for line in lines_of(sheet)}, sheet.notes


@pytest.fixture(scope="module")
def clean(fleet):
    tasks, notes = survey(fleet, "clean")
    assert [tasks[job]["recommended_cpu"] for job in ("ours", "old", "nomads", "percent")] == [2400] * 4
    assert [tasks[job]["recommended_memory"] for job in ("ours", "old", "nomads")] == [1024, 584, 584]
    return tasks, notes


@pytest.mark.parametrize("name", [*CLASHES, "role-task", "honoured", "some", "renamed"])
def test_labels_of_the_target_and_renamed_metrics_change_nothing(fleet, clean, name):
    tasks, notes = survey(fleet, name)
    for job, expected in clean[0].items():
        assert {**tasks[job], "backtest": None} == {**expected, "backtest": None}
    assert notes == clean[1]


def in_force(task, name):
    return task[f"recommended_{name}"] or task[name]


def test_no_missing_series_lowers_a_recommendation_without_a_stated_reason(fleet, clean):
    lowered = 0
    for place, series in enumerate(SERIES):
        tasks, notes = survey(fleet, f"without-{place}")
        for job, before in clean[0].items():
            after = tasks[job]
            if any(in_force(after, name) < in_force(before, name) for name in ("cpu", "memory")):
                lowered += 1
                assert set(after["warnings"] + notes) - set(before["warnings"] + clean[1]), (job, series[:2])
    # Such as the leader's peak, for which its scraped memory then stands in.
    assert lowered


@pytest.mark.parametrize(
    ("name", "is_recent", "note"),
    [
        ("labelled", False, 'cluster="b" marks another cluster'),
        ("same-hosts-known", False, 'cluster="b" marks'),
        ("unlabelled-now", True, "this Nomad does not have"),
    ],
)
def test_another_clusters_job_of_the_same_name_is_left_out(fleet, now, name, is_recent, note):
    end = now if is_recent else END
    result = fleet.report("--job=shared", f"--prometheus-label=env={name}", f"--end={end}", *SHORT)
    row = result.rows[key_of("shared")]
    assert (row["Container Count"], row["Recommended"]) == (2, 120)
    assert any("Left out 10 allocations" in each and note in each for each in result.environment["notes"])


@pytest.mark.parametrize(("name", "status"), [("unlabelled", 0), ("same-hosts", 2), ("no-hosts", 2)])
def test_clusters_that_cannot_be_told_apart_get_no_advice(fleet, name, status):
    result = fleet.report("--job=shared", f"--prometheus-label=env={name}", *SHORT, status=status)
    assert result.rows[key_of("shared")]["Recommended"] is None
    assert "--prometheus-label" in result.process.stdout + result.process.stderr
