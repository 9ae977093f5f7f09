"""The metrics of the host's Nomad clients: their names, their agents, and what a core is worth on each."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from allocscope.attribution.ledger import Ledger
from allocscope.errors import UserError
from allocscope.inventory.state_files import HostState
from allocscope.model import metrics
from allocscope.nomad.agents import start_time
from allocscope.nomad.allocation import Allocation
from allocscope.nomad.node import Node

# Each dev agent is a new node.
_MAX_REMEMBERED = 64


class _Agent(NamedTuple):
    pid: int
    started_at: float | None
    restarts: int


class Clients:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By node id.
        self.versions: dict[str, str] = {}
        self._agents: dict[str, _Agent] = {}
        self._published: object = None

    def publish(self, host: HostState, from_api: Mapping[str, Node]) -> bool:
        """Returns whether anything has changed."""
        if (host, from_api) == self._published:
            return False
        self._published = host, from_api
        known = {node_id: (node.name, node.version) for node_id, node in from_api.items()}
        for client in host.clients:
            if client.node_id:
                name, version = known.get(client.node_id, ("", ""))
                # The API's last word may be from before an upgrade.
                known[client.node_id] = name or client.node_name, client.version or version
        self.versions = {node_id: version for node_id, (_, version) in known.items()}
        self._ledger.replace(metrics.NODE_INFO, {(node_id, *each): 1 for node_id, each in known.items()})
        sizes = [client.size for client in host.clients if client.size]
        self._ledger.replace(metrics.STATEDB_SIZE, {(): sum(sizes)} if sizes else {})
        pids = {client.node_id: client.pid for client in host.clients if client.node_id}
        if len(host.without_file) == 1:
            pids = dict.fromkeys(from_api, min(host.without_file)) | pids
        self._publish_agents({node_id: pid for node_id, pid in pids.items() if pid})
        return True

    def _publish_agents(self, pids: Mapping[str, int]) -> None:
        agents, replace = self._agents, self._ledger.replace
        for node_id, pid in pids.items():
            agent = agents.pop(node_id, None)
            if not agent or agent.pid != pid:
                agent = _Agent(pid, start_time(pid), agent.restarts + 1 if agent else 0)
            agents[node_id] = agent
        for node_id in list(agents)[:-_MAX_REMEMBERED]:
            del agents[node_id]
        replace(metrics.CLIENT_INFO, {(node_id, str(pid)): 1 for node_id, pid in pids.items()})
        replace(
            metrics.CLIENT_START_TIME,
            {(node_id,): round(at * 1e9) for node_id in pids if (at := agents[node_id].started_at)},
        )
        replace(
            metrics.CLIENT_RESTARTS,
            {(node_id,): agent.restarts for node_id, agent in agents.items() if node_id in self.versions},
        )


class CoreClocks:
    """Each client's own. Of the API and the client's executors, the one that spoke last is right."""

    def __init__(self, ledger: Ledger, core_mhz: float | None) -> None:
        if core_mhz is not None and not 0 < core_mhz < 1e6:
            raise UserError(f"--node.core-mhz is {core_mhz:g}", "give one core's MHz, such as 2400")
        self._ledger = ledger
        self._flag_hertz = round(core_mhz * 1e6) if core_mhz else None
        # The one clock of all clients, if they have one.
        self.common: int | None = None
        self._by_node: dict[str, int | None] = {}
        self._from_api: dict[str, int | None] = {}
        # What executors said whose allocation, and so whose client, is not known yet.
        self._unplaced: deque[tuple[str, int]] = deque(maxlen=_MAX_REMEMBERED)

    def of(self, allocation: Allocation) -> int | None:
        return self.common or self._by_node.get(allocation.node_id)

    def update(
        self,
        host: HostState,
        from_api: Mapping[str, Node],
        executors: deque[tuple[str, int]],
        allocations: Mapping[str, Allocation],
    ) -> bool:
        """Empties `executors`, of allocation ids and clocks. Returns whether a clock has changed."""
        nodes = {client.node_id for client in host.clients} | from_api.keys()
        if len(nodes) < max(len(host.clients) + len(host.without_file), 1):
            # A client of which not even the id is known.
            nodes.add("")
        clocks = {node_id: self._by_node.get(node_id) for node_id in nodes}
        if len(nodes) == 1 and self._by_node.keys() == {""}:
            clocks = dict.fromkeys(nodes, self._by_node[""])
        said = [*self._unplaced, *executors]
        self._unplaced.clear()
        executors.clear()
        for alloc_id, hertz in said:
            if (allocation := allocations.get(alloc_id)) and allocation.node_id in nodes:
                clocks[allocation.node_id] = hertz
            elif len(nodes) == 1:
                clocks = dict.fromkeys(nodes, hertz)
            else:
                self._unplaced.append((alloc_id, hertz))
        before, self._from_api = self._from_api, {key: node.core_hertz for key, node in from_api.items()}
        clocks.update((key, hertz) for key, hertz in self._from_api.items() - before.items() if hertz)
        if self._flag_hertz:
            clocks = dict.fromkeys(nodes, self._flag_hertz)
        if clocks == self._by_node:
            return False
        self._by_node, values = clocks, set(clocks.values())
        self.common = values.pop() if len(values) == 1 else None
        self._ledger.replace(metrics.CORE_HERTZ, {(): self.common} if self.common else {})
        self._ledger.replace(
            metrics.CLIENT_CORE_HERTZ, {(key,): hertz for key, hertz in clocks.items() if key and hertz}
        )
        return True
