"""What every part of the lab shares: waiting, file locks, and saying what is missing."""

import fcntl
import os
import signal
import sys
import time
from contextlib import contextmanager

# Multiplies every time-out, for machines as slow as an emulated guest.
SLOWDOWN = float(os.environ.get("ALLOCSCOPE_LAB_SLOWDOWN", "1"))
# Whether this machine is the disposable guest of tests/vm/, which has only the agent's own dependencies.
IN_GUEST = bool(os.environ.get("ALLOCSCOPE_GUEST"))


class Unavailable(Exception):
    """A privilege or a program is missing. The test is skipped, or fails where skips are forbidden."""


def wait_for(condition, what=None, timeout=60, interval=0.1):
    """The first true result of `condition()`. An OSError, such as a refused connection, means "not yet"."""
    deadline = time.monotonic() + timeout * SLOWDOWN
    while True:
        try:
            if result := condition():
                return result
        except OSError as error:
            result = error
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what or condition}; last result: {result!r}")
        time.sleep(interval * SLOWDOWN**0.5)


def eventually(check, timeout=15, interval=0.2):
    """Call `check()` until its assertions hold, and return its result; at the time-out its failure stands."""
    deadline = time.monotonic() + timeout * SLOWDOWN
    while True:
        try:
            return check()
        # `[only] = found` asserts too.
        except (AssertionError, ValueError):
            if time.monotonic() > deadline:
                raise
        time.sleep(interval * SLOWDOWN**0.5)


@contextmanager
def timeout_paused():
    """Stop the alarm clock that pytest-timeout has set, while waiting for other runs or a download."""
    remaining = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *remaining)


@contextmanager
def file_lock(path):
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Waiting for another run to release {path}", file=sys.stderr, flush=True)
            with timeout_paused():
                fcntl.flock(file, fcntl.LOCK_EX)
        yield
