"""The rows of `top`: a window's loads, summed by owner, allocation, job or role."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from allocscope.commands.layout import owner_name
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.model.window import AllocationNames, Values, Window

GROUPINGS = ("owner", "alloc", "job", "role")

# The names are those of the JSON output. A rate is the sum of its counters'.
RATES = {
    "cpu_cores": (metrics.CPU_SECONDS,),
    "cpu_wait_cores": (metrics.CPU_WAIT_SECONDS,),
    "major_faults_per_second": (metrics.MAJOR_FAULTS,),
    "tcp_received_bytes_per_second": (metrics.TCP_RECEIVED,),
    "tcp_sent_bytes_per_second": (metrics.TCP_SENT,),
    "disk_read_bytes_per_second": (metrics.DISK_READ,),
    "disk_written_bytes_per_second": (metrics.DISK_WRITTEN,),
    "disk_bytes_per_second": (metrics.DISK_READ, metrics.DISK_WRITTEN),
    "consul_requests_per_second": (metrics.CONSUL_REQUESTS, metrics.CONSUL_TLS_EXCHANGES),
    "consul_bytes_per_second": (metrics.CONSUL_REQUEST_BYTES, metrics.CONSUL_RESPONSE_BYTES),
    "fsyncs_per_second": (metrics.FSYNCS,),
    "proc_scans_per_second": (metrics.PROC_SCANS,),
}
# The agent serves these for every live owner, zeros too.
LEVELS = {
    "memory_anon_bytes": metrics.MEMORY_ANON,
    "memory_rss_bytes": metrics.MEMORY_RSS,
    "processes": metrics.PROCESSES,
    "threads": metrics.THREADS,
    "open_files": metrics.OPEN_FILES,
}
# It leaves these out where they are zero.
SPARSE_LEVELS = {"zombie_processes": metrics.ZOMBIES, "consul_connections": metrics.CONSUL_CONNECTIONS}
# Of several tasks, a row shows the worst.
_RATIOS = {
    "cpu_throttled_ratio": (metrics.CPU_THROTTLED_PERIODS, metrics.CPU_PERIODS),
    "memory_limit_ratio": (metrics.MEMORY_UNRECLAIMABLE, metrics.MEMORY_LIMIT),
}
OWN_MEMORY = (metrics.MEMORY_ANON, metrics.MEMORY_SHARED)
MEASURED = (*RATES, *LEVELS, *SPARSE_LEVELS, *_RATIOS, "memory_used_bytes", "cpu_hertz")
_FIGURES = (*MEASURED, "cpu_reserved_hertz", "cpu_reservation_ratio")
SHOWN_METRICS = (
    *chain(*RATES.values(), *_RATIOS.values()),
    *OWN_MEMORY,
    *LEVELS.values(),
    *SPARSE_LEVELS.values(),
    metrics.CPU_RESERVED,
)


class Key(NamedTuple):
    role: str = ""
    alloc_id: str = ""
    task: str = ""
    process: str = ""
    job: AllocationNames = AllocationNames()
    # In the fleet, a row can be a node.
    node: str = ""
    instance: str = ""


@dataclass(slots=True)
class Row:
    key: Key
    # None stands for unknown. A figure is absent where it has no meaning, like the memory of what has ended.
    figures: dict[str, float | None]
    pid: int | None = None
    alloc_ids: set[str] = field(default_factory=set)
    # In the fleet: the allocations of a node, or the nodes of a job.
    count: int | None = None

    @property
    def name(self) -> str:
        return self.key.node or owner_name(self.key.job.job_name, self.key.task, self.key.process)

    def as_json(self) -> dict[str, object]:
        key = self.key
        figures = {**dict.fromkeys(_FIGURES), **self.figures}
        if key.node:
            return {"node_name": key.node, "instance": key.instance, "allocations": self.count, **figures}
        if not (key.role or self.alloc_ids):
            return {
                "namespace": key.job.namespace,
                "nomad_job": key.job.nomad_job,
                "nodes": self.count,
                **figures,
            }
        return {
            "role": key.role,
            "alloc_id": key.alloc_id,
            "task": key.task,
            "process": key.process,
            "pid": self.pid,
            "namespace": key.job.namespace,
            "nomad_job": key.job.nomad_job,
            "task_group": key.job.task_group,
            "allocations": len(self.alloc_ids),
            **figures,
        }


def rows(window: Window, grouping: str) -> list[Row]:
    sums = _Sums(window, grouping)
    sums.add_pids()
    sums.add_rates()
    sums.add_levels()
    sums.add_ratios()
    sums.add_reservations()
    return list(sums.rows.values())


def served(window: Window, metric: Metric) -> dict[Owner, float]:
    """Where a metric stands now, with its zeros."""
    return Values(window.last.series.get(metrics.PREFIX + metric.name, {})).by_owner()


def memory_used(window: Window) -> dict[Owner, float]:
    """What cannot be dropped: by a task's own cgroup, and else by the owner's processes."""
    shared = window.now(metrics.MEMORY_SHARED).by_owner()
    used = {owner: anon + shared.get(owner, 0) for owner, anon in served(window, metrics.MEMORY_ANON).items()}
    return used | served(window, metrics.MEMORY_UNRECLAIMABLE)


def throttled_shares(window: Window) -> dict[Owner, float]:
    """For each task with a quota, the share of its periods in which it used that up."""
    periods, throttled = (
        window.increase(metric).by_owner() for metric in (metrics.CPU_PERIODS, metrics.CPU_THROTTLED_PERIODS)
    )
    return {
        owner: throttled.get(owner, 0) / periods.get(owner, 1)
        for owner in served(window, metrics.CPU_PERIODS)
        if owner in periods or owner in window.pids
    }


def unmeasured_tasks(window: Window) -> set[Owner]:
    """Running tasks to which the agent has tied no process."""
    if window.unknown(metrics.CPU_SECONDS):
        return set()
    if measured := served(window, metrics.TASK_MEASURED):
        return {owner for owner, is_measured in measured.items() if not is_measured}
    # An agent that does not say: a task that it measures has used some CPU, or has a process.
    seen = served(window, metrics.CPU_SECONDS).keys() | window.pids.keys()
    return window.now(metrics.CPU_RESERVED).by_owner().keys() - seen


class _Sums:
    def __init__(self, window: Window, grouping: str) -> None:
        self.rows: dict[Key, Row] = {}
        self._window = window
        self._grouping = grouping
        self._row_of: dict[Owner, Row] = {}
        self._alive = served(window, metrics.MEMORY_RSS).keys() | window.pids.keys()

    def add_pids(self) -> None:
        window = self._window
        # An allocation shows the PID of its oldest task, or failing that of a helper.
        for owner in sorted(window.pids, key=lambda owner: (owner.role != "task", window.pids[owner])):
            row = self._row(owner)
            if self._grouping == "owner" or row.key.alloc_id or row.key.role == "agent":
                row.pid = row.pid or window.pid(owner)

    def add_rates(self) -> None:
        window = self._window
        for owner in self._alive:
            self._row(owner)
        known = {name: each for name, each in RATES.items() if not any(map(window.unknown, each))}
        for name, counters in known.items():
            for metric in counters:
                # The sums by role also hold what has no name yet.
                increases = window.increase(metric, node=self._grouping == "role").by_owner()
                self._add(name, {owner: value / window.seconds for owner, value in increases.items()})
        blank = {name: 0.0 if name in known else None for name in RATES}
        for row in self.rows.values():
            row.figures = blank | row.figures

    def add_levels(self) -> None:
        """What has ended has none."""
        window = self._window
        levels = {name: served(window, metric) for name, metric in LEVELS.items()}
        levels["memory_used_bytes"] = {} if any(map(window.unknown, OWN_MEMORY)) else memory_used(window)
        for name, metric in SPARSE_LEVELS.items():
            # Zombies are looked for only where processes are counted.
            zeros = dict.fromkeys(levels["processes"] if metric is metrics.ZOMBIES else self._alive, 0.0)
            levels[name] = {} if window.unknown(metric) else zeros | window.now(metric).by_owner()
        for name, values in levels.items():
            self._add(name, values)
            for owner in self._alive - values.keys():
                self._row(owner).figures.setdefault(name, None)

    def add_ratios(self) -> None:
        window = self._window
        used, limits = (served(window, each) for each in (metrics.MEMORY_UNRECLAIMABLE, metrics.MEMORY_LIMIT))
        ratios = {
            "cpu_throttled_ratio": throttled_shares(window),
            "memory_limit_ratio": {
                owner: used.get(owner, 0) / limit for owner, limit in limits.items() if limit
            },
        }
        for name, by_task in ratios.items():
            if any(map(window.unknown, _RATIOS[name])):
                for owner in self._alive:
                    if owner.role == "task":
                        self._row(owner).figures[name] = None
                continue
            for owner, ratio in by_task.items():
                figures = self._row(owner).figures
                figures[name] = max(ratio, figures.get(name) or 0)

    def add_reservations(self) -> None:
        window = self._window
        self._add("cpu_reserved_hertz", window.now(metrics.CPU_RESERVED).by_owner())
        # A sum that lacks a task is no figure. The sums by role are of what is measured, as the summary says.
        if self._grouping != "role":
            for owner in unmeasured_tasks(window):
                self._row(owner).figures.update(dict.fromkeys(MEASURED))
        task_cores: defaultdict[Key, float] = defaultdict(float)
        for owner, seconds in window.increase(metrics.CPU_SECONDS).where(role="task").by_owner().items():
            task_cores[self._row(owner).key] += seconds / window.seconds
        for key, row in self.rows.items():
            if "cpu_cores" not in row.figures:
                continue
            clocks = {window.core_hertz_of(alloc_id) for alloc_id in row.alloc_ids or [""]}
            cores = row.figures["cpu_cores"]
            core_hertz = clocks.pop() if len(clocks) == 1 and cores is not None else None
            row.figures["cpu_hertz"] = core_hertz and core_hertz * (cores or 0)
            # Only the tasks count against a reservation, not Nomad's helpers beside them.
            if reserved := row.figures.get("cpu_reserved_hertz"):
                row.figures["cpu_reservation_ratio"] = core_hertz and core_hertz * task_cores[key] / reserved

    def _add(self, name: str, values: Mapping[Owner, float]) -> None:
        row_of = self._row_of
        for owner, value in values.items():
            figures = (row_of.get(owner) or self._row(owner)).figures
            figures[name] = (figures.get(name) or 0) + value

    def _row(self, owner: Owner) -> Row:
        if owner not in self._row_of:
            key = self._key(owner)
            row = self._row_of[owner] = self.rows.get(key) or self.rows.setdefault(key, Row(key, {}))
            if owner.alloc_id:
                row.alloc_ids.add(owner.alloc_id)
        return self._row_of[owner]

    def _key(self, owner: Owner) -> Key:
        job = self._window.allocation(owner.alloc_id)
        if self._grouping == "owner":
            return Key(*owner, job)
        if self._grouping == "role" or not owner.alloc_id:
            return Key(owner.role)
        if self._grouping == "job" and job.nomad_job:
            return Key(job=AllocationNames(job.namespace, job.nomad_job))
        return Key(alloc_id=owner.alloc_id, job=job)
