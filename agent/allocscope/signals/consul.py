"""Requests, bytes, connections and latency to Consul."""

import re
import socket
from collections import Counter
from collections.abc import Collection

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Fanout, Rows, Sink
from allocscope.kernel import host
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts.consul import OPEN_SOCKET, SETTINGS
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.nomad.consul_checks import registered_checks
from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.processes import ProcFs
from allocscope.settings import MAX_CONSUL_PORTS
from allocscope.signals.consul_grammar import METHOD_SHIFT, ROUTE_MASK, build_grammar
from allocscope.signals.consul_routes import METHODS, ROUTES
from allocscope.signals.counts import CountingProbe

# A row's detail and columns, as bpf/consul.bpf.c packs them.
_CODE_SHIFT = 12
_BUCKET_SHIFT = 24
_UNTIMED = 0xF
_ANSWERED = 1 << 28
_REQUESTS, _NANOSECONDS, _RESPONSE_BYTES = range(3)
_REQUEST_BYTES, _CONNECTIONS_OPENED = range(2)


def _served(alloc_id: str) -> Owner:
    return Owner("agent", alloc_id if re.fullmatch(ALLOC_ID, alloc_id) else "")


class Consul(CountingProbe):
    name = "consul"
    hook = "cgroup_skb"

    def configure(self, probe: BpfObject) -> None:
        host.require_capabilities("CAP_NET_ADMIN")
        ports = [*map(socket.htons, self.settings.consul_ports), *[0] * MAX_CONSUL_PORTS][:MAX_CONSUL_PORTS]
        probe.set_constants("settings", SETTINGS.pack(*metrics.DURATION_BOUNDS, *ports))
        probe.set_constants("grammar", build_grammar())

    def start(self) -> None:
        root = host.cgroup2_root()
        self.owners.interned["agent"] = (self.probe.map("served_allocs"), _served)
        self._adopt_checks()
        # In this order no connection gets its storage before its packets are seen.
        self.probe.attach_to_cgroup("watch_responses", root)
        self.probe.attach_to_cgroup("watch_requests", root)
        self.probe.attach("watch_sockets")
        self.probe.iterator("adopt_sockets")()
        self._sockets: Counter[tuple[int, ...]] = Counter()
        self._connections = Rows(
            self.registry,
            lambda account, *_: self.ledger.cell(account, metrics.CONSUL_CONNECTIONS),
            gauge=True,
        )

    def _adopt_checks(self) -> None:
        """A check that was registered before allocscope started is never registered again."""
        checks, served = self.probe.map("checks"), {}
        for identity in list(self.registry.identities.values()):
            if identity.owner == Owner("consul"):
                for check, alloc_id in registered_checks(ProcFs(), identity.pid):
                    if alloc_id not in served:
                        served[alloc_id] = self.registry.mint("agent")
                        self.registry.name(served[alloc_id], _served(alloc_id))
                    if not checks.put(check.encode(), U32.pack(served[alloc_id])):
                        self.ledger.drop("services")

    def route(self, account: Account, detail: int, column: int) -> Sink:
        cell, route = self.ledger.cell, ROUTES[detail & ROUTE_MASK]
        if column == _RESPONSE_BYTES:
            return cell(account, metrics.CONSUL_RESPONSE_BYTES, route)
        if not detail & _ANSWERED:
            if column == _REQUEST_BYTES:
                return cell(account, metrics.CONSUL_REQUEST_BYTES, route)
            return cell(account, metrics.CONSUL_CONNECTIONS_OPENED)
        if column == _NANOSECONDS:
            return self.ledger.histogram(metrics.CONSUL_DURATION, account.owner.role, route).sum
        code, bucket = detail >> _CODE_SHIFT & 0xFFF, detail >> _BUCKET_SHIFT & 0xF
        method = METHODS[detail >> METHOD_SHIFT & 0xF]
        requests = cell(account, metrics.CONSUL_REQUESTS, method, route, f"{code:x}" if code else "none")
        if bucket == _UNTIMED:
            return requests
        histogram = self.ledger.histogram(metrics.CONSUL_DURATION, account.owner.role, route)
        return Fanout(requests, histogram.buckets[bucket])

    def read(self) -> None:
        self._sockets = Counter(
            OPEN_SOCKET.rows(self.probe.map("sockets").dump()[1], "caller", "established")
        )
        established = {caller: (count,) for (caller, is_up), count in self._sockets.items() if is_up}
        self._connections.update(established.items())
        self._connections.keep_only(established)
        super().read()

    def ids_in_use(self) -> Collection[int]:
        """Sockets outlive processes, and a check's next update may be minutes away."""
        identities = self.registry.identities
        running = {
            owner.alloc_id for identity in identities.values() if (owner := identity.owner) and owner.task
        }
        served = [
            owner_id
            for owner_id, identity in identities.items()
            if identity.owner and identity.owner.role == "agent" and identity.owner.alloc_id in running
        ]
        return [caller for caller, _ in self._sockets] + served

    def forget(self, owner_ids: Collection[int]) -> None:
        super().forget(owner_ids)
        checks = self.probe.map("checks")
        for key, (owner_id,) in checks.items(U32):
            if owner_id in owner_ids:
                checks.delete(key)
