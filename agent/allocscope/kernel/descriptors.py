"""Two calls that `os` lacks in the packages' Python, which is built against the headers of Linux 3.10."""

import ctypes
import os

# The same on x86-64 and arm64. glibc has a wrapper only from 2.36 on.
_SYS_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def _checked(descriptor: int) -> int:
    if descriptor < 0:
        errno = ctypes.get_errno()
        raise OSError(errno, os.strerror(errno))
    return descriptor
