"""Nomad's Podman driver, with or without root. The conmon beside each container says what it is."""

import re

import msgspec

from allocscope.kernel.layouts.owners import Cgroup
from allocscope.nomad.processes import read_regular_file
from allocscope.runtimes.runtime import (
    MAX_CONFIG_BYTES,
    Runtime,
    Surroundings,
    Task,
    UnprovenError,
    option,
    parse_container_name,
)

_CGROUP = re.compile(r"libpod-([0-9a-f]{64})(?:\.scope)?")
_REMEMBERED = 8192


class _Mount(msgspec.Struct):
    source: str = ""


class _Bundle(msgspec.Struct):
    mounts: list[_Mount]


def mounts_directory_of(task: Task, config: bytes) -> bool:
    """Anyone can choose a container's name. The driver also mounts the task's own directory into it."""
    try:
        mounts = msgspec.json.decode(config, type=_Bundle).mounts
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return False
    return any(mount.source.endswith(f"/{task.alloc_id}/{task.name}/local") for mount in mounts)


class Podman(Runtime):
    commands = ("podman", "conmon")

    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__(surroundings)
        self._users: set[int] = set()
        self._containers: dict[str, Task] = {}

    def task_of_process(self, pid: int, uid: int, command: str, arguments: list[str]) -> Task | None:
        container_id, task = option(arguments, "-c"), parse_container_name(option(arguments, "-n"))
        if not task:
            return None
        # A command that is run in a container has a conmon of its own, but no bundle.
        if self._containers.get(container_id) != task:
            # conmon forks and ends at once.
            places = (self.procfs.path(each, f"{option(arguments, '-b')}/config.json") for each in (pid, 1))
            config = next(filter(None, (read_regular_file(path, MAX_CONFIG_BYTES) for path in places)), None)
            if not config:
                if "-e" in arguments:
                    return None
                raise UnprovenError
            if not mounts_directory_of(task, config):
                return None
        if not self._is_driven_by_nomad(uid):
            raise UnprovenError
        self._containers[container_id] = task
        if len(self._containers) > _REMEMBERED:
            del self._containers[next(iter(self._containers))]
        return task

    def task_of_cgroup(self, cgroup: Cgroup) -> Task | None:
        match = _CGROUP.fullmatch(cgroup.name)
        return self._containers.get(match[1]) if match else None

    def _is_driven_by_nomad(self, uid: int) -> bool:
        """Every user has a Podman, and writes its bundles."""
        if uid not in self.nomad_uids and uid not in self._users and uid in self.driven_uids():
            self._users.add(uid)
        return uid in self.nomad_uids or uid in self._users
