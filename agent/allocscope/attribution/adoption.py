"""Gives ids to processes whose start was not seen, by the rules that the kernel applies at fork and exec."""

from collections.abc import Callable, Collection

from allocscope.attribution import ids
from allocscope.attribution.claims import LOGGERS, Claims, claimed_role
from allocscope.attribution.loggers import logger_by_open_files
from allocscope.attribution.registry import Registry
from allocscope.kernel.layouts.owners import Process
from allocscope.model.owner import Owner, Role
from allocscope.nomad import paths

HOST = 0


def _turn(process: Process) -> tuple[bool, Process]:
    """A restarted dockerd is younger than its containers, yet only it tells where their files are."""
    return (process.command, process.parent_pid, process.uid) != ("dockerd", 1, 0), process


class Adoption:
    """One pass over the process tree, oldest first, so that identity flows from the outside in."""

    def __init__(self, claims: Claims, registry: Registry, admit: Callable[[int, Owner, int], None]) -> None:
        self._claims = claims
        self._procfs = claims.procfs
        self._registry = registry
        self._admit = admit
        self._id_of_pid: dict[int, int] = {}
        self._tasks: dict[Owner, int] = {}
        self._task_of_cgroup: dict[str, int] = {}
        # Executors' children and their ids. Their cgroups are read only if a process has strayed.
        self._launched: list[tuple[int, int]] = []
        self.containers: dict[str, int] = {}

    def assign(
        self, processes: Collection[Process], undecided: Callable[[Process], bool]
    ) -> dict[Process, int]:
        """The new id of each process whose id has to change."""
        changes = {}
        for process in filter(undecided, processes):
            self._claims.note_agent(process.pid, process.uid, process.command)
        for process in sorted(processes, key=_turn):
            parent_id = self._id_of_pid.get(process.parent_pid, HOST)
            if ids.role_of(parent_id) == "task":
                owner_id = parent_id
            else:
                owner_id = self._decide(process, parent_id) if undecided(process) else process.owner_id
            self._id_of_pid[process.pid] = owner_id
            if (owner := self._registry.owner(owner_id)) and owner.role in ("executor", "task"):
                self._tasks[owner._replace(role="task")] = ids.task_of(owner_id)
            if owner_id != process.owner_id:
                changes[process] = owner_id
        return changes

    def _decide(self, process: Process, parent_id: int) -> int:
        parent_role = ids.role_of(parent_id)
        if parent_role == "executor":
            return self._executors_child(process, parent_id)
        arguments = self._procfs.arguments(process.pid)
        if parent_role == "runtime":
            if container_id := paths.container_of_cgroups(self._procfs.cgroups(process.pid)):
                if owner_id := self._container(container_id):
                    return owner_id
                parent_id = HOST
        elif parent_id == HOST and (owner_id := self._strayed_from_task(process, arguments)):
            return owner_id
        return self._by_claim(process, arguments, parent_id) or parent_id

    def _executors_child(self, process: Process, executor_id: int) -> int:
        if process.command == "pgrep":
            group = self._procfs.group_and_session(process.pid)[0]
            if group == self._procfs.group_and_session(process.parent_pid)[0]:
                return executor_id
        self._launched.append((process.pid, ids.task_of(executor_id)))
        return ids.task_of(executor_id)

    def _task_in(self, cgroups: list[str]) -> int:
        if not (wanted := paths.private_cgroup(cgroups)):
            return HOST
        for pid, task_id in self._launched:
            if cgroup := paths.private_cgroup(self._procfs.cgroups(pid)):
                self._task_of_cgroup[cgroup] = task_id
        self._launched.clear()
        return self._task_of_cgroup.get(wanted, HOST)

    def _container(self, container_id: str) -> int:
        if container_id not in self.containers:
            owner = self._claims.container(container_id)
            self.containers[container_id] = self._id_of_task(owner) if owner else HOST
        return self.containers[container_id]

    def _strayed_from_task(self, process: Process, arguments: list[str]) -> int:
        """A task's process that lost its parent keeps the task's cgroup, session or log."""
        cgroups = self._procfs.cgroups(process.pid)
        if owner_id := self._task_in(cgroups):
            # Before 1.7 on cgroup v2, a restarted task's executor joins the cgroup of the one before it.
            if not self._is_executor_of(process, arguments, self._registry.owner(owner_id)):
                return owner_id
            return HOST
        leader_id = self._id_of_pid.get(self._procfs.group_and_session(process.pid)[1], HOST)
        if ids.role_of(leader_id) in ("executor", "task"):
            return ids.task_of(leader_id)
        named = paths.task_of_cgroups(cgroups)
        owner = Owner("task", *named) if named else self._claims.task_by_output(process.pid)
        if not owner or self._is_executor_of(process, arguments, owner):
            return HOST
        return self._id_of_task(owner)

    def _id_of_task(self, owner: Owner) -> int:
        """A second id for a running task would make the first one's processes look like orphans."""
        return self._tasks.get(owner) or self._mint(owner, 0, "task")

    def _is_executor_of(self, process: Process, arguments: list[str], task: Owner | None) -> bool:
        """Older executors sit in their task's cgroup."""
        if arguments[:1] != ["executor"] or len(arguments) < 2 or not task:
            return False
        argument = paths.parse_executor_argument(arguments[1])
        if not argument or argument.path[1:] != (task.alloc_id, task.task):
            return False
        return self._claims.is_nomad(process.pid, process.command)

    def _by_claim(self, process: Process, arguments: list[str], parent_id: int) -> int:
        role = claimed_role(arguments, process.command, process.uid)
        from_agent = ids.role_of(parent_id) == "agent"
        owner = role and self._claims.judge(
            role, process.pid, process.uid, process.command, arguments, from_agent=from_agent
        )
        if not owner:
            return HOST
        if owner.role in LOGGERS:
            owner = logger_by_open_files(self._procfs, owner.role, process.pid) or owner
        return self._mint(owner, process.pid, owner.role)

    def _mint(self, owner: Owner, pid: int, role: Role) -> int:
        owner_id = self._registry.mint(role)
        self._admit(owner_id, owner, pid)
        return owner_id
