"""Follows each of the host's Nomad clients through the API, and publishes what only the API knows."""

from allocscope.attribution.ledger import Ledger
from allocscope.inventory.node_poller import Evaluations, NodePoller
from allocscope.inventory.poller import ApiAccess
from allocscope.inventory.state_files import HostState
from allocscope.model.metrics import JOB_REVIVALS, NODE_UPDATE_EVALS, SERVERS

# The key of the poller that asks the agent for its node id.
_UNNAMED = ""


class ApiNodes:
    def __init__(self, access: ApiAccess, *, evals: bool, address_is_set: bool) -> None:
        self._pollers: dict[str, NodePoller] = {}
        self.pollers = self._pollers.values()
        self._access = access
        self._evaluations = Evaluations(access.timing.wall_clock()) if evals else None
        self._address_is_set = address_is_set
        self._host = HostState()
        self._unnamed_agents: frozenset[int] = frozenset()

    def follow(self, host: HostState) -> None:
        before, self._host = self._host, host
        names = {client.node_id: not client.readable for client in host.clients if client.node_id}
        if host.without_file and host.without_file != self._unnamed_agents:
            # A new dev agent is a new node.
            self._stop(_UNNAMED)
            self._unnamed_agents = host.without_file
        nothing_runs = not host.agents and not names
        if host.without_file or (nothing_runs and (self._address_is_set or _UNNAMED in self._pollers)):
            names[_UNNAMED] = True
        for node_id in self._pollers.keys() - names.keys():
            self._stop(node_id)
        for node_id, supplies_names in names.items():
            if is_new := node_id not in self._pollers:
                self._pollers[node_id] = NodePoller(
                    self._access, node_id, self._evaluations, self._has_state_db
                )
            poller = self._pollers[node_id]
            poller.health.supplies_names = supplies_names
            if is_new:
                poller.start()
            elif set(host.agents) - set(before.agents):
                poller.nudge()

    def wait_for_names(self, seconds: float) -> None:
        for poller in self.pollers:
            if poller.health.supplies_names:
                poller.health.tried.wait(seconds)

    def failing(self) -> set[bool]:
        """Holds True if something fails for want of access, and False if something fails by a fault."""
        return {why for poller in self.pollers for why in list(poller.health.failing.values())}

    def publish(self, ledger: Ledger) -> None:
        servers = next((poller.servers for poller in self.pollers if poller.servers), {})
        ledger.replace(SERVERS, {(version,): count for version, count in servers.items()})
        while self._evaluations and self._evaluations.counted:
            counts = self._evaluations.counted.popleft()
            for labels, count in counts.evaluations.items():
                ledger.count(NODE_UPDATE_EVALS, count, *labels)
            for job, count in (+counts.revivals).items():
                ledger.count(JOB_REVIVALS, count, *job)
            for table, count in counts.dropped.items():
                ledger.drop(table, count)

    def close(self) -> None:
        for node_id in list(self._pollers):
            self._stop(node_id)

    def _has_state_db(self, node_id: str) -> bool:
        return any(client.node_id == node_id for client in self._host.clients)

    def _stop(self, node_id: str) -> None:
        if poller := self._pollers.pop(node_id, None):
            poller.close()
