import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from allocscope.commands.layout import fit
from allocscope.commands.top_rows import GROUPINGS, rows
from allocscope.commands.top_table import COLUMNS, SORTS, Choice, Table, select, summary
from allocscope.model import metrics
from allocscope.model.owner import Owner
from tests.lab.synthetic import AGENT, BusyHost, Host


def table_of(window, grouping="owner", sort="cpu", filter=""):
    return [row.as_json() for row in select(rows(window, grouping), Choice(grouping, sort, filter))]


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
        totals = [sum(row[figure] for row in table_of(window, grouping)) for grouping in GROUPINGS]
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
    assert Table([row], Choice("owner", "cpu", ""), 80).line(row).split()[-2:] == ["?", "0"]
    assert summary(window)[-1] == "Unknown (?): the fsync probe is down"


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
