"""The dashboards over a small fleet with known loads, and with everything that upsets a join."""

import pytest

from allocscope.model import metrics
from allocscope.model.owner import Owner
from tests.lab import grafana, synthetic
from tests.lab.grafana import Page
from tests.lab.prometheus import Prometheus

INTERVAL, SCRAPES = 15, 81
START = 1_750_000_200
END = START + INTERVAL * (SCRAPES - 1)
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


class Node(synthetic.Host):
    """`web` uses 0.2 cores, which is 500 MHz, of 100 MHz. Its executor scans /proc twice a second."""

    def __init__(self, name, agents=1):
        super().__init__()
        self.name, self.others = name, []
        self.web = self.allocate("web", name)
        self.ledger.replace(metrics.NODE_INFO, {(f"{name}-{n}", name, "1.3.14"): 1 for n in range(agents)})
        self.ledger.replace(metrics.ALLOCATIONS, {("live",): 1})

    def advance(self):
        self.use_cpu(self.web.task, 0.2 * INTERVAL)
        self.use_cpu(synthetic.AGENT, 0.1 * INTERVAL)
        self.charge(metrics.PROC_SCANS, self.web.executor, 2 * INTERVAL)
        self.charge(metrics.PROC_SCANS, Owner("host", process="top"), INTERVAL)
        for allocation in self.others:
            self.use_cpu(allocation.task, 0.001 * INTERVAL)
        self.clock += INTERVAL


def lines_of(node, instance, number):
    for line in node.scrape().decode().splitlines():
        name, _, rest = line.partition("{") if "{" in line else line.replace(" ", "{} ").partition("{")
        if line.startswith("#") or (instance == COARSE and is_per_allocation(name)):
            continue
        # The made-up hosts number their allocations alike.
        rest = rest.replace('alloc_id="', f'alloc_id="{node.name}-').replace(f'"{node.name}-"', '""')
        comma = "" if rest.startswith("}") else ","
        sample = f'{name}{{job="allocscope",instance="{instance}"{comma}{rest} {START + number * INTERVAL}\n'
        yield sample
        if instance == ONE and f'pid="{synthetic.AGENT_PID}"' in sample:
            yield sample.replace(f'pid="{synthetic.AGENT_PID}"', 'pid="901"')
    yield f'up{{job="allocscope",instance="{instance}"}} 1 {START + number * INTERVAL}\n'


def is_per_allocation(name):
    return any(metrics.PREFIX + metric.name == name for metric in metrics.TABLE if metric.level == "alloc")


def history():
    one, two, coarse = Node("one", agents=2), Node("two"), Node("coarse")
    two.others = [two.allocate(name, mhz=10 + number) for number, name in enumerate(ODD_NAMES)]
    two.others.append(two.allocate("web", mhz=3000, namespace="other"))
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
            young = two.allocate("young", mhz=50)
        if number >= 72:
            two.use_cpu(young.task, 0.02 * INTERVAL / (2 if number == 72 else 1))
        if number == 78:
            one.pids[one.web.executor] = NEW_PID
        for node in (one, two, coarse):
            node.advance()
        for instance, node in ((ONE, one), (TWIN, one), (TWO, two), (COARSE, coarse)):
            yield from lines_of(node, instance, number)
    yield "# EOF\n"


@pytest.fixture(scope="module")
def prometheus(module_lab):
    path = module_lab.directory / "history.txt"
    path.write_text("".join(history()))
    return Prometheus(module_lab, backfill=path)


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
    assert any(shown) == ("gone" not in chosen.values())


