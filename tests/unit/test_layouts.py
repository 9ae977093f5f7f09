"""Python's view of each C structure is the one in the compiled probes' BTF."""

import ctypes
import importlib
import pkgutil
import struct

import pytest

from allocscope.kernel import layouts
from allocscope.kernel.bpf import OBJECTS

BTF_KIND_STRUCT = 4
LAYOUTS = [
    member
    for module in pkgutil.iter_modules(layouts.__path__)
    for member in vars(importlib.import_module(f"{layouts.__name__}.{module.name}")).values()
    if isinstance(member, layouts.Layout)
]


def compiled(path, name):
    """A structure's size, and each member's name, offset and size."""
    libbpf = ctypes.CDLL("libbpf.so.1")
    libbpf.btf__parse_elf.restype = libbpf.btf__type_by_id.restype = ctypes.c_void_p
    libbpf.btf__name_by_offset.restype = ctypes.c_char_p
    types = ctypes.c_void_p(libbpf.btf__parse_elf(bytes(path), None))
    type_id = libbpf.btf__find_by_name_kind(types, name.encode(), BTF_KIND_STRUCT)
    assert type_id > 0, f"{path.name} has no BTF for struct {name}; see SHARED in bpf/abi.h"
    address = libbpf.btf__type_by_id(types, type_id)
    _, info, size = struct.unpack("3I", ctypes.string_at(address, 12))
    members = [
        (libbpf.btf__name_by_offset(types, text).decode(), bits // 8, libbpf.btf__resolve_size(types, kind))
        for text, kind, bits in struct.iter_unpack("3I", ctypes.string_at(address + 12, 12 * (info & 0xFFFF)))
    ]
    libbpf.btf__free(types)
    return size, members


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: f"{layout.probe}.{layout.name}")
def test_layout(layout):
    members = [(name, layout.offset(name), struct.calcsize(code)) for name, code in layout.members.items()]
    objects = list(OBJECTS.parent.glob(f"*/*/{layout.probe}.bpf.o"))
    assert len(objects) == 4
    for path in objects:
        assert compiled(path, layout.name) == (layout.size, members)


def test_columns():
    layout = layouts.Layout("any", "any", wide="Q", first="I", second="I", narrow="H")
    packed = layout.pack(1, 2, 3, 4) + layout.pack(5, 6, 7, 8)
    assert [layout.column(packed, member) for member in ("narrow", "wide", "second")] == [
        [4, 8],
        [1, 5],
        [3, 7],
    ]
    assert layout.split(packed) == (layout.pack(1, 2, 3, 4), layout.pack(5, 6, 7, 8))
