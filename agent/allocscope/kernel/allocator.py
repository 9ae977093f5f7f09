"""Keeps glibc from holding on to memory that the agent no longer uses."""

import ctypes

_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)


def keep_small() -> None:
    """Call before any thread starts: each would otherwise get an arena of its own."""
    _libc.mallopt(_M_ARENA_MAX, 1)
    # Left alone, the threshold rises after the first large free, and large replies stay resident.
    _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def trim() -> None:
    _libc.malloc_trim(0)
