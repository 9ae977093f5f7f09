"""The allocations in a Nomad client's state.db, kept up to date by reading only what has changed."""

import contextlib
import os
import re
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec
from isal.isal_zlib import crc32
from msgspec import Struct

from allocscope.nomad.allocation import (
    Allocation,
    Digester,
    Inconsistent,
    WireAllocation,
    WireHealth,
    WireTaskState,
)
from allocscope.nomad.bolt import Item, Moved, Snapshot, Unreadable, leaf_items, root_page
from allocscope.nomad.paths import ALLOC_ID

Cause = Literal["task", "alloc"]

# Nomad 0.9 to 1.2, and 1.3 on.
SCHEMA_VERSIONS = (b"2", b"3")
MAX_ALLOCATIONS = 20_000
# After this long, an ended allocation's tasks are written no more.
SETTLE_SECONDS = 10
# A scan gives up when this many commits in a row each left it no time to read one allocation.
MAX_STALLS = 50

_ALLOC_ID = re.compile(ALLOC_ID.encode())
_TASK_PREFIX = b"task-"
_DAMAGE = (Unreadable, Inconsistent, msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _AllocValue(Struct, gc=False):
    Alloc: WireAllocation


class _DeployValue(Struct, gc=False):
    DeploymentStatus: WireHealth | None = None


_decode_alloc = msgspec.msgpack.Decoder(_AllocValue).decode
_decode_deploy = msgspec.msgpack.Decoder(_DeployValue).decode
_decode_task = msgspec.msgpack.Decoder(WireTaskState).decode


class _Bucket(Struct, gc=False):
    """What tells whether an allocation's bucket has changed.

    A commit moves the root, but a second one can move it back. So until the allocation has settled, the
    content of its pages is checked too.
    """

    root: int
    # Checksums of where the tasks' buckets lie, and of what they hold. None if the bucket is damaged.
    task_roots: int = 0
    task_content: int | None = None
    # The checksum of the bucket's pages, then each one's offset and length.
    pages: "array[int] | None" = None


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

        def visit(snapshot: Snapshot, alloc_id: str, value: bytes) -> None:
            known = self._buckets.get(alloc_id)
            if (
                known is None
                or known.root != root_page(value)
                or not known.root
                or alloc_id in self.damaged
                # Moving a root away and back takes two commits.
                or (known.pages and snapshot.txid > self.txid + 1 and not _same_pages(fd, known.pages))
            ):
                self._refresh(snapshot, alloc_id, value, known)
            elif known.pages and _has_settled(self.allocations[alloc_id]):
                known.pages = None
            seen.add(alloc_id)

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

        def visit(snapshot: Snapshot, alloc_id: str, value: bytes) -> None:
            if alloc_id not in self._buckets:
                self._read(snapshot, alloc_id, value, None)

        if self._scan(fd, visit, is_new):
            self._peeked_txid, self._peeked_leaves = txid, leaves

    def _scan(
        self, fd: int, visit: Callable[[Snapshot, str, bytes], None], wanted: Callable[[bytes], bool]
    ) -> bool:
        """Visits allocations in key order. After a commit it goes on from the same key, in a new snapshot."""
        done = b""
        stalls = 0
        while stalls < MAX_STALLS:
            snapshot = Snapshot(fd)
            try:
                try:
                    index = _allocations_bucket(snapshot)
                    before = b""
                    for leaf in snapshot.leaves(index, done) if index else ():
                        snapshot.confirm()
                        snapshot.trail.clear()
                        for key, value, is_bucket in leaf_items(leaf) if wanted(leaf) else ():
                            if key <= before or not is_bucket:
                                raise Unreadable("its list of allocations is damaged")
                            before = key
                            if key > done:
                                visit(snapshot, key.decode("latin-1"), value)
                                done, stalls = key, 0
                finally:
                    # What looks like damage may be a page that was reused under us.
                    snapshot.confirm()
            except Moved:
                stalls += 1
            else:
                return True
        return False

    def _refresh(self, snapshot: Snapshot, alloc_id: str, value: bytes, known: _Bucket | None) -> None:
        """Nomad rewrites every allocation once a minute. Of a settled one, little needs reading."""
        if known and not known.pages and known.task_content is not None and (root := root_page(value)):
            try:
                same_tasks = _task_roots(snapshot.items(value, _TASK_PREFIX)) == known.task_roots
            except Unreadable:
                same_tasks = False
            if same_tasks:
                snapshot.confirm()
                known.root = root
                self.changes.rewrites.append((sys.intern(alloc_id), "alloc"))
                return
        self._read(snapshot, alloc_id, value, known)

    def _read(self, snapshot: Snapshot, alloc_id: str, value: bytes, known: _Bucket | None) -> None:
        if known is None:
            if not _ALLOC_ID.fullmatch(alloc_id.encode("latin-1")):
                raise Unreadable("its list of allocations is damaged")
            if len(self._buckets) >= MAX_ALLOCATIONS:
                raise Unreadable(f"it holds more than {MAX_ALLOCATIONS} allocations")
        # One string then serves every table that names the allocation.
        alloc_id = sys.intern(alloc_id)
        snapshot.trail.clear()
        bucket = _Bucket(root_page(value))
        allocation = None
        with contextlib.suppress(*_DAMAGE):
            allocation = self._decode(snapshot, alloc_id, snapshot.items(value), bucket)
        snapshot.confirm()
        if allocation is None:
            self.changes.damaged += alloc_id not in self.damaged
            self.damaged.add(alloc_id)
            self._buckets[alloc_id] = _Bucket(bucket.root)
            return
        self.damaged.discard(alloc_id)
        if known and known.task_content is not None:
            task_changed = known.task_content != bucket.task_content
            if task_changed or bucket.root:
                self.changes.rewrites.append((alloc_id, "task" if task_changed else "alloc"))
        if not _has_settled(allocation):
            bucket.pages = _fingerprint(snapshot.trail)
        self._buckets[alloc_id] = bucket
        if allocation != self.allocations.get(alloc_id):
            self.allocations[alloc_id] = allocation
            self.changes.allocations.append((alloc_id, allocation))

    def _decode(self, snapshot: Snapshot, alloc_id: str, items: list[Item], bucket: _Bucket) -> Allocation:
        bucket.task_roots = _task_roots(items)
        wire = health = None
        states = {}
        content = 0
        for key, value, is_bucket in items:
            if is_bucket and key.startswith(_TASK_PREFIX):
                for name, state, _ in snapshot.items(value):
                    content = crc32(state, content)
                    if name == b"task_state":
                        states[key.removeprefix(_TASK_PREFIX).decode()] = _decode_task(state)
            elif key == b"alloc":
                wire = _decode_alloc(value).Alloc
            elif key == b"deploy_status":
                health = _decode_deploy(value).DeploymentStatus
        if wire is None or alloc_id != wire.ID:
            raise Inconsistent
        bucket.task_content = content
        return self._digester.digest(wire, states, health)


def _allocations_bucket(snapshot: Snapshot) -> bytes:
    """Its value; empty where the client has had no allocation yet."""
    top = {key: value for key, value, is_bucket in snapshot.top() if is_bucket}
    meta = {key: value for key, value, _ in snapshot.items(top[b"meta"])} if b"meta" in top else {}
    if top and meta.get(b"version") not in SCHEMA_VERSIONS:
        raise Unreadable("its schema version is unknown")
    return top.get(b"allocations", b"")


def _has_settled(allocation: Allocation) -> bool:
    return not allocation.live and time.time() - max(allocation.ended, default=0) > SETTLE_SECONDS


def _task_roots(items: list[Item]) -> int:
    checksum = 0
    for key, value, is_bucket in items:
        if is_bucket and key.startswith(_TASK_PREFIX):
            checksum = crc32(value, checksum)
    return checksum


def _fingerprint(trail: list[tuple[int, bytes]]) -> "array[int]":
    pages = array("Q", [0])
    for offset, page in trail:
        pages[0] = crc32(page, pages[0])
        pages.extend((offset, len(page)))
    return pages


def _same_pages(fd: int, pages: "array[int]") -> bool:
    checksum = 0
    for at in range(1, len(pages), 2):
        checksum = crc32(os.pread(fd, pages[at + 1], pages[at]), checksum)
    return checksum == pages[0]
