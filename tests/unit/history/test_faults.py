"""Whatever happens to the disk or the clock, little is lost, a gap shows as one, and no reading waits."""

import errno
import os
import signal
import subprocess
import sys
import threading
from itertools import pairwise

import pytest

from allocscope.history import scribe, store
from allocscope.history.archive import Archive, NotRecorded, gap_between, segments_in
from allocscope.history.segment import Segment
from allocscope.history.writer import as_segment
from allocscope.model import metrics
from allocscope.model.sample import parse
from tests.lab.recording import MIDNIGHT, Recording
from tests.lab.sandbox import CHECKOUT
from tests.lab.support import wait_for
from tests.lab.synthetic import AGENT, BusyHost, Host


def record(directory, readings, start=MIDNIGHT, host=None, **options):
    """The agent uses a tenth of a core."""
    host = host or Host()
    with Recording(host, directory, start=start, **options) as recording:
        return recording.run(readings, lambda: host.use_cpu(AGENT, 1))


def samples(directory):
    return [each.sample() for each in Archive.in_directory(directory).readings(0, 2**33)]


def times(directory):
    return [each.time - MIDNIGHT for each in samples(directory)]


def gaps(directory):
    found = filter(None, (gap_between(*pair) for pair in pairwise(samples(directory))))
    return [(gap.start - MIDNIGHT, gap.end - MIDNIGHT, gap.cause) for gap in found]


def contents(data):
    return [(each.time, dict(each.sample().series)) for each in Segment(data)]


def cores(directory, start, end):
    window = Archive.in_directory(directory).window(MIDNIGHT + start, MIDNIGHT + end)
    return window.increase(metrics.CPU_SECONDS).total() / window.seconds


def lost(recording):
    recording.read()
    series = parse(recording.host.scrape(), 0).series
    return series.get("allocscope_history_lost_readings_total", {})


def room_taken(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.iterdir())


def test_an_agent_that_is_killed_while_it_writes_loses_one_reading_at_most(tmp_path):
    code = """if True:
        import pathlib, sys
        from tests.lab.recording import Recording
        from tests.lab.synthetic import BusyHost
        recording = Recording(BusyHost(3), pathlib.Path(sys.argv[1]))
        while True:
            print(flush=bool(recording.run(1)))"""
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE, cwd=CHECKOUT
    ) as agent:
        written = len(agent.stdout.read(20))
        agent.send_signal(signal.SIGKILL)
        written += len(agent.stdout.read())
    kept = len(times(tmp_path))
    assert kept in (written, written + 1)
    record(tmp_path, 2, start=MIDNIGHT + 10**6)
    assert gaps(tmp_path) == [(10 * (kept - 1), 10**6, "not-running")]


@pytest.mark.parametrize("filling", [b"", bytes(4096)], ids=["torn", "zero-filled"])
def test_a_file_that_ends_at_any_byte_keeps_every_whole_reading(tmp_path, filling):
    host, ends = Host(), []
    with Recording(host, tmp_path) as recording:
        for _ in range(4):
            recording.run(1, lambda: host.use_cpu(AGENT, 1))
            ends.append(len(data := next(tmp_path.iterdir()).read_bytes()))
    whole = contents(data)
    for length in range(len(data)):
        found = contents(data[:length] + filling)
        # One missing byte is put right.
        assert found == whole[: len(found)]
        assert len(found) >= sum(end <= length for end in ends)


def test_a_flipped_byte_anywhere_loses_nothing(tmp_path):
    record(tmp_path, 4)
    data = next(tmp_path.iterdir()).read_bytes()
    whole = contents(data)
    for position in range(len(data)):
        damaged = bytearray(data)
        damaged[position] ^= (0xFF, 0x01, 0x80)[position % 3]
        assert contents(bytes(damaged)) == whole, position


def test_a_zeroed_block_is_a_gap_of_its_own_length_and_never_a_wrong_figure(tmp_path):
    record(tmp_path, 200)
    with min(tmp_path.iterdir()).open("r+b") as file:
        file.seek(4096)
        file.write(bytes(1024))
    ((start, end, cause),) = gaps(tmp_path)
    assert (start > 100, 100 < end - start < 200, cause) == (True, True, "not-recorded")
    assert [cores(tmp_path, *span) for span in ((0, 1990), (end, end + 60))] == [0.1, 0.1]
    with pytest.raises(NotRecorded, match="with a gap there"):
        cores(tmp_path, start + 40, start + 50)


def test_the_cap_is_never_passed_and_the_newest_readings_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    with Recording(BusyHost(10), tmp_path, cap=100_000) as recording:
        for _ in range(250):
            recording.run(1)
            assert room_taken(tmp_path) <= 100_000 + 4096
    kept = times(tmp_path)
    assert (0 < kept[0] < kept[-1] == 2490, gaps(tmp_path)) == (True, [])
    assert (tmp_path / "notes.txt").exists()


def test_a_week_is_kept_and_no_more(tmp_path):
    for number in range(8 * 48):
        (tmp_path / f"{number:010d}-{MIDNIGHT + 1800 * number}.v1").touch()
    record(tmp_path, 1, start=MIDNIGHT + 8 * 86_400)
    assert segments_in(tmp_path)[0].start == MIDNIGHT + 86_400


@pytest.fixture
def small_disk(lab):
    """A real file system of 2 MB, and a function that changes how it is mounted."""
    place = lab.make_directory("disk")
    lab.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", place])
    return lab.inside(place), lambda options: lab.run(["mount", "-o", f"remount,{options}", place])


