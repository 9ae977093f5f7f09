"""The C structures that Python reads or fills, in one module for each probe.

A test compares every `Layout` in this package with the BTF of the compiled probes.
"""

import struct
from itertools import chain

U32 = struct.Struct("I")
U64 = struct.Struct("Q")


class Layout(struct.Struct):
    """A structure of bpf/<probe>.bpf.c: all its members in order, each with its code in the struct module."""

    def __init__(self, probe: str, name: str, /, **members: str) -> None:
        widest = max((code[-1] for code in members.values()), key=struct.calcsize)
        # C pads a structure to the alignment of its widest member.
        super().__init__(f"{''.join(members.values())}0{widest}")
        self.probe = probe
        self.name = name
        self.members = members

    def offset(self, member: str) -> int:
        before = list(self.members.values())[: list(self.members).index(member)]
        return struct.calcsize(f"{''.join(before)}0{self.members[member][-1]}")

    def column(self, packed: bytes, member: str) -> list[int]:
        """One integer member of every structure in `packed`, with no loop in Python."""
        words = integers(packed, struct.Struct(self.members[member]))
        return words[self.offset(member) // words.itemsize :: self.size // words.itemsize].tolist()

    def split(self, packed: bytes) -> tuple[bytes, ...]:
        """Every structure in `packed`, as it is."""
        return tuple(chain.from_iterable(struct.iter_unpack(f"{self.size}s", packed)))


def row_of_counts(size: int) -> struct.Struct:
    """`struct row` of bpf/counts.h, whose number of columns each probe chooses."""
    return struct.Struct(f"{size // U64.size}Q")


def integers(packed: bytes, kind: struct.Struct) -> memoryview:
    return memoryview(packed).cast(kind.format)  # type: ignore[call-overload,no-any-return]


def c_string(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="replace")
