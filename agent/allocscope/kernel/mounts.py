"""Mount tables, as /proc/PID/mountinfo gives them."""

import os
import select
from collections.abc import Iterator
from typing import NamedTuple


class Mount(NamedTuple):
    device: int
    # The directory of the file system that is mounted, and where. Blanks stay escaped, as in \040.
    root: str
    point: str
    kind: str
    writable: bool


def parse(table: bytes, kind: str = "") -> Iterator[Mount]:
    """All mounts in order, or only those of one kind, which is much quicker."""
    separator = f" - {kind} ".encode() if kind else b" - "
    for line in table.split(b"\n"):
        if separator in line:
            before, _, after = os.fsdecode(line).partition(" - ")
            _, _, device, root, point, options, *_ = before.split(" ")
            major, minor = map(int, device.split(":"))
            yield Mount(os.makedev(major, minor), root, point, after.split(" ")[0], options.startswith("rw"))


class HostMounts:
    """The table of init, which no private mount of ours changes."""

    def __init__(self) -> None:
        self._file = open("/proc/1/mountinfo", "rb", buffering=0)  # noqa: SIM115
        self._changes = select.poll()
        self._changes.register(self._file, select.POLLPRI)

    def has_changed(self) -> bool:
        """Since the last call."""
        return bool(self._changes.poll(0))

    def read(self) -> list[Mount]:
        self._file.seek(0)
        return list(parse(self._file.readall()))

    def close(self) -> None:
        self._file.close()
