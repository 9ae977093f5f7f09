"""The rows of `top`: a window's loads, summed by owner, allocation, job or role."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from allocscope.commands.layout import owner_name
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.model.window import AllocationNames, Window

GROUPINGS = ("owner", "alloc", "job", "role")


class Measure(NamedTuple):
    probe: str
    # Their sum: a counter's rate, or a gauge's last value.
    metrics: tuple[Metric, ...]


# The names are those of the JSON output.
MEASURES = {
    "cpu_cores": Measure("usage", (metrics.CPU_SECONDS,)),
    "cpu_wait_cores": Measure("usage", (metrics.CPU_WAIT_SECONDS,)),
    "memory_anon_bytes": Measure("usage", (metrics.MEMORY_ANON,)),
    "memory_rss_bytes": Measure("usage", (metrics.MEMORY_RSS,)),
    "disk_bytes_per_second": Measure("usage", (metrics.DISK_READ, metrics.DISK_WRITTEN)),
    "consul_requests_per_second": Measure("consul", (metrics.CONSUL_REQUESTS,)),
    "consul_bytes_per_second": Measure(
        "consul", (metrics.CONSUL_REQUEST_BYTES, metrics.CONSUL_RESPONSE_BYTES)
    ),
    "consul_connections": Measure("consul", (metrics.CONSUL_CONNECTIONS,)),
    "fsyncs_per_second": Measure("fsync", (metrics.FSYNCS,)),
    "proc_scans_per_second": Measure("procscan", (metrics.PROC_SCANS,)),
}


class Key(NamedTuple):
    role: str = ""
    alloc_id: str = ""
    task: str = ""
    process: str = ""
    job: AllocationNames = AllocationNames()


@dataclass(slots=True)
class Row:
    key: Key
    # None stands for unknown. The share of a reservation is absent where there is none.
    figures: dict[str, float | None]
    pid: int | None = None
    alloc_ids: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return owner_name(self.key.job.job_name, self.key.task, self.key.process)

    def as_json(self) -> dict[str, object]:
        key = self.key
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
            "cpu_reserved_hertz": None,
            "cpu_reservation_ratio": None,
            **self.figures,
        }


def rows(window: Window, grouping: str) -> list[Row]:
    blank = {name: None if window.probe_problem(measure.probe) else 0.0 for name, measure in MEASURES.items()}
    key_of = _grouper(window, grouping)
    by_key: dict[Key, Row] = {}
    by_owner: dict[Owner, Row] = {}

    def row_of(owner: Owner) -> Row:
        if owner not in by_owner:
            key = key_of(owner)
            row = by_owner[owner] = by_key.get(key) or by_key.setdefault(key, Row(key, blank.copy()))
            if owner.alloc_id:
                row.alloc_ids.add(owner.alloc_id)
        return by_owner[owner]

    # An allocation shows the PID of its oldest task, or failing that of a helper.
    for owner in sorted(window.pids, key=lambda owner: (owner.role != "task", window.pids[owner])):
        row = row_of(owner)
        if grouping == "owner" or row.key.alloc_id or row.key.role == "agent":
            row.pid = row.pid or window.pid(owner)

    task_cores: dict[Key, float] = {}
    for name, measure in MEASURES.items():
        if blank[name] is not None:
            for metric in measure.metrics:
                # The sums by role also hold what has no name yet.
                for owner, value in _loads(window, metric, node=grouping == "role").items():
                    row = row_of(owner)
                    row.figures[name] = (row.figures[name] or 0) + value
                    if name == "cpu_cores" and owner.role == "task":
                        task_cores[row.key] = task_cores.get(row.key, 0) + value

    for owner, hertz in window.now(metrics.CPU_RESERVED).by_owner().items():
        figures = row_of(owner).figures
        figures["cpu_reserved_hertz"] = (figures.get("cpu_reserved_hertz") or 0) + hertz

    core_hertz = None if blank["cpu_cores"] is None else window.core_hertz
    for key, row in by_key.items():
        row.figures["cpu_hertz"] = core_hertz and core_hertz * (row.figures["cpu_cores"] or 0)
        # Only the tasks count against a reservation, not Nomad's helpers beside them.
        if reserved := row.figures.get("cpu_reserved_hertz"):
            row.figures["cpu_reservation_ratio"] = (
                core_hertz and core_hertz * task_cores.get(key, 0) / reserved
            )
    return list(by_key.values())


def _loads(window: Window, metric: Metric, *, node: bool) -> dict[Owner, float]:
    if metric.kind == "gauge":
        return window.now(metric, node=node).by_owner()
    seconds = window.seconds
    return {owner: value / seconds for owner, value in window.increase(metric, node=node).by_owner().items()}


def _grouper(window: Window, grouping: str) -> Callable[[Owner], Key]:
    def key_of(owner: Owner) -> Key:
        job = window.allocation(owner.alloc_id)
        if grouping == "owner":
            return Key(*owner, job)
        if grouping == "role" or not owner.alloc_id:
            return Key(owner.role)
        if grouping == "job" and job.nomad_job:
            return Key(job=AllocationNames(job.namespace, job.nomad_job))
        return Key(alloc_id=owner.alloc_id, job=job)

    return key_of
