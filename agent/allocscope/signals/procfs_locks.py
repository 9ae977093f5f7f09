"""Holds a read lock on the root of each procfs, so that the kernel reports every close of it.

A directory cannot be locked for writing, so the lock blocks nobody. Its descriptor would make `umount` fail,
though. So only a procfs at /proc of a whole mount namespace is locked: that one ends with its namespace.
"""

import contextlib
import fcntl
import os
import resource
import struct
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from allocscope.kernel import mounts

MAX_LOCKS = 4096
# select() takes no descriptor from here on, so the lower ones are left to the rest of the agent.
_FIRST_DESCRIPTOR = 1024
# struct flock, for the whole file. The command is missing from a Python that was built against old headers.
_READ_LOCK = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
_F_OFD_SETLK = 37
# O_APPEND tells bpf/procfs_mounts.h that nobody lists through this descriptor.
_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_APPEND
_PROC = "/proc"


class MountTable(NamedTuple):
    """One version of a namespace's mounts. A fresh copy has version 0, whatever it was copied from."""

    namespace: int
    version: int


class Coverage(NamedTuple):
    # Where a procfs is mounted that cannot be locked.
    unlocked: list[str]
    # False if a lock was only just taken, or if a namespace is still being set up or could not be read.
    is_settled: bool


class ProcfsLocks:
    def __init__(self) -> None:
        # The device of the procfs at each mount point.
        self._mounted: dict[MountTable, dict[str, int]] = {}
        self._held: dict[int, int] = {}
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = max(soft, min(hard, _FIRST_DESCRIPTOR + MAX_LOCKS))
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        self._first_descriptor = _FIRST_DESCRIPTOR if limit > _FIRST_DESCRIPTOR else limit // 2

    def cover(self, users: Iterable[tuple[int, ...]]) -> Coverage:
        """Lock what these threads have mounted, and let go of the rest. See `struct mount_user`."""
        threads: defaultdict[MountTable, list[int]] = defaultdict(list)
        unfinished = set()
        for version, namespace, thread, is_being_set_up in users:
            threads[MountTable(namespace, version)].append(thread)
            if is_being_set_up:
                unfinished.add(MountTable(namespace, version))
        is_settled = not unfinished
        known, self._mounted = self._mounted, {}
        for table in threads:
            try:
                mounted = known[table] if table.version and table in known else _procfs_mounts(threads[table])
                if _PROC in mounted and mounted[_PROC] not in self._held and table not in unfinished:
                    is_settled &= not self._lock(mounted[_PROC], threads[table])
                self._mounted[table] = mounted
            except OSError:
                # Its threads have ended since they were listed.
                is_settled = False
        in_use = {device for mounted in self._mounted.values() for device in mounted.values()}
        for device in self._held.keys() - in_use:
            os.close(self._held.pop(device))
        finished = (mounted for table, mounted in self._mounted.items() if table not in unfinished)
        unlocked = [point for each in finished for point, device in each.items() if device not in self._held]
        return Coverage(unlocked, is_settled)

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _lock(self, device: int, threads: list[int]) -> bool:
        """Returns whether the lock was taken. Raises OSError if the threads have ended."""
        home = f"/proc/{_outside_chroots(threads)}/root"
        if len(self._held) < MAX_LOCKS:
            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                root = os.open(home + _PROC, _FLAGS)
                cleanup.callback(os.close, root)
                if os.fstat(root).st_dev == device:
                    fcntl.fcntl(root, _F_OFD_SETLK, _READ_LOCK)
                    self._held[device] = fcntl.fcntl(root, fcntl.F_DUPFD_CLOEXEC, self._first_descriptor)
        if device not in self._held:
            # Tells a refusal, which is worth reporting, from a thread that has just ended.
            with contextlib.suppress(PermissionError):
                os.readlink(home)
        return device in self._held


def _outside_chroots(threads: list[int]) -> int:
    """A thread that sees all of its namespace, if there is one. What a chroot has at /proc gets unmounted."""
    for thread in threads:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{thread}/root") == "/":
                return thread
    return threads[0]


def _procfs_mounts(threads: list[int]) -> dict[str, int]:
    table = Path(f"/proc/{_outside_chroots(threads)}/mountinfo").read_bytes()
    return {mount.point: mount.device for mount in mounts.parse(table, "proc") if mount.root == "/"}
