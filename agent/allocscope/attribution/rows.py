"""Turns the running totals of a kernel table into ledger entries, spending time only on rows that changed."""

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import sub
from typing import Protocol

from msgspec import Struct

from allocscope.attribution.ledger import Account
from allocscope.attribution.registry import Identity, Registry

OWNER_MASK = 0xFFFFFFFF
DETAIL_SHIFT = 32


class Sink(Protocol):
    def add(self, amount: int) -> None: ...


class Fanout:
    """A column that feeds several series, or none."""

    __slots__ = ("sinks",)

    def __init__(self, *sinks: Sink) -> None:
        self.sinks = sinks

    def add(self, amount: int) -> None:
        for sink in self.sinks:
            sink.add(amount)


# Given an account, a row's detail and a column, makes the series that the column feeds.
Router = Callable[[Account, int, int], Sink]


class _Row(Struct, gc=False):
    identity: Identity
    seen: Sequence[int]
    account: Account | None = None
    sinks: list[Sink | None] = []


class Rows:
    """A key is an owner id with a detail above it."""

    def __init__(self, registry: Registry, route: Router) -> None:
        self._registry = registry
        self._route = route
        self._rows: dict[int, _Row] = registry.ledger.new_table()

    def update(self, readings: Iterable[tuple[int, Sequence[int]]]) -> None:
        rows, now = self._rows, self._registry.ledger.clock()
        for key, values in readings:
            row = rows.get(key)
            if row is None:
                row = rows[key] = _Row(self._registry.resolve(key & OWNER_MASK), (0,) * len(values))
            elif row.seen == values and row.account is row.identity.account:
                continue
            identity = row.identity
            identity.last_active = now
            account = row.account
            if account is None or account is not identity.account:
                account = self._bind(key, row)
                if account is None:
                    continue
            seen, sinks = row.seen, row.sinks
            for column, rise in enumerate(map(sub, values, seen)):
                if rise:
                    sink = sinks[column]
                    if sink is None:
                        sink = sinks[column] = self._route(account, key >> DETAIL_SHIFT, column)
                    sink.add(rise)
            row.seen = values

    def forget(self, owner_ids: Collection[int]) -> list[int]:
        """Returns the keys that were forgotten."""
        keys = [key for key in self._rows if key & OWNER_MASK in owner_ids]
        for key in keys:
            del self._rows[key]
        return keys

    def _bind(self, key: int, row: _Row) -> Account | None:
        """Point a row at its owner's account. What was counted before the name came is never moved."""
        row.account = self._registry.resolve(key & OWNER_MASK).account
        row.sinks = [None] * len(row.seen)
        return row.account
