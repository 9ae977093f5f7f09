"""Decides whether a process is what its arguments or its cgroup say. Any process can say `executor`."""

import os
import stat
from collections import deque
from collections.abc import Callable, Iterable

from allocscope.attribution.ids import LOGGERS
from allocscope.attribution.unnamed import Unnamed
from allocscope.kernel.layouts.owners import Cgroup
from allocscope.model.owner import Owner, Role
from allocscope.nomad import paths
from allocscope.nomad.binary import Binaries
from allocscope.nomad.processes import ProcFs
from allocscope.runtimes.containerd import Containerd
from allocscope.runtimes.docker import Docker
from allocscope.runtimes.nomad_cgroup import NomadCgroup
from allocscope.runtimes.podman import Podman
from allocscope.runtimes.runtime import Surroundings, UnprovenError

RUNTIMES = (Docker, Podman, Containerd, NomadCgroup)
_RUNTIME_COMMANDS = {command for runtime in RUNTIMES for command in runtime.commands}
_SUBCOMMANDS: dict[str, Role] = {role: role for role in ("agent", "executor", *LOGGERS)}
_MAX_ALLOC_DIRS = 256
_MAX_CLOCKS = 1024


def claimed_role(arguments: list[str], command: str, uid: int) -> Role | None:
    """For a process older than allocscope, what `claimed_role` in bpf/owners.bpf.c says at an exec."""
    if arguments and arguments[0] in _SUBCOMMANDS:
        return _SUBCOMMANDS[arguments[0]]
    return "runtime" if command in _RUNTIME_COMMANDS and (uid == 0 or command == "conmon") else None


def _file(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


class Vetting:
    """`driver_connections` gives the users at both ends of each Unix socket that a driver has connected."""

    def __init__(
        self, procfs: ProcFs, unnamed: Unnamed, driver_connections: Callable[[], Iterable[tuple[int, ...]]]
    ) -> None:
        self.procfs = procfs
        # The allocation and the core clock of each executor that states one, until they are taken.
        self.executor_clocks: deque[tuple[str, int]] = deque(maxlen=_MAX_CLOCKS)
        self._unnamed = unnamed
        self._binaries = Binaries(procfs)
        self._nomad_uids = {0}
        self._has_seen_agent = False
        self._alloc_dirs: set[tuple[int, int]] = set()
        surroundings = Surroundings(
            procfs,
            self._nomad_uids,
            lambda: {server for driver, server in driver_connections() if driver in self._nomad_uids},
        )
        self._runtimes = [runtime(surroundings) for runtime in RUNTIMES]

    def judge(
        self, role: Role, pid: int, uid: int, command: str, arguments: list[str], *, from_agent: bool
    ) -> Owner | None:
        """None if it is not what it says. A helper has no task while its allocation is unknown."""
        if role == "agent":
            return self._agent(pid, uid, command)
        if role == "executor":
            return self._executor(pid, uid, command, arguments, from_agent)
        if role == "runtime":
            return self._runtime(pid, uid, command, arguments)
        if from_agent or (self._may_be_nomads(uid) and self.is_nomad(pid, command)):
            return Owner(role)
        return None

    def note_agent(self, pid: int, uid: int, command: str) -> None:
        """A restarted agent is younger than the helpers for whose user it vouches."""
        if uid and self.procfs.arguments(pid)[:1] == ["agent"]:
            self._agent(pid, uid, command)

    def is_nomad(self, pid: int, command: str) -> bool:
        return self._binaries.program(pid, command) == "nomad"

    def owner_of_cgroup(self, cgroup: Cgroup) -> Owner | None:
        task = next(filter(None, (runtime.task_of_cgroup(cgroup) for runtime in self._runtimes)), None)
        return Owner("task" if task.name else "runtime", *task) if task else None

    def task_by_output(self, pid: int) -> Owner | None:
        """The task whose log FIFO is this process's standard output or error."""
        for descriptor in ("fd/1", "fd/2"):
            fifo = paths.parse_log(self.procfs.link(pid, descriptor))
            status = fifo and self.procfs.stat(pid, descriptor)
            if not fifo or not status or not stat.S_ISFIFO(status.st_mode):
                continue
            # Anyone can make a FIFO of that name, but not as Nomad's user or as the owner of its alloc_dir.
            directory = self.procfs.stat(pid, f"root{fifo.alloc_dir}")
            if status.st_uid in self._nomad_uids or (
                directory and directory.st_uid == status.st_uid and _file(directory) in self._alloc_dirs
            ):
                return Owner("task", fifo.alloc_id, fifo.task)
        return None

    def _may_be_nomads(self, uid: int) -> bool:
        """Helpers outlive their agent, so with none seen yet any user may have run one."""
        return uid in self._nomad_uids or not self._has_seen_agent

    def _agent(self, pid: int, uid: int, command: str) -> Owner | None:
        program = self._binaries.program(pid, command)
        if program == "nomad":
            self._nomad_uids.add(uid)
            self._has_seen_agent = True
            return Owner("agent")
        return Owner("consul") if program else None

    def _executor(
        self, pid: int, uid: int, command: str, arguments: list[str], from_agent: bool
    ) -> Owner | None:
        argument = paths.parse_executor_argument(arguments[1]) if len(arguments) > 1 else None
        if not argument:
            if from_agent or (
                any(arguments[1:]) and self._may_be_nomads(uid) and self.is_nomad(pid, command)
            ):
                self._unnamed.note(pid, "executor", "arguments")
                return Owner("executor")
            return None
        path = argument.path
        directory = self.procfs.stat(pid, f"root{path.alloc_dir}")
        if not from_agent and not self._is_executor(pid, uid, command, path, directory):
            return None
        if directory and len(self._alloc_dirs) < _MAX_ALLOC_DIRS:
            self._alloc_dirs.add(_file(directory))
        if argument.core_hertz:
            self.executor_clocks.append((path.alloc_id, argument.core_hertz))
        return Owner("executor", path.alloc_id, path.task)

    def _is_executor(
        self, pid: int, uid: int, command: str, path: paths.TaskPath, directory: os.stat_result | None
    ) -> bool:
        """For one whose parent is not an agent, as after a restart of Nomad."""
        # The operator may have made the alloc_dir, or given it away. Root needs to own nothing.
        directories = (directory, self.procfs.stat(pid, f"root{path.alloc_dir}/{path.alloc_id}"))
        owns = uid == 0 or any(each and each.st_uid == uid for each in directories)
        if owns and self._may_be_nomads(uid):
            return bool(
                (directory and _file(directory) in self._alloc_dirs)
                or self.procfs.stat(pid, f"root{path.alloc_dir}/../client/client-id")
                or self.is_nomad(pid, command)
            )
        if (owns or self._may_be_nomads(uid)) and self.is_nomad(pid, command):
            self._unnamed.note(pid, "executor", "user")
        return False

    def _runtime(self, pid: int, uid: int, command: str, arguments: list[str]) -> Owner | None:
        try:
            for runtime in self._runtimes:
                if command in runtime.commands and (
                    task := runtime.task_of_process(pid, uid, command, arguments)
                ):
                    return Owner("runtime", *task)
        except UnprovenError:
            # Otherwise it is a brief container whose files have gone with it, and most likely nobody's task.
            if self.procfs.is_alive(pid):
                self._unnamed.note(pid, "runtime", "container")
        return None if uid else Owner("runtime")
