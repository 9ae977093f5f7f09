"""Tells the kernel whose each container is, for the commands that are later run in it."""

from functools import partial

from allocscope.attribution.ids import HOST
from allocscope.attribution.registry import Registry
from allocscope.kernel.bpf import Map
from allocscope.kernel.layouts import U32, U64

_MAX_FOREIGN = 1024


class Containers:
    def __init__(self, table: Map, registry: Registry) -> None:
        self._table = table
        self._registry = registry
        self._foreign: dict[bytes, None] = {}

    def note(self, cgroup_key: int, owner_id: int) -> None:
        key = U64.pack(cgroup_key)
        if not self._table.put(key, U32.pack(owner_id)):
            return
        if owner_id != HOST:
            self._foreign.pop(key, None)
            self._registry.expect(owner_id).release = partial(self._table.delete, key)
            return
        self._foreign[key] = None
        if len(self._foreign) > _MAX_FOREIGN:
            oldest = next(iter(self._foreign))
            del self._foreign[oldest]
            self._table.delete(oldest)
