import os
import socket

import pytest

from allocscope.commands.notify import notify, watchdog_seconds


@pytest.mark.parametrize("abstract", [False, True])
def test_the_state_reaches_the_socket(monkeypatch, tmp_path, abstract):
    path = str(tmp_path / "notify")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0" * abstract + path)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" * abstract + path)
        notify("READY=1")
        assert systemd.recv(100, socket.MSG_DONTWAIT) == b"READY=1"


def test_a_missing_socket_is_logged_and_no_systemd_is_not(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("NOTIFY_SOCKET", raising=False)
    notify("READY=1")
    assert not caplog.text
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "absent"))
    notify("READY=1")
    assert "cannot notify systemd" in caplog.text


@pytest.mark.parametrize(
    ("microseconds", "pid", "expected"),
    [("1500000", os.getpid(), 1.5), ("1500000", 0, None), ("", os.getpid(), None), ("0", os.getpid(), None)],
    ids=["ours", "another process's", "unset", "zero"],
)
def test_watchdog(monkeypatch, microseconds, pid, expected):
    monkeypatch.setenv("WATCHDOG_USEC", microseconds)
    monkeypatch.setenv("WATCHDOG_PID", str(pid))
    assert watchdog_seconds() == expected
