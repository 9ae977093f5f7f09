"""Books the calls to another host's Consul that were over before the packet programs came."""

import time

from allocscope.attribution.ledger import Account
from allocscope.attribution.registry import Registry
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import consul as layouts
from allocscope.kernel.layouts.consul import Unread
from allocscope.model import metrics
from allocscope.signals.consul_routes import METHODS, ROUTES
from allocscope.signals.consul_watch import REMOTE_IDLE_NANOSECONDS, ConsulWatch

_METHOD, _ROUTE, _CODE = METHODS[0], ROUTES[0], "unknown"
# What the caller and the server each send in a TLS handshake, at the least.
_HANDSHAKE_SENT, _HANDSHAKE_RECEIVED = 2, 1


class UnreadCalls:
    """They wait in the kernel's table until a later call shows whether their server is Consul."""

    def __init__(self, probe: BpfObject, watch: ConsulWatch, registry: Registry) -> None:
        self._table = probe.map("unread")
        self._ask_idle_sockets = probe.iterator("note_idle_callers")
        self._watch, self._registry, self._ledger = watch, registry, registry.ledger
        self._asked_for: set[bytes] = set()
        # The owner ids whose calls still wait.
        self.callers: set[int] = set()

    def read(self) -> None:
        remote = {key: each for key, each in self._watch.destinations.items() if not each.is_local}
        watched = {key for key, each in remote.items() if each.is_api and self._watch.is_at_root}
        if watched - self._asked_for:
            self._ask_idle_sockets()
        self._asked_for = watched
        rows = list(self._table.items(layouts.UNREAD)) if remote or self.callers else []
        self.callers = set()
        for key, members in rows:
            calls = Unread(*members)
            server = remote.get(calls.server)
            if server and (server.is_api or server.strange_requests < layouts.MAX_STRANGE_REQUESTS):
                if server.is_api and (account := self._registry.resolve(calls.caller).account):
                    self._book(calls, account, is_tls=server.is_tls)
                elif time.monotonic_ns() - calls.opened_at > REMOTE_IDLE_NANOSECONDS:
                    self._ledger.drop("consul_packets")
                else:
                    self.callers.add(calls.caller)
                    continue
            self._table.delete(key)

    def _book(self, calls: Unread, account: Account, *, is_tls: bool) -> None:
        """Each exchange takes at least one segment each way, and hardly ever more than one both ways."""
        sent, received = calls.segments_sent, calls.segments_received
        amounts = {
            (metrics.CONSUL_CONNECTIONS_OPENED, ()): calls.owes_opening,
            (metrics.CONSUL_REQUEST_BYTES, (_ROUTE,)): calls.bytes_sent,
            (metrics.CONSUL_RESPONSE_BYTES, (_ROUTE,)): calls.bytes_received,
        }
        if is_tls:
            exchanges = min(sent - _HANDSHAKE_SENT, received - _HANDSHAKE_RECEIVED)
            amounts[metrics.CONSUL_TLS_EXCHANGES, ()] = max(0, exchanges)
        else:
            requests = max(1, min(sent, received))
            amounts[metrics.CONSUL_REQUESTS, (_METHOD, _ROUTE, _CODE)] = requests
            if requests > 1 and sent != received:
                self._ledger.drop("consul_packets")
        for (metric, labels), amount in amounts.items():
            if amount:
                self._ledger.cell(account, metric, *labels).add(int(amount))
