"""Follows one node through the API, in two threads that each hold one blocking query.

Every host runs this against the same few servers, and most of all when they are in trouble. So each pause is
jittered, and grows with what the last request cost.
"""

import contextlib
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import msgspec

from allocscope.errors import UserError
from allocscope.nomad.allocation import Allocation, Digester, Inconsistent, WireAllocation
from allocscope.nomad.api import Client, Forbidden, Reply, Settings, Throttled, TimedOut
from allocscope.nomad.complaints import Complaints
from allocscope.nomad.evaluations import EvaluationLog, Findings
from allocscope.nomad.node import MissingCapability, Node, local_node_id, read_node, require_read_job
from allocscope.nomad.statedb import MAX_ALLOCATIONS

TIMEOUT_SECONDS = 30
# Nomad commits a node's evaluations just after its update.
AFTER_UPDATE_SECONDS = 1.0
SECOND_LOOK_SECONDS = 10
# A forced evaluation does not change the node, so the table is also polled.
POLL_SECONDS = 60
# Nomad keeps a finished evaluation for an hour.
MAX_POLL_SECONDS = 1200
# Pauses, as multiples of the time that a query of the evaluations took.
POLL_RATIO, AFTER_UPDATE_RATIO = 2000, 50
ROUND_SECONDS = 30
# What reading the node's allocations may cost, where they supply the names and where state.db does.
NAMING_BYTES_PER_SECOND, COUNTING_BYTES_PER_SECOND = 200_000, 20_000
NAMING_PAUSE_SECONDS, COUNTING_PAUSE_SECONDS = 2.0, 10.0
MAX_LIST_PAUSE_SECONDS = 600
NAMESPACE_CHECK_SECONDS = 600


class Shared(msgspec.Struct):
    """What all of a host's watches have in common, and what outlives one."""

    settings: Settings
    meta_keys: Sequence[str]
    evals: bool
    complaints: Complaints
    started: float = msgspec.field(default_factory=time.time)
    logs: dict[str, EvaluationLog] = {}
    findings: deque[Findings] = msgspec.field(default_factory=deque)
    # Nodes that a state.db names.
    known_nodes: frozenset[str] = frozenset()


class _Stopped(Exception):
    pass


