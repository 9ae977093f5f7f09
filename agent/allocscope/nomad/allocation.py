"""The little that is kept of an allocation."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Literal, NamedTuple, TypeVar, cast

import msgspec
from msgspec import Struct

from allocscope.model.owner import Job
from allocscope.nomad.task_events import (
    RestartCause,
    directory_begun_at,
    last_restart_cause,
    only_failed_to_start,
)
from allocscope.nomad.templates import ConsulCalls, Destination, destination_of
from allocscope.nomad.wire import (
    ENDED_SOMETIME,
    ENDED_STATUSES,
    NOT_ENDED,
    WireAllocation,
    WireEvent,
    WireGroup,
    WireHealth,
    WireJob,
    WireOldResources,
    WireTask,
    WireTaskResources,
    WireTaskState,
    unix_time,
)

JOB_TYPES = ("service", "batch", "system", "sysbatch")
CHROOT_DRIVERS = ("exec", "java")
Helper = Literal["logmon", "executor"]
MAX_META_CHARACTERS = 256
# The block whose `health_check` has the agent poll Consul for an allocation, if it does.
HealthPoll = Literal["", "deployment", "migrate"]

_CHILD_ID = re.compile(r"(.+)/(?:periodic-\d+|dispatch-(?:.*-)?\d+-[0-9a-f]{8})", re.DOTALL)
_Value = TypeVar("_Value")


class Inconsistent(Exception):
    """Nomad stores each name twice, and the two disagree."""


class Task(NamedTuple):
    name: str
    cpu_mhz: int = 0
    memory_mib: int = 0
    cores: int = 0
    memory_max_mib: int = 0
    driver: str = ""
    # The helper whose start marks the end of its chroot's build. None if a wait may come between the two.
    after_chroot: Helper | None = "logmon"
    consul_calls: int = 0
    # It has a template that comes from a file, and so may hold calls that are not counted.
    has_template_file: bool = False
    renders: Destination | None = None


class Spec(NamedTuple):
    """What the allocations of one task group have in common, and share one object for."""

    job: Job
    job_type: str
    meta: tuple[str, ...]
    tasks: tuple[Task, ...]
    disk_mib: int


class TaskState(NamedTuple):
    running: bool = False
    never_started: bool = False
    restarts: int = 0
    restart_cause: RestartCause = "other"
    chroot_begun_at: float = 0


class Allocation(Struct, frozen=True, gc=False):
    spec: Spec
    # For each of the spec's tasks: its state, and the Unix time at which it ended.
    states: tuple[TaskState, ...]
    ended: tuple[float, ...]
    live: bool
    health_poll: HealthPoll
    node_id: str
    node_name: str
    create_index: int


def parent_job(job_id: str, parent_id: str | None = None) -> str:
    """The job that this one counts under: a periodic or dispatched child's parent, and otherwise itself.

    `parent_id` is the job's ParentID. Only where that is not at hand does the shape of the id decide.
    """
    if parent_id is not None:
        return parent_id or job_id
    child = _CHILD_ID.fullmatch(job_id)
    return child[1] if child else job_id


class Digester:
    """Reduces decoded allocations to what is kept. `codec` is msgspec.json or msgspec.msgpack."""

    def __init__(self, meta_keys: Sequence[str], codec: ModuleType) -> None:
        fields = {f"key{number}": key for number, key in enumerate(meta_keys)}
        meta = msgspec.defstruct("Meta", [(field, str | None, None) for field in fields], rename=fields)
        self._decode_meta = codec.Decoder(meta | None).decode
        self._decode_events = codec.Decoder(list[WireEvent] | None).decode
        self._consul_calls = ConsulCalls(codec.Decoder(str | None).decode)
        self._no_meta = ("",) * len(meta_keys)

    def digest(
        self, wire: WireAllocation, states: Mapping[str, WireTaskState], health: WireHealth | None
    ) -> Allocation:
        job, group = _job_and_group(wire)
        spec = self._spec(wire, job, group)
        # A lost allocation's tasks run until the client hears of it; a failed one may never have started any.
        over = wire.ClientStatus in ENDED_STATUSES and all(
            each.State != "running" for each in states.values()
        )
        own = [states.get(task.name) or WireTaskState() for task in spec.tasks]
        ended = tuple([max(each.ended_at(), ENDED_SOMETIME if over else NOT_ENDED) for each in own])
        live = NOT_ENDED in ended if ended else wire.ClientStatus not in ENDED_STATUSES
        undecided = live and wire.DesiredStatus == "run" and (health is None or health.Healthy is None)
        return Allocation(
            spec,
            _shared(tuple(map(self._state, spec.tasks, own))),
            ended,
            live,
            _health_poll(wire, job, group, own) if undecided else "",
            sys.intern(wire.NodeID),
            sys.intern(wire.NodeName),
            wire.CreateIndex,
        )

    def _spec(self, wire: WireAllocation, job: WireJob, group: WireGroup) -> Spec:
        reserved = (wire.AllocatedResources and wire.AllocatedResources.Tasks) or wire.TaskResources or {}
        tasks = tuple([self._task(task, reserved.get(task.Name)) for task in group.Tasks or ()])
        if reserved and reserved.keys() != {task.name for task in tasks}:
            raise Inconsistent
        names = Job(wire.Namespace or "default", parent_job(wire.JobID, job.ParentID), group.Name)
        meta = self._meta(job, group) if self._no_meta else ()
        disk_mib = group.EphemeralDisk.SizeMB if group.EphemeralDisk else 0
        return _shared(Spec(names, job.Type, meta, tasks, disk_mib))

    def _task(self, task: WireTask, reserved: WireTaskResources | WireOldResources | None) -> Task:
        if isinstance(reserved, WireTaskResources):
            cpu, memory = reserved.Cpu, reserved.Memory
            sizes = cpu.CpuShares, memory.MemoryMB, len(cpu.ReservedCores or ()), max(memory.MemoryMaxMB, 0)
        else:
            sizes = (reserved.CPU, reserved.MemoryMB, 0, 0) if reserved else (0, 0, 0, 0)
        kept = Task(task.Name, *sizes, task.Driver, _after_chroot(task))
        if not task.Templates:
            return kept
        watching = [each for each in task.Templates if not each.Once]
        from_file = any(each.SourcePath for each in watching)
        calls, renders = self._consul_calls.count(watching), destination_of(task.Templates)
        return kept._replace(consul_calls=calls, has_template_file=from_file, renders=renders)

    def _state(self, task: Task, state: WireTaskState) -> TaskState:
        running, has_chroot = state.State == "running", task.driver in CHROOT_DRIVERS
        if not (state.Events and (state.Restarts or state.Failed or has_chroot)):
            return TaskState(running)
        events = self._decode_events(state.Events) or ()
        never_started = not unix_time(state.StartedAt) and only_failed_to_start(events)
        begun_at = directory_begun_at(events) if has_chroot else 0
        return TaskState(running, never_started, state.Restarts, last_restart_cause(events), begun_at)

    def _meta(self, job: WireJob, group: WireGroup) -> tuple[str, ...]:
        values = self._no_meta
        for raw in (job.Meta, group.Meta):
            if raw and (meta := self._decode_meta(raw)):
                pairs = zip(values, msgspec.structs.astuple(meta), strict=True)
                values = tuple(old if new is None else new[:MAX_META_CHARACTERS] for old, new in pairs)
        return values


def _after_chroot(task: WireTask) -> Helper | None:
    """Nomad's order is Vault, the logger, then artifacts, templates and Connect, and the executor last."""
    if task.Vault is not None:
        return None
    if not (task.LogConfig and task.LogConfig.Disabled):
        return "logmon"
    return None if task.Artifacts or task.Templates or task.Kind else "executor"