def test_on_a_full_disk_history_gives_room_back_and_later_goes_on(small_disk, caplog):
    disk, _ = small_disk
    directory = disk / "history"
    with Recording(BusyHost(10), directory, cap=400_000) as recording:
        recording.run(200)
        before = room_taken(directory)
        for _ in range(20):
            with (disk / "hog").open("ab", buffering=0) as hog, pytest.raises(OSError):
                hog.write(bytes(2**21))
                hog.write(bytes(4096))
            recording.run(1)
        assert 0 < room_taken(directory) <= 400_000 / 16 + 8192 < before
        assert lost(recording).keys() == {'cause="disk_full"'}
        assert "nearly full" in recording.recorder.index().problem
        (disk / "hog").unlink()
        recording.run(10)
    assert [cause for *_, cause in gaps(directory)][-1:] == ["not-recorded"]
    assert times(directory)[-1] == recording.now - 10 - MIDNIGHT
    assert caplog.text.count("history is not being written") == 1


def test_a_read_only_disk_still_serves_what_it_holds(small_disk):
    disk, remount = small_disk
    record(disk, 3)
    remount("ro")
    with Recording(Host(), disk, start=MIDNIGHT + 100) as recording:
        assert lost(recording.run(3)) == {'cause="error"': 3}
        index = recording.recorder.index()
        assert (len(index.segments), index.problem) == (1, f"{disk}: {os.strerror(errno.EROFS)}")
        assert recording.recorder.window(20).seconds == 20
        remount("rw")
        recording.run(5)
    assert gaps(disk) == [(20, 160, "not-running")]


def test_a_disk_that_hangs_delays_no_reading_and_no_scrape(tmp_path, monkeypatch):
    host, hanging, released = Host(), threading.Event(), threading.Event()
    append = store.Store.append
    with Recording(host, tmp_path) as recording:
        recording.run(2)
        monkeypatch.setattr(
            store.Store, "append", lambda *both: (hanging.set(), released.wait(), append(*both))
        )
        recording.run(1, wait=False)
        wait_for(hanging.is_set, "the write")
        recording.run(scribe.MAX_WAITING + 4, wait=False)
        assert recording.recorder.window(65).seconds == 70
        released.set()
        recording.recorder.scribe.wait()
        assert lost(recording.run(1)) == {'cause="slow_disk"': 4}
    assert gaps(tmp_path) == [(80, 130, "not-recorded")]


@pytest.mark.parametrize("step", [-3600, -35, 35, 365 * 86_400])
def test_a_stepped_clock_loses_nothing_and_leaves_rates_right(tmp_path, step):
    host = Host()
    with Recording(host, tmp_path) as recording:
        recording.run(20, lambda: host.use_cpu(AGENT, 1))
        recording.wall_offset += step
        recording.run(20, lambda: host.use_cpu(AGENT, 1))
    assert (len(times(tmp_path)), gaps(tmp_path)) == (40, [(190, 200 + step, "clock-stepped")])
    for start in (50, 300 + step):
        assert cores(tmp_path, start, start + 60) == 0.1
    if abs(step) < 60:
        assert Archive.in_directory(tmp_path).window(MIDNIGHT, recording.now).seconds == 390


def test_the_last_minute_is_served_whole_although_the_clock_has_jumped_by_years():
    with Recording(Host(), None) as recording:
        recording.run(3).wall_offset += 10**9
        assert len(contents(as_segment(recording.run(3).recorder.recent(60)))) == 6


def test_of_a_time_that_passed_twice_the_later_is_shown(tmp_path):
    host = Host()
    with Recording(host, tmp_path) as recording:
        recording.run(30, lambda: host.use_cpu(AGENT, 1))
        recording.wall_offset -= 300
        recording.run(30, lambda: host.use_cpu(AGENT, 5))
    assert cores(tmp_path, 100, 160) == 0.5


def test_across_a_reboot_only_the_time_that_was_measured_counts(tmp_path):
    before = Host()
    before.clock = 10**6
    record(tmp_path, 7, host=before)
    record(tmp_path, 7, start=MIDNIGHT + 600)
    assert gaps(tmp_path) == [(60, 600, "not-running")]
    window = Archive.in_directory(tmp_path).window(MIDNIGHT, MIDNIGHT + 660)
    assert (window.increase(metrics.CPU_SECONDS).total(), window.restarts) == (12, [MIDNIGHT + 599.5])
    assert window.seconds == pytest.approx(120, abs=1)


def test_a_second_agent_leaves_the_directory_alone_until_the_first_has_gone(tmp_path):
    with Recording(Host(), tmp_path) as first:
        first.run(2)
        second = Recording(Host(), tmp_path, start=MIDNIGHT + 21).run(3)
        assert lost(second) == {'cause="in_use"': 3}
        assert second.recorder.index().segments == []
        assert second.recorder.segment(segments_in(tmp_path)[0]) == b""
        first.run(2)
    with second:
        second.run(5)
    assert times(tmp_path) == [0, 10, 20, 30, 81, 91]


def test_recording_goes_on_after_its_directory_is_deleted(tmp_path):
    directory = tmp_path / "history"
    with Recording(Host(), directory) as recording:
        recording.run(2)
        subprocess.run(["rm", "-r", directory], check=True)
        recording.run(8)
    assert times(directory) == [80, 90]
