"""Where a process's cgroups are, and what their memory.stat says, on cgroup v1 and v2."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from allocscope.kernel.small_files import read_small_file

# The v2 tree, under the name that /proc/PID/cgroup gives it.
UNIFIED = ""
_V1_FIGURE = re.compile(rb"\ntotal_(rss|shmem|(?:in)?active_(?:anon|file)|unevictable) (\d+)")
_V2_FIGURE = re.compile(
    rb"\n(anon|kernel_stack|(?:sec_)?pagetables|percpu|sock|vmalloc|shmem|zswap"
    rb"|(?:in)?active_(?:anon|file)|unevictable|slab_unreclaimable) (\d+)"
)


class MemoryUse(NamedTuple):
    unreclaimable: int
    cache: int
    inactive_cache: int
    anon: int
    shared: int


def parse_memory_stat(text: bytes) -> MemoryUse | None:
    """Nested cgroups are included. cgroup v1 does not tell which kernel memory is pinned, so none counts."""
    pattern = _V1_FIGURE if b"\ntotal_rss " in text else _V2_FIGURE
    figures = {name: int(value) for name, value in pattern.findall(b"\n" + text)}
    try:
        inactive, active = figures.pop(b"inactive_file"), figures.pop(b"active_file")
        anon, shared = figures.pop(b"rss" if pattern is _V1_FIGURE else b"anon"), figures.pop(b"shmem")
    except KeyError:
        return None
    # The kernel's lists of anonymous pages hold the shared ones too, and none that a program has given back.
    return MemoryUse(sum(figures.values()), active + inactive, inactive, anon, shared)


def read_memory_use(directory: str) -> MemoryUse | None:
    """None if the cgroup has gone."""
    return parse_memory_stat(read_small_file(f"{directory}/memory.stat"))


class Hierarchies:
    """The mounted cgroup trees, by controller."""

    def __init__(self, procfs: str = "/proc") -> None:
        self._procfs = procfs
        self.mounts: dict[str, str] = {}
        for line in os.fsdecode(Path(procfs, "self/mountinfo").read_bytes()).split("\n"):
            place, _, filesystem = (part.split(" ") for part in line.partition(" - "))
            if filesystem[0] in ("cgroup", "cgroup2") and place[3] == "/":
                for controller in filesystem[2].split(",") if filesystem[0] == "cgroup" else [UNIFIED]:
                    self.mounts.setdefault(controller, place[4])
        self._on_v2: list[str] = []
        if UNIFIED in self.mounts:
            self._on_v2 = read_small_file(f"{self.mounts[UNIFIED]}/cgroup.controllers").decode().split()
            self.mounts |= dict.fromkeys(self._on_v2, self.mounts[UNIFIED])

    @property
    def is_v2(self) -> bool:
        return bool({"cpu", "memory"} & set(self._on_v2))

    def read_charge(self, directory: str) -> int:
        """All that a memory cgroup is charged with now, in bytes. 0 if it has gone."""
        name = "memory.current" if "memory" in self._on_v2 else "memory.usage_in_bytes"
        return int(read_small_file(f"{directory}/{name}") or 0)

    def paths_of(self, pid: int) -> dict[str, str]:
        """A process's cgroup for each mounted controller, below that controller's mount."""
        paths = {}
        for line in os.fsdecode(read_small_file(f"{self._procfs}/{pid}/cgroup")).split("\n"):
            controllers, _, path = line.partition(":")[2].partition(":")
            # A path that climbs lies outside our cgroup namespace.
            if path.startswith("/") and not path.startswith("/../"):
                for controller in controllers.split(",") if controllers else [UNIFIED, *self._on_v2]:
                    if controller in self.mounts:
                        paths[controller] = path
        return paths
