"""`diagnose` on a recorded night, and the times that people type."""

import contextlib
import http.client
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import bcrypt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from allocscope.commands import past, snapshot, source
from allocscope.history import recorder
from allocscope.history.archive import Archive
from allocscope.model import metrics
from allocscope.model.moments import parse_moment
from allocscope.net.credentials import basic_authorization
from tests.lab.recording import MIDNIGHT, Recording
from tests.lab.support import wait_for
from tests.lab.synthetic import Host


def minute(number):
    return MIDNIGHT + round(60 * number)


def minutes_of(entry):
    return [(datetime.fromisoformat(entry[end]).timestamp() - MIDNIGHT) / 60 for end in ("start", "end")]


def test_a_past_window_names_the_allocation_and_the_pid(night, command):
    directory, poller = night
    status, document = command("diagnose", "--history.dir", directory, "--at", minute(33), "--json")
    (finding,) = document["findings"]
    culprit = finding["culprits"][0]
    assert (status, culprit["alloc_id"], culprit["pid"]) == (1, poller.id, poller.pids[poller.task])
    assert minutes_of(document) == pytest.approx([31 + 5 / 6, 33])
    assert command("diagnose", "--history.dir", directory, "--at", minute(40))[0] == 0


def test_threads_that_share_an_archive_read_what_one_thread_reads(night):
    """`top` draws one window while it fetches the next."""
    readings = list(Archive.in_directory(night[0]).readings(minute(31), minute(35)))

    def cpu(reading):
        return reading.sample().series["allocscope_job_cpu_seconds_total"]

    alone, usual = list(map(cpu, readings)), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(cpu, readings * 200)) == alone * 200
    finally:
        sys.setswitchinterval(usual)


@pytest.mark.parametrize(("since", "at"), [(0, 119), (22, 40)], ids=["recorded verdicts", "judged anew"])
def test_a_storm_of_five_minutes_is_not_averaged_away(night, command, since, at):
    directory, poller = night
    flags = "--history.dir", directory, "--since", minute(since), "--at", minute(at)
    status, document = command("diagnose", *flags, "--json")
    (episode,) = document["timeline"]
    start, end = minutes_of(episode)
    assert (status, episode["kind"], episode["lasting"]) == (1, "consul-polling", False)
    assert 28.9 <= start <= 30 and 35 <= end <= 36.1
    assert [each["nomad_job"] for each in episode["culprits"]] == ["checkout"]
    assert document["findings"][0]["culprits"][0]["alloc_id"] == poller.id
    assert "40 req/s" in document["findings"][0]["summary"]
    assert [(*minutes_of(gap), gap["cause"]) for gap in document["gaps"]] == [(60, 70, "not-running")][
        : at // 70
    ]
    assert document["unknown"] == []
    assert "consul-polling: checkout@shop" in command("diagnose", *flags)[1]


def test_time_that_was_not_recorded_is_never_called_healthy(night, command):
    flags = "diagnose", "--history.dir", night[0]
    status, text = command(*flags, "--since", minute(50), "--at", minute(80))
    assert (status, text.splitlines()[0]) == (0, "No harm was found, but nothing is known of 10 min.")
    status, text = command(*flags, "--at", minute(65))
    assert (status, "nothing recorded" in text, "with a gap there" in text) == (2, True, True)


def test_a_change_of_culprit_an_event_and_a_probe_that_was_down_each_show(tmp_path, command):
    host = Host()
    first, second = host.allocate("first"), host.allocate("second")
    with Recording(host, tmp_path, judging=True) as recording:
        for each in (first, second):
            recording.run(
                60, lambda each=each: host.ask_consul(each.task, "/v1/agent/services", 400, 100_000)
            )
        recording.run(30).run(1, lambda: host.charge(metrics.OOM_KILLS, first.task, 1)).run(59)
        host.probes["fsync"] = 0
        recording.run(30)
        host.probes["fsync"] = 1
        recording.run(30)
    document = command(
        "diagnose", "--history.dir", tmp_path, "--since", MIDNIGHT, "--at", minute(44), "--json"
    )[1]
    harmful = [each for each in document["timeline"] if each["severity"] != "info"]
    assert [(each["kind"], each["culprits"][0]["nomad_job"]) for each in harmful] == [
        ("consul-polling", "first"),
        ("consul-polling", "second"),
        ("oom", "first"),
    ]
    start, end = minutes_of(harmful[-1])
    assert 23.8 <= start <= 25 <= end <= 27.4
    assert {"oom", "consul-polling"} <= {each["kind"] for each in document["findings"]}
    assert "statedb-syncs" in [each["kind"] for each in document["unknown"]]
    assert "statedb-syncs" not in document["healthy"]


def test_the_last_seconds_before_a_crash_are_judged_although_the_agent_never_did(tmp_path, command):
    host = Host()
    task = host.allocate("web").task
    with Recording(host, tmp_path, judging=True) as recording:
        recording.run(179).run(3, lambda: host.ask_consul(task, "/v1/agent/services", 400, 100_000))
    with Recording(Host(), tmp_path, start=minute(40), judging=True) as recording:
        recording.run(30)
    document = command(
        "diagnose", "--history.dir", tmp_path, "--since", MIDNIGHT, "--at", minute(44), "--json"
    )[1]
    (episode,) = (each for each in document["timeline"] if each["severity"] != "info")
    assert (episode["kind"], episode["lasting"]) == ("consul-polling", True)
    assert episode["end"] == document["gaps"][0]["start"]


