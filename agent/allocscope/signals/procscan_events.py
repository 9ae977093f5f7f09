"""Sees every listing of a procfs without fentry: by its close where that can be arranged, else by its call.

The tracepoint on all system calls is attached only while some listing would otherwise be missed. That
includes a second or two when a container starts or a mount changes, since a new procfs can be listed before
it is locked. The probe tells of such changes, so a host on which nothing changes is hardly ever surveyed.
"""

import contextlib
import logging
import os
import select
import threading
import time
from collections.abc import Iterator

from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import U32, integers
from allocscope.kernel.layouts.procscan import CHANGED, KEPT_ROOT, MOUNT_USER, TRACED, VACATED
from allocscope.kernel.libbpf import BpfError
from allocscope.signals.procfs_locks import Coverage, ProcfsLocks

log = logging.getLogger(__name__)

_TRACEPOINT = "every_entry"
_ATTACHED = ("count_at_close", "expect_mount", "notice_mount", "mounts_at_exec", "mounts_at_exit")
PROGRAMS = (*_ATTACHED, "list_mount_users", "list_shared_roots", "list_kept_roots")
# How many times as long as a look at the host took, the next one waits.
_PAUSE_FACTOR = 3000
# The sign of a change comes before the change, so one survey may be too early.
_SURVEYS_PER_CHANGE = 2
# A namespace can also end by its last process moving to another, of which there is no sign.
_LONGEST_PAUSE_SECONDS = 300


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
        self._flags = probe.map("flags")
        self._locks = ProcfsLocks()
        self._take_changes = probe.ring("changes")
        self._list_mount_users = probe.iterator("list_mount_users")
        self._list_shared_roots = probe.iterator("list_shared_roots", only_thread=os.getpid())
        self._list_kept_roots = probe.iterator("list_kept_roots")
        self._coverage = Coverage({}, {}, is_settled=False)
        self._surveyed_at = 0.0
        self._surveys_owed = 0
        self._why_unlocked = ""
        self._mounts, self._descriptors = _Routine(2, 15), _Routine(10, 60)
        # Descriptors of a procfs's root that were open at the last look, and at the last two.
        self._open_roots: set[tuple[int, ...]] = set()
        self._kept_roots: set[tuple[int, ...]] = set()
        # The thread shares the next two, and the tracepoint.
        self._mutex = threading.Lock()
        self._has_changed = self._is_traced = False
        self._note_change()
        probe.attach(*_ATTACHED)
        self._stop_fd = os.eventfd(0)
        self._thread = threading.Thread(target=self._await_changes, name="procfs", daemon=True)

    def follow_changes(self) -> None:
        """From now on the probe is in use until `close`."""
        self._thread.start()

    def review(self) -> str:
        """Call it every second. Returns why the tracepoint has to stay, if it does."""
        with self._mutex:
            if self._has_changed:
                self._has_changed, self._surveys_owed = False, _SURVEYS_PER_CHANGE
                self._set(CHANGED, False)
        if self._surveys_owed or not self._coverage.is_settled or self._is_survey_due():
            with self._mounts.look():
                self._survey()
        if self._open_roots != self._kept_roots or self._descriptors.is_due():
            with self._descriptors.look():
                self._find_keepers()
        is_in_doubt = self._surveys_owed or not self._coverage.is_settled
        with self._mutex:
            self._trace(bool(self._has_changed or is_in_doubt or self._coverage.unlocked or self._kept_roots))
        if self._kept_roots and not self._why_unlocked:
            return f"process {min(self._kept_roots)[0]} keeps /proc open, and may list it without closing it"
        return self._why_unlocked

    def close(self) -> None:
        if self._thread.is_alive():
            os.eventfd_write(self._stop_fd, 1)
            self._thread.join()
        os.close(self._stop_fd)
        self._locks.close()

    def _is_survey_due(self) -> bool:
        return self._mounts.is_due() and (
            bool(self._coverage.unlocked)
            or time.monotonic() > self._surveyed_at + _LONGEST_PAUSE_SECONDS
            or self._flags.get(U32.pack(VACATED)) != U32.pack(False)
        )

    def _survey(self) -> None:
        self._set(VACATED, False)
        before, now = self._coverage, self._locks.cover(MOUNT_USER.iter_unpack(self._list_mount_users()))
        # A runtime may unmount for the moment in which it prepares a process. That is not worth reporting.
        lasting = now.unlocked.keys() & before.unlocked.keys() if self._surveyed_at else now.unlocked.keys()
        self._why_unlocked = now.unlocked[min(lasting)] if lasting else ""
        self._coverage, self._surveyed_at = now, time.monotonic()
        self._surveys_owed = max(0, self._surveys_owed - 1)
        namespaces = self._probe.map("locked_namespaces")
        for namespace in before.conditional.keys() - now.conditional.keys():
            namespaces.delete(U32.pack(namespace))
        for namespace in now.conditional.keys() - before.conditional.keys():
            namespaces.put(U32.pack(namespace), U32.pack(True))

    def _find_keepers(self) -> None:
        """A program that keeps /proc open can rewind it and list it again, with no close."""
        found = set(KEPT_ROOT.iter_unpack(self._list_kept_roots())) if self._list_shared_roots() else set()
        is_second_look = self._open_roots != self._kept_roots
        self._kept_roots = found & self._open_roots
        self._open_roots = self._kept_roots if is_second_look else found

    def _await_changes(self) -> None:
        """In a thread of its own, since a scrape must not hold it up."""
        events = select.poll()
        events.register(self._stop_fd, select.POLLIN)
        events.register(self._probe.map("changes").fd, select.POLLIN)
        while self._stop_fd not in dict(events.poll()):
            try:
                self._note_change()
            except BpfError as error:
                log.debug("%s; the next review tries again", error)
            for namespace in integers(b"".join(self._take_changes()), U32):
                self._locks.release(self._coverage.conditional.get(namespace, 0))
            # A review may have come between the first sign and the last of these records.
            self._has_changed = True

    def _note_change(self) -> None:
        with self._mutex:
            self._has_changed = True
            self._trace(True)

    def _set(self, flag: int, value: bool) -> None:
        self._flags.put(U32.pack(flag), U32.pack(value))

    def _trace(self, wanted: bool) -> None:
        if wanted and not self._is_traced:
            self._probe.attach(_TRACEPOINT)
            self._set(TRACED, True)
        elif self._is_traced and not wanted:
            self._set(TRACED, False)
            counted = self._probe.map("counted")
            for key, (close_is_seen,) in counted.items(U32):
                if not close_is_seen:
                    counted.delete(key)
            self._probe.detach(_TRACEPOINT)
        self._is_traced = wanted
