"""Which task a Docker container is, read from Docker's files rather than asked of its socket."""

import os
import re

import msgspec

from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.processes import ProcFs, read_regular_file

_DEFAULT_ROOT = "/var/lib/docker"
_OPEN_IN_ROOT = "/volumes/metadata.db"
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
    def __init__(self, procfs: ProcFs) -> None:
        self._procfs = procfs
        self._daemon = os.getpid()
        self._root = _DEFAULT_ROOT
        self._root_known = True

    def started(self, daemon_pid: int) -> None:
        self._daemon, self._root_known = daemon_pid, False

    def task_of(self, container_id: str) -> tuple[str, str] | None:
        if not self._root_known and (
            root := self._procfs.directory_of_open_file(self._daemon, _OPEN_IN_ROOT)
        ):
            self._root, self._root_known = root, True
        # With live-restore, containers outlive the daemon.
        for pid in (self._daemon, os.getpid()):
            path = self._procfs.path(pid, f"{self._root}/containers/{container_id}/config.v2.json")
            if config := read_regular_file(path, _MAX_CONFIG_BYTES):
                return parse_container(config)
        return None
