"""What Nomad has on this host, from state.db and the API, as metrics."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence

from allocscope.attribution.registry import Registry
from allocscope.inventory.allocation_metrics import AllocationMetrics
from allocscope.inventory.api_nodes import ApiNodes
from allocscope.inventory.chroots import Chroots
from allocscope.inventory.clients import Clients, CoreClocks
from allocscope.inventory.coverage import Coverage
from allocscope.inventory.poller import ApiAccess
from allocscope.inventory.renders import UnseenRenders
from allocscope.inventory.roster import ApiList, Roster
from allocscope.inventory.state_files import HostState, StateFiles
from allocscope.inventory.timing import Timing
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.nomad.api import Client, Settings
from allocscope.nomad.complaints import Complaints
from allocscope.nomad.version import release

SWEEP_SECONDS = 10
_FIRST_WITH_DOWNLOADERS = (1, 5)
_NEED_THE_API = (metrics.NODE_UPDATE_EVALS, metrics.JOB_REVIVALS)
_NEED_ALLOCATIONS = (
    *(metrics.CPU_RESERVED, metrics.MEMORY_RESERVED, metrics.MEMORY_MAX, metrics.DISK_RESERVED),
    *(metrics.TASK_MEASURED, metrics.TASK_UNMEASURED, metrics.TASK_NEVER_STARTED, metrics.TASK_RESTARTS),
    *(metrics.TEMPLATE_CONSUL_CALLS, metrics.LINGERING_CONSUL_CALLS, metrics.ALLOC_CONSUL_WATCH_INFO),
    *(metrics.ALLOCATIONS, metrics.ENDED_ALLOCATIONS, metrics.CHROOT_BUILDS, metrics.CHROOT_SECONDS),
)


class Inventory:
    """Threads do the reading; only `update` touches the ledger, under the collector's lock."""

    def __init__(
        self,
        registry: Registry,
        *,
        meta_keys: Sequence[str],
        core_mhz: float | None,
        statedb: bool,
        evals: bool,
        environ: Mapping[str, str],
        timing: Timing,
    ) -> None:
        meta_keys = list(dict.fromkeys(meta_keys))
        settings = Settings.from_environ(environ)
        # Malformed settings are refused now, and not in a thread.
        Client(settings)
        self._registry = registry
        self._ledger = ledger = registry.ledger
        self._enabled = {"statedb": statedb, "evals": evals}
        self._roster = Roster(ledger.clock, timing.wall_clock)
        self.ended_for = self._roster.ended_for
        self._clients, self._clocks = Clients(ledger), CoreClocks(ledger, core_mhz)
        self._allocations = AllocationMetrics(ledger, self._roster, self._clocks, meta_keys)
        self._coverage = Coverage(registry, self._roster)
        self._renders = UnseenRenders(registry, self._roster)
        self._chroots = Chroots(registry, timing.wall_clock)
        access = ApiAccess(settings, meta_keys, Complaints(ledger.clock), timing, ledger.clock)
        self._files = StateFiles(meta_keys, access.complaints, ledger.clock, timing, read=statedb)
        self._api = ApiNodes(access, evals=evals, address_is_set=bool(environ.get("NOMAD_ADDR")))
        self._host: HostState | None = None
        self._sweep_at = 0.0
        self._taken: object = None

    def update(
        self, agent_pids: Sequence[int], executor_clocks: deque[tuple[str, int]], *, measuring: bool
    ) -> None:
        """`measuring` says that the use of tasks' processes is being read."""
        roster, ledger = self._roster, self._ledger
        self._taken = self._sources(agent_pids)
        self._files.follow(agent_pids, has_tasks=any(self._coverage.tasks_with_processes()))
        host = self._take_readings()
        if ledger.clock() >= self._sweep_at:
            self._sweep_at = ledger.clock() + SWEEP_SECONDS
            roster.sweep()
            self._allocations.publish_lingering_calls()
        changed = roster.refresh()
        nodes = {poller.node_id: poller.node for poller in self._api.pollers if poller.node}
        clients_changed = self._clients.publish(host, nodes)
        if self._clocks.update(host, nodes, executor_clocks, roster.named) or clients_changed or changed:
            self._allocations.publish(self._clients.versions, is_known=self._knows_allocations(host))
            for poller in self._api.pollers:
                poller.listing.expected_namespaces = frozenset(
                    each.spec.job.namespace
                    for each in roster.present.values()
                    if each.node_id == poller.node_id
                )
        self._coverage.publish(roster_changed=changed, measuring=measuring)
        self._chroots.publish(roster.named, roster_changed=changed)
        self._api.publish(ledger)

    def whole_allocations(self) -> Collection[str]:
        """Those for which `ended_for` is None, whatever the task. Each change gives a new object."""
        return self._roster.whole

    def has_news(self, agent_pids: Sequence[int]) -> bool:
        """Whether there is something that `update` should not leave to the next reading."""
        return bool(self._files.changes) or self._taken != self._sources(agent_pids)

    def expect_allocation(self) -> None:
        """A process has started, perhaps for a new allocation. Needs no lock."""
        self._files.hurry()

    def probes(self) -> dict[tuple[str, str], bool]:
        """A probe is up until it is seen to fail. One that nobody has given access is not switched on."""
        host, failing = self._files.state, self._api.failing()
        up = {("statedb", "pread"): not host.hidden and all(client.readable for client in host.clients)}
        if failing != {True}:
            up["evals", "api"] = not failing
        return {probe: works for probe, works in up.items() if self._enabled[probe[0]]}

    def unmeasured(self, *, sees_every_sync: bool = True) -> dict[Metric, str]:
        """The metrics whose absence does not mean zero now, each with the reason."""
        host = self._host or HostState()
        reasons: dict[Metric, str] = {}
        if self._api.failing() == {True}:
            reasons |= dict.fromkeys(_NEED_THE_API, "allocscope has not been given access to Nomad's API")
        has_client = host.clients or host.without_file or any(self._coverage.tasks_with_processes())
        if has_client and not self._knows_allocations(host):
            reasons |= dict.fromkeys(_NEED_ALLOCATIONS, "neither state.db nor the API lists the allocations")
        if any(() < release(each) < _FIRST_WITH_DOWNLOADERS for each in self._clients.versions.values()):
            reasons[metrics.ARTIFACT_DOWNLOADS] = "Nomad before 1.5 starts no process for a download"
        if not sees_every_sync and (why := self._renders.reason(host, self._clients.versions.values())):
            reasons[metrics.TEMPLATE_RENDERS] = why
        return reasons

    def close(self) -> None:
        self._api.close()
        self._files.close()

    def _sources(self, agent_pids: Sequence[int]) -> object:
        """Threads replace their results whole, so what has not changed compares by identity alone."""
        listed = [poller.listing.allocations for poller in self._api.pollers]
        return agent_pids, self._registry.namings, self._files.state, listed

    def _knows_allocations(self, host: HostState) -> bool:
        return (
            bool(self._roster.present)
            or any(client.readable for client in host.clients)
            or any(each.supplies_names for each in self._roster.lists)
        )

    def _take_readings(self) -> HostState:
        """Hands the roster what the threads have read."""
        # Read before the changes are taken, so that it never claims more than they tell.
        files_complete_at, host = self._files.complete_at, self._files.state
        if host is not self._host:
            self._api.follow(host)
            if not self._host:
                # So that the first reading has names.
                self._api.wait_for_names(1)
            self._host = host
        while self._files.changes:
            changes = self._files.changes.popleft()
            for alloc_id, allocation in changes.allocations:
                self._roster.store(alloc_id, allocation)
            for alloc_id, cause in changes.rewrites:
                self._ledger.charge(metrics.STATEDB_REWRITES, Owner("agent", alloc_id), 1, cause)
            if changes.damaged:
                self._ledger.drop("statedb", changes.damaged)
        pollers = self._api.pollers
        complete = [poller.listing.complete_at for poller in pollers if poller.health.supplies_names]
        if host.clients or not complete:
            complete.append(files_complete_at)
        # NOMAD_ADDR names only one of the agents without a state.db.
        self._roster.complete_at = min(complete) if len(host.without_file) <= 1 else 0
        self._roster.take_lists(
            [
                ApiList(listed, poller.health.supplies_names)
                for poller in pollers
                if (listed := poller.listing.allocations) is not None
            ]
        )
        return host
