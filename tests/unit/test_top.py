import subprocess
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from allocscope.commands.layout import fit
from allocscope.commands.top_allocation import AllocationPage
from allocscope.commands.top_columns import COLUMNS
from allocscope.commands.top_processes import ProcessTrees
from allocscope.commands.top_rows import GROUPINGS, rows
from allocscope.commands.top_table import SORTS, Choice, Table, select, summary
from allocscope.model import metrics
from allocscope.model.owner import Owner
from tests.lab.support import eventually
from tests.lab.synthetic import AGENT, BusyHost, Host

MB = 1 << 20


def table_of(window, grouping="owner", sort="cpu", filter=""):
    return [row.as_json() for row in select(rows(window, grouping), Choice(grouping, sort, filter))]


def cells(window, width, sort="cpu"):
    """The text in each column, by role and name."""
    listed = rows(window, "owner")
    table = Table(listed, Choice("owner", sort, ""), width)
    spans = {name: table.span(name) for name in table.columns}
    return {
        (row.key.role, row.name): {
            name: table.line(row)[start : start + size].strip() for name, (start, size) in spans.items()
        }
        for row in listed
    }


@pytest.fixture
def web():
    host = Host()
    first, second = host.allocate("web", mhz=500), host.allocate("web", mhz=500)
    host.use_cpu(first.task, 1000)
    with host.window(10) as window:
        host.use_cpu(first.task, 4)
        host.use_cpu(first.executor, 1)
        host.ask_consul(second.task, "/v1/kv/:key", 30, 900)
        host.charge(metrics.PROC_SCANS, second.executor, 2)
        host.sync(25)
    return window, first, second


def test_rates_are_those_of_the_window(web):
    window, first, second = web
    expected = {"pid": first.pids[first.task], "cpu_cores": 0.4, "cpu_hertz": 1e9, "cpu_reservation_ratio": 2}
    assert expected.items() <= table_of(window)[0].items()
    expected = {"alloc_id": second.id, "consul_requests_per_second": 3, "consul_bytes_per_second": 3000}
    assert expected.items() <= table_of(window, sort="requests")[0].items()
    assert {"role": "agent", "fsyncs_per_second": 5}.items() <= table_of(window, sort="syncs")[0].items()
    assert table_of(window, sort="scans")[0]["pid"] == second.pids[second.executor]


def test_groups_sum_helpers_but_set_only_tasks_against_reservations(web):
    window, first, _ = web
    expected = {
        "alloc_id": first.id,
        "pid": first.pids[first.task],
        "cpu_cores": 0.5,
        "cpu_reservation_ratio": 2,
    }
    assert expected.items() <= table_of(window, "alloc")[0].items()
    expected = {"nomad_job": "web", "allocations": 2, "cpu_cores": 0.5, "cpu_reservation_ratio": 1}
    assert expected.items() <= table_of(window, "job")[0].items()


def test_every_grouping_has_the_same_totals():
    with BusyHost(20).window(2) as window:
        pass
    for figure in ("cpu_cores", "memory_anon_bytes", "consul_bytes_per_second", "fsyncs_per_second"):
        totals = [sum(row[figure] or 0 for row in table_of(window, grouping)) for grouping in GROUPINGS]
        assert totals[0] > 0 and totals == pytest.approx([totals[0]] * len(GROUPINGS))


def test_filter(web):
    window, first, _ = web
    assert {row["role"] for row in table_of(window, filter=first.id[:6].upper())} == {
        "task",
        "executor",
        "logmon",
    }
    assert [row["role"] for row in table_of(window, filter="agent")] == ["agent"]


def test_a_probe_that_is_down_shows_as_unknown():
    host = Host()
    host.probes["fsync"] = 0
    with host.window() as window:
        host.use_cpu(AGENT, 1)
    [row] = rows(window, "owner")
    assert row.as_json()["fsyncs_per_second"] is None
    assert cells(window, 80, sort="syncs")["agent", ""]["syncs"] == "?"
    assert summary(window)[-1] == "Unknown (?): the fsync probe is down"


def test_zombies_are_unknown_where_processes_are_not_counted():
    host = Host()
    counted, uncounted = host.allocate("web"), host.allocate("api")
    host.gauges[metrics.PROCESSES] = {counted.task: 1}
    with host.window() as window:
        host.use_cpu(counted.task, 1)
    zombies = {row["alloc_id"]: row["zombie_processes"] for row in table_of(window) if row["role"] == "task"}
    assert zombies == {counted.id: 0, uncounted.id: None}


def test_a_task_that_is_not_measured_is_not_idle():
    host = Host()
    seen, unseen = host.allocate("web"), host.allocate("web", "machine", running=False)
    host.gauges[metrics.CPU_RESERVED][unseen.task] = 10**9
    host.gauges[metrics.TASK_MEASURED].clear()
    with host.window() as of_an_older_agent:
        host.use_cpu(seen.task, 1)
    host.gauges[metrics.TASK_MEASURED] = {seen.task: 1, unseen.task: 0}
    with host.window() as window:
        host.use_cpu(seen.task, 1)
    for each in (window, of_an_older_agent):
        assert set(cells(each, 160)["task", "web/machine"].values()) == {"?"}
        [job] = table_of(each, "job", filter="web")
        assert (job["cpu_cores"], job["cpu_reservation_ratio"], job["memory_anon_bytes"]) == (None,) * 3
        assert "no process is tied to 1 running task" in summary(each)[-1]


