"""An allocation's processes, from /proc. They show by command name, as their arguments may hold secrets."""

import mmap
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_MAX_PROCESSES = 1000
_STATES = {"R": "running", "S": "sleeping", "D": "on disk", "Z": "zombie", "T": "stopped", "t": "traced"}


class TreeEntry(NamedTuple):
    pid: int
    depth: int
    # Set for the process by which the agent knows an owner.
    role: str
    command: str
    state: str
    threads: int
    rss: int
    # Since the last reading; None at the first.
    cores: float | None


class ProcessTrees:
    def __init__(self, alloc_id: str) -> None:
        self._alloc_id = alloc_id
        self._cpu_seconds: dict[int, float] = {}
        self._read_at = 0.0

    def read(self, roles: Mapping[int, str]) -> list[TreeEntry]:
        """These processes and their descendants. Empty if they are another host's."""
        traces = (
            _read(f"/proc/{pid}/{name}") for pid in roles for name in ("cmdline", "cgroup", "mountinfo")
        )
        if not any(self._alloc_id in trace for trace in traces):
            return []
        now, before, self._cpu_seconds = time.monotonic(), self._cpu_seconds, {}
        entries = []
        for pid, depth in _trees(list(roles)):
            command, _, rest = _read(f"/proc/{pid}/stat").partition("(")[2].rpartition(")")
            if not (fields := rest.split()):
                continue
            seconds = self._cpu_seconds[pid] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            cores = max(0, seconds - before[pid]) / (now - self._read_at) if pid in before else None
            state, rss = _STATES.get(fields[0], fields[0]), int(fields[21]) * mmap.PAGESIZE
            entries.append(
                TreeEntry(pid, depth, roles.get(pid, ""), command, state, int(fields[17]), rss, cores)
            )
        self._read_at = now
        return entries


def _trees(pids: list[int]) -> Iterator[tuple[int, int]]:
    """Each process with its depth, parents first. One of `pids` may descend from another."""
    trees = {pid: dict(_descend(pid)) for pid in pids}
    for pid, tree in trees.items():
        if not any(pid in other for other in trees.values() if other is not tree):
            yield from tree.items()


def _descend(root: int) -> Iterator[tuple[int, int]]:
    waiting = [(root, 0)]
    for _ in range(_MAX_PROCESSES):
        if not waiting:
            return
        pid, depth = waiting.pop()
        yield pid, depth
        waiting += [(child, depth + 1) for child in sorted(_children(pid), reverse=True)]


def _children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for each in threads for child in _read(f"/proc/{pid}/task/{each}/children").split()]


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
