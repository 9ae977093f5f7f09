"""Sees every listing of a procfs without fentry: by its close where that can be arranged, else by its call.

The tracepoint on all system calls is attached only while some listing would otherwise be missed. That
includes a second or two when a container starts or a mount changes, since a new procfs can be listed before
it is locked.
"""

import contextlib
import logging
import os
import select
import threading
import time
from collections.abc import Iterator

from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts.procscan import KEPT_ROOT, MOUNT_USER
from allocscope.kernel.libbpf import BpfError
from allocscope.signals.procfs_locks import Coverage, ProcfsLocks

log = logging.getLogger(__name__)

_TRACEPOINT = "every_entry"
_ATTACHED = ("count_at_close", "expect_mount", "mounts_at_exec", "mounts_at_exit")
PROGRAMS = (*_ATTACHED, "list_mount_users", "list_kept_roots")
# How many times as long as a look at the host took, the next one waits.
_PAUSE_FACTOR = 3000


class _Routine:
    """When to look again: often on a small host, and on a large one as seldom as its bounds allow."""

    def __init__(self, least_seconds: float, most_seconds: float) -> None:
        self._least, self._most = least_seconds, most_seconds
        self._next = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def look(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        pause = _PAUSE_FACTOR * (time.thread_time() - started)
        self._next = time.monotonic() + min(max(pause, self._least), self._most)


class ScanEvents:
    def __init__(self, probe: BpfObject) -> None:
        self._probe = probe
        self._locks = ProcfsLocks()
        self._take_changes = probe.ring("changes")
        self._list_mount_users = probe.iterator("list_mount_users")
        self._list_kept_roots = probe.iterator("list_kept_roots")
        self._coverage = Coverage([], is_settled=False)
        self._mounts, self._descriptors = _Routine(2, 15), _Routine(10, 60)
        # Descriptors of a procfs's root that were open at the last look, and at the last two.
        self._open_roots: set[tuple[int, ...]] = set()
        self._kept_roots: set[tuple[int, ...]] = set()
        # The thread shares the next two, and the tracepoint.
        self._mutex = threading.Lock()
        self._has_changed = self._is_traced = False
        probe.attach(*_ATTACHED)
        self._note_change()
        self._stop_fd = os.eventfd(0)
        self._thread = threading.Thread(target=self._await_changes, name="procfs", daemon=True)

    def follow_changes(self) -> None:
        """From now on the probe is in use until `close`."""
        self._thread.start()

    def review(self) -> str:
        """Call it every second. Returns why the tracepoint has to stay, if it does."""
        with self._mutex:
            has_changed, self._has_changed = self._has_changed, False
        if has_changed or not self._coverage.is_settled or self._mounts.is_due():
            with self._mounts.look():
                self._coverage = self._locks.cover(MOUNT_USER.iter_unpack(self._list_mount_users()))
        if self._open_roots != self._kept_roots or self._descriptors.is_due():
            with self._descriptors.look():
                self._find_keepers()
        reason = self._what_locks_miss()
        with self._mutex:
            self._trace(bool(reason) or self._has_changed or not self._coverage.is_settled)
        return reason

    def close(self) -> None:
        if self._thread.is_alive():
            os.eventfd_write(self._stop_fd, 1)
            self._thread.join()
        os.close(self._stop_fd)
        self._locks.close()

    def _find_keepers(self) -> None:
        """A program that keeps /proc open can rewind it and list it again, with no close."""
        found = set(KEPT_ROOT.iter_unpack(self._list_kept_roots()))
        is_second_look = self._open_roots != self._kept_roots
        self._kept_roots = found & self._open_roots
        self._open_roots = self._kept_roots if is_second_look else found

    def _what_locks_miss(self) -> str:
        if self._coverage.unlocked:
            return f"the procfs at {self._coverage.unlocked[0]} cannot be watched by a lock"
        if self._kept_roots:
            return f"process {min(self._kept_roots)[0]} keeps /proc open, and may list it without closing it"
        return ""

    def _await_changes(self) -> None:
        """In a thread of its own, since a scrape must not hold it up."""
        events = select.poll()
        events.register(self._stop_fd, select.POLLIN)
        events.register(self._probe.map("changes").fd, select.POLLIN)
        while self._stop_fd not in dict(events.poll()):
            self._take_changes()
            try:
                self._note_change()
            except BpfError as error:
                log.debug("%s; the next review tries again", error)

    def _note_change(self) -> None:
        with self._mutex:
            self._has_changed = True
            self._trace(True)

    def _trace(self, wanted: bool) -> None:
        if wanted and not self._is_traced:
            self._probe.attach(_TRACEPOINT)
        elif self._is_traced and not wanted:
            counted = self._probe.map("counted")
            for key, (close_is_seen,) in counted.items(U32):
                if not close_is_seen:
                    counted.delete(key)
            self._probe.detach(_TRACEPOINT)
        self._is_traced = wanted
