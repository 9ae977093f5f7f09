"""What Nomad says today: the tasks to report on, whose each allocation is, and the nodes' clocks."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from allocscope.nomad.allocation import parent_job
from allocscope.report.prometheus import Floats

Amount = TypeVar("Amount", float, Floats)
# A memory_max that lifts the limit.
NO_LIMIT = -1


class GroupKey(NamedTuple):
    namespace: str
    job: str
    group: str


@dataclass
class TaskSpec:
    """A task as its job has it, in MHz and MB."""

    name: str
    # For a task that reserves whole cores, None until an allocation tells their worth.
    cpu: float | None
    memory: int | None = None
    memory_max: int | None = None
    cores: int = 0
    secrets: int = 0
    driver: str = ""
    cpu_hard_limit: bool = False
    # "main", "prestart", "poststop" or "sidecar": which tasks it shares a reservation with.
    phase: str = "main"
    # It does its work and ends, as a batch task or a lifecycle task that is no sidecar does.
    ends: bool = False
    # The blocks inside `resources` that the report does not write, such as "device".
    other_blocks: tuple[str, ...] = ()
    # The value of the key that --meta names.
    meta: str = ""


@dataclass
class Group:
    key: GroupKey
    job_name: str
    job_type: str
    # None for a system job, which wants one on every node.
    wanted: int | None = None
    tasks: dict[str, TaskSpec] = field(default_factory=dict)
    node_pool: str = ""
    # Whether Nomad honours memory_max for it. None where nothing tells.
    oversubscribed: bool | None = None
    # The allocations that run now, and those that had been running for a while at the report's end.
    running: int = 0
    settled: list[str] = field(default_factory=list)
    # Those that ran for as long, and ended in the day before it.
    finished: list[str] = field(default_factory=list)

    @property
    def is_batch(self) -> bool:
        return self.job_type in ("batch", "sysbatch")

    @property
    def is_staged(self) -> bool:
        return any(task.phase != "main" for task in self.tasks.values())

    def reservation(self) -> float | None:
        known = {name: task.cpu for name, task in self.tasks.items() if task.cpu is not None}
        return float(self.held(known)) if known and len(known) == len(self.tasks) else None

    def held(self, by_task: Mapping[str, Amount]) -> Floats:
        """As the scheduler counts: tasks that run before or after the main ones share their reservation."""
        if not self.is_staged:
            return np.asarray(sum(by_task.values()), float)
        sums: dict[str, Floats] = defaultdict(lambda: np.zeros(()))
        for name, amount in by_task.items():
            phase = self.tasks[name].phase if name in self.tasks else "main"
            sums[phase] = sums[phase] + amount
        return np.maximum(sums["sidecar"] + np.maximum(sums["prestart"], sums["main"]), sums["poststop"])


class Life(NamedTuple):
    """A task's only run, in Unix seconds."""

    start: float
    end: float


class Placement(NamedTuple):
    """An allocation that Nomad still remembers."""

    key: GroupKey
    node_id: str
    # By task: its MHz, and the MB at which it is killed.
    cpu: dict[str, float]
    limits: dict[str, float]
    lives: dict[str, Life]
    # By task: when the OOM killer last ended it.
    kills: dict[str, float]
    # By task: when it last restarted, if that was in a loop.
    loops: dict[str, float]
    # When its last task ended; infinite until then.
    ended: float


class Node(NamedTuple):
    # MHz of one core, in the scheduler's terms.
    clock: float
    # Whether the node's total_ticks is in those terms too.
    ticks_are_true: bool


def host_key(name: str) -> str:
    """A node's or a host's name, as it stands inside a metric's name."""
    return re.sub(r"[^A-Za-z0-9]", "_", name)


@dataclass
class Cluster:
    groups: dict[GroupKey, Group] = field(default_factory=dict)
    allocations: dict[str, Placement] = field(default_factory=dict)
    # Every job that is no child, reported on or not: (namespace, id), and (namespace, name, group) to ids.
    jobs: set[tuple[str, str]] = field(default_factory=set)
    ids_by_name: dict[GroupKey, list[str]] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    # By the host_key of node names and host names. None where the clock is not known, or not one.
    hosts: dict[str, Node | None] = field(default_factory=dict)
    # The least `cpu` that the cluster accepts. It was 20 before Nomad 1.0.
    least_cpu: int = 20
    # The values of --job and --namespace that select nothing here, each with a name that comes close.
    unmatched: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def root(self, namespace: str, job: str) -> str:
        """The periodic or parameterized job that this one came from, or itself."""
        while (namespace, job) not in self.jobs and (parent := parent_job(job)) != job:
            job = parent
        return job

    def node_of(self, alloc_id: str, host: str = "", node_id: str = "") -> Node | None:
        if allocation := self.allocations.get(alloc_id):
            node_id = allocation.node_id
        return self.nodes.get(node_id) or self.hosts.get(host_key(host))

    def mean_clock(self) -> float | None:
        return math.fsum(node.clock for node in self.nodes.values()) / len(self.nodes) if self.nodes else None
