"""What is asked of each runtime. List a new one in attribution/vetting.py, and its commands in the probe."""

import re
from collections.abc import Callable, Collection
from typing import ClassVar, NamedTuple

from allocscope.kernel.layouts.owners import Cgroup
from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.processes import ProcFs

MAX_CONFIG_BYTES = 4 << 20
_CONTAINER_NAME = re.compile(rf"(?:nomad_init_|(.+)-)({ALLOC_ID})", re.DOTALL)


class Task(NamedTuple):
    alloc_id: str
    # Empty for the pause container that holds an allocation's network.
    name: str


class Surroundings(NamedTuple):
    procfs: ProcFs
    # Root, and the users who run a Nomad agent.
    nomad_uids: Collection[int]
    # The users whose services Nomad's drivers are connected to now. It walks every open file.
    driven_uids: Callable[[], Collection[int]]


class UnprovenError(Exception):
    """A container may be Nomad's, and that can be neither proved nor ruled out."""


class Runtime:
    # The command names of its daemons, and of the process that it keeps beside each container.
    commands: ClassVar[tuple[str, ...]] = ()

    def __init__(self, surroundings: Surroundings) -> None:
        self.procfs, self.nomad_uids, self.driven_uids = surroundings

    def task_of_process(self, pid: int, uid: int, command: str, arguments: list[str]) -> Task | None:
        """The task that a new process of one of `commands` looks after. Raises UnprovenError."""
        return None

    def task_of_cgroup(self, cgroup: Cgroup) -> Task | None:
        """The task that runs in this cgroup, if it is one of this runtime's and Nomad started it."""
        raise NotImplementedError


def parse_container_name(name: str) -> Task | None:
    """Every driver names its containers alike."""
    match = _CONTAINER_NAME.fullmatch(name)
    return Task(match[2], match[1] or "") if match else None


def option(arguments: list[str], name: str) -> str:
    """The word after the first `name`, or nothing."""
    return arguments[arguments.index(name) + 1] if name in arguments[:-1] else ""
