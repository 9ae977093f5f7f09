"""What the kernel reports about processes, as bpf/owners.bpf.c lays it out."""

from collections.abc import Iterator
from typing import NamedTuple

from allocscope.kernel.layouts import Layout, c_string

BORN_BY_EXEC, BORN_IN_CONTAINER = range(2)
_BIRTH = Layout(
    "owners",
    "birth",
    kind="I",
    owner="I",
    parent="I",
    pid="I",
    uid="I",
    unused="I",
    command="16s",
    text="4608s",
)
_TEXT = _BIRTH.offset("text")
_LISTING = Layout("owners", "listing", start="Q", pid="I", parent_pid="I", uid="I", owner="I", command="16s")
ADOPTION_KEY = Layout("owners", "adoption_key", start="Q", pid="Q")
IDENTITY = Layout("owners", "identity", owner="I", forked_by_executor="I")


class Birth(NamedTuple):
    kind: int
    owner_id: int
    parent_id: int
    pid: int
    uid: int
    command: str
    # argv from its second word on, or a container's id.
    words: list[str]


class Process(NamedTuple):
    start: int
    pid: int
    parent_pid: int
    uid: int
    owner_id: int
    command: str


def decode_birth(record: bytes) -> Birth:
    kind, owner_id, parent_id, pid, uid, _, command, _ = _BIRTH.unpack_from(record.ljust(_BIRTH.size))
    words = record[_TEXT:].decode(errors="replace").split("\0")
    return Birth(kind, owner_id, parent_id, pid, uid, c_string(command), words)


def decode_processes(listing: bytes) -> Iterator[Process]:
    for start, pid, parent_pid, uid, owner_id, command in _LISTING.iter_unpack(listing):
        yield Process(start, pid, parent_pid, uid, owner_id, c_string(command))
