"""What the kernel reports about processes, as bpf/owners.bpf.c lays it out."""

from collections.abc import Iterator
from typing import NamedTuple

from allocscope.kernel.layouts import Layout, c_string

_ANNOUNCEMENT = Layout(
    "owners", "announcement", owner="I", parent="I", pid="I", uid="I", command="16s", text="4608s"
)
_TEXT = _ANNOUNCEMENT.offset("text")
_LISTING = Layout(
    "owners",
    "listing",
    start="Q",
    pid="I",
    parent_pid="I",
    uid="I",
    owner="I",
    command="16s",
    cgroup="Q",
    flags="I",
    unused="I",
)
_NAMED_CGROUP = Layout("owners", "named_cgroup", key="Q", uid="I", unused="I", parent="16s", name="256s")
_MEMBERSHIP = Layout("owners", "membership", pid="I", kinds="I")
_TASK_CGROUP = 2
ADOPTION_KEY = Layout("owners", "adoption_key", start="Q", pid="Q")
IDENTITY = Layout("owners", "identity", owner="I", flags="I")
MAIN, BESIDE = 2, 4
LAUNCHES = Layout(
    "owners", "launches", execs="Q", executors_cgroup="Q", mains_cgroup="Q", main_pid="I", unused="I"
)
DRIVER_CONNECTION = Layout("owners", "driver_connection", uid="I", server_uid="I")


class Cgroup(NamedTuple):
    """One whose name may tell of a container or a task. `uid` is the owner of its directory."""

    key: int
    uid: int
    parent: str
    name: str


class Announcement(NamedTuple):
    """The kernel has minted an id at an exec."""

    owner_id: int
    parent_id: int
    pid: int
    uid: int
    command: str
    text: bytes

    def arguments(self) -> list[str]:
        """Of a helper or a runtime: argv from its second word on."""
        return self.text.decode(errors="replace").split("\0")

    def cgroup(self) -> Cgroup:
        """Of a task."""
        return _decode_cgroup(self.text, 0)


class Process(NamedTuple):
    start: int
    pid: int
    parent_pid: int
    uid: int
    owner_id: int
    command: str
    # Equal for processes in the same cgroup.
    cgroup: int = 0
    flags: int = 0


class Memberships(NamedTuple):
    """By PID: the outermost cgroup that may be a container's or a task's, and that may be a task's."""

    outermost: dict[int, Cgroup]
    of_task: dict[int, Cgroup]


def decode_announcement(record: bytes) -> Announcement:
    owner_id, parent_id, pid, uid, command, _ = _ANNOUNCEMENT.unpack(record.ljust(_ANNOUNCEMENT.size))
    return Announcement(owner_id, parent_id, pid, uid, c_string(command), record[_TEXT:])


def decode_processes(listing: bytes) -> Iterator[Process]:
    for start, pid, parent_pid, uid, owner_id, command, cgroup, flags, _ in _LISTING.iter_unpack(listing):
        yield Process(start, pid, parent_pid, uid, owner_id, c_string(command), cgroup, flags)


def decode_memberships(listing: bytes) -> Memberships:
    found = Memberships({}, {})
    for offset in range(0, len(listing), _MEMBERSHIP.size + _NAMED_CGROUP.size):
        pid, kinds = _MEMBERSHIP.unpack_from(listing, offset)
        table = found.of_task if kinds == _TASK_CGROUP else found.outermost
        table[pid] = _decode_cgroup(listing, offset + _MEMBERSHIP.size)
    return found


def _decode_cgroup(packed: bytes, offset: int) -> Cgroup:
    key, uid, _, parent, name = _NAMED_CGROUP.unpack_from(packed, offset)
    return Cgroup(key, uid, c_string(parent), c_string(name))
