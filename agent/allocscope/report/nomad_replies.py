"""The parts of Nomad's replies that the report decodes. Jobs hold secrets, so nothing else ever is."""

from datetime import datetime

from msgspec import Raw, Struct


class Ignored(Struct):
    pass


class JobCounts(Struct):
    Summary: dict[str, Ignored] | None = None


class JobStub(Struct):
    ID: str
    Name: str = ""
    Namespace: str = ""
    ParentID: str = ""
    Type: str = ""
    Status: str = ""
    Stop: bool = False
    JobSummary: JobCounts | None = None

    @property
    def namespace(self) -> str:
        return self.Namespace or "default"

    @property
    def group_names(self) -> list[str]:
        return list((self.JobSummary and self.JobSummary.Summary) or ())


class TaskResources(Struct):
    CPU: float | None = None
    Cores: int | None = None
    MemoryMB: int | None = None
    MemoryMaxMB: int | None = None
    SecretsMB: int | None = None
    Devices: list[Ignored] | None = None
    Networks: list[Ignored] | None = None
    NUMA: Ignored | None = None


class TaskLifecycle(Struct):
    Hook: str = ""
    Sidecar: bool = False


class DriverConfig(Struct):
    cpu_hard_limit: object = None


class JobTask(Struct):
    Name: str
    Driver: str = ""
    Config: DriverConfig | None = None
    Resources: TaskResources | None = None
    Lifecycle: TaskLifecycle | None = None
    Meta: dict[str, Raw] | None = None


class JobGroup(Struct):
    Name: str
    Count: int | None = None
    Tasks: list[JobTask] | None = None
    Meta: dict[str, Raw] | None = None


class JobSpec(Struct):
    TaskGroups: list[JobGroup] | None = None
    NodePool: str | None = None
    Meta: dict[str, Raw] | None = None


class CpuShare(Struct):
    CpuShares: float = 0


class MemoryShare(Struct):
    MemoryMB: int = 0
    MemoryMaxMB: int = 0


class TaskShare(Struct):
    Cpu: CpuShare | None = None
    Memory: MemoryShare | None = None


class Shares(Struct):
    Tasks: dict[str, TaskShare] | None = None


class EventDetails(Struct):
    oom_killed: str = ""


class TaskEvent(Struct):
    Type: str = ""
    # Unix nanoseconds.
    Time: int = 0
    Details: EventDetails | None = None


class TaskHistory(Struct):
    Restarts: int = 0
    # Go writes the year 1 for a time that has not come.
    StartedAt: datetime | None = None
    FinishedAt: datetime | None = None
    Events: list[TaskEvent] | None = None


class AllocStub(Struct):
    ID: str
    JobID: str
    TaskGroup: str
    Namespace: str = ""
    NodeID: str = ""
    ClientStatus: str = ""
    CreateIndex: int = 0
    AllocatedResources: Shares | None = None
    TaskStates: dict[str, TaskHistory] | None = None


class NodeRecord(Struct):
    ID: str
    Name: str = ""
    Attributes: dict[str, str] | None = None


class Scheduling(Struct):
    MemoryOversubscriptionEnabled: bool | None = None


class SchedulerReply(Struct):
    SchedulerConfig: Scheduling | None = None


class NodePool(Struct):
    Name: str
    SchedulerConfiguration: Scheduling | None = None
