"""The metrics that describe allocations: their jobs, reservations, restarts and use of Consul."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from allocscope.attribution.ledger import Ledger
from allocscope.errors import UserError
from allocscope.inventory.clients import CoreClocks
from allocscope.inventory.roster import Roster
from allocscope.model import metrics
from allocscope.model.labels import label_text
from allocscope.model.owner import Owner
from allocscope.nomad.allocation import Allocation, Spec
from allocscope.nomad.version import release
from allocscope.nomad.wire import NOT_ENDED

# Stopping a template does not cancel its blocking queries, which wait this long.
LINGER_SECONDS = 300
_SYSTEM_JOBS_HAVE_HEALTH = (1, 11)

Rows = dict[tuple[str, ...], int]


class AllocationMetrics:
    def __init__(self, ledger: Ledger, roster: Roster, clocks: CoreClocks, meta_keys: Sequence[str]) -> None:
        self._ledger, self._roster, self._clocks = ledger, roster, clocks
        self._meta_labels = _meta_labels(meta_keys)
        self._specs: dict[str, Spec] = {}
        self._labels: dict[str, bytes] = {}
        self._restarts: dict[Owner, int] = {}
        # Allocations that are not live, and have templates that call Consul.
        self._ended_callers: dict[str, Spec] = {}

    def publish(self, versions: Mapping[str, str], *, is_known: bool) -> None:
        """`versions` is by node id. `is_known` says that a source has told what the host carries."""
        roster = self._roster
        live = {alloc_id: allocation for alloc_id, allocation in roster.present.items() if allocation.live}
        self._publish_histories()
        self._publish_names()
        self._publish_counts(len(live), is_known=is_known)
        self._publish_reservations(live)
        self._publish_consul_use(live, versions)
        clocks = {} if self._clocks.common else {key: self._clocks.of(each) for key, each in live.items()}
        self._ledger.replace(
            metrics.ALLOC_CORE_HERTZ, {(key,): hertz for key, hertz in clocks.items() if hertz}
        )

    def publish_lingering_calls(self) -> None:
        calls: dict[Owner, int] = {}
        for alloc_id, spec in self._ended_callers.items():
            if (self._roster.since_end(alloc_id) or 0) < LINGER_SECONDS:
                calls |= _consul_calls(alloc_id, spec)
        self._ledger.gauge(metrics.LINGERING_CONSUL_CALLS, calls)

    def _publish_names(self) -> None:
        specs = {alloc_id: allocation.spec for alloc_id, allocation in self._roster.named.items()}
        if specs == self._specs:
            return
        # Thousands of allocations stay as they were when one comes, so their labels are not written again.
        names = metrics.ALLOC_INFO.labels + self._meta_labels
        self._labels = {
            alloc_id: self._labels[alloc_id]
            if self._specs.get(alloc_id) is spec
            else label_text(names, (alloc_id, *spec.job, spec.job_type, *spec.meta))
            for alloc_id, spec in specs.items()
        }
        self._specs = specs
        self._ledger.plain[metrics.ALLOC_INFO] = dict.fromkeys(self._labels.values(), 1)
        self._ledger.place({alloc_id: spec.job for alloc_id, spec in specs.items()})
        self._ledger.replace(
            metrics.TASK_DRIVER_INFO,
            {(*spec.job, task.name, task.driver): 1 for spec in set(specs.values()) for task in spec.tasks},
        )

    def _publish_histories(self) -> None:
        """Restarts count from an allocation's first reading, so this comes before `_specs` learns of it."""
        restarts, never_started = {}, {}
        for alloc_id, allocation in self._roster.named.items():
            for task, state in zip(allocation.spec.tasks, allocation.states, strict=True):
                if state.never_started:
                    never_started[Owner("task", alloc_id, task.name)] = 1
                if state.restarts:
                    owner = Owner("task", alloc_id, task.name)
                    before = self._restarts.get(owner, 0 if alloc_id in self._specs else state.restarts)
                    # The API's list can be behind the state.db that it stands in for.
                    restarts[owner] = max(state.restarts, before)
                    self._ledger.charge(
                        metrics.TASK_RESTARTS, owner, restarts[owner] - before, state.restart_cause
                    )
        self._restarts = restarts
        self._ledger.gauge(metrics.TASK_NEVER_STARTED, never_started)

    def _publish_counts(self, live: int, *, is_known: bool) -> None:
        roster = self._roster
        terminal = Counter(each.spec.job[:2] for each in roster.present.values() if not each.live)
        collected = Counter(each.spec.job[:2] for each in roster.collected())
        totals: Rows = {("live",): live, ("terminal",): terminal.total()} if is_known else {}
        if not all(each.supplies_names for each in roster.lists):
            totals["collected",] = collected.total()
        self._ledger.replace(metrics.ALLOCATIONS, totals)
        ended = {"terminal": terminal, "collected": collected}
        self._ledger.replace(
            metrics.ENDED_ALLOCATIONS,
            {(*job, state): count for state, jobs in ended.items() for job, count in jobs.items()},
        )

    def _publish_reservations(self, live: Mapping[str, Allocation]) -> None:
        cpu, memory, memory_max = {}, {}, {}
        for alloc_id, allocation in live.items():
            for task, ended in zip(allocation.spec.tasks, allocation.ended, strict=True):
                if ended == NOT_ENDED:
                    owner = Owner("task", alloc_id, task.name)
                    # Nomad values a reserved core at its real clock, whatever cpu_total_compute says.
                    cpu[owner] = task.cores * (self._clocks.of(allocation) or 0) or task.cpu_mhz * 1_000_000
                    memory[owner] = task.memory_mib << 20
                    if task.memory_max_mib:
                        memory_max[owner] = task.memory_max_mib << 20
        self._ledger.gauge(metrics.CPU_RESERVED, cpu)
        self._ledger.gauge(metrics.MEMORY_RESERVED, memory)
        self._ledger.gauge(metrics.MEMORY_MAX, memory_max)
        self._ledger.replace(
            metrics.DISK_RESERVED,
            {(key,): each.spec.disk_mib << 20 for key, each in live.items() if each.spec.disk_mib},
        )

    def _publish_consul_use(self, live: Mapping[str, Allocation], versions: Mapping[str, str]) -> None:
        calls: dict[Owner, int] = {}
        reasons: Rows = {}
        for alloc_id, allocation in live.items():
            spec, poll = allocation.spec, allocation.health_poll
            # A task that has finished keeps its templates' queries until the whole allocation ends.
            if any(task.consul_calls or task.has_template_file for task in spec.tasks):
                calls |= _consul_calls(alloc_id, spec)
                reasons[alloc_id, "template"] = 1
            if poll and (
                spec.job_type == "service"
                or release(versions.get(allocation.node_id, "")) >= _SYSTEM_JOBS_HAVE_HEALTH
            ):
                reasons[alloc_id, poll] = 1
        self._ledger.gauge(metrics.TEMPLATE_CONSUL_CALLS, calls)
        self._ledger.replace(metrics.ALLOC_CONSUL_WATCH_INFO, reasons)
        callers = {
            spec for spec in set(self._specs.values()) if any(task.consul_calls for task in spec.tasks)
        }
        self._ended_callers = {
            key: spec for key, spec in self._specs.items() if callers and key not in live and spec in callers
        }
        self.publish_lingering_calls()


def _consul_calls(alloc_id: str, spec: Spec) -> dict[Owner, int]:
    return {Owner("task", alloc_id, task.name): task.consul_calls for task in spec.tasks if task.consul_calls}


def _meta_labels(keys: Sequence[str]) -> tuple[str, ...]:
    labels: dict[str, str] = {}
    for key in keys:
        label = "meta_" + re.sub(r"[^A-Za-z0-9_]", "_", key)
        if not key or not key.isprintable() or '"' in key or "\\" in key:
            raise UserError(f"--job.meta {key!r} is not a meta key", "give one such as team")
        if label in labels:
            raise UserError(
                f"--job.meta {labels[label]} and {key} would both be the label {label}", "drop one"
            )
        labels[label] = key
    return tuple(labels)
