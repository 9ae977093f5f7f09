"""Finds out whom each logmon and docker_logger serves. Nothing but the files that it opens tells that."""

import math
from dataclasses import dataclass

from allocscope.attribution import ids
from allocscope.attribution.registry import Registry
from allocscope.attribution.unnamed import Unnamed
from allocscope.model.owner import Owner, Role
from allocscope.nomad import paths
from allocscope.nomad.processes import ProcFs

# On a busy host a logger opens its files later, and holds them for longer. So the pauses grow with its age.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_AGE = 0.02, 10, 0.25
_PATIENCE_SECONDS = 30


def logger_by_open_files(procfs: ProcFs, role: Role, pid: int) -> Owner | None:
    log = next(filter(None, map(paths.parse_log, procfs.open_files(pid))), None)
    return Owner(role, log.alloc_id, log.task) if log else None


@dataclass(slots=True)
class _Waiting:
    pid: int
    since: float
    due: float


class Loggers:
    def __init__(self, procfs: ProcFs, registry: Registry, unnamed: Unnamed) -> None:
        self._procfs = procfs
        self._registry = registry
        self._clock = registry.ledger.clock
        self._unnamed = unnamed
        self._waiting: dict[int, _Waiting] = {}
        # When each task's container started, until its docker_logger is found.
        self._unlogged: dict[Owner, float] = {}

    def watch(self, owner_id: int, pid: int, start: float) -> None:
        self._registry.expect(owner_id, pid).name_due = start + _PATIENCE_SECONDS
        self._waiting[owner_id] = _Waiting(pid, start, start + _SHORTEST_PAUSE)

    def task_started(self, task: Owner, *, with_docker_logger: bool = False) -> None:
        """Its logmon has its logs open by now, however brief the task is."""
        if with_docker_logger:
            self._forget_old_containers()
            self._unlogged[task._replace(role="docker_logger")] = self._clock()
        for owner_id in list(self._waiting):
            if self._registry.knows(task._replace(role="logmon")):
                return
            self._look_at(owner_id)

    def next_look(self) -> float:
        return min([each.due for each in self._waiting.values()], default=math.inf)

    def look(self) -> None:
        now = self._clock()
        for owner_id in [owner_id for owner_id, each in self._waiting.items() if each.due <= now]:
            self._look_at(owner_id)

    def _look_at(self, owner_id: int) -> None:
        waiting, role, now = self._waiting[owner_id], ids.role_of(owner_id), self._clock()
        owner = logger_by_open_files(self._procfs, role, waiting.pid)
        if not owner and self._procfs.is_alive(waiting.pid):
            age = now - waiting.since
            waiting.due = now + min(max(_SHORTEST_PAUSE, age * _PAUSE_PER_AGE), _LONGEST_PAUSE)
            if age >= _PATIENCE_SECONDS:
                self._unnamed.note(waiting.pid, role, "no_log")
            return
        del self._waiting[owner_id]
        if not owner and role == "docker_logger":
            owner = self._only_unlogged(waiting.since)
        if owner:
            self._unlogged.pop(owner, None)
            self._unnamed.clear(waiting.pid)
            self._registry.name(owner_id, owner, waiting.pid)
        else:
            self._registry.expect(owner_id).name_due = now
            self._unnamed.note(waiting.pid, role, "no_log")

    def _only_unlogged(self, before: float) -> Owner | None:
        """Nomad starts a docker_logger after each container. That of a brief one is gone in milliseconds."""
        self._forget_old_containers()
        candidates = [owner for owner, started in self._unlogged.items() if started <= before]
        return candidates[0] if len(candidates) == 1 else None

    def _forget_old_containers(self) -> None:
        oldest = self._clock() - _PATIENCE_SECONDS
        self._unlogged = {owner: started for owner, started in self._unlogged.items() if started >= oldest}
