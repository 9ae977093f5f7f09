"""fsync and fdatasync by file, and the agent's writes and commits to state.db."""

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Fanout, Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts.fsync import DATABASE, SETTINGS
from allocscope.model import metrics
from allocscope.signals.counts import CountingProbe

# A row's detail, as bpf/fsync.bpf.c packs it.
_FILES = ("other", "state.db", "raft.db")
_FILE_MASK = 0b11
_SYNCED_BY_HOLDER = 1 << 2
_WRITES = 1 << 3
_BUCKET_SHIFT = 4

_WRITE_COLUMNS = (
    (metrics.STATEDB_COMMITS, "empty"),
    (metrics.STATEDB_COMMITS, "data"),
    (metrics.STATEDB_WRITTEN,),
)


class Fsync(CountingProbe):
    name = "fsync"

    def configure(self, probe: BpfObject) -> None:
        probe.set_constants("settings", SETTINGS.pack(*metrics.DURATION_BOUNDS))

    def start(self) -> None:
        self.probe.iterator("find_databases")()
        self._writes = [self.ledger.counter(*column) for column in _WRITE_COLUMNS]

    def route(self, account: Account, detail: int, column: int) -> Sink:
        # The kernel takes any `<program> agent` for Nomad, and Consul has a raft.db too.
        by_nomad = account.owner.role == "agent"
        if detail & _WRITES:
            return self._writes[column] if by_nomad else Fanout()
        file = _FILES[detail & _FILE_MASK] if by_nomad or not detail & _SYNCED_BY_HOLDER else "other"
        histogram = self.ledger.histogram(metrics.FSYNC_DURATION, file)
        if column == 0:
            calls = self.ledger.cell(account, metrics.FSYNCS, file)
            return Fanout(calls, histogram.buckets[detail >> _BUCKET_SHIFT])
        return Fanout(self.ledger.cell(account, metrics.FSYNC_SECONDS, file), histogram.sum)

    def read(self) -> None:
        super().read()
        databases = self.probe.map("databases")
        for key, (holder, *_) in databases.items(DATABASE):
            if (owner := self.registry.owner(holder)) and owner.role != "agent":
                databases.delete(key)
