"""What the kernel probes have in common: a table of sums (bpf/counts.h) that feeds the ledger."""

from collections.abc import Collection

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Rows, Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import U64, integers, row_of_counts
from allocscope.signals.signal import Context, Signal


class CountingProbe(Signal):
    """Loads bpf/<name>.bpf.c."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.probe = self.loader.load(self.name, self.configure, hook_now=False)
        self.hook = self.hook or self.loader.hook
        self._table, self._spill = self.probe.map("rows"), self.probe.map("spill")
        self._row = row_of_counts(self._table.value_size)
        self._rows = Rows(self.registry, self.route)

    def attach(self) -> None:
        try:
            self.loader.hook_calls(self.probe)
            self.start()
        except BaseException:
            self.loader.unload(self.probe)
            raise

    def configure(self, probe: BpfObject) -> None:
        """Called before the load."""

    def start(self) -> None:
        """Attach the programs that are not system-call handlers."""

    def route(self, account: Account, detail: int, column: int) -> Sink:
        """The series that one column of an owner's row adds to."""
        raise NotImplementedError

    def read(self) -> None:
        has_spilled = self.probe.counter("lost_rows")
        for table in (self._table, self._spill) if has_spilled else (self._table,):
            keys, values = table.dump()
            self._rows.update(zip(integers(keys, U64), self._row.iter_unpack(values), strict=True))

    def forget(self, owner_ids: Collection[int]) -> None:
        for key in self._rows.forget(owner_ids):
            self._table.delete(U64.pack(key))
            self._spill.delete(U64.pack(key))
