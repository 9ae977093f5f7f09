"""The live table in a real terminal of 80 columns."""

import subprocess

import pytest

from tests.lab import programs
from tests.lab.agent import ALLOCSCOPE
from tests.lab.support import eventually
from tests.lab.synthetic import BusyHost, serving


class Terminal:
    def __init__(self, socket, command):
        self._tmux = [programs.system("tmux"), "-u", "-f", "/dev/null", "-S", socket]
        script = f"unset LINES COLUMNS; trap : INT; {command}; echo exit status $?; read line"
        self.tmux("new-session", "-d", "-x", "80", "-y", "20", script)

    def tmux(self, *arguments):
        return subprocess.run([*self._tmux, *arguments], capture_output=True, text=True, check=True).stdout

    def expect(self, text, after=()):
        """Press keys, and return the screen's lines once it shows the text."""
        if after:
            self.tmux("send-keys", *after)

        def shown():
            screen = self.tmux("capture-pane", "-p")
            assert text in screen, screen
            return screen.splitlines()

        return eventually(shown, interval=0.05)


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
