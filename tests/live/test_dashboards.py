"""The dashboards, drawn from a Prometheus that scrapes the demo."""

import time

import pytest

from tests.lab import grafana
from tests.lab.drawing import Screen, assert_drawn_well, assert_links_lead_somewhere
from tests.lab.support import eventually

WRONG = "What is wrong, and who does it"


@pytest.fixture
def screen(demo, browser):
    def judged():
        assert demo.prometheus.query('allocscope_finding{kind="proc-scans"}')

    eventually(judged, timeout=150)
    return Screen(browser, demo.prometheus, time.time(), seconds=300, scrape_interval=1)


def test_every_panel_is_drawn_and_every_link_leads_somewhere(demo, screen):
    assert_drawn_well(screen.show("fleet").open_rows(), whole_cells=False)
    assert_links_lead_somewhere(screen)
    assert_drawn_well(
        screen.show("job", nomad_job=demo.jobs["proc-scans"]["ID"]).open_rows(), whole_cells=False
    )
    assert_drawn_well(screen.show("node").open_rows(), whole_cells=False)
    assert [panel.title for panel in screen.panels if panel.text == "Unknown"] == []


def test_the_fleet_leads_to_the_pid_of_each_scanning_executor(demo, screen):
    job = demo.jobs["proc-scans"]["ID"]
    wrong = screen.show("fleet").panel(WRONG)
    [node] = {row["Node"] for row in wrong.rows if row["Job"] == job}
    rows = screen.follow(dict(wrong.links)[node]).panel("The culprits' allocations and PIDs").rows
    scanners = [row for row in rows if (row["Job"], row["Role"]) == (job, "executor")]
    assert {row["Allocation"] for row in scanners} == {each[:8] for each in demo.allocs["proc-scans"]}
    for row in scanners:
        with open(f"/proc/{row['PID']}/cmdline") as file:
            _, command, settings = file.read().split("\0")[:3]
        assert command == "executor"
        assert row["Allocation"] in settings


def test_the_job_dashboard_gives_the_reservation_of_the_job_file(demo):
    job = demo.jobs["cpu-under-reservation"]
    page = grafana.Page(demo.prometheus, "job", time.time(), 900, 1, nomad_job=job["ID"])
    [row] = page.table("Its tasks")
    assert [row["alloc_id"]] == demo.allocs["cpu-under-reservation"]
    assert row["Of reserved"] < 0.1
    [reserved] = (
        line for name, line in page.lines("CPU by task group").items() if name.startswith("Reserved")
    )
    assert reserved[-1] == job["TaskGroups"][0]["Tasks"][0]["Resources"]["CPU"]


def test_every_recording_rule_has_data(demo):
    def check():
        assert [
            rule["record"] for rule in grafana.rules("recording") if not demo.prometheus.query(rule["expr"])
        ] == []

    eventually(check)
