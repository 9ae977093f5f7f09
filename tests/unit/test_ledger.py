import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.attribution import ids, ledger
from allocscope.attribution.ledger import Ledger
from allocscope.attribution.levels import Levels
from allocscope.attribution.registry import Registry
from allocscope.attribution.rows import Rows
from allocscope.exporter.render import render_ledger
from allocscope.model import metrics
from allocscope.model.owner import Job, Owner
from allocscope.signals.starts import Starts
from tests.lab.agent import Scrape

WEB = Owner("task", "a1", "web")
JOB = Job("default", "shop", "front")
TASK_ID = ids.make_id(7, "task")


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def book(clock):
    return Ledger(clock)


def scrape(book, level="alloc"):
    return Scrape(b"".join(render_ledger(book, level)).decode())


def levels(book, name="proc_scans_total"):
    return [scrape(book).sum(prefix + name) for prefix in ("", "job_", "node_")]


def test_counts_made_before_the_job_is_known_reach_it_once(book):
    book.charge(metrics.PROC_SCANS, WEB, 3)
    assert levels(book) == [3, 0, 3]
    book.place({"a1": JOB})
    book.place({"a1": JOB})
    book.charge(metrics.PROC_SCANS, WEB, 2)
    assert levels(book) == [5, 5, 5]


@pytest.mark.parametrize(("known", "dropped"), [({"a2": JOB}, 1), ({"a1": JOB}, 0), ({}, 0)])
def test_counts_that_never_reach_a_job_are_counted_as_dropped(book, clock, known, dropped):
    book.charge(metrics.PROC_SCANS, WEB, 3)
    book.charge(metrics.PROC_SCANS, Owner("host", process="cron"), 1)
    book.account(Owner("logmon", "a1", "web"))
    book.place(known)
    for seconds, expected in [(299, 0), (1, dropped), (300, dropped)]:
        clock.now += seconds
        book.expire()
        assert scrape(book).sum("dropped_total", table="job_names") == expected


def test_each_level_expires_in_its_time(book, clock):
    book.place({"a1": JOB})
    book.charge(metrics.PROC_SCANS, WEB, 3)
    book.count(metrics.JOB_REVIVALS, 1, "default", "shop")
    book.place({})
    for seconds, expected in [(299, [3, 3, 3]), (1, [0, 3, 3]), (3598, [0, 3, 3]), (2, [0, 0, 3])]:
        clock.now += seconds
        book.expire()
        assert levels(book) == expected
    assert set(scrape(book).samples) == {"node_proc_scans_total"}


def test_compacting_shrinks_a_sparse_table_and_keeps_its_order(book):
    table = book.new_table()
    table.update(dict.fromkeys(range(10_000, 0, -1)))
    for key in range(4, 10_001):
        del table[key]
    book.compact()
    assert list(table) == [3, 2, 1]
    assert sys.getsizeof(table) < 1000


def test_compacting_keeps_every_series_and_its_cells(book):
    book.place({"a1": JOB})
    cell = book.cell(book.account(WEB), metrics.PROC_SCANS)
    cell.add(1)
    series = book.owned[metrics.PROC_SCANS].owner
    series.update(dict.fromkeys(range(1000)))
    for key in range(1000):
        del series[key]
    sparse = sys.getsizeof(series)
    book.compact()
    assert sys.getsizeof(series) < sparse
    cell.add(1)
    book.charge(metrics.PROC_SCANS, WEB, 1)
    assert levels(book) == [3, 3, 3]


def test_a_gauge_ends_with_its_owner(book):
    book.place({"a1": JOB})
    book.gauge(metrics.CPU_RESERVED, {WEB: 5})
    assert scrape(book).select("task_cpu_reserved_hertz")[0].labels == {"alloc_id": "a1", "task": "web"}
    assert levels(book, "task_cpu_reserved_hertz") == [5, 5, 5]
    book.gauge(metrics.CPU_RESERVED, {})
    assert set(scrape(book).samples) == {"node_task_cpu_reserved_hertz"}
    assert scrape(book).value("node_task_cpu_reserved_hertz") == 0


