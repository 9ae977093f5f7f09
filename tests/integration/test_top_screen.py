"""The live table in a real terminal of 80 columns."""

import pytest

from tests.lab.agent import ALLOCSCOPE
from tests.lab.recording import MIDNIGHT, Recording, stormy_night
from tests.lab.synthetic import BusyHost, Host, serving
from tests.lab.terminal import Terminal


@pytest.fixture
def host():
    return BusyHost(30)


@pytest.fixture
def terminal(host, tmp_path):
    with serving(lambda: host.scrape()) as url:
        terminal = Terminal(tmp_path / "tmux", f"{ALLOCSCOPE} top --seconds 1 --agent {url}")
        yield terminal
        terminal.tmux("kill-server")


def test_keys_sort_group_filter_scroll_and_quit(host, terminal):
    host.allocate("\x1b[2Jwipe")
    assert "service-0/main" in terminal.expect("1-15 of 95")[4]
    assert " agent " in terminal.expect("<> syncs", after=["s"])[4]
    terminal.expect("<> scans", after=["Right"])
    terminal.expect("81-95 of 95", after=["End"])
    terminal.expect("1-15 of 33", after=["Tab"])
    page = terminal.expect("Task main", after=["c", "Down", "Down", "Enter"])
    assert [line.split()[1] for line in page[3:6]] == ["task", "executor", "logmon"]
    terminal.expect("1-15 of 33", after=["Escape"])
    assert r"\x1b[2Jwipe" in terminal.expect("1-1 of 1", after=["/", "wipe", "Enter"])[4]
    terminal.expect("PAUSED", after=["Space"])
    terminal.expect("listings of /proc", after=["?"])
    terminal.tmux("resize-window", "-x", "10", "-y", "2")
    terminal.tmux("send-keys", "x")
    terminal.tmux("resize-window", "-x", "140", "-y", "20")
    terminal.expect("MHz RSV%")
    terminal.expect("exit status 0", after=["q"])


def test_the_table_outlasts_a_failing_and_a_restarted_agent(host, terminal):
    terminal.expect("1-15 of")
    host.scrape = lambda: b""
    assert "service-0/main" in terminal.expect("Not current:")[4]

    def restarting():
        """Again at each scrape, since the notice lasts only until the next one."""
        host.started_at += 1
        return BusyHost.scrape(host)

    host.scrape = restarting
    terminal.expect("The agent has restarted")
    del host.scrape
    terminal.expect("1-15 of")
    terminal.expect("exit status 130", after=["C-c"])


def test_keys_step_through_history_and_find_the_storm(tmp_path):
    stormy_night(tmp_path / "history")
    flags = f"--history.dir {tmp_path}/history --at {MIDNIGHT + 600}"
    terminal = Terminal(tmp_path / "tmux", f"TZ=UTC {ALLOCSCOPE} top {flags}")
    try:
        terminal.expect("2023-11-15 00:10:00, over 10 s")
        terminal.expect("00:09:40", after=["[", "["])
        terminal.expect("00:19:50", after=["]", "}"])
        assert "00:31:" in terminal.expect("Job checkout@shop keeps Consul busy.", after=["f"])[0]
        terminal.expect("no later warning", after=["f"])
        terminal.expect("Skipped", after=["}", "}", "}"])
        terminal.expect("01:10:10")
        terminal.expect("01:00:00", after=["["])
        terminal.expect("01:59:50", after=["="])
        terminal.expect("00:31:", after=["F"])
        terminal.expect("History begins here", after=["{"] * 4)
    finally:
        terminal.tmux("kill-server")


def test_the_live_table_starts_at_once_steps_back_and_returns(tmp_path):
    with Recording(Host(), tmp_path / "history").run(30) as recording, recording.serving() as url:
        terminal = Terminal(tmp_path / "tmux", f"TZ=UTC {ALLOCSCOPE} top --agent {url}")
        try:
            terminal.expect(", last ")
            terminal.expect("00:04:50, over 10 s", after=["["])
            terminal.expect(", last ", after=["]", "]"])
        finally:
            terminal.tmux("kill-server")
