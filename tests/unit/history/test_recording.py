"""What is recorded is what was served."""

import stat
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocscope import cli
from allocscope.commands import source
from allocscope.history.archive import NotRecorded
from allocscope.history.reading import Column, Reading
from allocscope.history.recorder import Schedule
from allocscope.history.segment import Segment
from allocscope.history.store import STEPS_BETWEEN_KEYS
from allocscope.history.writer import SegmentWriter
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.sample import parse
from allocscope.settings import Settings
from tests.lab.recording import MIDNIGHT, Recording
from tests.lab.synthetic import AGENT, BusyHost, Host
from tests.lab.working_host import WorkingHost


def ours(sample):
    return {
        name: dict(series)
        for name, series in sample.series.items()
        if name.startswith("allocscope_") and "history" not in name
    }


def test_every_series_at_every_level_comes_back_from_memory_and_from_the_disk(tmp_path):
    host = BusyHost(5)
    host.ledger.histogram(metrics.FSYNC_DURATION, "state.db").buckets[2].add(3)
    with Recording(host, tmp_path / "history") as recording:
        recording.run(3).run(3, lambda: host.allocate('a "new"\n jöb'))
        served = [ours(parse(page, 0)) for page in recording.pages]
        assert [ours(each.sample()) for each in recording.recorder.recent(60)] == served
    stored = list(recording.archive().readings(MIDNIGHT, recording.now))
    assert [each.time - MIDNIGHT for each in stored] == [0, 10, 20, 30, 40, 50]
    for reading, expected in zip(stored, served, strict=True):
        assert ours(reading.sample()) == {
            name: pytest.approx(series, abs=0.001, rel=0) for name, series in expected.items()
        }
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


OWNERS = [f'role="task",alloc_id="{each}",task="t",process=""' for each in "ab"] + ['alloc_id="a",task="u"']
JOBS = [f'namespace="n",nomad_job="{each}",task_group="g"' for each in "jk"]
LABELS = {
    "x": ["", "a", "b", "ü", "d"],
    "allocscope_y": OWNERS,
    "allocscope_job_y": [f'{job},role="task"' for job in JOBS] + ["?"],
    "allocscope_alloc_info": [f'alloc_id="{each}",{job}' for each in "ab" for job in JOBS],
}
COLUMNS = st.fixed_dictionaries(
    {},
    optional={
        name: st.dictionaries(st.sampled_from(labels), st.integers(-(2**59), 2**59), min_size=1)
        for name, labels in LABELS.items()
    },
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(COLUMNS, min_size=1, max_size=7), st.randoms())
def test_any_readings_come_back_in_whatever_order_they_are_asked_for(states, random):
    readings = [
        Reading(
            index,
            index,
            {name: Column([*map(str.encode, each)], [*each.values()]) for name, each in state.items()},
        )
        for index, state in enumerate(states)
    ]
    found = list(Segment(b"".join(map(SegmentWriter(readings[0]).frame, readings))))
    for index in random.choices(range(len(states)), k=20):
        assert dict(found[index].sample().series) == states[index]


@pytest.mark.parametrize("jobs", [40, 100])
def test_a_week_of_a_hundred_busy_allocations_fits_the_cap(tmp_path, jobs):
    host = WorkingHost(100, jobs)
    with Recording(host, tmp_path) as recording:
        first, later = (
            recording.run(each, host.work) and next(tmp_path.iterdir()).stat().st_size for each in (2, 10)
        )
    key = next(tmp_path.iterdir()).stat().st_size - later
    half_an_hour = first + 178 * (later - first) / 10 + 180 / STEPS_BETWEEN_KEYS * key
    assert half_an_hour * 48 * 7 < Settings().history_bytes


def test_recording_and_judging_keep_about_a_hundred_bytes_for_each_series(tmp_path):
    host = WorkingHost(100)
    host.work()
    series = host.scrape().count(b"\nallocscope_")
    with Recording(host, tmp_path, judging=True) as recording:
        tracemalloc.start()
        try:
            recording.run(10, host.work)
            snapshot = tracemalloc.take_snapshot()
        finally:
            tracemalloc.stop()
    places = [tracemalloc.Filter(True, f"*/allocscope/{each}") for each in ("history/*", "model/sample.py")]
    assert sum(each.size for each in snapshot.filter_traces(places).traces) < 120 * series


