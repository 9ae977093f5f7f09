"""What Nomad says today: the task groups to report on, whose each allocation is, and the nodes' clocks."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from allocscope.report.prometheus import Floats

Amount = TypeVar("Amount", float, Floats)
_CHILD = re.compile(r"(.+)/(?:periodic|dispatch)-[^/]*", re.DOTALL)


class GroupKey(NamedTuple):
    namespace: str
    job: str
    group: str


@dataclass
class Group:
    key: GroupKey
    job_name: str
    job_type: str
    # None for a system job, which wants one on every node.
    wanted: int | None = None
    # MHz by task. None for a task that reserves whole cores, until an allocation tells their worth.
    tasks: dict[str, float | None] = field(default_factory=dict)
    # "prestart", "poststop" or "sidecar", for the tasks that do not run with the main ones alone.
    phases: dict[str, str] = field(default_factory=dict)
    running: int = 0

    def reservation(self) -> float | None:
        known = {task: mhz for task, mhz in self.tasks.items() if mhz is not None}
        return float(self.held(known)) if known and len(known) == len(self.tasks) else None

    def held(self, by_task: Mapping[str, Amount]) -> Floats:
        """As the scheduler counts: tasks that run before or after the main ones share their reservation."""
        sums: dict[str, Floats] = defaultdict(lambda: np.zeros(()))
        for task, amount in by_task.items():
            phase = self.phases.get(task, "main")
            sums[phase] = sums[phase] + amount
        return np.maximum(sums["sidecar"] + np.maximum(sums["prestart"], sums["main"]), sums["poststop"])


class Allocation(NamedTuple):
    key: GroupKey
    node_id: str
    tasks: dict[str, float]


class Node(NamedTuple):
    # MHz of one core, in the scheduler's terms.
    clock: float
    # Whether the node's total_ticks is in those terms too.
    ticks_are_true: bool


@dataclass
class Cluster:
    groups: dict[GroupKey, Group] = field(default_factory=dict)
    allocations: dict[str, Allocation] = field(default_factory=dict)
    # Every job that is no child, reported on or not: (namespace, id), and (namespace, name, group) to ids.
    jobs: set[tuple[str, str]] = field(default_factory=set)
    ids_by_name: dict[GroupKey, list[str]] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    # By node name and by host name. None where nodes of different clocks share one.
    hosts: dict[str, Node | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def root(self, namespace: str, job: str) -> str:
        """The periodic or parameterized job that this one came from, or itself."""
        while (namespace, job) not in self.jobs and (child := _CHILD.fullmatch(job)):
            job = child[1]
        return job

    def node_of(self, alloc_id: str, host: str = "", node_id: str = "") -> Node | None:
        if allocation := self.allocations.get(alloc_id):
            node_id = allocation.node_id
        return self.nodes.get(node_id) or self.hosts.get(host)

    def mean_clock(self) -> float | None:
        return math.fsum(node.clock for node in self.nodes.values()) / len(self.nodes) if self.nodes else None
