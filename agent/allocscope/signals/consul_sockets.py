"""The connections to Consul that are open now, and how near they come to its cap for one address."""

from collections import Counter
from collections.abc import Mapping

from allocscope.attribution.levels import Levels
from allocscope.attribution.registry import Registry
from allocscope.kernel.bpf import Map
from allocscope.kernel.layouts import consul as layouts
from allocscope.kernel.layouts.consul import Standing
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.nomad.consul_config import connection_limit
from allocscope.nomad.processes import ProcFs
from allocscope.signals.consul_watch import ConsulWatch

# The labels of a held socket.
_HELD = [(state, source) for state in ("open", "abandoned") for source in ("other", "busiest")]
_CONSULS_SIDE = (metrics.CONSUL_HELD, metrics.CONSUL_ADDRESS_CONNECTIONS, metrics.CONSUL_CONNECTION_LIMIT)
_BUSIEST_ADDRESSES = 5
_CONFIGURATION_SECONDS = 60


class ConsulSockets:
    """Each Consul has a cap of its own. Of several, the one with the busiest address is reported."""

    def __init__(self, table: Map, watch: ConsulWatch, registry: Registry) -> None:
        self._table = table
        self._watch = watch
        self._ledger = registry.ledger
        self._resolve = registry.resolve
        self._established = Levels(registry.ledger, [metrics.CONSUL_CONNECTIONS])
        self._held = {labels: Levels(registry.ledger, [metrics.CONSUL_HELD], *labels) for labels in _HELD}
        # The owner ids that have a socket.
        self.callers: set[int] = set()
        self._consul_pid = 0
        self._limit: int | None = None
        self._limit_due = 0.0

    def read(self) -> None:
        standings = self._standings()
        sources: Counter[tuple[int, bytes]] = Counter()
        for each, count in standings.items():
            if each.at_consul and not each.at_relay:
                sources[self._source(each)] += count
        busiest = max(sources, key=sources.__getitem__, default=(0, b""))
        addresses = [(address, count) for (pid, address), count in sources.most_common() if pid == busiest[0]]
        self._ledger.replace(
            metrics.CONSUL_ADDRESS_CONNECTIONS,
            {(layouts.address_text(address),): count for address, count in addresses[:_BUSIEST_ADDRESSES]},
        )
        self._read_limit(busiest[0] or min(self._watch.consul_pids, default=0))

        counts: dict[Levels, Counter[int]] = {
            each: Counter() for each in (self._established, *self._held.values())
        }
        for each, count in standings.items():
            if each.caller and each.stage == layouts.OPEN:
                counts[self._established][each.caller] += count
            if each.caller and each.at_consul:
                state = "open" if each.stage == layouts.OPEN else "abandoned"
                # All that a relay passes on come from one address.
                source = "busiest" if each.at_relay or self._source(each) == busiest else "other"
                counts[self._held[state, source]][each.caller] += count
        for levels, callers in counts.items():
            levels.replace((each, self._resolve(each).account, (count,)) for each, count in callers.items())

    def unmeasured(self) -> Mapping[Metric, str]:
        if self._watch.sees_remote_consul and not self._watch.sees_consuls_side:
            return dict.fromkeys(_CONSULS_SIDE, "only the callers' side of Consul's connections is seen here")
        if self._consul_pid and self._limit is None:
            return {metrics.CONSUL_CONNECTION_LIMIT: "Consul's configuration cannot be read"}
        return {}

    def _standings(self) -> dict[Standing, int]:
        """How many of the sockets that count are in each standing."""
        watch, standings = self._watch, layouts.count_standings(self._table.dump()[1])
        self.callers = {each.caller for each in standings}
        watch.in_use = {each.server for each in standings if each.stage == layouts.OPEN}
        watch.review()
        # An idle connection does not learn that another has shown its server to be Consul.
        proven = {key for key, each in watch.listeners.items() if each.is_api}
        proven |= {key for key, each in watch.destinations.items() if each.is_api and not each.is_local}
        return {
            each: count
            for each, count in standings.items()
            if each.stage != layouts.IGNORED and (each.is_api or each.server in proven)
        }

    def _source(self, standing: Standing) -> tuple[int, bytes]:
        """The PID of the Consul that holds a socket, or 0 while it stops, and the address that it sees."""
        listener = self._watch.listeners.get(standing.server)
        return listener.pid if listener else 0, standing.source

    def _read_limit(self, consul_pid: int) -> None:
        now = self._ledger.clock()
        if consul_pid != self._consul_pid or now >= self._limit_due:
            self._consul_pid, self._limit_due = consul_pid, now + _CONFIGURATION_SECONDS
            self._limit = connection_limit(ProcFs(), consul_pid) if consul_pid else None
        self._ledger.replace(
            metrics.CONSUL_CONNECTION_LIMIT, {} if self._limit is None else {(): self._limit}
        )
