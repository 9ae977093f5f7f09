"""Gives ids to processes whose start was not seen, by the rules that the kernel applies at fork and exec."""

from collections.abc import Callable, Collection

from allocscope.attribution import ids
from allocscope.attribution.ids import HOST, LOGGERS
from allocscope.attribution.loggers import logger_by_open_files
from allocscope.attribution.orphans import Launch
from allocscope.attribution.registry import Registry
from allocscope.attribution.vetting import Vetting, claimed_role
from allocscope.kernel.layouts.owners import BESIDE, MAIN, Cgroup, Memberships, Process
from allocscope.model.owner import Owner, Role
from allocscope.nomad import paths

# Names an id. It is given the owner, the PID and when that process started.
Admit = Callable[[int, Owner, int, float], None]
# Differs from every cgroup that the kernel reports.
_ANOTHER_CGROUP = (1 << 64) - 1


def _turn(process: Process) -> tuple[bool, Process]:
    """A restarted dockerd is younger than its containers, yet only it tells where their files are."""
    return (process.command, process.parent_pid, process.uid) != ("dockerd", 1, 0), process


class Adoption:
    """One pass over the process tree, oldest first, so that identity flows from the outside in."""

    def __init__(self, vetting: Vetting, registry: Registry, admit: Admit, memberships: Memberships) -> None:
        self._vetting = vetting
        self._procfs = vetting.procfs
        self._registry = registry
        self._admit = admit
        self._memberships = memberships
        # The processes so far, each with the id and the flags that it is to have.
        self._by_pid: dict[int, Process] = {}
        self._tasks: dict[Owner, int] = {}
        self._first_of_task: dict[int, int] = {}
        self._task_of_cgroup: dict[str, int] = {}
        # By the key of its cgroup, the id of each container that was met.
        self.containers: dict[int, int] = {}
        # By task id, what is known of its launch, and the PID of its main process.
        self.launches: dict[int, tuple[Launch, int]] = {}

    def assign(self, processes: Collection[Process], undecided: Callable[[Process], bool]) -> list[Process]:
        """The processes whose id has to change, each with its new id and flags."""
        changed = []
        for process in filter(undecided, processes):
            self._vetting.note_agent(process.pid, process.uid, process.command)
        for process in sorted(processes, key=_turn):
            parent = self._by_pid.get(process.parent_pid)
            parent_id = parent.owner_id if parent else HOST
            if ids.role_of(parent_id) == "task":
                owner_id = parent_id
            else:
                owner_id = self._decide(process, parent_id) if undecided(process) else process.owner_id
            if ids.role_of(owner_id) == "task" and ids.role_of(parent_id) in ("executor", "runtime"):
                self._first_of_task.setdefault(owner_id, process.pid)
            if owner_id != process.owner_id:
                changed.append(self._with_id(process, owner_id, parent))
            self._by_pid[process.pid] = process if owner_id == process.owner_id else changed[-1]
            if (owner := self._registry.owner(owner_id)) and owner.role in ("executor", "task"):
                self._tasks[owner._replace(role="task")] = ids.task_of(owner_id)
        return changed

    def _with_id(self, process: Process, owner_id: int, parent: Process | None) -> Process:
        role, flags = ids.role_of(owner_id), 0
        if parent and parent.owner_id == owner_id:
            flags = parent.flags & BESIDE
        elif role == "executor":
            launch = Launch(self._procfs.has_reaped_children(process.pid), process.cgroup, 0)
            self.launches[ids.task_of(owner_id)] = launch, 0
        elif role == "task" and parent and ids.role_of(parent.owner_id) in ("executor", "runtime"):
            if self._first_of_task[owner_id] != process.pid:
                flags = BESIDE
            elif ids.role_of(parent.owner_id) == "executor":
                flags = MAIN
                self._note_launch(process, owner_id, parent)
        return process._replace(owner_id=owner_id, flags=flags)

    def _note_launch(self, main: Process, task_id: int, executor: Process) -> None:
        # Older executors join their task's cgroup, so where they are now says nothing.
        cgroup = paths.private_cgroup(self._procfs.cgroups(main.pid))
        if cgroup:
            self._task_of_cgroup[cgroup] = task_id
        self.launches[task_id] = (
            Launch(True, _ANOTHER_CGROUP if cgroup else executor.cgroup, main.cgroup),
            main.pid,
        )

    def _decide(self, process: Process, parent_id: int) -> int:
        parent_role = ids.role_of(parent_id)
        if parent_role == "executor":
            return parent_id if self._is_executors_tool(process) else ids.task_of(parent_id)
        arguments = self._procfs.arguments(process.pid)
        if parent_role == "runtime":
            cgroup = self._memberships.outermost.get(process.pid)
            if cgroup and cgroup != self._memberships.outermost.get(process.parent_pid):
                if owner_id := self._container(cgroup):
                    return owner_id
                parent_id = HOST
            elif process.cgroup != self._by_pid[process.parent_pid].cgroup:
                parent_id = HOST
        elif parent_role == "agent":
            if owner_id := self._id_of_task(self._task_by_cgroup(process), process, arguments):
                return owner_id
        elif parent_id == HOST and (owner_id := self._strayed_from_task(process, arguments)):
            return owner_id
        return self._by_arguments(process, arguments, parent_id) or parent_id

    def _is_executors_tool(self, process: Process) -> bool:
        groups = (self._procfs.group_and_session(pid)[0] for pid in (process.pid, process.parent_pid))
        return process.command == "pgrep" and len(set(groups)) == 1

    def _container(self, cgroup: Cgroup) -> int:
        if cgroup.key not in self.containers:
            owner = self._vetting.owner_of_cgroup(cgroup)
            self.containers[cgroup.key] = (
                (self._tasks.get(owner) or self._mint(owner, "task")) if owner else HOST
            )
        return self.containers[cgroup.key]

    def _task_by_cgroup(self, process: Process) -> Owner | None:
        cgroup = self._memberships.of_task.get(process.pid)
        return self._vetting.owner_of_cgroup(cgroup) if cgroup else None

    def _strayed_from_task(self, process: Process, arguments: list[str]) -> int:
        """A task's process that lost its parent keeps the task's cgroup, session or log."""
        cgroup = paths.private_cgroup(self._procfs.cgroups(process.pid)) if self._task_of_cgroup else None
        if owner_id := self._task_of_cgroup.get(cgroup or ""):
            # Before 1.7 on cgroup v2, a restarted task's executor joins the cgroup of the one before it.
            is_executor = self._is_executor_of(process, arguments, self._registry.owner(owner_id))
            return HOST if is_executor else owner_id
        leader = self._by_pid.get(self._procfs.group_and_session(process.pid)[1])
        if leader and ids.role_of(leader.owner_id) in ("executor", "task"):
            return ids.task_of(leader.owner_id)
        owner = self._task_by_cgroup(process)
        # conmon holds the log of its container, and is not part of it.
        if not owner and process.command != "conmon":
            owner = self._vetting.task_by_output(process.pid)
        return self._id_of_task(owner, process, arguments)

    def _id_of_task(self, owner: Owner | None, process: Process, arguments: list[str]) -> int:
        """A second id for a running task would make the first one's processes look like orphans."""
        if not owner or self._is_executor_of(process, arguments, owner):
            return HOST
        return self._tasks.get(owner) or self._mint(owner, "task")

    def _is_executor_of(self, process: Process, arguments: list[str], task: Owner | None) -> bool:
        """Older executors sit in their task's cgroup."""
        if arguments[:1] != ["executor"] or len(arguments) < 2 or not task:
            return False
        argument = paths.parse_executor_argument(arguments[1])
        if not argument or argument.path[1:] != (task.alloc_id, task.task):
            return False
        return self._vetting.is_nomad(process.pid, process.command)

    def _by_arguments(self, process: Process, arguments: list[str], parent_id: int) -> int:
        role = claimed_role(arguments, process.command, process.uid)
        from_agent = ids.role_of(parent_id) == "agent"
        owner = role and self._vetting.judge(
            role, process.pid, process.uid, process.command, arguments, from_agent=from_agent
        )
        if not owner:
            return HOST
        if owner.role in LOGGERS:
            owner = logger_by_open_files(self._procfs, owner.role, process.pid) or owner
        return self._mint(owner, owner.role, process.pid, process.start)

    def _mint(self, owner: Owner, role: Role, pid: int = 0, start: int = 0) -> int:
        owner_id = self._registry.mint(role)
        self._admit(owner_id, owner, pid, start / 1e9)
        return owner_id
