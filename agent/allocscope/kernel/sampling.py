"""Runs a program on a timer on every CPU."""

import ctypes
import errno
import os
import struct

from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.libbpf import BpfError, libbpf

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
# The first version of struct perf_event_attr: type, size, config, period, and flags.
_ATTRIBUTES = struct.Struct("IIQQ16xQ16x")
_TYPE_SOFTWARE, _CPU_CLOCK = 1, 0
_DISABLED, _EXCLUDE_IDLE = 1 << 0, 1 << 7
_CLOSE_ON_EXEC = 1 << 3


def sample_every_cpu(probe: BpfObject, program: str, per_second: int) -> None:
    """The kernel's clock drives it, since most virtual machines have no cycle counter."""
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    syscall.argtypes = [ctypes.c_long, ctypes.c_char_p, *[ctypes.c_long] * 4]
    attributes = _ATTRIBUTES.pack(
        _TYPE_SOFTWARE, _ATTRIBUTES.size, _CPU_CLOCK, 10**9 // per_second, _DISABLED | _EXCLUDE_IDLE
    )
    for cpu in range(os.sysconf("SC_NPROCESSORS_CONF")):
        event = syscall(_PERF_EVENT_OPEN[os.uname().machine], attributes, -1, cpu, -1, _CLOSE_ON_EXEC)
        if event >= 0:
            # The link enables the event, and closes it with the probe.
            probe.keep_link(libbpf().bpf_program__attach_perf_event(probe.programs[program], event), program)
        elif ctypes.get_errno() != errno.ENODEV:  # an offline CPU
            raise BpfError("open a timer for CPU samples", ctypes.get_errno())
