"""The lab's own cgroups: one in every hierarchy, on cgroup v1, hybrid or v2."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/sys/fs/cgroup")
# What Nomad wants on cgroup v2.
CONTROLLERS = "+cpuset +cpu +io +memory +pids"
# On cgroup v2 a group that hands controllers down may hold no process, so they live in this child.
LEAF = "lab.scope"


class Hierarchy(NamedTuple):
    mount_point: Path
    filesystem: str
    options: str
    group: Path


def is_unified():
    return (ROOT / "cgroup.controllers").exists()


def plan(name):
    """Where the groups called `name` go: below our own, or at the root on v2, where ours holds processes."""
    own = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    hierarchies = []
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, mount_point, filesystem, options, *_ = line.split()
        if filesystem not in ("cgroup", "cgroup2") or not Path(mount_point).is_relative_to(ROOT):
            continue
        offered = options.split(",") if filesystem == "cgroup" else [""]
        controllers, path = next(entry for entry in own if entry[0].split(",")[0] in offered)
        parent = Path(mount_point if is_unified() else mount_point + path)
        hierarchies.append(Hierarchy(Path(mount_point), filesystem, controllers, parent / name))
    return hierarchies


def create(hierarchies, memory_bytes):
    if is_unified():
        (ROOT / "cgroup.subtree_control").write_text(CONTROLLERS)
    for hierarchy in hierarchies:
        group = hierarchy.group
        group.mkdir()
        if is_unified():
            (group / LEAF).mkdir()
            (group / "memory.max").write_text(str(memory_bytes))
        if "memory" in hierarchy.options.split(","):
            (group / "memory.limit_in_bytes").write_text(str(memory_bytes))
        if "cpuset" in hierarchy.options.split(","):
            for setting in ("cpuset.cpus", "cpuset.mems"):
                (group / setting).write_text((group.parent / setting).read_text())


def _subtrees(groups):
    return [Path(directory) for group in groups for directory, _, _ in os.walk(group, topdown=False)]


def pids(groups):
    found = set()
    for directory in _subtrees(groups):
        with suppress(OSError):  # Nomad removes groups as we walk.
            found.update(map(int, (directory / "cgroup.procs").read_text().split()))
    return found


def destroy(groups):
    """Kill exactly the processes in these groups, and remove the groups."""
    deadline = time.monotonic() + 120
    while directories := _subtrees(groups):
        for pid in pids(groups):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for directory in directories:
            with suppress(OSError):  # Busy until its last process has gone.
                if (directory / "freezer.state").exists():
                    (directory / "freezer.state").write_text("THAWED")
                directory.rmdir()
        if time.monotonic() > deadline:
            raise RuntimeError(f"processes {pids(groups)} survive in {groups}")
        time.sleep(0.02)
