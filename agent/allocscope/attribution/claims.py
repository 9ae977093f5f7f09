"""Decides whether a process is what its arguments claim. Any process can say `executor`."""

import stat

from allocscope.model.owner import Owner, Role
from allocscope.nomad import paths
from allocscope.nomad.binary import Binaries
from allocscope.nomad.docker import Docker, container_of_shim
from allocscope.nomad.processes import ProcFs

LOGGERS: tuple[Role, ...] = ("logmon", "docker_logger")
_SUBCOMMANDS: dict[str, Role] = {role: role for role in ("agent", "executor", *LOGGERS)}
_MAX_ALLOC_DIRS = 256


def claimed_role(arguments: list[str], command: str, uid: int) -> Role | None:
    """For a process older than allocscope, what `claimed_role` in bpf/owners.bpf.c says at an exec."""
    if arguments and arguments[0] in _SUBCOMMANDS:
        return _SUBCOMMANDS[arguments[0]]
    return "runtime" if uid == 0 and command in ("dockerd", "containerd", "containerd-shim") else None


class Claims:
    def __init__(self, procfs: ProcFs) -> None:
        self.procfs = procfs
        self.core_hertz: int | None = None
        self._binaries = Binaries(procfs)
        self._docker = Docker(procfs)
        self._agent_uids: set[int] = set()
        self._alloc_dirs: set[tuple[int, int]] = set()

    def judge(
        self, role: Role, pid: int, uid: int, command: str, arguments: list[str], *, from_agent: bool
    ) -> Owner | None:
        """None if the claim is false. A logger comes without its task until it has opened a log."""
        if role == "agent":
            return self._agent(pid, uid, command)
        if role == "executor":
            return self._executor(pid, uid, command, arguments, from_agent)
        if role == "runtime":
            return self._runtime(pid, command, arguments)
        if from_agent or (self._may_be_nomads(uid) and self.is_nomad(pid, command)):
            return Owner(role)
        return None

    def note_agent(self, pid: int, uid: int, command: str) -> None:
        """A restarted agent is younger than the helpers for whose user it vouches."""
        if uid and self.procfs.arguments(pid)[:1] == ["agent"]:
            self._agent(pid, uid, command)

    def is_nomad(self, pid: int, command: str) -> bool:
        return self._binaries.program(pid, command) == "nomad"

    def container(self, container_id: str) -> Owner | None:
        found = self._docker.task_of(container_id)
        return Owner("task" if found[1] else "runtime", *found) if found else None

    def task_by_output(self, pid: int) -> Owner | None:
        """The task whose log FIFO is this process's standard output or error."""
        for descriptor in ("fd/1", "fd/2"):
            fifo = paths.parse_log(self.procfs.link(pid, descriptor))
            status = fifo and self.procfs.stat(pid, descriptor)
            # Anyone can make a FIFO of that name, but not one that belongs to Nomad's user.
            if fifo and status and stat.S_ISFIFO(status.st_mode) and status.st_uid in {0, *self._agent_uids}:
                return Owner("task", fifo.alloc_id, fifo.task)
        return None

    def _may_be_nomads(self, uid: int) -> bool:
        """Helpers outlive their agent, so with none seen yet any user may have run one."""
        return uid == 0 or uid in self._agent_uids or not self._agent_uids

    def _agent(self, pid: int, uid: int, command: str) -> Owner | None:
        program = self._binaries.program(pid, command)
        if program == "nomad":
            self._agent_uids.add(uid)
            return Owner("agent")
        return Owner("consul") if program else None

    def _executor(
        self, pid: int, uid: int, command: str, arguments: list[str], from_agent: bool
    ) -> Owner | None:
        argument = paths.parse_executor_argument(arguments[1]) if len(arguments) > 1 else None
        if not argument:
            return None
        directory = self.procfs.stat(pid, f"root{argument.path.alloc_dir}")
        if not from_agent:
            if not directory or directory.st_uid != uid or not self._may_be_nomads(uid):
                return None
            if not (
                (directory.st_dev, directory.st_ino) in self._alloc_dirs
                or self.procfs.stat(pid, f"root{argument.path.alloc_dir}/../client/client-id")
                or self.is_nomad(pid, command)
            ):
                return None
        if directory and len(self._alloc_dirs) < _MAX_ALLOC_DIRS:
            self._alloc_dirs.add((directory.st_dev, directory.st_ino))
        self.core_hertz = argument.core_hertz or self.core_hertz
        return Owner("executor", argument.path.alloc_id, argument.path.task)

    def _runtime(self, pid: int, command: str, arguments: list[str]) -> Owner:
        if command == "dockerd":
            self._docker.started(pid)
        container_id = container_of_shim(arguments)
        found = self._docker.task_of(container_id) if container_id else None
        return Owner("runtime", *found) if found else Owner("runtime")