def test_through_the_agent_history_is_behind_its_password_and_ends_now(tmp_path, command):
    hashed = bcrypt.hashpw(b"word", bcrypt.gensalt(4)).decode()
    (tmp_path / "web.yml").write_text(f"basic_auth_users: {{ops: '{hashed}'}}")
    host = Host()
    task = host.allocate("web").task
    with Recording(host, tmp_path / "history", judging=True) as recording:
        recording.run(200).run(9, lambda: host.ask_consul(task, "/v1/agent/services", 400, 100_000))
        with recording.serving(tmp_path / "web.yml") as url:
            assert "refused the login" in command("diagnose", "--agent", url, "--since", "1h")[1]
            flags = "diagnose", "--json", "--agent", url.replace("//", "//ops:word@")
            status, document = command(*flags, "--since", "30m")
            assert (status, document["timeline"][-1]["lasting"], document["gaps"]) == (1, True, [])
            assert minutes_of(document)[1] == pytest.approx(209 / 6)
            assert command(*flags, "--at", "10m")[0] == 0
            for name in ("../web.yml", "0000000009-1.v1"):
                with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as client:
                    client.request(
                        "GET", f"/history/{name}", headers={"Authorization": basic_authorization("ops:word")}
                    )
                    assert client.getresponse().status == 404


def test_the_files_are_read_while_the_agent_is_down(night, command, monkeypatch, closed_port):
    for module in (source, past):
        monkeypatch.setattr(module, "DEFAULT_URL", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("ALLOCSCOPE_HISTORY_DIR", str(night[0]))
    assert command("diagnose", "--at", minute(33))[0] == 1
    monkeypatch.setenv("ALLOCSCOPE_HISTORY_DIR", str(night[0] / "absent"))
    assert f":{closed_port}; cannot read" in command("diagnose", "--at", "1m")[1]


def test_with_no_time_given_files_open_at_their_last_reading(night, command, tmp_path, monkeypatch):
    document = command("diagnose", "--history.dir", night[0], "--json")[1]
    assert minutes_of(document)[1] == pytest.approx(120 - 1 / 6)
    monkeypatch.setattr(snapshot, "run_check", lambda _: [])
    assert command("snapshot", "--history.dir", night[0], "--output", tmp_path / "file")[0] == 0


def test_a_disk_that_hangs_while_history_is_fetched_delays_no_scrape(tmp_path, monkeypatch):
    hanging, released = threading.Event(), threading.Event()
    with Recording(Host(), tmp_path) as recording, recording.serving() as url, ThreadPoolExecutor() as pool:
        recording.run(2)
        monkeypatch.setattr(recorder, "segments_in", lambda _: (hanging.set(), released.wait(), [])[-1])
        fetched = pool.submit(source.Agent(url).archive)
        wait_for(hanging.is_set, "the listing")
        try:
            assert b"allocscope_build_info" in source.Agent(url).scrape()
            assert len(source.Agent(url).recent(60)) == 3
        finally:
            released.set()
        assert fetched.result().span()[0] == MIDNIGHT


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--at tomorrow", "is not a time"),
        ("--at 25:00", "is not a time"),
        ("--at 2999-01-01", "which is after"),
        ("--at 2h --since 1h", "which is not before"),
        ("--at 1h --since 2h --seconds 5", "give two of them"),
        ("--at 1h --at 2h", "given twice"),
        ("--from x", "name different sources"),
        ("--prometheus x", "name different sources"),
        ("--node a", "add --prometheus"),
    ],
)
def test_flags_that_make_no_window_are_refused(night, command, flags, message):
    status, text = command("diagnose", "--history.dir", night[0], *flags.split())
    assert (status, message in text, text.count("\n")) == (2, True, 1)


@pytest.fixture
def an_hour_east(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        *[("10m", 290), ("-1h30m", 210), (" 2h ago", 180), ("1d", -1140), ("now", 300)],
        *[("03:00", 120), ("3:00", 120), ("03:00:30", 120.5), ("03:00Z", 180), ("06:01", 301 - 1440)],
        *[("2023-11-15 03:00", 120), ("2023-11-15t03:00:00z", 180), ("2023-11-15T03:00:00-01:00", 240)],
        (str(MIDNIGHT), 0),
    ],
)
def test_times_as_people_type_them(an_hour_east, text, minutes):
    assert parse_moment(text, minute(300)) == minute(minutes)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*"019:-+.TZhm ", "2023-11-15", "0001-01-01", "24", "é"]), max_size=7).map(
        "".join
    )
)
def test_any_text_is_a_time_or_refused(text):
    try:
        assert isinstance(parse_moment(text, float(MIDNIGHT)), float)
    except ValueError:
        assert text not in ("1h", "2023-11-15")
