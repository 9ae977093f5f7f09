"""Holds a blocking query on one node, and counts the evaluations that follow its updates."""

import contextlib
import random
from collections import deque
from collections.abc import Callable

from allocscope.errors import UserError
from allocscope.inventory.allocation_poller import POLL_SECONDS, AllocationPoller
from allocscope.inventory.poller import ApiAccess, ApiHealth, Poller, jitter
from allocscope.nomad.api import ApiError, Client, Forbidden
from allocscope.nomad.evaluations import EvaluationCounts, EvaluationLog
from allocscope.nomad.node import MissingCapability, Node, local_node_id, read_node, server_versions

# Nomad commits a node's evaluations just after its update.
AFTER_UPDATE_SECONDS = 1.0
SECOND_LOOK_SECONDS = 10
# Nomad keeps a finished evaluation for an hour.
MAX_POLL_SECONDS = 1200
# Pauses, as multiples of the time that a query of the evaluations took.
POLL_RATIO, AFTER_UPDATE_RATIO = 2000, 50
ROUND_SECONDS = 30
SERVERS_SECONDS = 1800


class Evaluations:
    """The counts of all of a host's nodes. They outlive a poller."""

    def __init__(self, since: float) -> None:
        self._since = since
        self._logs: dict[str, EvaluationLog] = {}
        self.counted: deque[EvaluationCounts] = deque()

    def log(self, node_id: str) -> EvaluationLog:
        return self._logs.setdefault(node_id, EvaluationLog(node_id, self._since))


class NodePoller(Poller):
    """With an empty `node_id` it asks the local agent, which must not be one that `has_state_db`."""

    question = "node"

    def __init__(
        self,
        access: ApiAccess,
        node_id: str,
        evaluations: Evaluations | None,
        has_state_db: Callable[[str], bool],
    ) -> None:
        super().__init__(access, ApiHealth(access))
        self.node: Node | None = None
        # How many live servers run each version.
        self.servers: dict[str, int] = {}
        self.listing = AllocationPoller(access, self.health, node_id)
        self._evaluations, self._has_state_db = evaluations, has_state_db
        self._index = 0
        self._count_at = self._changed_at = self._servers_at = 0.0
        self._spacing = AFTER_UPDATE_SECONDS

    @property
    def node_id(self) -> str:
        return self.listing.node_id

    def start(self) -> None:
        super().start()
        self.listing.start()

    def close(self) -> None:
        super().close()
        self.listing.close()

    def step(self, client: Client) -> None:
        if not self.node_id:
            node_id, self.listing.has_acls = local_node_id(client)
            if self._has_state_db(node_id):
                raise UserError(f"NOMAD_ADDR, {client.endpoint}, is not the agent that has no state.db")
            self.listing.node_id = node_id
        began = self.now()
        before, self._index = self._index, 0
        wait = min(max(self._count_at - began, 1), 300) if self._evaluations else 300
        self.node, index = read_node(client, self.node_id, before, wait if before else 0)
        self._index = max(index, 1)
        self.health.worked("node")
        if not before:
            # The API is back, or here for the first time.
            self._count_at = 0
            self.listing.resume()
        if self.now() >= self._servers_at:
            self._servers_at = self.now() + jitter(SERVERS_SECONDS)
            # Before Nomad 0.5 only a server answers this.
            with contextlib.suppress(ApiError):
                self.servers = server_versions(client)
        changed = self._index != before
        if changed:
            self._let_evaluations_come(is_update=bool(before))
        else:
            # Something on the way may not block.
            self.sleep(min(wait, POLL_SECONDS) - (self.now() - began))
        due = self.now() >= self._count_at or (changed and not self.health.failures["evals"])
        if self._evaluations and due:
            self._count(client, self._evaluations, after_update=changed and bool(before))

    def _let_evaluations_come(self, *, is_update: bool) -> None:
        """A node that keeps changing is looked at less and less often."""
        if self.now() - self._changed_at > POLL_SECONDS:
            self._spacing = AFTER_UPDATE_SECONDS
        cost = self._evaluations.log(self.node_id).query_seconds if self._evaluations else 0
        self.sleep(jitter(self._spacing) + random.uniform(0, min(AFTER_UPDATE_RATIO * cost, 120)))
        if is_update:
            self._spacing = min(2 * self._spacing, POLL_SECONDS)
        self._changed_at = self.now()

    def _count(self, client: Client, evaluations: Evaluations, *, after_update: bool) -> None:
        log, listing, counts = evaluations.log(self.node_id), self.listing, EvaluationCounts.empty()
        try:
            namespaces = listing.listed_namespaces() | listing.expected_namespaces
            counts = log.count_new(client, len(listing.allocations or ()), namespaces)
            log.count_revivals(client, counts)
        except Forbidden:
            pause = self.failed("evals", MissingCapability(client, "read-job"))
        except UserError as error:
            pause = self.failed("evals", error)
        else:
            self.health.worked("evals")
            # A forced evaluation does not change the node, so the table is also polled.
            pause = jitter(min(max(POLL_SECONDS, POLL_RATIO * log.query_seconds), MAX_POLL_SECONDS))
            if log.has_waiting_jobs:
                pause = jitter(max(ROUND_SECONDS, AFTER_UPDATE_RATIO * log.query_seconds))
            elif after_update and not counts.evaluations:
                # The server that answered may have been behind.
                pause = jitter(max(SECOND_LOOK_SECONDS, AFTER_UPDATE_RATIO * log.query_seconds))
        finally:
            evaluations.counted.append(counts)
        self._count_at = self.now() + pause
