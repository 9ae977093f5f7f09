"""The functions of the system's libbpf that are used, with their signatures."""

import ctypes
import functools
import logging
import os
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from allocscope.errors import UserError

RING_CALLBACK = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "libbpf_set_print": (c_void_p, c_void_p),
    "btf__load_vmlinux_btf": (c_void_p,),
    "btf__find_by_name_kind": (c_int, c_void_p, c_char_p, c_uint32),
    "btf__free": (None, c_void_p),
    "bpf_prog_load": (c_int, c_int, c_char_p, c_char_p, c_char_p, c_size_t, c_char_p),
    "bpf_raw_tracepoint_open": (c_int, c_char_p, c_int),
    "libbpf_probe_bpf_helper": (c_int, c_int, c_int, c_void_p),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_object__next_map": (c_void_p, c_void_p, c_void_p),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__section_name": (c_char_p, c_void_p),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "bpf_program__attach": (c_void_p, c_void_p),
    "bpf_program__attach_raw_tracepoint": (c_void_p, c_void_p, c_char_p),
    "bpf_program__attach_cgroup": (c_void_p, c_void_p, c_int),
    "bpf_program__attach_iter": (c_void_p, c_void_p, c_char_p),
    "bpf_program__attach_perf_event": (c_void_p, c_void_p, c_int),
    "bpf_program__attach_uprobe_opts": (c_void_p, c_void_p, c_int, c_char_p, c_size_t, c_char_p),
    "bpf_link__fd": (c_int, c_void_p),
    "bpf_link__destroy": (c_int, c_void_p),
    "bpf_iter_create": (c_int, c_int),
    "bpf_obj_get_info_by_fd": (c_int, c_int, c_void_p, c_void_p),
    "bpf_map__name": (c_char_p, c_void_p),
    "bpf_map__fd": (c_int, c_void_p),
    "bpf_map__key_size": (c_uint32, c_void_p),
    "bpf_map__value_size": (c_uint32, c_void_p),
    "bpf_map__set_max_entries": (c_int, c_void_p, c_uint32),
    "bpf_map__reuse_fd": (c_int, c_void_p, c_int),
    "bpf_map__set_initial_value": (c_int, c_void_p, c_char_p, c_size_t),
    "bpf_map_lookup_elem": (c_int, c_int, c_char_p, c_void_p),
    "bpf_map_update_elem": (c_int, c_int, c_char_p, c_char_p, c_uint64),
    "bpf_map_delete_elem": (c_int, c_int, c_char_p),
    "bpf_map_lookup_batch": (c_int, c_int, *[c_void_p] * 6),
    "bpf_map_lookup_and_delete_batch": (c_int, c_int, *[c_void_p] * 6),
    "ring_buffer__new": (c_void_p, c_int, RING_CALLBACK, c_void_p, c_void_p),
    "ring_buffer__consume": (c_int, c_void_p),
    "ring_buffer__free": (None, c_void_p),
}


class BpfError(UserError):
    """The kernel or libbpf refused a step."""

    def __init__(self, step: str, errno: int) -> None:
        super().__init__(
            f"cannot {step}: {os.strerror(errno)}", "'allocscope run --log.level=debug' shows why"
        )
        self.errno = errno


@functools.cache
def libbpf() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError as error:
        raise UserError(f"cannot load libbpf ({error})", "install the package libbpf1") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    if not logging.getLogger(__name__).isEnabledFor(logging.DEBUG):
        library.libbpf_set_print(None)
    return library


def status(result: int, step: str) -> int:
    if result < 0:
        raise BpfError(step, -result)
    return result


def pointer(result: int | None, step: str) -> int:
    if not result:
        raise BpfError(step, ctypes.get_errno())
    return result
