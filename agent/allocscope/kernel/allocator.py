"""Keeps glibc and Python from holding on to memory that the agent no longer uses."""

import ctypes
import os
import sys

_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_RAW_DOMAIN, _SMALL_BLOCK_DOMAINS = 0, (1, 2)
_libc = ctypes.CDLL(None)


class _PythonAllocator(ctypes.Structure):
    _fields_ = [(name, ctypes.c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")]

    @classmethod
    def of(cls, domain: int) -> "_PythonAllocator":
        allocator = cls()
        ctypes.pythonapi.PyMem_GetAllocator(domain, ctypes.byref(allocator))
        return allocator


def keep_small() -> None:
    """Call before any thread starts: each would otherwise get an arena of its own."""
    _libc.mallopt(_M_ARENA_MAX, 1)
    # Left alone, the threshold rises after the first large free, and large replies stay resident.
    _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def use_glibc_for_objects() -> None:
    """From now on, so that `trim` can give back what a burst of allocations took.

    Python's own allocator frees only whole megabytes, and one lasting object pins each. It stays in charge of
    freeing, where it passes a block that is not its own to glibc, as it does with every large one.
    """
    # A debug or free-threaded Python has other allocators, which would not.
    if sys.abiflags or sys.flags.dev_mode or "PYTHONMALLOC" in os.environ:
        return
    raw = _PythonAllocator.of(_RAW_DOMAIN)
    for domain in _SMALL_BLOCK_DOMAINS:
        allocator = _PythonAllocator.of(domain)
        allocator.malloc, allocator.calloc = raw.malloc, raw.calloc
        ctypes.pythonapi.PyMem_SetAllocator(domain, ctypes.byref(allocator))


def trim() -> None:
    _libc.malloc_trim(0)
