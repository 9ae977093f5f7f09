"""An allocation as state.db and the API both spell it, and the little that is kept of one.

The structs name every field that is ever read. The decoder steps over the rest, secrets included, without
making an object of it.
"""

import re
import struct
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct

from allocscope.model.owner import Job

ENDED_STATUSES = ("complete", "failed", "lost")
JOB_TYPES = ("service", "batch", "system", "sysbatch")
MAX_META_CHARACTERS = 256
# A task that has not ended, and one that ended at an unknown time.
NOT_ENDED, ENDED_SOMETIME = -1.0, 0.0

_CHILD_ID = re.compile(r"(.+)/(?:periodic-\d+|dispatch-(?:.*-)?\d+-[0-9a-f]{8})", re.DOTALL)
# Go's binary form of a time: a version, then seconds since the year 1 and nanoseconds.
_GO_TIME = struct.Struct(">xxqi")
_GO_EPOCH = 62_135_596_800


class Inconsistent(Exception):
    """Nomad stores each name twice, and the two disagree."""


class Present(Struct, frozen=True, gc=False):
    """Something of which only the presence matters."""


class WireTask(Struct, frozen=True, gc=False):
    Name: str
    Templates: tuple[Present, ...] | None = None


class WireGroup(Struct, gc=False):
    Name: str
    Count: int = 0
    Tasks: tuple[WireTask, ...] | None = None
    Meta: Raw = Raw()


class WireJob(Struct, gc=False):
    Type: str
    ID: str | None = None
    Namespace: str = ""
    ParentID: str | None = None
    TaskGroups: list[WireGroup] | None = None
    Meta: Raw = Raw()


class WireCpu(Struct, frozen=True, gc=False):
    CpuShares: int = 0
    ReservedCores: tuple[int, ...] | None = None


class WireMemory(Struct, frozen=True, gc=False):
    MemoryMB: int = 0


class WireTaskResources(Struct, frozen=True, gc=False):
    Cpu: WireCpu
    Memory: WireMemory

    def of(self, task: str) -> "Task":
        return Task(task, self.Cpu.CpuShares, self.Memory.MemoryMB, len(self.Cpu.ReservedCores or ()))


class WireResources(Struct, gc=False):
    Tasks: dict[str, WireTaskResources] | None = None


class WireOldResources(Struct, frozen=True, gc=False):
    CPU: int = 0
    MemoryMB: int = 0

    def of(self, task: str) -> "Task":
        return Task(task, self.CPU, self.MemoryMB)


class WireHealth(Struct, gc=False):
    Healthy: bool | None = None


class WireTaskState(Struct, gc=False):
    State: str = ""
    FinishedAt: Raw = Raw()

    def ended_at(self) -> float:
        if self.State != "dead":
            return NOT_ENDED
        text = bytes(self.FinishedAt)
        try:
            if text.startswith(b'"'):
                return max(msgspec.json.decode(text, type=datetime).timestamp(), ENDED_SOMETIME)
            seconds, nanoseconds = _GO_TIME.unpack_from(text)
        except (ValueError, msgspec.DecodeError, struct.error):
            return ENDED_SOMETIME
        ended: float = seconds - _GO_EPOCH + nanoseconds / 1e9
        return ended if 0 < ended < 2**33 else ENDED_SOMETIME


class WireStub(Struct, gc=False):
    """What the API's short form of an allocation has too."""

    ID: str
    JobID: str
    TaskGroup: str
    Namespace: str = ""
    NodeName: str = ""
    ClientStatus: str = ""
    DesiredStatus: str = ""
    CreateIndex: int = 0
    ModifyIndex: int = 0
    NextAllocation: str = ""
    FollowupEvalID: str = ""
    TaskStates: dict[str, WireTaskState] | None = None


class WireAllocation(WireStub, gc=False):
    Job: WireJob | None = None
    PreviousAllocation: str = ""
    DeploymentID: str = ""
    DeploymentStatus: WireHealth | None = None
    AllocatedResources: WireResources | None = None
    TaskResources: dict[str, WireOldResources] | None = None

    def job_name(self) -> str:
        """The job's id, or for a periodic or dispatched child its parent's."""
        parent = self.Job.ParentID if self.Job else None
        if parent is None:
            return parent_by_id(self.JobID)
        if parent and not self.JobID.startswith(f"{parent}/") and _CHILD_ID.fullmatch(self.JobID):
            raise Inconsistent
        return parent or self.JobID


