"""Which task a Docker container is, read from Docker's files rather than asked of its socket."""

import os
import re

import msgspec

from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.processes import ProcFs, read_regular_file

_DEFAULT_ROOT = "/var/lib/docker"
_OPEN_IN_ROOT = "/volumes/metadata.db"
_MAX_DAEMONS = 16
_MAX_CONFIG_BYTES = 4 << 20
_NAME = re.compile(rf"/(?:nomad_init_|(?P<task>.+)-)(?P<alloc_id>{ALLOC_ID})")


class _Labels(msgspec.Struct):
    alloc_id: str = msgspec.field(name="com.hashicorp.nomad.alloc_id", default="")


class _Config(msgspec.Struct):
    Labels: _Labels | None = None


class _Container(msgspec.Struct):
    Name: str
    Config: _Config


def parse_container(config: bytes) -> tuple[str, str] | None:
    """The allocation and the task, which is empty for a pause container.

    Only the name and this one label are Nomad's to set; a job can forge its environment and other labels.
    """
    try:
        container = msgspec.json.decode(config, type=_Container)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    name, labels = _NAME.fullmatch(container.Name), container.Config.Labels
    if name and labels and labels.alloc_id == name["alloc_id"]:
        return name["alloc_id"], name["task"] or ""
    return None


def container_of_shim(arguments: list[str]) -> str | None:
    match = re.search(r"(?:^|\0)-id\0([0-9a-f]{64})(?:\0|$)", "\0".join(arguments))
    return match[1] if match else None


class Docker:
    """There may be several daemons, such as one inside a CI container."""

    def __init__(self, procfs: ProcFs) -> None:
        self._procfs = procfs
        # Each daemon's data-root, once it has opened it.
        self._roots: dict[int, str | None] = {}

    def started(self, daemon_pid: int) -> None:
        self._roots[daemon_pid] = None
        if len(self._roots) > _MAX_DAEMONS:
            ended = (pid for pid in self._roots if not self._procfs.link(pid, "exe"))
            del self._roots[next(ended, daemon_pid)]

    def task_of(self, container_id: str) -> tuple[str, str] | None:
        for daemon, root in self._roots.items():
            self._roots[daemon] = root or self._procfs.directory_of_open_file(daemon, _OPEN_IN_ROOT)
        places = [(daemon, root) for daemon, root in self._roots.items() if root]
        # With live-restore, containers outlive the daemon.
        places += [(os.getpid(), root) for root in {_DEFAULT_ROOT, *(root for _, root in places)}]
        for pid, root in places:
            path = self._procfs.path(pid, f"{root}/containers/{container_id}/config.v2.json")
            if config := read_regular_file(path, _MAX_CONFIG_BYTES):
                return parse_container(config)
        return None