def test_ended_and_waiting_tasks_have_no_levels_and_a_measured_zero_shows():
    host = Host()
    small, ended, waiting = (
        host.allocate(job, running=job == "small") for job in ("small", "ended", "waiting")
    )
    host.gauges[metrics.MEMORY_ANON][small.task] = 0
    host.gauges[metrics.CPU_RESERVED][waiting.task] = 10**9
    with host.window(10) as window:
        host.use_cpu(ended.task, 1)
    shown = cells(window, 160)
    assert shown["task", "small/main"]["memory"] == "0"
    assert (shown["task", "ended/main"]["cpu"], shown["task", "ended/main"]["memory"]) == ("10.0", "")
    assert set(shown["task", "waiting/main"].values()) == {""}


@pytest.fixture
def troubled():
    host = Host()
    full, roomy, throttled = host.allocate("cache"), host.allocate("cache"), host.allocate("api")
    host.gauges[metrics.MEMORY_UNRECLAIMABLE] = {full.task: 120 * MB, roomy.task: 32 * MB}
    host.gauges[metrics.MEMORY_LIMIT] = dict.fromkeys((full.task, roomy.task), 128 * MB)
    host.gauges[metrics.MEMORY_SHARED][throttled.task] = 60 * MB
    with host.window(10) as window:
        host.charge(metrics.CPU_PERIODS, throttled.task, 100)
        host.charge(metrics.CPU_THROTTLED_PERIODS, throttled.task, 60)
        host.charge(metrics.TCP_SENT, throttled.task, 300 * MB)
        host.charge(metrics.DISK_READ, full.task, 50 * MB)
        for metric in (
            metrics.CPU_WAIT_SECONDS,
            metrics.MAJOR_FAULTS,
            metrics.DISK_WRITTEN,
            metrics.TCP_RECEIVED,
        ):
            host.charge(metric, Owner("host", process="backup"), 10**12)
    return window, full


def test_a_row_shows_its_worst_task_and_memory_includes_what_is_shared(troubled):
    jobs = {row["nomad_job"]: row for row in table_of(troubled[0], "job")}
    expected = {"memory_limit_ratio": 120 / 128, "memory_used_bytes": 174 * MB, "cpu_throttled_ratio": None}
    assert expected.items() <= jobs["cache"].items()
    expected = {"memory_limit_ratio": None, "memory_used_bytes": 111 * MB, "cpu_throttled_ratio": 0.6}
    assert expected.items() <= jobs["api"].items()


def test_80_columns_show_what_stands_out(troubled):
    shown = cells(troubled[0], 80)["task", "api/main"]
    assert {"throttled": "60.0", "limit": "", "sent": "30M", "read": "0"}.items() <= shown.items()


def test_a_pipe_gets_whole_names_and_every_column():
    host = Host()
    host.pids[Owner("docker_logger", host.allocate("a-job-with-a-long-name" * 9).id, "main")] = 7
    with host.window() as window:
        pass
    listed = rows(window, "owner")
    for width in (None, 80):
        table = Table(listed, Choice("owner", "cpu", ""), width, whole_names=True)
        text = "\n".join(map(table.line, listed))
        assert text.count("a-job-with-a-long-name" * 9 + "/main") == 4 and "docker_logger" in text
        assert width or COLUMNS.keys() - table.columns.keys() == {"disk"}


def test_the_page_of_an_allocation(troubled):
    window, full = troubled
    lines = [line.text for line in AllocationPage(full.id, window).lines(80)]
    assert [line.split()[1] for line in lines[3:6]] == ["task", "executor", "logmon"]
    assert "  Memory  120 MiB used, 128 MiB reserved, killed at 128 MiB" in lines
    assert max(map(cell_len, lines)) <= 80


def test_processes_are_listed_only_where_they_are_the_allocations():
    alloc_id = str(uuid.uuid4())
    with subprocess.Popen(["sh", "-c", "cat; true", alloc_id], stdin=subprocess.PIPE) as executor:

        def check():
            listed = ProcessTrees(alloc_id).read({executor.pid: "executor"})
            assert [each[1:4] for each in listed] == [(0, "executor", "sh"), (1, "", "cat")]

        eventually(check)
        assert ProcessTrees(str(uuid.uuid4())).read({executor.pid: "executor"}) == []


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_fits_80_columns_with_the_longest_of_everything(grouping):
    host = BusyHost(3)
    host.pids[Owner("docker_logger", host.allocate("日本語" * 40, "t" * 100).id, "t")] = 4_194_303
    with host.window(1e-6) as window:
        pass
    for sort in SORTS:
        table = Table(rows(window, grouping), Choice(grouping, sort, ""), 80)
        [width] = {cell_len(line) for line in [*table.heading(), *map(table.line, rows(window, grouping))]}
        assert width <= 80


@given(st.floats(0, 1e12), st.sampled_from(list(COLUMNS.values())))
def test_a_figure_takes_four_cells(value, column):
    assert len(column.show(value)) <= 4


@given(st.text(), st.integers(1, 30))
def test_any_name_fits_its_column(name, width):
    fitted = fit(name, width)
    assert fitted.isprintable() and cell_len(fitted) == width
