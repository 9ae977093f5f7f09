"""Tells Nomad's and Consul's executables from others, under any name."""

import os
from typing import Literal

from allocscope.nomad.processes import ProcFs

Program = Literal["nomad", "consul"]
# Go keeps function names even in a stripped binary. Programs that only use the API lack these packages.
_MARKS: dict[Program, bytes] = {
    "nomad": b"hashicorp/nomad/command/agent.",
    "consul": b"hashicorp/consul/command/agent.",
}
_SIZES = range(8 << 20, 1 << 30)
_CHUNK = 1 << 18
_REMEMBERED = 256


class Binaries:
    def __init__(self, procfs: ProcFs) -> None:
        self._procfs = procfs
        self._known: dict[tuple[int, int, int], Program | None] = {}

    def program(self, pid: int, command: str) -> Program | None:
        name = os.path.basename(self._procfs.link(pid, "exe")).removesuffix(" (deleted)") or command
        for program in _MARKS:
            if name == program:
                return program
        try:
            with open(f"{self._procfs.root}/{pid}/exe", "rb", buffering=0) as file:
                return self._by_content(file.fileno())
        except OSError:
            return None

    def _by_content(self, descriptor: int) -> Program | None:
        status = os.fstat(descriptor)
        if status.st_size not in _SIZES:
            return None
        key = (status.st_dev, status.st_ino, status.st_mtime_ns)
        if key not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[key] = _search(descriptor, status.st_size)
        return self._known[key]


def _search(descriptor: int, size: int) -> Program | None:
    for offset in range(0, size, _CHUNK):
        chunk = os.pread(descriptor, _CHUNK + 64, offset)
        for program, mark in _MARKS.items():
            if mark in chunk:
                return program
    return None
