"""What the kernel probes have in common: a table of sums (bpf/counts.h) that feeds the ledger."""

import struct
from collections.abc import Collection
from typing import ClassVar

from allocscope.attribution.ledger import Account
from allocscope.attribution.registry import Registry
from allocscope.attribution.rows import Rows, Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.loader import Loader
from allocscope.model.metrics import DURATION_BOUNDS
from allocscope.settings import Settings
from allocscope.signals.owners import Owners

PACKED_BOUNDS = struct.pack(f"{len(DURATION_BOUNDS)}Q", *DURATION_BOUNDS)
_KEY = struct.Struct("Q")


class CountingProbe:
    name: ClassVar[str]
    # Set by a probe that hooks no system call.
    hook = ""

    def __init__(self, loader: Loader, registry: Registry, owners: Owners, settings: Settings) -> None:
        self.registry = registry
        self.ledger = registry.ledger
        self.owners = owners
        self.settings = settings
        self._loader = loader
        self.probe = loader.load(self.name, self.configure, hook_now=False)
        self.hook = self.hook or loader.hooks[self.name]
        self._table, self._spill = self.probe.map("rows"), self.probe.map("spill")
        self._row = struct.Struct(f"{self._table.value_size // 8}Q")
        self._rows = Rows(registry, self.route)

    def attach(self) -> None:
        """Counting begins here, so every process must have its owner by now."""
        try:
            self._loader.hook_calls(self.probe)
            self.start()
        except BaseException:
            self._loader.unload(self.probe)
            raise

    def configure(self, probe: BpfObject) -> None:
        """Called before the load."""

    def start(self) -> None:
        """Attach the programs that are not system-call handlers."""

    def route(self, account: Account, detail: int, column: int) -> Sink:
        raise NotImplementedError

    def read(self) -> None:
        for table in (self._table, self._spill):
            keys, values = table.dump()
            self._rows.update(zip(memoryview(keys).cast("Q"), self._row.iter_unpack(values), strict=True))

    def ids_in_use(self) -> Collection[int]:
        """Ids that may count again although no process has them."""
        return ()

    def forget(self, owner_ids: Collection[int]) -> None:
        for key in self._rows.forget(owner_ids):
            self._table.delete(_KEY.pack(key))
            self._spill.delete(_KEY.pack(key))
