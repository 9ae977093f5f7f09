"""Which allocation each of Nomad's checks and services serves, from the files in which Consul keeps them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.processes import ProcFs, read_regular_file

_OPEN_IN_DATA_DIR = "/serf/local.snapshot"
_MAX_FILES = 16384
_MAX_FILE_BYTES = 1 << 16
_CHECK_ID = re.compile(r"_nomad-check-([0-9a-f]{32})")
_SERVICE_ID = re.compile(rf"_nomad-task-({ALLOC_ID})")


class _Check(msgspec.Struct):
    CheckID: str
    ServiceID: str


class _Registration(msgspec.Struct):
    """The file also holds a token, which is never decoded."""

    Check: _Check


class _Service(msgspec.Struct):
    ID: str


class _ServiceFile(msgspec.Struct):
    """This one holds a token too."""

    Service: _Service


def parse_service(content: bytes) -> str | None:
    """The service's allocation."""
    try:
        service = msgspec.json.decode(content, type=_ServiceFile).Service
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return found[1] if (found := _SERVICE_ID.match(service.ID)) else None


def parse_registration(content: bytes) -> tuple[str, str] | None:
    """The start of the check's hash, and its allocation."""
    try:
        check = msgspec.json.decode(content, type=_Registration).Check
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    check_id, service_id = _CHECK_ID.match(check.CheckID), _SERVICE_ID.match(check.ServiceID)
    return (check_id[1], service_id[1]) if check_id and service_id else None


def data_directory(procfs: ProcFs, consul_pid: int) -> str | None:
    """None for a Consul in -dev mode, which keeps no files."""
    directory = procfs.directory_of_open_file(consul_pid, _OPEN_IN_DATA_DIR)
    return procfs.path(consul_pid, directory) if directory else None


def services_written_after(directory: str, after: int) -> Iterator[tuple[int, str]]:
    """The time and the allocation of each. Consul names a file once it is whole, which sets its ctime."""
    with os.scandir(directory) as entries:
        for entry in islice(entries, _MAX_FILES):
            with suppress(FileNotFoundError):
                if not entry.name.isalnum() or (written := entry.stat().st_ctime_ns) <= after:
                    continue
                if alloc_id := parse_service(read_regular_file(entry.path, _MAX_FILE_BYTES)):
                    yield written, alloc_id


def registered_checks(procfs: ProcFs, consul_pid: int) -> Iterator[tuple[str, str]]:
    directory = data_directory(procfs, consul_pid)
    for path in islice(Path(directory, "checks").glob("*") if directory else (), _MAX_FILES):
        if found := parse_registration(read_regular_file(str(path), _MAX_FILE_BYTES)):
            yield found