def _job_and_group(wire: WireAllocation) -> tuple[WireJob, WireGroup]:
    job, namespace = wire.Job, wire.Namespace or "default"
    if not job or job.ID not in (None, wire.JobID) or (job.Namespace or namespace) != namespace:
        raise Inconsistent
    if job.ParentID and not wire.JobID.startswith(f"{job.ParentID}/") and _CHILD_ID.fullmatch(wire.JobID):
        raise Inconsistent
    for group in job.TaskGroups or ():
        if group.Name == wire.TaskGroup and job.Type in JOB_TYPES:
            return job, group
    raise Inconsistent


def _health_poll(
    wire: WireAllocation, job: WireJob, group: WireGroup, states: Sequence[WireTaskState]
) -> HealthPoll:
    """The conditions of Nomad's health tracker, for an allocation whose health is not decided yet."""
    declared = [(group.Services, True)]
    declared += [
        (task.Services, state.State == "running")
        for task, state in zip(group.Tasks or (), states, strict=True)
    ]
    in_consul = [
        (service, registered)
        for services, registered in declared
        for service in services or ()
        if service.Provider != "nomad"
    ]
    if not (any(each.Checks for each, _ in in_consul) and any(registered for _, registered in in_consul)):
        return ""
    if wire.DeploymentID:
        update = group.Update
        return "deployment" if update and update.MaxParallel and update.HealthCheck == "checks" else ""
    # From Nomad 0.8 on every service has a `migrate` block. A system job has none, and gets the default.
    by_checks = group.Migrate.HealthCheck == "checks" if group.Migrate else job.Type == "system"
    return "migrate" if by_checks and job.Type in ("service", "system") else ""


def _shared(value: _Value) -> _Value:
    """One object for equal values, of which thousands of allocations would each hold a copy."""
    return cast(_Value, _first_equal(value))


@lru_cache(maxsize=512)
def _first_equal(value: object) -> object:
    return value
