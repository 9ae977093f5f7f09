"""Reads the short files of procfs, sysfs and cgroups, which may go at any moment."""

import os


def read_small_file(path: str) -> bytes:
    """Its first 8 KB, in three system calls. Empty if it cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 8192)
    except OSError:
        return b""
    finally:
        os.close(descriptor)
