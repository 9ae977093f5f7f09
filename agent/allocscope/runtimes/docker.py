"""Which task a Docker container is, read from Docker's files rather than asked of its socket."""

import os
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

_DEFAULT_ROOT = "/var/lib/docker"
_OPEN_IN_ROOT = "/volumes/metadata.db"
_MAX_DAEMONS = 16
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")


class _Labels(msgspec.Struct):
    alloc_id: str = msgspec.field(name="com.hashicorp.nomad.alloc_id", default="")


class _Config(msgspec.Struct):
    Labels: _Labels | None = None


class _Container(msgspec.Struct):
    Name: str
    Config: _Config


def parse_container(config: bytes) -> Task | None:
    """Only the name and this one label are Nomad's to set; a job can forge its environment and the rest."""
    try:
        container = msgspec.json.decode(config, type=_Container)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    task, labels = parse_container_name(container.Name.removeprefix("/")), container.Config.Labels
    return task if task and labels and labels.alloc_id == task.alloc_id else None


def _container_id(cgroup: Cgroup) -> str:
    """The cgroup is docker-<id>.scope under systemd, and <id> under cgroupfs."""
    return cgroup.name.removeprefix("docker-").removesuffix(".scope")


def is_dockers(cgroup: Cgroup) -> bool:
    return bool(_CONTAINER_ID.fullmatch(_container_id(cgroup)))


class Docker(Runtime):
    """There may be several daemons, such as one inside a CI container."""

    commands = ("dockerd", "containerd-shim")

    def __init__(self, surroundings: Surroundings) -> None:
        super().__init__(surroundings)
        # Each daemon's data-root, once it has opened it.
        self._roots: dict[int, str | None] = {}

    def task_of_process(self, pid: int, uid: int, command: str, arguments: list[str]) -> Task | None:
        if command == "dockerd":
            self._note_daemon(pid)
            return None
        container_id = option(arguments, "-id")
        if not _CONTAINER_ID.fullmatch(container_id):
            return None
        config = self._config(container_id)
        # A shim is also run with `delete`, to clean up after a container.
        if not config and option(arguments, "-namespace") == "moby" and "delete" not in arguments:
            raise UnprovenError
        return parse_container(config)

    def task_of_cgroup(self, cgroup: Cgroup) -> Task | None:
        return parse_container(self._config(_container_id(cgroup))) if is_dockers(cgroup) else None

    def _note_daemon(self, pid: int) -> None:
        self._roots[pid] = None
        if len(self._roots) > _MAX_DAEMONS:
            del self._roots[next((each for each in self._roots if not self.procfs.is_alive(each)), pid)]

    def _config(self, container_id: str) -> bytes:
        for daemon, root in self._roots.items():
            self._roots[daemon] = root or self.procfs.directory_of_open_file(daemon, _OPEN_IN_ROOT)
        places = [(daemon, root) for daemon, root in self._roots.items() if root]
        # With live-restore, containers outlive the daemon.
        places += [(os.getpid(), root) for root in {_DEFAULT_ROOT, *(root for _, root in places)}]
        files = (
            self.procfs.path(pid, f"{root}/containers/{container_id}/config.v2.json") for pid, root in places
        )
        return next(filter(None, (read_regular_file(file, MAX_CONFIG_BYTES) for file in files)), b"")
