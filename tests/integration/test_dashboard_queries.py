"""The dashboards over a small fleet with known loads, and with everything that upsets a join."""

import pytest

from allocscope.model import metrics
from allocscope.model.owner import Owner
from tests.lab import grafana, made_up_fleet, synthetic
from tests.lab.grafana import Page
from tests.lab.made_up_fleet import END, INTERVAL, SCRAPES, prometheus_with, scraped

ODD_NAMES = (
    "a.c",
    "abc",
    "a|b",
    'say"hi"',
    "it's",
    "back\\slash",
    "x&y=1#z+%20",
    "(un[closed",
    "007",
    "größe/1",
)
# `twin` is a second allocscope on the host of `one`, and `coarse` is scraped at level=job.
ONE, TWIN, TWO, COARSE = "one:14646", "one:14647", "[::1]:14646", "coarse:14646"
NEW_PID = 77777


class Node(made_up_fleet.Node):
    """`web` uses 0.2 cores, which is 500 MHz, of 100 MHz. Its executor scans /proc twice a second."""

    def __init__(self, name, agents=1):
        super().__init__(name, agents)
        self.web = self.run("web", 0.2, name)
        del self.cores_of[self.web.executor]

    def advance(self):
        self.charge(metrics.PROC_SCANS, self.web.executor, 2 * INTERVAL)
        self.charge(metrics.PROC_SCANS, Owner("host", process="top"), INTERVAL)
        super().advance()


def lines_of(node, instance, number):
    for line in scraped(node, instance, number, "job" if instance == COARSE else "alloc"):
        yield line
        if instance == ONE and f'pid="{synthetic.AGENT_PID}"' in line:
            yield line.replace(f'pid="{synthetic.AGENT_PID}"', 'pid="901"')


def history():
    one, two, coarse = Node("one", agents=2), Node("two"), Node("coarse")
    for number, name in enumerate(ODD_NAMES):
        two.run(name, 0.001, mhz=10 + number)
    two.run("web", 0.001, mhz=3000, namespace="other")
    two.run("idle", mhz=400)
    two.run("half-seen", 0.01, mhz=5000)
    two.run("half-seen", measured=False, mhz=5000)
    two.charge(metrics.OOM_KILLS, two.allocate("killed-long-ago", running=False).task, 9)
    for number in range(SCRAPES):
        if number == 30:
            brief = one.allocate("brief", running=False)
            one.use_cpu(brief.task, 2)
            one.charge(metrics.OOM_KILLS, brief.task, 1)
            two.pids[two.web.executor] = NEW_PID
        if number in (41, 42, 60):
            one.ledger.count(metrics.NODE_UPDATE_EVALS, 7, "default", "nightly", "terminal")
        if number == 72:
            young = two.run("young", mhz=50)
        if number >= 72:
            two.use_cpu(young.task, 0.02 * INTERVAL / (2 if number == 72 else 1))
        if number == 78:
            one.pids[one.web.executor] = NEW_PID
        for node in (one, two, coarse):
            node.advance()
        for instance, node in ((ONE, one), (TWIN, one), (TWO, two), (COARSE, coarse)):
            yield from lines_of(node, instance, number)


@pytest.fixture(scope="module")
def prometheus(module_lab):
    return prometheus_with(module_lab, history())


@pytest.fixture
def page(prometheus):
    return lambda name, seconds=900, **chosen: Page(prometheus, name, END, seconds, **chosen)


def column(rows, key, heading):
    assert len({row.get(key) for row in rows}) == len(rows)
    return {row.get(key): pytest.approx(row[heading]) for row in rows}


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("fleet", {}),
        ("fleet", {"node": [ONE, TWO], "nomad_job": list(ODD_NAMES)}),
        *(("node", {"node": node}) for node in (ONE, TWO, COARSE, "gone")),
        *(("job", {"nomad_job": job}) for job in ("web", 'say"hi"', "gone")),
    ],
)
def test_no_query_fails(page, name, chosen):
    opened = page(name, **chosen)
    readers = {"stat": opened.figure, "table": opened.table, "timeseries": opened.lines}
    shown = [readers[panel["type"]](panel["title"]) for panel in opened.panels]
    assert any(shown) or "gone" in chosen.values()


def test_the_fleet_counts_a_host_with_two_allocscopes_and_two_agents_once(page):
    fleet = page("fleet")
    assert fleet.figure("Nodes") == 3
    assert fleet.figure("Allocations") == 3 + len(ODD_NAMES) + 5
    assert fleet.figure("Nomad's CPU") == pytest.approx(0.3, rel=0.05)
    assert [row["/proc scans"] for row in fleet.table("All nodes")] == pytest.approx([3, 3, 3, 3])
    over = max(fleet.table("CPU over reservation"), key=lambda row: row["Excess"])
    assert (over["nomad_job"], over["Excess"]) == ("web", pytest.approx(1200))


def test_an_idle_task_leaves_its_reservation_unused_and_an_unmeasured_one_does_not(page):
    unused = {row["nomad_job"]: row["Unused"] for row in page("fleet").table("CPU reserved and unused")}
    assert unused["idle"] == pytest.approx(400)
    assert "half-seen" not in unused
    assert page("job", nomad_job="idle").figure("CPU used") == 0
    half_seen = page("job", nomad_job="half-seen")
    assert [half_seen.figure(title) for title in ("CPU used", "Of reserved", "RAM used")] == [None] * 3
    assert sorted(row.get("CPU", -1) for row in half_seen.table("Its tasks")) == pytest.approx([-1, 25])


