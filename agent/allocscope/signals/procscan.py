"""Listings of /proc, and opens of other processes' entries."""

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Sink
from allocscope.model.metrics import PROC_OPENS, PROC_SCANS
from allocscope.signals.counts import CountingProbe


class ProcScan(CountingProbe):
    name = "procscan"

    def route(self, account: Account, detail: int, column: int) -> Sink:
        return self.ledger.cell(account, (PROC_SCANS, PROC_OPENS)[column])
