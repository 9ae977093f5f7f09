"""A lock that belongs to an open file, so that no other close in this process ends it."""

import fcntl
import os
import struct

# struct flock, for the whole file.
_READ_LOCK = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
# It is missing from a Python that was built against old headers.
_F_OFD_SETLK = 37


def lock_for_reading(descriptor: int) -> None:
    fcntl.fcntl(descriptor, _F_OFD_SETLK, _READ_LOCK)