@pytest.mark.parametrize("node", [ONE, TWIN])
def test_either_of_two_allocscopes_can_be_chosen(page, node):
    assert page("fleet", node=node).figure("Nodes") == 1
    assert page("node", node=node).lines("/proc scans by role")["executor"][-1] == pytest.approx(2)


@pytest.mark.parametrize("seconds", [900, 3600], ids=["scraped throughout", "first scraped within the range"])
def test_first_events_count_and_older_ones_do_not(page, seconds):
    fleet, node = page("fleet", seconds), page("node", seconds, node=ONE)
    assert column(fleet.table("OOM kills"), "nomad_job", "Count") == {"brief": 1}
    assert column(fleet.table("Needless evaluations"), "nomad_job", "Count") == {"nightly": 21}
    assert sum(node.lines("Evaluations caused by this node")["terminal"]) == 21
    assert page("fleet", seconds, node=TWO).table("OOM kills") == []


def test_a_killed_allocation_is_named_after_its_series_have_expired(page):
    assert column(
        page("node", node=ONE).table("Starts and OOM kills by allocation"), "nomad_job", "OOM kills"
    ) == {"brief": 1}


def test_nothing_counted_is_zero_and_nothing_scraped_is_unknown(page):
    assert set(page("node", node=TWO).lines("Consul requests by route")["none"]) == {0}
    assert page("node", node="gone").lines("Consul requests by route") == {}
    assert page("fleet", node=ONE).figure("With harm") == 0
    assert page("fleet", node="gone").figure("With harm") is None


def test_a_row_has_the_current_pid_and_a_host_process_keeps_its_row(page):
    rows = page("node", node=TWO).table("/proc scans by allocation and PID")
    assert {(row["role"], row.get("nomad_job"), row.get("pid"), round(row["Scans"], 6)) for row in rows} == {
        ("executor", "web", str(NEW_PID), 2),
        ("host", None, None, 1),
    }


def test_an_owner_with_two_pids_has_one_row_and_no_pid(page):
    """A backfill has no staleness markers, so the executor's old PID lingers, as after a restart."""
    node = page("node", node=ONE)
    assert column(node.table("/proc scans by allocation and PID"), "role", "Scans") == {
        "executor": 2,
        "host": 1,
    }
    rows = node.table("CPU by allocation and PID") + node.table("/proc scans by allocation and PID")
    assert {row["role"] for row in rows if "pid" in row} == {"task"}


def test_at_the_job_level_only_allocations_are_missing(page):
    node = page("node", node=COARSE)
    assert column(node.table("/proc scans by job"), "nomad_job", "Scans") == {"web": 2}
    assert node.table("/proc scans by allocation and PID") == []


def test_a_job_is_summed_over_its_nodes_and_its_namespace_only(page):
    job = page("job", namespace="default", nomad_job="web")
    assert job.options["node"] == sorted([ONE, TWIN, TWO, COARSE])
    assert job.figure("CPU used") == pytest.approx(1500)
    assert job.figure("CPU reserved") == 300
    assert job.figure("Nodes") == 3
    tasks = job.table("Its tasks")
    assert column(tasks, "task", "CPU") == {"one": 500, "two": 500}
    assert column(tasks, "task", "Of reserved") == {"one": 5, "two": 5}
    assert {(row["task_group"], row.get("pid")) for row in tasks} == {
        ("group", None),
        ("group", str(NEW_PID)),
    }
    assert [line[-1] for line in job.lines("CPU by allocation").values()] == pytest.approx([500, 500])


def test_a_task_that_is_two_minutes_old_does_not_look_idle(page):
    job = page("job", nomad_job="young")
    [task] = job.table("Its tasks")
    assert (task["CPU"], task["Of reserved"]) == pytest.approx((50, 1), rel=0.05)
    assert job.figure("Of reserved") == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_any_job_name_selects_that_job_alone(page, name):
    assert name in page("fleet").options["nomad_job"]
    job = page("job", nomad_job=name)
    assert job.options["node"] == [TWO]
    assert job.figure("CPU reserved") == pytest.approx(10 + ODD_NAMES.index(name))


def test_the_job_picker_narrows_a_nodes_tables_of_allocations(page):
    rows = page("node", node=TWO, nomad_job="abc").table("CPU by allocation and PID")
    assert {row["nomad_job"] for row in rows if "alloc_id" in row} == {"abc"}


def recorded(lab, **target_labels):
    node = Node("one")

    def lines():
        for number in range(SCRAPES):
            node.advance()
            yield from scraped(node, ONE, number, **target_labels)

    prometheus = prometheus_with(lab, lines())
    ours = ("role", "namespace", "nomad_job", "task_group")
    return {
        (
            rule["record"],
            *(labels.get(name) for name in ours if name in rule["record"] or "task_group:" in rule["record"]),
        ): round(value, 3)
        for rule in grafana.rules("recording")
        for labels, value in prometheus.query(rule["expr"], time=END)
    }


def test_recording_rules_are_the_same_under_target_labels_that_clash(module_lab):
    plain = recorded(module_lab)
    assert plain["task_group:allocscope_task_cpu_hertz:rate5m", None, "default", "web", "group"] == 500e6
    assert (
        recorded(module_lab, role="client", namespace="monitoring", nomad_job="allocscope", task="agent")
        == plain
    )
