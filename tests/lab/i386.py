"""A 32-bit x86 program, assembled here so that no 32-bit toolchain or library is needed."""

import struct

BASE = 0x08048000
HEADERS_SIZE = 52 + 32
EXIT, OPEN, FSYNC, GETDENTS, FDATASYNC, GETDENTS64, OPENAT = 1, 5, 118, 141, 148, 220, 295
# In a 64-bit task these numbers are fsync, fdatasync and getdents64.
SETHOSTNAME, SETRLIMIT, PIVOT_ROOT = 74, 75, 217
LAST_OPENED = object()


def program():
    """Lists /proc twice, opens two entries of PID 1, and syncs its directory three times."""
    strings = b"/proc\0/proc/1/comm\0.\0"
    proc, entry, room = BASE + HEADERS_SIZE, BASE + HEADERS_SIZE + 6, BASE + 0x1000
    here = entry + len("/proc/1/comm\0")
    calls = [
        *[(OPEN, proc, 0, 0), (GETDENTS, LAST_OPENED, room, 4096), (GETDENTS, LAST_OPENED, room, 4096)],
        *[(OPEN, proc, 0, 0), (GETDENTS64, LAST_OPENED, room, 4096)],
        *[(OPEN, entry, 0, 0), (OPENAT, 0, entry, 0), (OPEN, here, 0, 0)],
        *[(FSYNC, LAST_OPENED, 0, 0), (FSYNC, LAST_OPENED, 0, 0), (FDATASYNC, LAST_OPENED, 0, 0)],
        # Each fails on its null pointer or its length, and must not count as a sync or a scan.
        *[(SETHOSTNAME, 0, 0xFFFF, 0), (SETRLIMIT, 0, 0, 0), (PIVOT_ROOT, 0, 0, 0)],
        (EXIT, 0, 0, 0),
    ]
    code = b""
    for number, first, second, third in calls:
        code += b"\x89\xf3" if first is LAST_OPENED else b"\xbb" + struct.pack("<I", first)  # mov ebx, ...
        code += struct.pack("<BIBIBI", 0xB9, second, 0xBA, third, 0xB8, number)  # mov ecx, edx and eax
        code += b"\xcd\x80" + (b"\x89\xc6" if number in (OPEN, OPENAT) else b"")  # int 0x80; mov esi, eax
    start, size = BASE + HEADERS_SIZE + len(strings), HEADERS_SIZE + len(strings) + len(code)
    header = struct.pack("<16s2H5I6H", b"\x7fELF\1\1\1", 2, 3, 1, start, 52, 0, 0, 52, 32, 1, 0, 0, 0)
    segment = struct.pack("<8I", 1, 0, BASE, BASE, size, 0x2000, 7, 0x1000)
    return header + segment + strings + code
