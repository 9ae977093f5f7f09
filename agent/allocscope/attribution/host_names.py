"""The command names under which host processes are served, and the bound on their number."""

from collections.abc import Collection
from functools import partial

from allocscope.attribution.ledger import OWNER_LINGER_SECONDS
from allocscope.attribution.registry import Registry
from allocscope.kernel.bpf import Map
from allocscope.kernel.layouts import U32, c_string
from allocscope.model.owner import Owner

MAX_NAMES = 512
OTHER = Owner("host", process="other")


class HostNames:
    """`table` is where the kernel gives ids to names. A name keeps its place for as long as it has series."""

    def __init__(self, table: Map, registry: Registry) -> None:
        self._table = table
        self._registry = registry
        self._names: dict[int, str] = {}

    def name_new_ids(self) -> None:
        for key, (owner_id,) in self._table.items(U32):
            if not self._registry.owner(owner_id):
                self._name(key, owner_id)

    def owner(self, command: str) -> Owner:
        """For a process that the kernel took for something else."""
        size = self._table.key_size
        key = command.encode()[: size - 1].ljust(size, b"\0")
        if not self._table.get(key):
            self._table.put(key, U32.pack(self._registry.mint("host")))
        if not (value := self._table.get(key)):
            self._registry.ledger.drop("host_names")
            return OTHER
        [owner_id] = U32.unpack(value)
        self._registry.expect(owner_id).last_active = self._registry.ledger.clock()
        return self._registry.owner(owner_id) or self._name(key, owner_id)

    def forget(self, owner_ids: Collection[int]) -> None:
        for owner_id in owner_ids:
            self._names.pop(owner_id, None)

    def _name(self, key: bytes, owner_id: int) -> Owner:
        # The kernel's table makes room for a new name one sweep before the old one's series go.
        if len(self._names) >= MAX_NAMES:
            self._table.delete(key)
            self._registry.ledger.drop("host_names")
            self._registry.name(owner_id, OTHER)
            return OTHER
        owner = Owner("host", process=c_string(key))
        self._names[owner_id] = owner.process
        identity = self._registry.name(owner_id, owner)
        identity.release, identity.retirement = partial(self._table.delete, key), OWNER_LINGER_SECONDS
        return owner
