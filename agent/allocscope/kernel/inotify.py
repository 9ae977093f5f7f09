"""Waking when a file is written, so that an idle file costs no polling."""

import contextlib
import ctypes
import os

_IN_MODIFY = 0x2
_libc = ctypes.CDLL(None, use_errno=True)


def watch_writes(fd: int) -> int:
    """A descriptor that is readable once the open file `fd` has been written, until it is drained."""
    watch: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    if watch >= 0 and _libc.inotify_add_watch(watch, f"/proc/self/fd/{fd}".encode(), _IN_MODIFY) >= 0:
        return watch
    errno = ctypes.get_errno()
    if watch >= 0:
        os.close(watch)
    raise OSError(errno, os.strerror(errno))


def drain(watch: int) -> None:
    # The kernel merges equal events, so there are never many.
    with contextlib.suppress(BlockingIOError):
        os.read(watch, 4096)
