"""The structures of bpf/disks.bpf.c."""

import os

from allocscope.kernel.layouts import U32, Layout

SETTINGS = Layout("disks", "settings", page_shift="I")


def device_key(device: int) -> bytes:
    """A device number as the kernel keeps it, which is not as stat() gives it."""
    return U32.pack(os.major(device) << 20 | os.minor(device))
