"""Which allocation each of Nomad's checks serves, from the files in which Consul keeps its registrations."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgspec

from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.processes import ProcFs, read_regular_file

_OPEN_IN_DATA_DIR = "/serf/local.snapshot"
_MAX_CHECKS = 16384
_MAX_FILE_BYTES = 1 << 16
_CHECK_ID = re.compile(r"_nomad-check-([0-9a-f]{32})")
_SERVICE_ID = re.compile(rf"_nomad-task-({ALLOC_ID})")


class _Check(msgspec.Struct):
    CheckID: str
    ServiceID: str


class _Registration(msgspec.Struct):
    """The file also holds a token, which is never decoded."""

    Check: _Check


def parse_registration(content: bytes) -> tuple[str, str] | None:
    """The start of the check's hash, and its allocation."""
    try:
        check = msgspec.json.decode(content, type=_Registration).Check
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    check_id, service_id = _CHECK_ID.match(check.CheckID), _SERVICE_ID.match(check.ServiceID)
    return (check_id[1], service_id[1]) if check_id and service_id else None


def registered_checks(procfs: ProcFs, consul_pid: int) -> Iterator[tuple[str, str]]:
    """Nothing for a Consul in -dev mode, which keeps no files."""
    data_dir = procfs.directory_of_open_file(consul_pid, _OPEN_IN_DATA_DIR)
    files = Path(procfs.path(consul_pid, f"{data_dir}/checks")).glob("*") if data_dir else ()
    for path in islice(files, _MAX_CHECKS):
        if found := parse_registration(read_regular_file(str(path), _MAX_FILE_BYTES)):
            yield found
