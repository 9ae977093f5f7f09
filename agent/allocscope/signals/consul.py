"""Requests, bytes, connections and latency to Consul, and the sockets that it holds."""

import re
from collections.abc import Collection, Mapping

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Fanout, Sink
from allocscope.kernel import host
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import U32, c_string
from allocscope.kernel.layouts import consul as layouts
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.nomad.consul_checks import registered_checks
from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.processes import ProcFs
from allocscope.signals.consul_grammar import METHOD_SHIFT, ROUTE_MASK, build_grammar
from allocscope.signals.consul_routes import METHODS, ROUTES
from allocscope.signals.consul_sockets import ConsulSockets
from allocscope.signals.consul_unread import UnreadCalls
from allocscope.signals.consul_watch import ConsulWatch
from allocscope.signals.counts import CountingProbe
from allocscope.signals.registrations import Registrations
from allocscope.signals.signal import Context

# A row's detail and columns, as bpf/exchange.h and bpf/connection.h pack them.
_CODE_SHIFT = 12
_BUCKET_SHIFT = 24
_UNTIMED = 0xF
_ANSWERED = 1 << 28
_NO_ROUTE = 1 << 29
_REQUESTS, _NANOSECONDS, _RESPONSE_BYTES = range(3)
_REQUEST_BYTES, _CONNECTIONS_OPENED = range(2)
_WITHOUT_ROUTE = (metrics.CONSUL_TLS_EXCHANGES, metrics.CONSUL_REFUSED)


def _served(alloc_id: str) -> Owner:
    return Owner("agent", alloc_id if re.fullmatch(ALLOC_ID, alloc_id) else "")


class Consul(CountingProbe):
    name = "consul"
    hook = "cgroup_skb"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.watch = ConsulWatch(self.probe, self._root, self.ledger, self.settings.consul_ports)
        self._sockets = ConsulSockets(self.probe.map("connections"), self.watch, self.registry)
        self._registrations = Registrations(self.ledger, ProcFs())
        self._unread = UnreadCalls(self.probe, self.watch, self.registry)
        self.news_fd = self.probe.map("news").fd

    def configure(self, probe: BpfObject) -> None:
        host.require_capabilities("CAP_NET_ADMIN")
        self._root = host.cgroup2_root()
        given = bool(self.settings.consul_ports)
        probe.set_constants("settings", layouts.SETTINGS.pack(*metrics.DURATION_BOUNDS, given))
        probe.set_constants("grammar", build_grammar())

    def start(self) -> None:
        self.owners.interned.append(
            ("agent", self.probe.map("served_allocs"), lambda key: _served(c_string(key)))
        )
        self._adopt_checks()
        self.watch.start()

    def tick(self) -> None:
        self.watch.keep_up()
        self._registrations.look(self.watch.consul_pids)

    def close(self) -> None:
        self.watch.close()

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
        if detail & _NO_ROUTE:
            return cell(account, _WITHOUT_ROUTE[column])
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
        self.watch.keep_up()
        self._sockets.read()
        self._unread.read()
        super().read()
        self._registrations.look(self.watch.consul_pids)

    def unmeasured(self) -> Mapping[Metric, str]:
        if self.watch.is_blind:
            ours = (metric for metric in metrics.TABLE if metric.probe == self.name)
            return dict.fromkeys(ours, "Consul has no HTTP port, and calls over a unix socket are not seen")
        return {**self._sockets.unmeasured(), **self._registrations.unmeasured()}

    def ids_in_use(self) -> Collection[int]:
        """Sockets outlive processes, and a check's next update may be minutes away."""
        identities = self.registry.identities
        running = {
            owner.alloc_id
            for identity in identities.values()
            if (owner := identity.owner) and owner.task and owner.role != "agent"
        }
        served = [
            owner_id
            for owner_id, identity in identities.items()
            if (owner := identity.owner)
            and owner.role == "agent"
            and owner.alloc_id in running
            and not owner.task
        ]
        return [*self._sockets.callers, *self._unread.callers, *served]

    def forget(self, owner_ids: Collection[int]) -> None:
        super().forget(owner_ids)
        checks = self.probe.map("checks")
        for key, (owner_id,) in checks.items(U32):
            if owner_id in owner_ids:
                checks.delete(key)
