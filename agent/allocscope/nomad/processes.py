"""Reads a process's entries in /proc. A process may end at any moment, and then has nothing to show."""

import os
import stat
from collections.abc import Iterator


def read_regular_file(path: str, limit: int) -> bytes:
    """Empty if it is gone, or is something such as a FIFO that could keep the reader waiting."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return b""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(limit)
    except (OSError, ValueError):
        return b""


class ProcFs:
    def __init__(self, root: str = "/proc") -> None:
        self.root = root

    def _read(self, pid: int, name: str) -> str:
        try:
            with open(f"{self.root}/{pid}/{name}", "rb", buffering=0) as file:
                return file.read(8192).decode(errors="replace")
        except OSError:
            return ""

    def link(self, pid: int, name: str) -> str:
        try:
            return os.readlink(os.fsencode(f"{self.root}/{pid}/{name}")).decode(errors="replace")
        except OSError:
            return ""

    def is_alive(self, pid: int) -> bool:
        return bool(self.link(pid, "exe"))

    def arguments(self, pid: int) -> list[str]:
        """argv from its second word on."""
        return self._read(pid, "cmdline").split("\0")[1:]

    def cgroups(self, pid: int) -> list[str]:
        return [line.split(":", 2)[-1] for line in self._read(pid, "cgroup").splitlines()]

    def _status_fields(self, pid: int) -> list[str]:
        """/proc/PID/stat, from its third field on."""
        return self._read(pid, "stat").rpartition(")")[2].split()

    def group_and_session(self, pid: int) -> tuple[int, int]:
        fields = self._status_fields(pid)
        return (int(fields[2]), int(fields[3])) if fields else (0, 0)

    def has_reaped_children(self, pid: int) -> bool:
        """By their page faults, of which every program has some."""
        return self._status_fields(pid)[8:9] != ["0"]

    def open_files(self, pid: int) -> Iterator[str]:
        try:
            descriptors = os.listdir(f"{self.root}/{pid}/fd")
        except OSError:
            return
        # What is looked for was opened after a program's own pipes and sockets.
        for descriptor in reversed(descriptors):
            yield self.link(pid, f"fd/{descriptor}")

    def directory_of_open_file(self, pid: int, ending: str) -> str | None:
        """A daemon's data directory, known by a file that it keeps open there."""
        return next(
            (path.removesuffix(ending) for path in self.open_files(pid) if path.endswith(ending)), None
        )

    def path(self, pid: int, path: str) -> str:
        """A path as the process sees it, whatever this one's own mounts hide."""
        return f"{self.root}/{pid}/root{path}"

    def stat(self, pid: int, name: str) -> os.stat_result | None:
        try:
            return os.stat(f"{self.root}/{pid}/{name}")
        except (OSError, ValueError):
            return None
