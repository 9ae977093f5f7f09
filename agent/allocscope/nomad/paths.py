"""Where Nomad's processes show their allocation: an executor's argument, a log, a cgroup."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

ALLOC_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_EXECUTOR_LOG = re.compile(rf"(.*)/({ALLOC_ID})/([^/]+)/(?:\3-)?executor\.out", re.DOTALL)
_LOG = re.compile(
    rf"(.*)/({ALLOC_ID})/alloc/logs/(?:\.([^/]+)\.std(?:out|err)\.fifo|([^/]+)\.std(?:out|err)\.[0-9]+)"
    r"(?: \(deleted\))?",
    re.DOTALL,
)
_PRIVATE_CGROUP = re.compile(rf"(?:/[^/]+)*?/(?:nomad/{ALLOC_ID}[^/]*|{ALLOC_ID}\.[^/]+\.scope)")


class TaskPath(NamedTuple):
    alloc_dir: str
    alloc_id: str
    task: str


class ExecutorArgument(NamedTuple):
    path: TaskPath
    core_hertz: int | None


class _Compute(msgspec.Struct):
    tc: int = 0
    nc: int = 0


class _ExecutorConfig(msgspec.Struct):
    LogFile: str
    Compute: _Compute | None = None


def parse_executor_argument(argument: str) -> ExecutorArgument | None:
    """A log file's path before Nomad 0.5.3, and from then on a JSON object that holds it."""
    try:
        config = msgspec.json.decode(argument, type=_ExecutorConfig) if argument[:1] == "{" else None
    except (msgspec.DecodeError, RecursionError):
        return None
    match = _EXECUTOR_LOG.fullmatch(config.LogFile if config else argument)
    if not match:
        return None
    compute = config.Compute if config else None
    hertz = compute.tc * 10**6 // compute.nc if compute and compute.tc > 0 and compute.nc > 0 else None
    return ExecutorArgument(TaskPath(*match.groups()), hertz)


def parse_log(path: str) -> TaskPath | None:
    """A task's log file, which logmon opens at once, or its FIFO, which opens only when the task starts."""
    match = _LOG.fullmatch(path)
    return TaskPath(match[1], match[2], match[3] or match[4]) if match else None


def private_cgroup(cgroups: Sequence[str]) -> str | None:
    """A cgroup that Nomad may have made for one task. Before 1.7 its name can be a random UUID."""
    return next((match[0] for match in map(_PRIVATE_CGROUP.match, cgroups) if match), None)