def test_series_past_the_bounds_still_count_for_the_node(book, monkeypatch):
    for bound in ("MAX_OWNER_SERIES", "MAX_JOB_SERIES", "MAX_NODE_SERIES_OF_A_METRIC"):
        monkeypatch.setattr(ledger, bound, 2)
    book.place({"a1": JOB})
    for code in range(200, 210):
        book.charge(metrics.CONSUL_REQUESTS, WEB, 1, "GET", "other", str(code))
    assert levels(book, "consul_requests_total") == [2, 2, 10]
    assert scrape(book).by("node_consul_requests_total", "code") == {"200": 1, "201": 1, "other": 8}
    assert scrape(book).sum("dropped_total", table="series") > 0


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r"), min_size=1), st.integers(1, 10**15))
def test_any_name_and_duration_survive_the_text_format(name, nanoseconds):
    book = Ledger()
    book.charge(metrics.CPU_SECONDS, Owner("task", "a1", name), nanoseconds)
    assert scrape(book).by("cpu_seconds_total", "task") == {name: pytest.approx(nanoseconds / 1e9, rel=1e-14)}


def test_histogram_buckets_accumulate(book):
    histogram = book.histogram(metrics.FSYNC_DURATION, "other")
    for bucket in (0, 2, 2, -1):
        histogram.buckets[bucket].add(1)
    buckets = scrape(book).by("fsync_duration_seconds_bucket", "le")
    assert [buckets[bound] for bound in ("0.0001", "0.00025", "0.001", "10", "+Inf")] == [1, 1, 3, 3, 4]


def test_only_repeated_starts_are_a_loop(book, clock):
    starts = Starts(book)
    for wait in (0, 400, 400, 10, 10):
        clock.now += wait
        starts.count(WEB)
    assert [scrape(book).sum(f"task_{name}_total") for name in ("starts", "loop_starts")] == [5, 2]


@pytest.fixture
def registry(book):
    return Registry(book)


def scans(registry):
    return Rows(registry, lambda account, *_: registry.ledger.cell(account, metrics.PROC_SCANS))


def test_counts_wait_for_their_name(book, registry):
    rows = scans(registry)
    rows.update([(TASK_ID, (4,))])
    assert levels(book) == [0, 0, 0]
    registry.name(TASK_ID, WEB)
    rows.update([(TASK_ID, (4,))])
    assert levels(book) == [4, 0, 4]


def test_a_late_name_never_moves_a_count(book, registry, clock):
    rows = scans(registry)
    rows.update([(TASK_ID, (4,))])
    clock.now += 2
    rows.update([(TASK_ID, (4,))])
    assert levels(book) == [0, 0, 4]
    registry.name(TASK_ID, WEB)
    rows.update([(TASK_ID, (6,))])
    assert levels(book) == [2, 0, 6]


def test_a_late_name_moves_a_level(book):
    gauges = Levels(book, [metrics.PROCESSES])
    for account, expected in (
        (book.unnamed("task"), [0, 0, 4]),
        (book.account(WEB), [4, 0, 4]),
        (None, [0] * 3),
    ):
        gauges.replace([(TASK_ID, account, (4,))])
        assert levels(book, "processes") == expected


def test_an_owner_stays_while_in_use_and_for_five_minutes_after(book, registry, clock):
    released = []
    registry.name(TASK_ID, WEB).release = lambda: released.append(clock.now)
    scans(registry).update([(TASK_ID, (4,))])

    def sweep(seconds, in_use=()):
        clock.now += seconds
        retired = registry.retire(in_use)
        book.expire()
        return retired, levels(book)[0]

    assert sweep(10_000, [TASK_ID]) == (set(), 4)
    assert (sweep(30), len(released)) == ((set(), 4), 1)
    assert sweep(10) == ({TASK_ID}, 4)
    assert [sweep(259), sweep(1)] == [(set(), 4), (set(), 0)]
