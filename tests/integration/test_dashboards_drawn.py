"""The dashboards as Grafana's own front-end packages draw them, in Chromium, on a real Prometheus."""

import pytest

from tests.casebook import book, fleet
from tests.lab import made_up_fleet
from tests.lab.drawing import Screen, assert_drawn_well, assert_links_lead_somewhere
from tests.lab.made_up_fleet import END, ODD_NAME, SCRAPES, Node, prometheus_with, scraped

# What is left of a laptop's 768 pixels below Grafana's own bar.
FIRST_SCREEN = 690
WRONG = "What is wrong, and who does it"


@pytest.fixture(scope="module")
def healthy(module_lab, browser):
    return Screen(browser, prometheus_with(module_lab, made_up_fleet.healthy_fleet()), END)


@pytest.fixture(scope="module")
def troubled(module_lab, browser):
    return Screen(browser, prometheus_with(module_lab, made_up_fleet.troubled_fleet()), END)


@pytest.fixture(scope="module")
def casebook(module_lab, browser):
    return Screen(browser, prometheus_with(module_lab, fleet.history()), END, fleet.SECONDS)


def cells(screen, title, *headings):
    return [tuple(row[heading] for heading in headings) for row in screen.panel(title).rows]


@pytest.mark.parametrize(
    ("name", "chosen"),
    [("fleet", {}), ("node", {}), ("job", {"nomad_job": "storefront"}), ("job", {"nomad_job": "idle"})],
)
def test_a_healthy_fleet_looks_healthy_and_nothing_is_unknown(healthy, name, chosen):
    healthy.show(name, "light", **chosen)
    assert healthy.panels[0].text == "Healthy"
    assert max(panel.bottom for panel in healthy.panels) <= FIRST_SCREEN
    assert_drawn_well(healthy.open_rows())
    assert [panel.title for panel in healthy.panels if panel.text in ("Unknown", "Not measured")] == []
    assert [panel.title for panel in healthy.panels if any("?" in row.values() for row in panel.rows)] == []


def test_the_fleet_opens_with_the_gravest_finding_and_what_is_unknown(troubled):
    troubled.show("fleet")
    assert troubled.panel("Verdict").text == "Critical"
    found = cells(troubled, WRONG, "Severity", "Node", "Job", "Who")
    assert found[0] == ("critical", "starved:14646", "transcoder", "task")
    assert [severity for severity, *_ in found] == ["critical", "warning", "warning", "info", "info"]
    assert ("warning", "starved:14646", "", "backup") in found
    gaps = cells(troubled, "What is unknown", "Node", "What, and why")
    assert [node.partition(":")[0] for node, _ in gaps] == ["gone", "clashing", "blind", "podman", "blind"]
    assert "label role" in gaps[1][1] and "honor_labels" in gaps[1][1]
    assert "consul probe is down" in gaps[2][1]


def test_the_table_of_nodes_has_each_verdict_and_no_zero_for_the_unknown(troubled):
    rows = {
        row["Node"].partition(":")[0]: row
        for row in troubled.show("fleet").open_rows("Nodes").panel("All nodes").rows
    }
    assert {name: row["Verdict"] for name, row in rows.items()} == {
        "starved": "Critical",
        "scanning": "Warning",
        "gone": "A node is silent",
        **dict.fromkeys(("blind", "podman", "clashing"), "Partly unknown"),
        "healthy": "Healthy",
    }
    assert (rows["blind"]["From Consul"], rows["clashing"]["Nomad's CPU"]) == ("?", "?")
    assert rows["healthy"]["From Consul"] == "0 B/s"


def test_one_click_leads_from_the_fleet_to_the_culprits_pids(troubled):
    troubled.follow(dict(troubled.show("fleet").panel(WRONG).links)["scanning:14646"])
    culprits = cells(troubled, "The culprits' allocations and PIDs", "Job", "Role", "PID")
    assert sorted(culprits) == [("legacy-workers", "executor", pid) for pid in ("1004", "1007", "1010")]
    assert troubled.panel("The culprits' allocations and PIDs").bottom <= FIRST_SCREEN


