"""Listings of /proc, and opens of other processes' entries."""

from collections.abc import Mapping

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.model.metrics import PROC_NAMESPACE_SCANS, PROC_OPENS, PROC_SCANS, Metric
from allocscope.signals import procscan_events
from allocscope.signals.counts import CountingProbe

_COLUMNS = (PROC_SCANS, PROC_NAMESPACE_SCANS, PROC_OPENS)


class ProcScan(CountingProbe):
    name = "procscan"
    _events: procscan_events.ScanEvents | None = None

    def configure(self, probe: BpfObject) -> None:
        for program in ("every_exit",) if self.loader.hook == "events" else procscan_events.PROGRAMS:
            probe.skip(program)

    def start(self) -> None:
        if self.loader.hook == "events":
            self._events = procscan_events.ScanEvents(self.probe)
            self.tick()
            self._events.follow_changes()

    def tick(self) -> None:
        if self._events:
            reason = self._events.review()
            self.fall_back(reason, "tracepoint" if reason else "events")

    def unmeasured(self) -> Mapping[Metric, str]:
        if self.loader.hook == "tracepoint" or {"open_of_entry", "open_in_net"} <= self.probe.programs.keys():
            return {}
        return {PROC_OPENS: "on this kernel it takes a hook on every open; --hooks=tracepoint adds one"}

    def route(self, account: Account, detail: int, column: int) -> Sink:
        return self.ledger.cell(account, _COLUMNS[column])

    def close(self) -> None:
        if self._events:
            self._events.close()
