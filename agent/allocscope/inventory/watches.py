"""Keeps one API watch for each Nomad client on the host, and publishes the evaluations that they count."""

from allocscope.attribution.ledger import Ledger
from allocscope.inventory.node_watch import NodeWatch, Shared
from allocscope.inventory.state_files import HostState
from allocscope.model.metrics import JOB_REVIVALS, NODE_UPDATE_EVALS

# The key of the watch that asks the agent for its node id.
_UNNAMED = ""


class Watches:
    def __init__(self, shared: Shared, *, address_is_set: bool) -> None:
        self.by_node: dict[str, NodeWatch] = {}
        self._shared = shared
        self._address_is_set = address_is_set
        self._host = HostState()
        self._unnamed_agents: frozenset[int] = frozenset()

    def follow(self, host: HostState) -> None:
        before, self._host = self._host, host
        names = {client.node_id: not client.readable for client in host.clients if client.node_id}
        self._shared.known_nodes = frozenset(names)
        if host.without_file and host.without_file != self._unnamed_agents:
            # A new dev agent is a new node.
            self._stop(_UNNAMED)
            self._unnamed_agents = host.without_file
        nothing_runs = not host.agents and not names
        if host.without_file or (nothing_runs and (self._address_is_set or _UNNAMED in self.by_node)):
            names[_UNNAMED] = True
        for node_id in self.by_node.keys() - names.keys():
            self._stop(node_id)
        for node_id, supplies_names in names.items():
            if watch := self.by_node.get(node_id):
                watch.supplies_names = supplies_names
                if set(host.agents) - set(before.agents):
                    watch.retry_now()
            else:
                watch = self.by_node[node_id] = NodeWatch(self._shared, node_id)
                watch.supplies_names = supplies_names
                watch.start()

    def publish(self, ledger: Ledger) -> None:
        while self._shared.findings:
            found = self._shared.findings.popleft()
            for labels, count in found.evaluations.items():
                ledger.count(NODE_UPDATE_EVALS, count, *labels)
            for job, count in (+found.revivals).items():
                ledger.count(JOB_REVIVALS, count, *job)
            for table, count in found.dropped.items():
                ledger.drop(table, count)

    def close(self) -> None:
        for node_id in list(self.by_node):
            self._stop(node_id)

    def _stop(self, node_id: str) -> None:
        if watch := self.by_node.pop(node_id, None):
            watch.close()