def test_a_node_with_a_probe_down_does_not_look_healthy(troubled):
    troubled.show("node", node="blind:14646").open_rows("Consul")
    assert troubled.panel("Verdict").text == "Partly unknown"
    assert troubled.panel("Received from Consul").text == "Not measured"


def test_a_link_carries_a_name_with_the_characters_of_urls(troubled):
    troubled.follow(dict(troubled.show("fleet").panel(WRONG).links)[ODD_NAME])
    assert troubled.variables["nomad_job"]["value"] == ODD_NAME
    assert cells(troubled, "Its tasks", "CPU") == [("1250 MHz",)]


@pytest.mark.parametrize(
    ("name", "chosen"),
    [("fleet", {}), ("node", {"node": "starved:14646"}), ("job", {"nomad_job": "storefront"})],
)
def test_troubles_are_drawn_well_and_every_link_leads_somewhere(troubled, name, chosen):
    assert_drawn_well(troubled.show(name, **chosen).open_rows())
    assert_links_lead_somewhere(troubled)


@pytest.mark.parametrize(
    "scene",
    [
        each if each == "no-cgroups" else pytest.param(each, marks=pytest.mark.slow)
        for each in book.SCENE_NAMES
    ],
)
def test_a_real_trouble_has_the_findings_of_diagnose_and_the_culprits_of_harm_come_first(casebook, scene):
    findings = book.Answer(book.recorded(scene, "troubled")).findings
    assert_drawn_well(casebook.show("node", node=scene))
    # A kind's first row is its gravest. A later one may be of a job that does no harm.
    first_rows = dict(reversed(cells(casebook, WRONG, "Finding", "Severity")))
    assert first_rows == {kind: finding["severity"] for kind, finding in findings.items()}
    harm = [finding for finding in findings.values() if finding["severity"] != "info"]
    if blamed := {culprit["nomad_job"] or "" for finding in harm for culprit in finding["culprits"]}:
        assert casebook.panel("The culprits' allocations and PIDs").rows[0].get("Job", "") in blamed


def test_the_job_for_which_the_agent_keeps_consul_busy_is_named(casebook):
    casebook.show("node", node=book.CASES["busy_templates"].SCENE).open_rows("Consul")
    assert cells(casebook, "For whom the agent calls Consul", "Job")[0] == ("router",)


def test_a_jobs_own_harm_comes_before_that_of_its_neighbours(casebook):
    casebook.show("job", nomad_job="capped")
    own, *others = cells(
        casebook, "What is wrong on its nodes, and who does it", "Finding", "Job", "Severity"
    )
    assert own == ("cpu-throttled", "capped", "warning")
    assert others[0][2] == "critical"


def test_a_node_that_was_never_scraped_is_listed_as_unknown(healthy):
    assert "no allocscope was scraped" in healthy.show("node", node="mistyped").panel("What is unknown").text


def test_two_clusters_in_one_store_are_told_apart(module_lab, browser):
    nodes = {"east": Node("one"), "west": Node("two")}
    for node, cores in zip(nodes.values(), (0.2, 0.4), strict=True):
        node.run("web", cores)

    def history():
        for number in range(SCRAPES):
            for cluster, node in nodes.items():
                node.advance()
                yield from scraped(node, f"{node.name}:14646", number, env=cluster)

    screen = Screen(browser, prometheus_with(module_lab, history()), END, width=1920, height=1080)
    assert "several clusters" in screen.show("job").panel("What is unknown").text
    assert_drawn_well(screen.show("job", cluster="west").open_rows())
    assert (screen.panel("CPU used").text, screen.panel("What is unknown").text) == ("1000 MHz", "Nothing")
    for name in ("fleet", "node"):
        assert_drawn_well(screen.show(name, cluster="east").open_rows())
        assert screen.panel("Tasks' CPU").text == "0.20 cores"