class Task(NamedTuple):
    name: str
    cpu_mhz: int
    memory_mib: int
    cores: int = 0


class Spec(NamedTuple):
    """What the allocations of one task group have in common, and share one object for."""

    job: Job
    job_type: str
    meta: tuple[str, ...]
    tasks: tuple[Task, ...]
    has_templates: bool


class Allocation(Struct, frozen=True, gc=False):
    spec: Spec
    # For each of the spec's tasks, the Unix time at which it ended.
    ended: tuple[float, ...]
    live: bool
    health_undecided: bool
    node_name: str
    create_index: int


class Digester:
    """Reduces decoded allocations to what is kept. `codec` is msgspec.json or msgspec.msgpack."""

    def __init__(self, meta_keys: Sequence[str], codec: ModuleType) -> None:
        fields = {f"key{number}": key for number, key in enumerate(meta_keys)}
        meta = msgspec.defstruct("Meta", [(field, str | None, None) for field in fields], rename=fields)
        self._decode_meta = codec.Decoder(meta | None).decode
        self._no_meta = ("",) * len(meta_keys)

    def digest(
        self, wire: WireAllocation, states: Mapping[str, WireTaskState], health: WireHealth | None
    ) -> Allocation:
        spec = self._spec(wire)
        # A lost allocation's tasks run until the client hears of it; a failed one may never have started any.
        over = wire.ClientStatus in ENDED_STATUSES and all(
            each.State != "running" for each in states.values()
        )
        ended = []
        for task in spec.tasks:
            at = states[task.name].ended_at() if task.name in states else NOT_ENDED
            ended.append(max(at, ENDED_SOMETIME) if over else at)
        live = NOT_ENDED in ended if ended else wire.ClientStatus not in ENDED_STATUSES
        undecided = wire.DeploymentID != "" and (health is None or health.Healthy is None)
        return Allocation(spec, tuple(ended), live, undecided, sys.intern(wire.NodeName), wire.CreateIndex)

    def _spec(self, wire: WireAllocation) -> Spec:
        job = wire.Job
        namespace = wire.Namespace or "default"
        if not job or job.ID not in (None, wire.JobID) or (job.Namespace or namespace) != namespace:
            raise Inconsistent
        for group in job.TaskGroups or ():
            if group.Name == wire.TaskGroup:
                break
        else:
            raise Inconsistent
        meta = self._meta(job, group) if self._no_meta else ()
        resources = (wire.AllocatedResources and wire.AllocatedResources.Tasks) or wire.TaskResources or {}
        reserved = frozenset(resources.items())
        return _shared_spec(
            namespace, wire.job_name(), group.Name, job.Type, meta, group.Tasks or (), reserved
        )

    def _meta(self, job: WireJob, group: WireGroup) -> tuple[str, ...]:
        values = self._no_meta
        for raw in (job.Meta, group.Meta):
            if raw and (meta := self._decode_meta(raw)):
                pairs = zip(values, msgspec.structs.astuple(meta), strict=True)
                values = tuple(old if new is None else new[:MAX_META_CHARACTERS] for old, new in pairs)
        return values


def parent_by_id(job_id: str) -> str:
    """For a job whose ParentID is not at hand: the parent that its id names, else the id."""
    child = _CHILD_ID.fullmatch(job_id)
    return child[1] if child else job_id


@lru_cache(maxsize=256)
def _shared_spec(
    namespace: str,
    job_name: str,
    group_name: str,
    job_type: str,
    meta: tuple[str, ...],
    wire_tasks: tuple[WireTask, ...],
    resources: frozenset[tuple[str, WireTaskResources | WireOldResources]],
) -> Spec:
    """Worked out once for a task group, and for all the children of a periodic or dispatched job."""
    reserved = {name: each.of(name) for name, each in resources}
    names = [task.Name for task in wire_tasks]
    if job_type not in JOB_TYPES or (reserved and reserved.keys() != set(names)):
        raise Inconsistent
    tasks = tuple([reserved[name] if reserved else Task(name, 0, 0) for name in names])
    has_templates = any(task.Templates for task in wire_tasks)
    return Spec(Job(namespace, job_name, group_name), job_type, meta, tasks, has_templates)
