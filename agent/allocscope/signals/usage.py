"""CPU, run-queue wait, disk bytes and OOM kills."""

import time

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts.usage import SETTINGS
from allocscope.model.metrics import CPU_SECONDS, CPU_WAIT_SECONDS, DISK_READ, DISK_WRITTEN, OOM_KILLS
from allocscope.signals.counts import CountingProbe

_COLUMNS = (CPU_SECONDS, CPU_WAIT_SECONDS, DISK_READ, DISK_WRITTEN, OOM_KILLS)


class Usage(CountingProbe):
    """Its walk over all threads takes the census too."""

    name = "usage"
    hook = "iterator"

    def configure(self, probe: BpfObject) -> None:
        probe.set_constants("settings", SETTINGS.pack(time.monotonic_ns()))

    def start(self) -> None:
        self.probe.attach("charge_at_exit", "charge_at_free")
        self.walk = self.probe.iterator("take_census")

    def route(self, account: Account, detail: int, column: int) -> Sink:
        return self.ledger.cell(account, _COLUMNS[column])
