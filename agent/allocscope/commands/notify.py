"""Messages to systemd (sd_notify). Without systemd they do nothing."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    """Send a state such as `READY=1` or `WATCHDOG=1`. A failure is logged, not raised."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            # At boot systemd's queue can be full for a moment, and READY=1 is sent only once.
            channel.settimeout(1)
            channel.sendto(state.encode(), address)
    except OSError as error:
        log.warning("cannot notify systemd: %s", error)


def watchdog_seconds() -> float | None:
    """How long systemd waits for `WATCHDOG=1` before it restarts us; None if it does not watch us."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    if not microseconds.isdecimal() or os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return None
    return int(microseconds) / 1e6 or None
