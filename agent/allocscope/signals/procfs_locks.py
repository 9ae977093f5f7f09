"""Holds a read lock on the root of each procfs, so that the kernel reports every close of it.

A directory cannot be locked for writing, so the lock blocks nobody. Its descriptor would make `umount` fail,
though, and the kernel has no lock without one. So only a procfs at /proc of a whole mount namespace is
locked, and only while no process there could unmount it: that one ends with its namespace. The host's own
/proc is locked too, since init keeps it busy anyway, and so is ours.
"""

import contextlib
import fcntl
import os
import resource
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from allocscope.kernel import mounts
from allocscope.kernel.file_locks import lock_for_reading

MAX_LOCKS = 4096
# select() takes no descriptor from here on, so the lower ones are left to the rest of the agent.
_FIRST_DESCRIPTOR = 1024
# O_APPEND tells bpf/procfs_keepers.h that nobody lists through this descriptor.
_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_APPEND
_PROC = "/proc"


class MountTable(NamedTuple):
    """One version of a namespace's mounts. A fresh copy has version 0, whatever it was copied from."""

    namespace: int
    version: int


class Coverage(NamedTuple):
    # For the device of each procfs that has no lock, why not.
    unlocked: dict[int, str]
    # The device of each namespace whose lock has to go if a process there becomes able to unmount.
    conditional: dict[int, int]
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
        unfinished, unmounters = set(), {}
        for version, namespace, thread, is_being_set_up, may_unmount in users:
            threads[table := MountTable(namespace, version)].append(thread)
            if is_being_set_up:
                unfinished.add(table)
            if may_unmount:
                unmounters[table] = thread
        is_settled = self._read_tables(threads) and not unfinished
        at_proc = {table: mounted[_PROC] for table, mounted in self._mounted.items() if _PROC in mounted}
        busy = {table for table in at_proc if not {1, os.getpid()}.isdisjoint(threads[table])}
        lasting = {at_proc[table] for table in busy}
        # An unmount spreads to the copies of a mount in other namespaces, and fails if one of them is held.
        removable = {
            device: unmounters[table]
            for table, device in at_proc.items()
            if table in unmounters and device not in lasting
        }
        for device in set(self._held) - (set(at_proc.values()) - removable.keys()):
            self.release(device)
        for table, device in at_proc.items():
            is_safe = table in busy if device in lasting else device not in removable
            if is_safe and device not in self._held and table not in unfinished:
                try:
                    is_settled &= not self._lock(device, threads[table])
                except OSError:
                    # Its threads have ended since they were listed.
                    is_settled = False
                    unfinished.add(table)
        unlocked = {
            device: f"process {removable[device]} may unmount its {point}, which a lock would prevent"
            if device in removable
            else f"the procfs at {point} cannot be watched by a lock"
            for table, mounted in self._mounted.items()
            for point, device in mounted.items()
            if table not in unfinished and device not in self._held
        }
        conditional = {
            table.namespace: device
            for table, device in at_proc.items()
            if device in self._held and device not in lasting
        }
        return Coverage(unlocked, conditional, is_settled)

    def release(self, device: int) -> None:
        """Any thread may call this."""
        if descriptor := self._held.pop(device, 0):
            os.close(descriptor)

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _read_tables(self, threads: dict[MountTable, list[int]]) -> bool:
        """Returns False if a namespace's threads have ended since they were listed."""
        known, self._mounted = self._mounted, {}
        for table, users in threads.items():
            with contextlib.suppress(OSError):
                is_known = table.version and table in known
                self._mounted[table] = known[table] if is_known else _procfs_mounts(users)
        return len(self._mounted) == len(threads)

    def _lock(self, device: int, threads: list[int]) -> bool:
        """Returns whether the lock was taken. Raises OSError if the threads have ended."""
        home = f"/proc/{_outside_chroots(threads)}/root"
        if len(self._held) < MAX_LOCKS:
            with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
                root = os.open(home + _PROC, _FLAGS)
                cleanup.callback(os.close, root)
                if os.fstat(root).st_dev == device:
                    lock_for_reading(root)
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