class NodeWatch:
    """With an empty `node_id`, it asks the local agent. The threads replace its attributes whole."""

    def __init__(self, shared: Shared, node_id: str) -> None:
        self.node_id = node_id
        self.node: Node | None = None
        self.allocations: dict[str, Allocation] | None = None
        # The monotonic time at which the list was known to be whole; ACLs may shorten one in silence.
        self.complete_at = 0.0
        self.failing: set[str] = set()
        # The owner keeps these two current.
        self.supplies_names = False
        self.namespaces: frozenset[str] = frozenset()
        self._shared = shared
        self._acls = True
        self._stopped = False
        self._wake = threading.Condition()
        self._nudges = 0
        self._clients: list[Client] = []
        self._digester = Digester(shared.meta_keys, msgspec.json)
        self._node_index = self._list_index = 0
        self._due = self._changed_at = 0.0
        self._spacing = AFTER_UPDATE_SECONDS
        self._failures: dict[str, int] = {}
        self._checked: dict[str, tuple[float, bool]] = {}

    def start(self) -> None:
        for activity, step in (("node", self._follow_node), ("allocations", self._follow_allocations)):
            threading.Thread(target=self._repeat, args=(activity, step), name=activity, daemon=True).start()

    def retry_now(self) -> None:
        """An agent has started, so there is no need to wait out a pause after a failure."""
        with self._wake:
            self._nudges += 1
            self._wake.notify_all()

    def close(self) -> None:
        self._stopped = True
        self.retry_now()
        for client in self._clients:
            client.close()

    def _repeat(self, activity: str, step: Callable[[Client], None]) -> None:
        client = None
        try:
            while not self._stopped:
                nudges = self._nudges
                try:
                    if client is None:
                        client = Client(self._shared.settings, timeout=TIMEOUT_SECONDS)
                        self._clients.append(client)
                    step(client)
                except _Stopped:
                    raise
                except Exception as error:
                    self._sleep(self._failed(activity, error), lambda seen=nudges: self._nudges != seen)  # type: ignore[misc]
                    if self._nudges != nudges:
                        self._failures[activity] = 0
        except _Stopped:
            pass
        finally:
            if client:
                client.close()

    def _sleep(self, seconds: float, unless: Callable[[], bool] = bool) -> None:
        with self._wake:
            self._wake.wait_for(lambda: self._stopped or unless(), seconds)
        if self._stopped:
            raise _Stopped

    def _failed(self, activity: str, error: Exception) -> float:
        """Notes the failure, and gives the pause before the next try."""
        if self._stopped:
            raise _Stopped
        failures = self._failures[activity] = self._failures.get(activity, 0) + 1
        refused = isinstance(error, MissingCapability | Forbidden | Throttled | TimedOut)
        # An agent that is starting or restarting fails once or twice.
        if refused or failures > 2:
            topic = error.capability.split()[0] if isinstance(error, MissingCapability) else "api"
            expected = isinstance(error, UserError)
            lost = "job names, reservations" if self.supplies_names else "collected allocations"
            self._shared.complaints.say(
                topic,
                f"{error if expected else 'following the Nomad API failed'}; missing: {lost} and evaluations",
                traceback=not expected,
            )
            # Last, so that whoever sees the probe down finds the reason in the log.
            self.failing.add(activity)
        # Only the question about the node is cheap for the servers.
        first, longest = 20 if refused else 1, 60 if activity == "node" and not refused else 240
        pause = min(first * 2 ** min(failures - 1, 10), longest)
        return _jitter(max(pause, min(error.retry_after, 600)) if isinstance(error, Throttled) else pause)

    def _worked(self, activity: str) -> None:
        self._failures[activity] = 0
        self.failing.discard(activity)

    def _follow_node(self, client: Client) -> None:
        if not self.node_id:
            node_id, self._acls = local_node_id(client)
            if node_id in self._shared.known_nodes:
                raise UserError(f"NOMAD_ADDR, {client.endpoint}, is not the agent that has no state.db")
            self.node_id = node_id
        began = time.monotonic()
        before, self._node_index = self._node_index, 0
        wait = min(max(self._due - began, 1), 300) if self._shared.evals else 300
        self.node, self._node_index = read_node(client, self.node_id, before, wait if before else 0)
        self._node_index = max(self._node_index, 1)
        self._worked("node")
        if not before:
            # The API is back, or here for the first time.
            self._due = 0
            with self._wake:
                self._wake.notify_all()
        waited = time.monotonic() - began
        changed = self._node_index != before
        if time.monotonic() - self._changed_at > POLL_SECONDS:
            self._spacing = AFTER_UPDATE_SECONDS
        log = self._log()
        if changed:
            # A node that keeps changing is looked at less and less often.
            self._sleep(
                _jitter(self._spacing) + random.uniform(0, min(AFTER_UPDATE_RATIO * log.query_seconds, 120))
            )
            self._spacing = min(2 * self._spacing, POLL_SECONDS) if before else self._spacing
            self._changed_at = time.monotonic()
        else:
            # Something on the way may not block.
            self._sleep(min(wait, POLL_SECONDS) - waited)
        if self._shared.evals and (
            time.monotonic() >= self._due or (changed and not self._failures.get("evals"))
        ):
            self._count_evaluations(client, log, changed and bool(before))

    def _log(self) -> EvaluationLog:
        return self._shared.logs.setdefault(self.node_id, EvaluationLog(self.node_id, self._shared.started))

    def _count_evaluations(self, client: Client, log: EvaluationLog, after_update: bool) -> None:
        found = Findings.empty()
        try:
            found = log.count_new(client, len(self.allocations or ()))
            log.count_revivals(client, found)
        except Forbidden:
            pause = self._failed("evals", MissingCapability(client, "read-job"))
        except UserError as error:
            pause = self._failed("evals", error)
        else:
            self._worked("evals")
            pause = _jitter(min(max(POLL_SECONDS, POLL_RATIO * log.query_seconds), MAX_POLL_SECONDS))
            if log.has_waiting_jobs:
                pause = _jitter(max(ROUND_SECONDS, AFTER_UPDATE_RATIO * log.query_seconds))
            elif after_update and not found.evaluations:
                # The server that answered may have been behind.
                pause = _jitter(max(SECOND_LOOK_SECONDS, AFTER_UPDATE_RATIO * log.query_seconds))
        finally:
            self._shared.findings.append(found)
        self._due = time.monotonic() + pause

    def _follow_allocations(self, client: Client) -> None:
        while not self.node or self._failures.get("node"):
            self._sleep(POLL_SECONDS, lambda: bool(self.node) and not self._failures.get("node"))
        began = time.monotonic()
        # The index can fall, when the servers collect the newest allocation.
        before, self._list_index = self._list_index, 0
        wait = (POLL_SECONDS if len(self.allocations or ()) < 100 else 300) if before else 0
        reply = self._read_allocations(client, before, wait)
        self._list_index = max(reply.last_index, 1)
        self.complete_at = 0 if self._acls else time.monotonic()
        self._worked("allocations")
        least, rate = (
            (NAMING_PAUSE_SECONDS, NAMING_BYTES_PER_SECOND)
            if self.supplies_names
            else (COUNTING_PAUSE_SECONDS, COUNTING_BYTES_PER_SECOND)
        )
        pause = _jitter(min(max(least, reply.size / rate), MAX_LIST_PAUSE_SECONDS))
        if self._list_index == before:
            pause = max(pause, wait - (time.monotonic() - began))
        self._sleep(NAMING_PAUSE_SECONDS)
        self._check_namespaces(client)
        self._sleep(pause - NAMING_PAUSE_SECONDS)

    def _read_allocations(self, client: Client, index: int, wait: float) -> Reply[None]:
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
        listed = {allocation.spec.job.namespace for allocation in (self.allocations or {}).values()}
        unlisted = self.namespaces - listed if self.namespaces or listed else {"default"}
        now = time.monotonic()
        self._checked = {
            namespace: (at, allowed)
            for namespace, (at, allowed) in self._checked.items()
            if namespace in unlisted and now - at < NAMESPACE_CHECK_SECONDS
        }
        if self._acls and (namespace := min(unlisted - self._checked.keys(), default="")):
            try:
                require_read_job(client, namespace)
            except MissingCapability as error:
                self._checked[namespace] = now, False
                self._failed("namespaces", error)
            except UserError:
                self._checked[namespace] = now, True
            else:
                self._checked[namespace] = now, True
        if all(allowed for _, allowed in self._checked.values()):
            self._worked("namespaces")


def _jitter(seconds: float) -> float:
    return seconds * random.uniform(1, 1.5)
