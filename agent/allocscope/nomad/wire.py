"""An allocation as state.db and the API both spell it.

The structs name every field that is ever read. The decoder steps over the rest, secrets included, without
making an object of it.
"""

import struct
from datetime import datetime

import msgspec
from msgspec import Raw, Struct

ENDED_STATUSES = ("complete", "failed", "lost")
# A task that has not ended, and one that ended at an unknown time.
NOT_ENDED, ENDED_SOMETIME = -1.0, 0.0

# Go's binary form of a time: a version, then seconds since the year 1 and nanoseconds.
_GO_TIME = struct.Struct(">xxqi")
_GO_EPOCH = 62_135_596_800


class Present(Struct, frozen=True, gc=False):
    """Something of which only the presence matters."""


class WireTemplate(Struct, gc=False):
    EmbeddedTmpl: Raw = Raw()
    SourcePath: str = ""
    DestPath: str = ""
    LeftDelim: str = ""
    RightDelim: str = ""
    Once: bool = False


class WireService(Struct, gc=False):
    Provider: str = ""
    Checks: list[Present] | None = None


class WireLogConfig(Struct, gc=False):
    Disabled: bool = False


class WireTask(Struct, gc=False):
    Name: str
    Driver: str = ""
    Kind: str = ""
    Vault: Present | None = None
    LogConfig: WireLogConfig | None = None
    Artifacts: list[Present] | None = None
    Templates: list[WireTemplate] | None = None
    Services: list[WireService] | None = None


class WireStrategy(Struct, gc=False):
    """An `update` or a `migrate` block."""

    MaxParallel: int = 0
    HealthCheck: str = ""


class WireDisk(Struct, gc=False):
    SizeMB: int = 0


class WireGroup(Struct, gc=False):
    Name: str
    Count: int = 0
    Tasks: list[WireTask] | None = None
    Services: list[WireService] | None = None
    Update: WireStrategy | None = None
    Migrate: WireStrategy | None = None
    EphemeralDisk: WireDisk | None = None
    Meta: Raw = Raw()


class WireJob(Struct, gc=False):
    Type: str
    ID: str | None = None
    Namespace: str = ""
    ParentID: str | None = None
    TaskGroups: list[WireGroup] | None = None
    Meta: Raw = Raw()


class WireCpu(Struct, gc=False):
    CpuShares: int = 0
    ReservedCores: tuple[int, ...] | None = None


class WireMemory(Struct, gc=False):
    MemoryMB: int = 0
    MemoryMaxMB: int = 0


class WireTaskResources(Struct, gc=False):
    Cpu: WireCpu
    Memory: WireMemory


class WireResources(Struct, gc=False):
    Tasks: dict[str, WireTaskResources] | None = None


class WireOldResources(Struct, gc=False):
    CPU: int = 0
    MemoryMB: int = 0


class WireHealth(Struct, gc=False):
    Healthy: bool | None = None


class WireEvent(Struct, gc=False):
    """Its texts can quote a task's command, so they are only searched for Nomad's fixed phrases."""

    Type: str = ""
    Time: int = 0
    Message: Raw = Raw()
    RestartReason: Raw = Raw()
    DisplayMessage: Raw = Raw()


class WireTaskState(Struct, gc=False):
    State: str = ""
    Failed: bool = False
    Restarts: int = 0
    StartedAt: Raw = Raw()
    FinishedAt: Raw = Raw()
    Events: Raw = Raw()

    def ended_at(self) -> float:
        return unix_time(self.FinishedAt) if self.State == "dead" else NOT_ENDED


class WireStub(Struct, gc=False):
    """What the API's short form of an allocation has too."""

    ID: str
    JobID: str
    TaskGroup: str
    Namespace: str = ""
    NodeID: str = ""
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


def unix_time(raw: Raw) -> float:
    """Of a time in JSON or msgpack; 0 if it is unset or unreadable."""
    text = bytes(raw)
    try:
        if text.startswith(b'"'):
            return max(msgspec.json.decode(text, type=datetime).timestamp(), 0)
        seconds, nanoseconds = _GO_TIME.unpack_from(text)
    except (ValueError, msgspec.DecodeError, struct.error):
        return 0
    time: float = seconds - _GO_EPOCH + nanoseconds / 1e9
    return time if 0 < time < 2**33 else 0
