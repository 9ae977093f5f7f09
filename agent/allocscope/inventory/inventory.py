"""Which allocations are on this host, from state.db and the API: their jobs, reservations and ends."""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct

from allocscope.attribution.ledger import OWNER_LINGER_SECONDS, Ledger
from allocscope.errors import UserError
from allocscope.inventory.node_watch import Shared
from allocscope.inventory.state_files import HostState, StateFiles
from allocscope.inventory.watches import Watches
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.nomad.allocation import ENDED_SOMETIME, NOT_ENDED, Allocation, Spec
from allocscope.nomad.api import Client, Settings
from allocscope.nomad.complaints import Complaints

SWEEP_SECONDS = 10
MAX_DEPARTED = 10_000


class _Departed(Struct, gc=False):
    """An allocation that is not on the node. Its name stays for as long as series of it may."""

    allocation: Allocation | None
    since: float
    wanted_at: float


class Inventory:
    """Threads do the reading; only `update` touches the ledger, under the collector's lock."""

    def __init__(
        self,
        ledger: Ledger,
        *,
        meta_keys: Sequence[str],
        core_mhz: float | None,
        statedb: bool,
        evals: bool,
        environ: Mapping[str, str],
    ) -> None:
        meta_keys = list(dict.fromkeys(meta_keys))
        settings = Settings.from_environ(environ)
        # Malformed settings are refused now, and not in a thread.
        Client(settings)
        if core_mhz is not None and not 0 < core_mhz < 1e6:
            raise UserError(f"--node.core-mhz is {core_mhz:g}", "give one core's MHz, such as 2400")
        self._ledger = ledger
        self._meta_labels = _meta_labels(meta_keys)
        self._flag_hertz = round(core_mhz * 1e6) if core_mhz else None
        self._executor_hertz: int | None = None
        self._core_hertz: int | None = None
        self._enabled = {"statedb": statedb, "evals": evals}
        complaints = Complaints()
        self._files = StateFiles(meta_keys, complaints, read=statedb)
        self._watches = Watches(
            Shared(settings, meta_keys, evals, complaints), address_is_set=bool(environ.get("NOMAD_ADDR"))
        )
        self._pids: tuple[int, ...] | None = None
        self._host: HostState | None = None
        self._stored: dict[str, Allocation] = {}
        self._lists: list[tuple[dict[str, Allocation] | None, bool]] = []
        self._present: Mapping[str, Allocation] = self._stored
        self._departed: dict[str, _Departed] = {}
        self._specs: dict[str, Spec] = {}
        self._noticed: dict[tuple[str, str], float] = {}
        self._nodes: object = None
        self._stale = False
        self._complete_at = self._sweep_at = 0.0

    def update(self, agent_pids: Sequence[int], executor_core_hertz: int | None) -> None:
        pids = tuple(sorted(agent_pids))
        if pids != self._pids:
            self._pids = pids
            self._files.follow(pids)
        # Read before the changes are taken, so that it never claims more than they tell.
        files_complete_at, host = self._files.complete_at, self._files.state
        if host is not self._host:
            self._host, self._stale = host, True
            self._watches.follow(host)
        now = self._ledger.clock()
        self._take_changes(now)
        self._take_lists(now, files_complete_at, host)
        self._watches.publish(self._ledger)
        if now >= self._sweep_at:
            self._sweep(now)
        self._publish_nodes(host, executor_core_hertz)
        if self._stale:
            self._stale = False
            self._publish_allocations(host)

    def expect_allocation(self) -> None:
        """A process has started, perhaps for a new allocation. Needs no lock."""
        self._files.hurry()

    def probes(self) -> dict[tuple[str, str], bool]:
        """A probe is up until it is seen to fail: a host without a Nomad client has nothing for it to do."""
        host = self._files.state
        up = {
            ("statedb", "pread"): not host.hidden and all(client.readable for client in host.clients),
            ("evals", "api"): not any(watch.failing for watch in self._watches.by_node.values()),
        }
        return {probe: works for probe, works in up.items() if self._enabled[probe[0]]}

    def ended_for(self, alloc_id: str, task: str) -> float | None:
        """Seconds since the task ended, or with no `task` the whole allocation; None unless it has."""
        if allocation := self._present.get(alloc_id):
            return self._since_end(alloc_id, task, allocation)
        now = self._ledger.clock()
        departed = self._departed.get(alloc_id)
        if departed is None:
            listed = (each[alloc_id] for each, _ in self._lists if each and alloc_id in each)
            departed = self._depart(alloc_id, next(listed, None), now)
        departed.wanted_at = now
        if (
            departed.allocation
            and (ended := self._since_end(alloc_id, task, departed.allocation)) is not None
        ):
            return ended
        # An allocation that is only new is absent from a reading made before it was asked about.
        return now - departed.since if self._complete_at > departed.since else None

    def close(self) -> None:
        self._watches.close()
        self._files.close()

    def _since_end(self, alloc_id: str, task: str, allocation: Allocation) -> float | None:
        if allocation.ended and max(allocation.ended) == NOT_ENDED:
            return None
        times = [
            at for each, at in zip(allocation.spec.tasks, allocation.ended, strict=True) if each.name == task
        ]
        times = times or list(allocation.ended)
        if not times or NOT_ENDED in times:
            return None
        if ENDED_SOMETIME in times:
            now = self._ledger.clock()
            return now - self._noticed.setdefault((alloc_id, task), now)
        return max(time.time() - max(times), 0)

    def _depart(self, alloc_id: str, allocation: Allocation | None, now: float) -> _Departed:
        if len(self._departed) >= MAX_DEPARTED:
            del self._departed[next(iter(self._departed))]
        self._stale |= allocation is not None
        departed = self._departed[alloc_id] = _Departed(allocation, now, now)
        return departed

    def _take_changes(self, now: float) -> None:
        while self._files.changes:
            changes = self._files.changes.popleft()
            for alloc_id, allocation in changes.allocations:
                self._stale = True
                if allocation:
                    self._stored[alloc_id] = allocation
                else:
                    self._depart(alloc_id, self._stored.pop(alloc_id, None), now)
            for alloc_id, cause in changes.rewrites:
                self._ledger.charge(metrics.STATEDB_REWRITES, Owner("agent", alloc_id), 1, cause)
            if changes.damaged:
                self._ledger.drop("statedb", changes.damaged)

    def _take_lists(self, now: float, files_complete_at: float, host: HostState) -> None:
        watches = self._watches.by_node.values()
        complete = [watch.complete_at for watch in watches if watch.supplies_names]
        if host.clients or not complete:
            complete.append(files_complete_at)
        if len(host.without_file) > 1:
            # NOMAD_ADDR names only one of them.
            complete.append(0)
        # The threads' clock is not the ledger's.
        self._complete_at = min(complete) and min(complete) + now - time.monotonic()
        lists = [(watch.allocations, watch.supplies_names) for watch in watches]
        if [(id(each), names) for each, names in lists] == [(id(each), names) for each, names in self._lists]:
            return
        for before, named in self._lists:
            for alloc_id, allocation in before.items() if before and named else ():
                if not any(names and each and alloc_id in each for each, names in lists):
                    self._depart(alloc_id, allocation, now)
        self._lists, self._stale = lists, True
        lately = time.time() - OWNER_LINGER_SECONDS
        for listed, names in lists:
            # The API still lists an allocation that state.db held for too short a time to be read.
            for alloc_id, allocation in listed.items() if listed and not names else ():
                departed = self._departed.get(alloc_id)
                if departed:
                    departed.allocation = departed.allocation or allocation
                elif alloc_id not in self._stored and min(allocation.ended, default=0) > lately:
                    self._depart(alloc_id, allocation, now)

    def _sweep(self, now: float) -> None:
        self._sweep_at = now + SWEEP_SECONDS
        kept = {
            key: each for key, each in self._departed.items() if now - each.wanted_at < OWNER_LINGER_SECONDS
        }
        if len(kept) < len(self._departed):
            self._departed, self._stale = kept, True
            # A dict does not shrink as it empties.
            self._stored = dict(self._stored)
        self._noticed = {key: at for key, at in self._noticed.items() if key[0] in self._specs}

    def _publish_allocations(self, host: HostState) -> None:
        present = self._stored
        for listed, names in self._lists:
            if listed and names:
                present = present | listed
        self._present = present
        for alloc_id in self._departed.keys() & present.keys():
            del self._departed[alloc_id]
        specs = {key: each.allocation.spec for key, each in self._departed.items() if each.allocation}
        specs.update((alloc_id, allocation.spec) for alloc_id, allocation in present.items())
        if specs != self._specs:
            self._specs = specs
            self._ledger.place({alloc_id: spec.job for alloc_id, spec in specs.items()})
            rows = {(alloc_id, *spec.job, spec.job_type, *spec.meta): 1 for alloc_id, spec in specs.items()}
            self._ledger.replace(metrics.ALLOC_INFO, rows, self._meta_labels)
        live = {alloc_id: allocation for alloc_id, allocation in present.items() if allocation.live}
        self._publish_live(live)
        states: Counter[tuple[str, ...]] = Counter()
        if (
            present
            or any(client.readable for client in host.clients)
            or any(names and listed is not None for listed, names in self._lists)
        ):
            states.update({("live",): len(live), ("terminal",): len(present) - len(live)})
        for listed, names in self._lists:
            if listed is not None and not names:
                states["collected",] += sum(
                    alloc_id not in present and (not allocation.live or alloc_id in self._departed)
                    for alloc_id, allocation in listed.items()
                )
        self._ledger.replace(metrics.ALLOCATIONS, states)
        if len(self._watches.by_node) == 1:
            for watch in self._watches.by_node.values():
                watch.namespaces = frozenset(allocation.spec.job.namespace for allocation in present.values())

    def _publish_live(self, live: Mapping[str, Allocation]) -> None:
        cpu, memory = {}, {}
        watching: dict[tuple[str, ...], int] = {}
        for alloc_id, allocation in live.items():
            for task, ended in zip(allocation.spec.tasks, allocation.ended, strict=True):
                if ended == NOT_ENDED:
                    owner = Owner("task", alloc_id, task.name)
                    # Nomad values a reserved core at its real clock, whatever cpu_total_compute says.
                    cpu[owner] = task.cores * (self._core_hertz or 0) or task.cpu_mhz * 1_000_000
                    memory[owner] = task.memory_mib << 20
            if allocation.spec.has_templates:
                watching[alloc_id, "template"] = 1
            if allocation.health_undecided:
                watching[alloc_id, "deployment"] = 1
        self._ledger.gauge(metrics.CPU_RESERVED, cpu)
        self._ledger.gauge(metrics.MEMORY_RESERVED, memory)
        self._ledger.replace(metrics.ALLOC_CONSUL_WATCH_INFO, watching)

    def _publish_nodes(self, host: HostState, executor_hertz: int | None) -> None:
        from_api = {watch.node_id: watch.node for watch in self._watches.by_node.values() if watch.node}
        nodes = host, from_api, executor_hertz
        if nodes == self._nodes:
            return
        self._nodes = nodes
        known = {node_id: (node.name, node.version) for node_id, node in from_api.items()}
        for client in host.clients:
            if client.node_id:
                name, version = known.get(client.node_id, ("", ""))
                # The API's last word may be from before an upgrade.
                known[client.node_id] = name or client.node_name, client.version or version
        self._ledger.replace(metrics.NODE_INFO, {(node_id, *each): 1 for node_id, each in known.items()})
        pids = {client.node_id: client.pid for client in host.clients if client.node_id}
        if len(host.without_file) == 1:
            pids = dict.fromkeys(from_api, min(host.without_file)) | pids
        self._ledger.replace(metrics.CLIENT_INFO, {(key, str(pid)): 1 for key, pid in pids.items() if pid})
        sizes = [client.size for client in host.clients if client.size]
        self._ledger.replace(metrics.STATEDB_SIZE, {(): sum(sizes)} if sizes else {})
        self._executor_hertz = executor_hertz or self._executor_hertz
        api_hertz = next((node.core_hertz for node in from_api.values() if node.core_hertz), None)
        hertz = self._flag_hertz or executor_hertz or api_hertz or self._executor_hertz
        self._stale |= hertz != self._core_hertz
        self._core_hertz = hertz
        self._ledger.replace(metrics.CORE_HERTZ, {(): hertz} if hertz else {})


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
