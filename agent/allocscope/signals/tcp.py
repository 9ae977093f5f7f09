"""TCP payload by owner, and who calls the Nomad agent's API."""

import os
from collections.abc import Collection

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Fanout, Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts.tcp import SETTINGS
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.signals.counts import CountingProbe
from allocscope.signals.signal import Context

_ADOPTION_RUNS = 3
_OWN_COLUMNS = (metrics.TCP_SENT, metrics.TCP_RECEIVED)
_API_COLUMNS = (metrics.API_REQUEST_BYTES, metrics.API_RESPONSE_BYTES, metrics.API_CONNECTIONS_OPENED)


class Tcp(CountingProbe):
    """A row's detail is 0 for an owner's own sockets, and else the port on which it called the agent."""

    name = "tcp"
    hook = "iterator"

    def __init__(self, context: Context) -> None:
        self._remote = context.registry.mint("host")
        context.registry.name(self._remote, Owner("host", process="remote"))
        self._nomad_ports: set[int] = set()
        super().__init__(context)

    def configure(self, probe: BpfObject) -> None:
        probe.set_constants("settings", SETTINGS.pack(self._remote))

    def start(self) -> None:
        self.probe.attach("watch_states")
        adopt = self.probe.iterator("adopt_sockets")
        for _ in range(_ADOPTION_RUNS):
            adopt()
        self._charge_open_sockets = self.probe.iterator("charge_open_sockets", only_thread=os.getpid())

    def read(self) -> None:
        # The kernel takes any `<program> agent` for Nomad, Consul included.
        ports = self.probe.map("agent_ports")
        for port, (listener,) in ports.items(U32):
            owner = self.registry.owner(listener)
            if owner and owner.role == "agent":
                self._nomad_ports.add(U32.unpack(port)[0])
            elif owner:
                ports.delete(port)
        self._charge_open_sockets()
        super().read()

    def route(self, account: Account, detail: int, column: int) -> Sink:
        if not detail:
            return self.ledger.cell(account, _OWN_COLUMNS[column])
        if detail in self._nomad_ports:
            return self.ledger.cell(account, _API_COLUMNS[column], str(detail))
        return Fanout()

    def ids_in_use(self) -> Collection[int]:
        return (self._remote,)
