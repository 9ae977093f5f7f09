"""CPU, run-queue wait, disk bytes, major faults and OOM kills."""

import mmap
import os
import time

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Fanout, Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts.usage import SETTINGS
from allocscope.kernel.small_files import read_small_file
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
# A walk in one call may keep its core from other work, for about 10 ms with this many.
_MOST_THREADS_AT_ONCE = 16_000


class Usage(CountingProbe):
    """Its walk over all threads also counts the live processes, for signals/census.py."""

    name = "usage"
    hook = "iterator"

    def configure(self, probe: BpfObject) -> None:
        probe.set_constants("settings", SETTINGS.pack(time.monotonic_ns(), mmap.PAGESIZE))

    def start(self) -> None:
        self.probe.attach("charge_at_exit", "charge_at_free")
        self._log_pipes = LogPipes(self.registry)
        self._walk_by_steps = self.probe.iterator("take_census")
        self._walk_at_once = self.probe.iterator("take_census_at_once", only_thread=os.getpid())
        self.list_address_spaces = self.probe.iterator("list_address_spaces")

    def walk(self) -> None:
        threads = int(read_small_file("/proc/loadavg").split()[3].partition(b"/")[2])
        at_once = threads <= _MOST_THREADS_AT_ONCE and not self._log_pipes.full and self._walk_at_once()
        self._log_pipes.note(at_once[1:] if at_once else self._walk_by_steps())

    def route(self, account: Account, detail: int, column: int) -> Sink:
        # Its series have no role, so those of a pause container would pass for a task's.
        if _COLUMNS[column] is metrics.TASK_EXEC_CPU_SECONDS and account.owner.role != "task":
            return Fanout()
        return self.ledger.cell(account, _COLUMNS[column])
