"""The system calls that are watched: their numbers, and the kernel functions behind them."""

import os
from collections.abc import Iterable
from typing import NamedTuple

# Where each call's handler lies in the tables of bpf/syscall.h. The commonest calls are tried first.
_ORDER = ("openat", "fsync", "fdatasync", "getdents64", "pwrite64", "getdents", "open", "openat2")
SLOTS = {call: slot for slot, call in enumerate(_ORDER, start=1)}
SECOND_HANDLER = len(SLOTS) + 1
_NUMBERS = 512


class Entry(NamedTuple):
    number: int
    function: str


# The number and the function, less its prefix, for a 64-bit and for a 32-bit task.
_X86_64 = {
    "fsync": ((74, "sys_fsync"), (118, "sys_fsync")),
    "fdatasync": ((75, "sys_fdatasync"), (148, "sys_fdatasync")),
    "pwrite64": ((18, "sys_pwrite64"), (181, "sys_ia32_pwrite64")),
    "getdents": ((78, "sys_getdents"), (141, "compat_sys_getdents")),
    "getdents64": ((217, "sys_getdents64"), (220, "sys_getdents64")),
    "open": ((2, "sys_open"), (5, "compat_sys_open")),
    "openat": ((257, "sys_openat"), (295, "compat_sys_openat")),
    "openat2": ((437, "sys_openat2"), (437, "sys_openat2")),
}
_AARCH64 = {
    "fsync": ((82, "sys_fsync"), (118, "sys_fsync")),
    "fdatasync": ((83, "sys_fdatasync"), (148, "sys_fdatasync")),
    "pwrite64": ((68, "sys_pwrite64"), (181, "compat_sys_aarch32_pwrite64")),
    "getdents": (None, (141, "compat_sys_getdents")),
    "getdents64": ((61, "sys_getdents64"), (217, "sys_getdents64")),
    "open": (None, (5, "compat_sys_open")),
    "openat": ((56, "sys_openat"), (322, "compat_sys_openat")),
    "openat2": ((437, "sys_openat2"), (437, "sys_openat2")),
}


def entries(call: str) -> dict[int, Entry]:
    """The ways into a call on this machine, by the caller's word size."""
    x86 = os.uname().machine == "x86_64"
    native, compat = (_X86_64 if x86 else _AARCH64)[call]
    found = {32: Entry(compat[0], f"__{'ia32' if x86 else 'arm64'}_{compat[1]}")}
    if native:
        found[64] = Entry(native[0], f"__{'x64' if x86 else 'arm64'}_{native[1]}")
    return found


def routes(hooked_slots: Iterable[int]) -> bytes:
    """One of the two tables in bpf/dispatch.bpf.c."""
    table = bytearray(2 * _NUMBERS)
    for slot in hooked_slots:
        for bits, entry in entries(_ORDER[slot % SECOND_HANDLER - 1]).items():
            table[2 * entry.number + (bits == 32)] = slot % SECOND_HANDLER
    return bytes(table)
