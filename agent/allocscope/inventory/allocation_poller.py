"""Holds a blocking query on the list of one node's allocations."""

import contextlib
import sys

import msgspec

from allocscope.errors import UserError
from allocscope.inventory.poller import ApiAccess, ApiHealth, Poller, jitter
from allocscope.nomad.allocation import Allocation, Digester, Inconsistent
from allocscope.nomad.api import Client, Reply
from allocscope.nomad.node import MissingCapability, require_read_job
from allocscope.nomad.statedb import MAX_ALLOCATIONS
from allocscope.nomad.wire import WireAllocation

POLL_SECONDS = 60
# What reading the list may cost, where it supplies the names and where state.db does.
NAMING_BYTES_PER_SECOND, COUNTING_BYTES_PER_SECOND = 200_000, 20_000
NAMING_PAUSE_SECONDS, COUNTING_PAUSE_SECONDS = 2.0, 10.0
MAX_PAUSE_SECONDS = 600
NAMESPACE_CHECK_SECONDS = 600


class AllocationPoller(Poller):
    """It asks only while the cheaper question about the node itself is being answered."""

    question = "allocations"

    def __init__(self, access: ApiAccess, health: ApiHealth, node_id: str) -> None:
        super().__init__(access, health)
        self.node_id = node_id
        self.has_acls = True
        self.allocations: dict[str, Allocation] | None = None
        # When the list was known to be whole; ACLs may shorten one in silence.
        self.complete_at = 0.0
        # Those that state.db shows. The owner keeps them current.
        self.expected_namespaces: frozenset[str] = frozenset()
        self._digester = Digester(access.meta_keys, msgspec.json)
        self._node_was_read = False
        self._index = 0
        # Namespaces that are missing from the list: when each was asked about, and whether we may read it.
        self._checked: dict[str, tuple[float, bool]] = {}

    def resume(self) -> None:
        self._node_was_read = True
        self.nudge()

    def listed_namespaces(self) -> set[str]:
        return {allocation.spec.job.namespace for allocation in (self.allocations or {}).values()}

    def step(self, client: Client) -> None:
        if not self._node_was_read or self.health.failures["node"]:
            self.sleep(POLL_SECONDS, until_nudged=True)
            return
        began = self.now()
        # The index can fall, when the servers collect the newest allocation.
        before, self._index = self._index, 0
        wait = (POLL_SECONDS if len(self.allocations or ()) < 100 else 300) if before else 0
        reply = self._read(client, before, wait)
        self._index = max(reply.last_index, 1)
        self.complete_at = 0 if self.has_acls else self.access.clock()
        self.health.worked("allocations")
        self.health.tried.set()
        least, rate = (
            (NAMING_PAUSE_SECONDS, NAMING_BYTES_PER_SECOND)
            if self.health.supplies_names
            else (COUNTING_PAUSE_SECONDS, COUNTING_BYTES_PER_SECOND)
        )
        pause = jitter(min(max(least, reply.size / rate), MAX_PAUSE_SECONDS))
        if self._index == before:
            pause = max(pause, wait - (self.now() - began))
        self.sleep(NAMING_PAUSE_SECONDS)
        self._check_namespaces(client)
        self.sleep(pause - NAMING_PAUSE_SECONDS)

    def _read(self, client: Client, index: int, wait: float) -> Reply[None]:
        known = self.allocations or {}
        allocations: dict[str, Allocation] = {}

        def take(wire: WireAllocation) -> None:
            with contextlib.suppress(Inconsistent, msgspec.DecodeError):
                allocation = self._digester.digest(wire, wire.TaskStates or {}, wire.DeploymentStatus)
                if len(allocations) < MAX_ALLOCATIONS:
                    # Keeping the older of two equal objects lets the reply's memory go back to the system.
                    before = known.get(wire.ID)
                    allocations[sys.intern(wire.ID)] = before if before == allocation else allocation

        path = f"/v1/node/{self.node_id}/allocations"
        reply = client.stream(path, WireAllocation, take, {"index": index} if index else {}, wait=wait)
        if allocations != self.allocations:
            self.allocations = allocations
        return reply

    def _check_namespaces(self, client: Client) -> None:
        """Finds out whether a namespace is missing from the list because the token may not read it."""
        listed, expected, now = self.listed_namespaces(), self.expected_namespaces, self.now()
        unlisted = expected - listed if expected or listed else {"default"}
        self._checked = {
            namespace: (at, allowed)
            for namespace, (at, allowed) in self._checked.items()
            if namespace in unlisted and now - at < NAMESPACE_CHECK_SECONDS
        }
        if self.has_acls and (namespace := min(unlisted - self._checked.keys(), default="")):
            self._checked[namespace] = now, True
            try:
                require_read_job(client, namespace)
            except MissingCapability as error:
                self._checked[namespace] = now, False
                self.failed("namespaces", error)
            except UserError:
                pass
        if all(allowed for _, allowed in self._checked.values()):
            self.health.worked("namespaces")
