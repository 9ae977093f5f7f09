"""CPU, run-queue wait, disk bytes, major faults and OOM kills."""

import mmap
import time

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Fanout, Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts.usage import SETTINGS
from allocscope.model import metrics
from allocscope.signals.counts import CountingProbe
from allocscope.signals.log_pipes import LogPipes

_COLUMNS = (
    metrics.CPU_SECONDS,
    metrics.CPU_WAIT_SECONDS,
    metrics.DISK_READ,
    metrics.DISK_WRITTEN,
    metrics.OOM_KILLS,
    metrics.MAJOR_FAULTS,
    metrics.TASK_EXEC_CPU_SECONDS,
)


class Usage(CountingProbe):
    """Its walk over all threads also counts the live processes, for signals/census.py."""

    name = "usage"
    hook = "iterator"

    def configure(self, probe: BpfObject) -> None:
        probe.set_constants("settings", SETTINGS.pack(time.monotonic_ns(), mmap.PAGESIZE))

    def start(self) -> None:
        self.probe.attach("charge_at_exit", "charge_at_free")
        take_census, log_pipes = self.probe.iterator("take_census"), LogPipes(self.registry)
        self.walk = lambda: log_pipes.note(take_census())
        self.list_address_spaces = self.probe.iterator("list_address_spaces")

    def route(self, account: Account, detail: int, column: int) -> Sink:
        # Its series have no role, so those of a pause container would pass for a task's.
        if _COLUMNS[column] is metrics.TASK_EXEC_CPU_SECONDS and account.owner.role != "task":
            return Fanout()
        return self.ledger.cell(account, _COLUMNS[column])