def test_the_fleet_counts_a_host_with_two_allocscopes_and_two_agents_once(page):
    fleet = page("fleet")
    assert fleet.figure("Nodes") == fleet.figure("Live allocations") == 3
    assert fleet.figure("Unreachable") == fleet.figure("Probes down") == 0
    assert fleet.figure("Nomad's CPU against tasks") == pytest.approx(0.3 / 0.62, rel=0.01)
    assert fleet.lines("CPU by role")["agent"][-1] == pytest.approx(0.3)
    assert [row["/proc scans"] for row in fleet.table("Nodes")] == pytest.approx([3, 3, 3])
    assert column(fleet.table("/proc scans by job"), "nomad_job", "Rate") == {"web": 6}
    over = max(fleet.table("CPU over reservation"), key=lambda row: row["Excess"])
    assert (over["nomad_job"], over["Excess"], over["Reserved"]) == ("web", pytest.approx(1200), 300)


@pytest.mark.parametrize("node", [ONE, TWIN])
def test_either_of_two_allocscopes_can_be_chosen(page, node):
    assert page("fleet", node=node).figure("Nodes") == 1
    assert page("node", node=node).lines("/proc scans by role")["executor"][-1] == pytest.approx(2)


@pytest.mark.parametrize("seconds", [900, 3600], ids=["scraped throughout", "first scraped within the range"])
def test_first_events_count_and_older_ones_do_not(page, seconds):
    fleet, node = page("fleet", seconds), page("node", seconds, node=ONE)
    assert fleet.figure("OOM kills") == 1
    assert column(fleet.table("OOM kills by job"), "nomad_job", "Count") == {"brief": 1}
    assert column(fleet.table("Needless evaluations by job"), "nomad_job", "Count") == {"nightly": 21}
    assert sum(node.lines("Evaluations caused by this node")["terminal"]) == 21
    assert node.lines("OOM kills") == {"task": [1]}
    assert page("node", seconds, node=TWO).lines("OOM kills") == {}


def test_a_killed_allocation_is_named_after_its_series_have_expired(page):
    assert column(page("node", node=ONE).table("OOM kills by allocation"), "nomad_job", "Kills") == {
        "brief": 1
    }


def test_no_kill_is_zero_and_no_data_is_unknown(page):
    assert page("fleet", node=TWO).figure("OOM kills") == 0
    assert page("fleet", node="gone").figure("OOM kills") is None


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
    assert {row["pid"] for row in node.table("Nomad agents")} == {"900", "901"}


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
    tasks = job.table("Tasks")
    assert column(tasks, "task", "CPU used") == {"one": 500, "two": 500}
    assert column(tasks, "task", "Against reservation") == {"one": 5, "two": 5}
    assert {(row["task_group"], row.get("pid")) for row in tasks} == {
        ("group", None),
        ("group", str(NEW_PID)),
    }
    assert sorted(line[-1] for line in job.lines("CPU by allocation").values()) == pytest.approx(
        [100, 500, 500]
    )


def test_a_task_that_is_two_minutes_old_does_not_look_idle(page):
    job = page("job", nomad_job="young")
    [task] = job.table("Tasks")
    assert (task["CPU used"], task["CPU reserved"]) == (pytest.approx(50, rel=0.05), 50)
    assert job.figure("CPU against reservation") == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_link_carries_any_job_name_to_that_job_alone(page, name):
    fleet = page("fleet", nomad_job=name)
    assert name in fleet.options["nomad_job"]
    [row] = fleet.table("CPU reserved and unused")
    job = fleet.click("CPU reserved and unused", row, "nomad_job")
    assert job.options["node"] == [TWO]
    assert column(job.table("Tasks"), "task", "CPU reserved") == {"main": 10 + ODD_NAMES.index(name)}


def test_the_rules_run_too(prometheus):
    firing = {
        (rule["labels"]["kind"], labels["instance"])
        for rule in grafana.rules("alerts")
        for labels, _ in prometheus.query(rule["expr"], time=END)
    }
    everywhere = {
        (kind, node) for kind in ("proc-scans", "cpu-over-reservation") for node in (ONE, TWIN, TWO, COARSE)
    }
    assert firing == everywhere | {
        ("terminal-evals", ONE),
        ("terminal-evals", TWIN),
        ("cpu-under-reservation", TWO),
    }
