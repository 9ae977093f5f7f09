"""Every panel, variable and rule, on a Prometheus that scrapes the demo."""

import time

import pytest

from tests.lab import grafana
from tests.lab.support import eventually

# What the demo does not cause.
EMPTY = {
    "fleet": {"Alerts firing", "Orphans by job"},
    "node": {
        "Swap by role",
        "Failed Consul requests",
        "Suspects for the agent's own Consul load",
        "Orphans by allocation",
        "Dropped entries",
    },
}
# Whether anything is read from the disk depends on what the page cache holds.
UNCERTAIN = {"Disk reads by role"}


def page(demo, name, **chosen):
    return grafana.Page(demo.prometheus, name, time.time(), seconds=900, scrape_interval=1, **chosen)


def job_page(demo, kind):
    return page(demo, "job", namespace="default", nomad_job=demo.jobs[kind]["ID"])


def without_data(opened):
    return {panel["title"] for panel in opened.panels if not all(opened.run(panel))}


def highest(rows, heading):
    return max(rows, key=lambda row: row[heading], default={})


@pytest.fixture(scope="module", autouse=True)
def recent_events(demo):
    """Other tests may have kept the demo running for longer than an event's alert lasts."""
    demo.cause_oom()
    demo.toggle_eligibility(1)


@pytest.mark.parametrize("name", ["fleet", "node"])
def test_every_panel_and_variable_has_data(demo, name):
    def check():
        opened = page(demo, name)
        assert all(opened.options.values()), opened.options
        assert without_data(opened) <= EMPTY[name] | UNCERTAIN

    eventually(check)


def test_every_panel_of_the_job_dashboard_has_data_for_some_job(demo):
    def check():
        pages = [job_page(demo, kind) for kind in ("consul-polling", "proc-scans", "statedb-syncs", "oom")]
        assert all(all(opened.options.values()) for opened in pages)
        assert not set.intersection(*map(without_data, pages))

    eventually(check)


@pytest.mark.parametrize(
    ("title", "heading", "kind"),
    [
        ("Consul traffic by job", "Rate", "consul-polling"),
        ("/proc scans by job", "Rate", "proc-scans"),
        ("Restart loops by job", "Count", "statedb-syncs"),
        ("CPU over reservation", "Excess", "cpu-over-reservation"),
        ("CPU reserved and unused", "Unused", "cpu-under-reservation"),
        ("OOM kills by job", "Count", "oom"),
    ],
)
def test_the_fleet_dashboard_names_the_job(demo, title, heading, kind):
    def check():
        assert highest(page(demo, "fleet").table(title), heading).get("nomad_job") == demo.jobs[kind]["ID"]

    eventually(check)


def test_links_lead_from_the_fleet_to_the_pid_of_each_scanning_executor(demo):
    def check():
        fleet = page(demo, "fleet")
        [node] = fleet.table("Nodes")
        rows = fleet.click("Nodes", node, "instance").table("/proc scans by allocation and PID")
        scanners = [row for row in rows if row.get("nomad_job") == demo.jobs["proc-scans"]["ID"]]
        assert {row["alloc_id"] for row in scanners} == set(demo.allocs["proc-scans"])
        for row in scanners:
            with open(f"/proc/{row['pid']}/cmdline") as file:
                _, command, settings = file.read().split("\0")[:3]
            assert command == "executor"
            assert row["alloc_id"] in settings

    eventually(check)


def test_the_job_dashboard_gives_the_reservation_of_the_job_file(demo):
    job = demo.jobs["cpu-under-reservation"]
    [row] = job_page(demo, "cpu-under-reservation").table("Tasks")
    assert [row["alloc_id"]] == demo.allocs["cpu-under-reservation"]
    assert row["CPU reserved"] == job["TaskGroups"][0]["Tasks"][0]["Resources"]["CPU"]
    assert row["Against reservation"] < 0.1


def test_every_recording_rule_has_data(demo):
    def check():
        assert [
            rule["record"] for rule in grafana.rules("recording") if not demo.prometheus.query(rule["expr"])
        ] == []

    eventually(check)


def test_the_alerts_see_each_load_and_name_its_job(demo):
    def check():
        jobs = {}
        for rule in grafana.rules("alerts"):
            # A young demo fills only a part of five minutes, which would dilute its rates.
            for labels, _ in demo.prometheus.query(rule["expr"].replace("[5m]", "[15s]")):
                jobs.setdefault(rule["labels"]["kind"], set()).add(labels.get("nomad_job"))
        assert jobs.keys() >= {"consul-polling", "proc-scans", "statedb-syncs"}
        for kind in ("cpu-over-reservation", "cpu-under-reservation", "terminal-evals", "oom"):
            assert demo.jobs[kind]["ID"] in jobs.get(kind, ())
        assert jobs.get("restart-loop") == {demo.jobs["statedb-syncs"]["ID"]}
        assert not jobs.keys() & {"probe-down", "allocscope-down", "agent-memory", "consul-connection-cap"}

    eventually(check)
