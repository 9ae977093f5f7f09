"""What the kernel reports about processes, as bpf/owners.bpf.c lays it out."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

BORN_BY_EXEC, BORN_IN_CONTAINER, OPENED_LOG = range(3)
_BIRTH = struct.Struct("5I4x16s")
_LISTING = struct.Struct("Q4I16s")


class Birth(NamedTuple):
    kind: int
    owner_id: int
    parent_id: int
    pid: int
    uid: int
    command: str
    # argv from its second word on, a container's id, or a log's name and those of its directories.
    words: list[str]


class Process(NamedTuple):
    start: int
    pid: int
    parent_pid: int
    uid: int
    owner_id: int
    command: str


def c_string(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="replace")


def decode_birth(record: bytes) -> Birth:
    kind, owner_id, parent_id, pid, uid, command = _BIRTH.unpack_from(record)
    words = record[_BIRTH.size :].decode(errors="replace").split("\0")
    return Birth(kind, owner_id, parent_id, pid, uid, c_string(command), words)


def decode_processes(listing: bytes) -> Iterator[Process]:
    for start, pid, parent_pid, uid, owner_id, command in _LISTING.iter_unpack(listing):
        yield Process(start, pid, parent_pid, uid, owner_id, c_string(command))
