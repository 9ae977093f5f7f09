"""The allocations in a Nomad client's state.db, kept up to date by reading only what has changed."""

import re
import sys
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec
from isal.isal_zlib import crc32
from msgspec import Struct

from allocscope.nomad.allocation import Allocation, Digester, Inconsistent
from allocscope.nomad.bolt import Contents, Moved, Snapshot, Unreadable, root_page
from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.wire import WireAllocation, WireHealth, WireTaskState

Cause = Literal["task", "alloc"]

# Nomad 0.6 to 0.8, 0.9 to 1.2, and 1.3 on.
SCHEMA_VERSIONS = (None, b"2", b"3")
MAX_ALLOCATIONS = 20_000
# After this long, an ended allocation's tasks are written no more.
SETTLE_SECONDS = 10
# A scan gives up when this many commits in a row each left it no time to read one allocation.
MAX_STALLS = 50
# How many allocations a scan reads before it confirms them. Each commit that interrupts it halves this.
BATCH = 32

_ALLOC_ID = re.compile(ALLOC_ID)
_TASK_PREFIX = b"task-"
_DAMAGE = (Unreadable, Inconsistent, msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Deleted(Exception):
    """A late write, such as of `acknowledged_state`, makes a deleted allocation's bucket again, for good."""


class _AllocValue(Struct, gc=False):
    Alloc: WireAllocation


class _StatusValue(Struct, gc=False):
    """The value of `deploy_status`, or before Nomad 0.9 of `mutable`, which has the tasks' states too."""

    DeploymentStatus: WireHealth | None = None
    TaskStates: dict[str, WireTaskState] | None = None


_decode_alloc = msgspec.msgpack.Decoder(_AllocValue).decode
_decode_status = msgspec.msgpack.Decoder(_StatusValue).decode
_decode_task = msgspec.msgpack.Decoder(WireTaskState).decode


class _Bucket(Struct, gc=False):
    """What tells whether an allocation's bucket has changed.

    A commit moves the root, but a second one can move it back. So until the allocation has settled, the
    content of its pages is checked too.
    """

    root: int
    # Checksums of where the tasks' buckets lie, and of the tasks' states. None if the bucket is damaged.
    task_roots: int = 0
    task_states: int | None = None
    fingerprint: bytes | None = None


# An allocation's id, its bucket, and what that decodes to, if anything. True once the snapshot is confirmed.
_Reading = tuple[str, _Bucket, Allocation | None]
_Visit = Callable[[Snapshot, str, bytes], _Reading | None]


class Changes(Struct):
    """What scans have found since the caller last took it. None stands for an allocation that has gone."""

    allocations: list[tuple[str, Allocation | None]] = []
    rewrites: list[tuple[str, Cause]] = []
    damaged: int = 0


class StateDb:
    """Follows one file. Its methods raise Unreadable or OSError, and then keep what they knew."""

    def __init__(self, meta_keys: Sequence[str] = ()) -> None:
        self.allocations: dict[str, Allocation] = {}
        self.changes = Changes()
        # The commit that the last walk began at, and the file's size then.
        self.txid = -1
        self.size = 0
        # Allocations that are in the file, and could not be decoded.
        self.damaged: set[str] = set()
        self._buckets: dict[str, _Bucket] = {}
        self._digester = Digester(meta_keys, msgspec.msgpack)
        self._peeked_txid = -1
        self._peeked_leaves: set[int] = set()

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, Changes()
        return changes

    def forget_pages(self) -> None:
        """The file may be another, or an older copy, whose pages say nothing about rewrites."""
        self._buckets.clear()
        self._peeked_leaves.clear()
        self.txid = self._peeked_txid = -1

    def walk(self, fd: int) -> bool:
        """Bring everything up to date. False if commits came too fast for that; call it again later."""
        first = Snapshot(fd)
        self.size = first.size
        if first.txid == self.txid:
            return True
        if first.txid < self.txid:
            self.forget_pages()
        seen: set[str] = set()

        def visit(snapshot: Snapshot, alloc_id: str, value: bytes) -> _Reading | None:
            seen.add(alloc_id)
            try:
                return reread(snapshot, alloc_id, value)
            except _Deleted:
                seen.discard(alloc_id)
                return None

        def reread(snapshot: Snapshot, alloc_id: str, value: bytes) -> _Reading | None:
            known = self._buckets.get(alloc_id)
            if known is None or known.task_states is None or not (root := root_page(value)):
                return self._read(snapshot, alloc_id, value)
            if known.fingerprint is None:
                return None if root == known.root else self._read_settled(snapshot, alloc_id, value, known)
            # Moving a root away and back takes two commits.
            if root != known.root or (
                snapshot.txid > self.txid + 1 and not snapshot.matches(known.fingerprint)
            ):
                return self._read(snapshot, alloc_id, value)
            if _has_settled(self.allocations[alloc_id]):
                known.fingerprint = None
            return None

        if not self._scan(fd, visit, lambda leaf: True):
            return False
        for alloc_id in (self._buckets.keys() | self.allocations.keys()) - seen:
            self._buckets.pop(alloc_id, None)
            self.damaged.discard(alloc_id)
            if self.allocations.pop(alloc_id, None):
                self.changes.allocations.append((alloc_id, None))
        self.txid = first.txid
        return True

    def peek(self, fd: int) -> None:
        """Read only the allocations that are new. A short one may be collected before the next walk."""
        txid = Snapshot(fd).txid
        if txid in (self.txid, self._peeked_txid):
            return
        leaves: set[int] = set()

        def is_new(leaf: bytes) -> bool:
            leaves.add(checksum := crc32(leaf))
            return checksum not in self._peeked_leaves

        def visit(snapshot: Snapshot, alloc_id: str, value: bytes) -> _Reading | None:
            try:
                return None if alloc_id in self._buckets else self._read(snapshot, alloc_id, value)
            except _Deleted:
                return None

        if self._scan(fd, visit, is_new):
            self._peeked_txid, self._peeked_leaves = txid, leaves

    def _scan(self, fd: int, visit: _Visit, wanted: Callable[[bytes], bool]) -> bool:
        """Visits allocations in key order. After a commit it goes on from the same key, in a new snapshot."""
        done = before = b""
        stalls, batch_size = 0, BATCH

        def take(leaf: bytes, count: int) -> None:
            nonlocal done, before, stalls
            snapshot.confirm()
            snapshot.trail.clear()
            if not wanted(leaf):
                return
            listed = Contents()
            listed.add_leaf(leaf, count)
            keys = list(listed.buckets)
            if len(keys) != count or keys != sorted(keys) or (keys and keys[0] <= before):
                raise Unreadable("its list of allocations is damaged")
            before = keys[-1] if keys else before
            for at in range(bisect(keys, done), count, batch_size):
                batch = keys[at : at + batch_size]
                readings = [visit(snapshot, key.decode("latin-1"), listed.buckets[key]) for key in batch]
                snapshot.confirm()
                for reading in filter(None, readings):
                    self._keep(*reading)
                done, stalls = batch[-1], 0

        while stalls < MAX_STALLS:
            snapshot, before = Snapshot(fd), b""
            try:
                try:
                    if index := _allocations_bucket(snapshot):
                        snapshot.read(index, done, take)
                finally:
                    # What looks like damage may be a page that was reused under us.
                    snapshot.confirm()
            except Moved:
                stalls, batch_size = stalls + 1, max(batch_size // 2, 1)
            else:
                return True
        return False

    def _read_settled(self, snapshot: Snapshot, alloc_id: str, value: bytes, known: _Bucket) -> _Reading:
        """Nomad rewrites every allocation once a minute. Of a settled one, little needs reading."""
        snapshot.trail.clear()
        try:
            if _task_roots(snapshot.read(value, _TASK_PREFIX)) == known.task_roots:
                bucket = _Bucket(root_page(value), known.task_roots, known.task_states)
                return alloc_id, bucket, self.allocations[alloc_id]
        except Unreadable:
            pass
        return self._read(snapshot, alloc_id, value)

    def _read(self, snapshot: Snapshot, alloc_id: str, value: bytes) -> _Reading:
        root = root_page(value)
        snapshot.trail.clear()
        try:
            own = snapshot.read(value)
            if b"alloc" not in own.values:
                raise _Deleted
            wire = _decode_alloc(own.values[b"alloc"]).Alloc
            if alloc_id != wire.ID:
                raise Inconsistent
            text = own.values.get(b"mutable") or own.values.get(b"deploy_status")
            status = _decode_status(text) if text else _StatusValue()
            states, checksum = status.TaskStates or {}, 0
            for name in sorted(states):
                checksum = crc32(states[name].Events, checksum)
            for key, task in own.buckets.items():
                if key.startswith(_TASK_PREFIX):
                    state = snapshot.read(task).values.get(b"task_state")
                    if state is not None:
                        states[key.removeprefix(_TASK_PREFIX).decode()] = _decode_task(state)
                        checksum = crc32(state, checksum)
            allocation = self._digester.digest(wire, states, status.DeploymentStatus)
        except _DAMAGE:
            return alloc_id, _Bucket(root), None
        fingerprint = None if _has_settled(allocation) else snapshot.fingerprint()
        return alloc_id, _Bucket(root, _task_roots(own), checksum, fingerprint), allocation

    def _keep(self, alloc_id: str, bucket: _Bucket, allocation: Allocation | None) -> None:
        known = self._buckets.get(alloc_id)
        if known is None:
            if not _ALLOC_ID.fullmatch(alloc_id):
                raise Unreadable("its list of allocations is damaged")
            if len(self._buckets) >= MAX_ALLOCATIONS:
                raise Unreadable(f"it holds more than {MAX_ALLOCATIONS} allocations")
        # One string then serves every table that names the allocation.
        alloc_id = sys.intern(alloc_id)
        self._buckets[alloc_id] = bucket
        if allocation is None:
            self.changes.damaged += alloc_id not in self.damaged
            self.damaged.add(alloc_id)
            return
        self.damaged.discard(alloc_id)
        if known is not None and known.task_states is not None:
            task_changed = known.task_states != bucket.task_states
            if task_changed or bucket.root:
                self.changes.rewrites.append((alloc_id, "task" if task_changed else "alloc"))
        if allocation != self.allocations.get(alloc_id):
            self.allocations[alloc_id] = allocation
            self.changes.allocations.append((alloc_id, allocation))


def _allocations_bucket(snapshot: Snapshot) -> bytes:
    """Its value; empty where the client has had no allocation yet."""
    top = snapshot.top().buckets
    meta = snapshot.read(top[b"meta"]).values if b"meta" in top else {}
    if meta.get(b"version") not in SCHEMA_VERSIONS:
        raise Unreadable("its schema version is unknown")
    return top.get(b"allocations", b"")


def _has_settled(allocation: Allocation) -> bool:
    return not allocation.live and time.time() - max(allocation.ended or (0,)) > SETTLE_SECONDS


def _task_roots(own: Contents) -> int:
    """An allocation has no buckets but its tasks'."""
    return crc32(b"".join(own.buckets.values()))
