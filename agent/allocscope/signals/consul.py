"""Requests, bytes, connections and latency to Consul, and the sockets that it holds."""

import os
import re
import struct
from collections import Counter
from collections.abc import Collection, Mapping

from allocscope.attribution.ledger import Account
from allocscope.attribution.levels import Levels
from allocscope.attribution.rows import Fanout, Sink
from allocscope.kernel import host
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts import consul as layouts
from allocscope.kernel.layouts.consul import Standing
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Owner
from allocscope.nomad.consul_checks import registered_checks
from allocscope.nomad.consul_config import connection_limit
from allocscope.nomad.paths import ALLOC_ID
from allocscope.nomad.processes import ProcFs
from allocscope.signals.consul_grammar import METHOD_SHIFT, ROUTE_MASK, build_grammar
from allocscope.signals.consul_routes import METHODS, ROUTES
from allocscope.signals.consul_watch import ConsulWatch
from allocscope.signals.counts import CountingProbe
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

_STANDINGS = struct.Struct(f"{layouts.STANDING.size}s{layouts.CONNECTION.size - layouts.STANDING.size}x")
# The labels of a held socket.
_HELD = [(state, source) for state in ("open", "abandoned") for source in ("other", "busiest")]
_BUSIEST_ADDRESSES = 5
_CONFIGURATION_SECONDS = 60


def _served(alloc_id: str) -> Owner:
    return Owner("agent", alloc_id if re.fullmatch(ALLOC_ID, alloc_id) else "")


class Consul(CountingProbe):
    name = "consul"
    hook = "cgroup_skb"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._established = Levels(self.ledger, [metrics.CONSUL_CONNECTIONS])
        self._held = {labels: Levels(self.ledger, [metrics.CONSUL_HELD], *labels) for labels in _HELD}
        self._callers: set[int] = set()
        self._limit: int | None = None
        self._limit_due = 0.0
        self.watch = ConsulWatch(
            self.probe, self._root, self.ledger, self.settings.consul_ports, self._meet_consul
        )
        self.news_fd = self.probe.map("news").fd

    def configure(self, probe: BpfObject) -> None:
        host.require_capabilities("CAP_NET_ADMIN")
        self._root = host.cgroup2_root()
        network = os.stat("/proc/self/ns/net").st_ino
        given = bool(self.settings.consul_ports)
        probe.set_constants("settings", layouts.SETTINGS.pack(*metrics.DURATION_BOUNDS, given, network))
        probe.set_constants("grammar", build_grammar())

    def start(self) -> None:
        self.owners.interned["agent"] = (self.probe.map("served_allocs"), _served)
        self.watch.start()

    def tick(self) -> None:
        self.watch.keep_up()

    def close(self) -> None:
        self.watch.close()

    def _meet_consul(self, pid: int) -> None:
        """A check that was registered before allocscope started is never registered again."""
        self._limit_due = 0
        checks, served = self.probe.map("checks"), {}
        for check, alloc_id in registered_checks(ProcFs(), pid):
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
        packed = Counter(_STANDINGS.iter_unpack(self.probe.map("connections").dump()[1]))
        standings = {Standing(*layouts.STANDING.unpack(each)): count for (each,), count in packed.items()}
        self._callers = {each.caller for each in standings}
        self.watch.in_use = {each.server for each in standings if each.stage == layouts.OPEN}
        self.watch.review()
        # An idle connection does not learn that another has shown its server to be Consul.
        proven = {key for key, each in self.watch.listeners.items() if each.is_api}
        proven |= {key for key, each in self.watch.destinations.items() if each.is_api and not each.is_local}
        self._count_sockets(
            {
                each: count
                for each, count in standings.items()
                if each.stage != layouts.IGNORED and (each.is_api or each.server in proven)
            }
        )
        self._read_limit()
        super().read()

    def _count_sockets(self, standings: Mapping[Standing, int]) -> None:
        sources: Counter[bytes] = Counter()
        for each, count in standings.items():
            if each.at_consul and not each.at_relay:
                sources[each.source] += count
        busiest = sources.most_common(_BUSIEST_ADDRESSES)
        self.ledger.replace(
            metrics.CONSUL_ADDRESS_CONNECTIONS,
            {(layouts.address_text(source),): count for source, count in busiest},
        )
        established: Counter[int] = Counter()
        held: dict[tuple[str, str], Counter[int]] = {labels: Counter() for labels in _HELD}
        for each, count in standings.items():
            if each.caller and each.stage == layouts.OPEN:
                established[each.caller] += count
            if each.caller and each.at_consul:
                state = "open" if each.stage == layouts.OPEN else "abandoned"
                # All that a relay passes on come from one address.
                source = "busiest" if each.at_relay or each.source == busiest[0][0] else "other"
                held[state, source][each.caller] += count
        resolve = self.registry.resolve
        for levels, counts in (self._established, established), *((self._held[at], held[at]) for at in _HELD):
            levels.replace((caller, resolve(caller).account, (count,)) for caller, count in counts.items())

    def _read_limit(self) -> None:
        pids, now = self.watch.consul_pids, self.ledger.clock()
        if not pids or now >= self._limit_due:
            limits = {connection_limit(ProcFs(), pid) for pid in pids}
            self._limit = limits.pop() if len(limits) == 1 else None
            self._limit_due = now + _CONFIGURATION_SECONDS
        self.ledger.replace(metrics.CONSUL_CONNECTION_LIMIT, {} if self._limit is None else {(): self._limit})

    def unmeasured(self) -> Mapping[Metric, str]:
        if self.watch.sees_remote_consul and not self.watch.sees_consuls_side:
            unseen = (
                metrics.CONSUL_HELD,
                metrics.CONSUL_ADDRESS_CONNECTIONS,
                metrics.CONSUL_CONNECTION_LIMIT,
            )
            return dict.fromkeys(unseen, "only the callers' side of Consul's connections is seen here")
        if self.watch.consul_pids and self._limit is None:
            return {
                metrics.CONSUL_CONNECTION_LIMIT: "Consul's configuration cannot be read, or there are several"
            }
        return {}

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
        return [*self._callers, *served]

    def forget(self, owner_ids: Collection[int]) -> None:
        super().forget(owner_ids)
        checks = self.probe.map("checks")
        for key, (owner_id,) in checks.items(U32):
            if owner_id in owner_ids:
                checks.delete(key)