def scheduled(scrapes):
    """Over ten minutes: when readings were kept, and how many were taken although nobody scraped."""
    schedule, kept, unasked = Schedule(0), [], 0
    for now in (n / 2 for n in range(1200)):
        if now in scrapes:
            schedule.note_scrape(now)
        elif now % 1 or not schedule.wants_reading(now):
            continue
        unasked += now not in scrapes
        if schedule.keeps(now):
            kept.append(now)
    assert abs(len(kept) - 60) <= 1
    assert all(4 <= later - earlier <= 16 for earlier, later in pairwise(kept))
    return unasked


@pytest.mark.parametrize("interval", [None, 1, 5, 10, 15, 30, 60])
@pytest.mark.parametrize("phase", [0.5, 3.5, 8.5])
def test_there_is_one_reading_in_ten_seconds_and_scrapes_provide_them(interval, phase):
    scrapes = {phase + interval * n for n in range(600)} if interval else set()
    assert scheduled(scrapes) <= 3 + (max(0, 60 - 600 / interval) if interval else 60)


@pytest.mark.parametrize(("interval", "phases", "lacking"), [(15, (2.5, 12.5), 0), (30, (2.5, 13.5), 20)])
def test_the_scrapes_of_two_replicas_both_provide_readings(interval, phases, lacking):
    assert scheduled({phase + interval * n for n in range(60) for phase in phases}) <= 3 + lacking


def test_an_absurd_figure_is_capped_and_stops_nothing(tmp_path):
    host = Host()
    with Recording(host, tmp_path) as recording:
        for size in (5, 2**64 - 1, -(2**63), 2**70, 1.5, 7):
            host.ledger.replace(metrics.STATEDB_SIZE, {(): size})
            recording.run(1)
    stored = recording.archive().readings(MIDNIGHT, recording.now)
    sizes = [each.sample().series["allocscope_statedb_size_bytes"][""] for each in stored]
    assert sizes == [5, 2**62, -(2**62), 2**62, 1, 7]


def test_a_long_window_keeps_what_ended_owners_used_and_spans_files(tmp_path):
    host, brief = Host(), Owner("host", process="brief")
    with Recording(host, tmp_path) as recording:
        recording.run(170).run(2, lambda: host.use_cpu(brief, 7)).run(200, lambda: host.use_cpu(AGENT, 1))
    archive = recording.archive()
    assert len(list(tmp_path.iterdir())) == 3
    window = archive.window(MIDNIGHT, recording.now)
    assert (window.seconds, window.increase(metrics.CPU_SECONDS).by_owner()) == (
        3710,
        {brief: 14, AGENT: 199},
    )
    window = archive.window(MIDNIGHT + 1790, MIDNIGHT + 1805)
    assert (window.start - MIDNIGHT, window.end - MIDNIGHT) == (1790, 1800)
    assert archive.window(MIDNIGHT + 1706, MIDNIGHT + 1707).seconds == 10
    with pytest.raises(NotRecorded, match="it begins at"):
        archive.window(MIDNIGHT - 100, MIDNIGHT - 30)


@pytest.mark.parametrize("cap", [0, 10**6])
def test_an_agent_gives_its_last_minute_at_once_ending_in_a_fresh_reading(tmp_path, cap):
    host = Host()
    with Recording(host, tmp_path / "history", cap) as recording, recording.serving() as url:
        assert recording.recorder.window(65) is None
        recording.run(20, lambda: host.use_cpu(AGENT, 1.000000001))
        assert recording.recorder.window(65).seconds == 70
        host.clock -= 7
        with source.connect(cli.parse(["top", "--agent", url]), 65) as agent:
            window = agent.recorded_window()
        assert window.seconds == pytest.approx(73)
        assert window.increase(metrics.CPU_SECONDS).total() == pytest.approx(8.000000008, abs=1e-10)
        assert source.Agent(url).archive().span()[0] == MIDNIGHT + (0 if cap else 110)
    assert (tmp_path / "history").exists() == bool(cap)
