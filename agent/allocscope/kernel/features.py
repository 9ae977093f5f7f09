"""What this kernel offers, learnt more cheaply than by loading a probe that it then refuses."""

import errno
import os
import struct
from typing import NamedTuple

from allocscope.kernel import syscalls
from allocscope.kernel.libbpf import libbpf, pointer

_BTF_KIND_FUNC = 12
_PROG_TYPE_TRACING = 26
_TRACE_FENTRY = 24
# r0 = 0; exit
_RETURN_ZERO = struct.pack("B7xB7x", 0xB7, 0x95)
# The size, the attach type and the target's id in struct bpf_prog_load_opts.
_LOAD_OPTIONS = struct.Struct("N4xI16xI4x")


class Features(NamedTuple):
    # See TYPED in bpf/abi.h.
    casts: bool
    forbids_fentry: bool


def find_features() -> Features:
    library = libbpf()
    types = pointer(library.btf__load_vmlinux_btf(), "read the kernel's BTF")
    cast, openat = (
        library.btf__find_by_name_kind(types, function.encode(), _BTF_KIND_FUNC)
        for function in ("bpf_rdonly_cast", syscalls.entries("openat")[64].function)
    )
    library.btf__free(types)
    return Features(cast > 0, openat > 0 and _forbids_fentry(openat))


def _forbids_fentry(function_id: int) -> bool:
    options = _LOAD_OPTIONS.pack(_LOAD_OPTIONS.size, _TRACE_FENTRY, function_id)
    program: int = libbpf().bpf_prog_load(_PROG_TYPE_TRACING, b"trial", b"GPL", _RETURN_ZERO, 2, options)
    if program >= 0:
        os.close(program)
    return program == -errno.EPERM
