"""What this kernel offers, learnt by trying it and never from its version."""

import contextlib
import errno
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from allocscope.errors import UserError
from allocscope.kernel.libbpf import libbpf, pointer

_BTF_KIND_FUNC = 12
_PROG_TYPE_RAW_TRACEPOINT = 17
_PROG_TYPE_TRACING = 26
_TRACE_FENTRY = 24
_TASK_STORAGE_GET, _TASK_PT_REGS = 156, 175
# An operation, its two registers, an offset and a constant.
_INSTRUCTION = struct.Struct("BBhi")
_RETURN_ZERO = ((0xB7, 0x00, 0, 0), (0x95, 0x00, 0, 0))
# r1 = 0; *(r10 - 8) = r1; r1 = atomic_fetch_add(r10 - 8, r1)
_FETCH_AND_ADD = ((0xB7, 0x01, 0, 0), (0x7B, 0x1A, -8, 0), (0xDB, 0x1A, -8, 1))
# The size, the attach type and the target's id in struct bpf_prog_load_opts.
_LOAD_OPTIONS = struct.Struct("N4xI16xI4x")
# Every kernel has it, and hardly anything calls it during the trial.
_TRIAL_FUNCTION = "proc_root_readdir"
# See TYPED in bpf/abi.h.
_CAST_FUNCTION = "bpf_rdonly_cast"


class Features(NamedTuple):
    casts: bool
    fentry: bool


class Requirement(NamedTuple):
    name: str
    # The oldest Linux that has it. A distribution may have added it to an older one.
    since: tuple[int, int]
    is_met: Callable[[], bool]


def requirements() -> list[Requirement]:
    atomics = (5, 18) if os.uname().machine == "aarch64" else (5, 12)
    return [
        Requirement("atomic fetch instructions", atomics, _has_atomic_fetch),
        Requirement("task storage", (5, 13), lambda: _has_helper(_TASK_STORAGE_GET)),
        Requirement("access to a task's registers", (5, 15), lambda: _has_helper(_TASK_PT_REGS)),
    ]


def require(needed: Iterable[Requirement]) -> None:
    if missing := [each for each in needed if not each.is_met()]:
        named = ", ".join("{} (new in Linux {}.{})".format(each.name, *each.since) for each in missing)
        raise UserError(
            f"eBPF in Linux {os.uname().release} lacks {named}",
            "boot Linux {}.{} or later".format(*max(each.since for each in missing)),
        )


def function_ids(names: Iterable[str]) -> dict[str, int]:
    """Those of the functions that this kernel has."""
    library = libbpf()
    types = pointer(library.btf__load_vmlinux_btf(), "read the kernel's BTF")
    ids = {name: library.btf__find_by_name_kind(types, name.encode(), _BTF_KIND_FUNC) for name in names}
    library.btf__free(types)
    return {name: number for name, number in ids.items() if number > 0}


def find_features() -> Features:
    ids = function_ids((_CAST_FUNCTION, _TRIAL_FUNCTION))
    return Features(_CAST_FUNCTION in ids, _TRIAL_FUNCTION in ids and _allows_fentry(ids[_TRIAL_FUNCTION]))


def _allows_fentry(function_id: int) -> bool:
    """A policy refuses to load it. arm64 before Linux 6.4 loads it, and refuses to attach it."""
    options = _LOAD_OPTIONS.pack(_LOAD_OPTIONS.size, _TRACE_FENTRY, function_id)
    with _trial(_PROG_TYPE_TRACING, _RETURN_ZERO, options) as program:
        if program < 0 or (link := libbpf().bpf_raw_tracepoint_open(None, program)) < 0:
            return False
        os.close(link)
        return True


def _has_helper(number: int) -> bool:
    return bool(libbpf().libbpf_probe_bpf_helper(_PROG_TYPE_RAW_TRACEPOINT, number, None))


def _has_atomic_fetch() -> bool:
    with _trial(_PROG_TYPE_RAW_TRACEPOINT, _FETCH_AND_ADD + _RETURN_ZERO) as program:
        return program >= 0 or program == -errno.EPERM


@contextlib.contextmanager
def _trial(kind: int, code: tuple[tuple[int, ...], ...], options: bytes | None = None) -> Iterator[int]:
    """The loaded program's descriptor, or a negative errno."""
    packed = b"".join(_INSTRUCTION.pack(*instruction) for instruction in code)
    program: int = libbpf().bpf_prog_load(kind, b"trial", b"GPL", packed, len(code), options)
    try:
        yield program
    finally:
        if program >= 0:
            os.close(program)
