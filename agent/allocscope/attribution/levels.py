"""Several gauges of each owner, set together, spending time only on the owners whose values changed."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from operator import ne

from msgspec import Struct

from allocscope.attribution.ledger import Account, Cell, Ledger
from allocscope.model.metrics import Metric

# One value for each metric. None is not served.
Values = tuple[int | None, ...]


class _Row(Struct, gc=False):
    account: Account
    values: Values
    cells: list[Cell | None]


class Levels:
    """Rows with the same account add up. A series is served for as long as one row has a value for it."""

    def __init__(self, ledger: Ledger, metrics: Sequence[Metric], *labels: str) -> None:
        self._ledger = ledger
        self._metrics = metrics
        self._labels = labels
        self._rows: dict[Hashable, _Row] = ledger.new_table()

    def replace(self, readings: Iterable[tuple[Hashable, Account | None, Values]]) -> None:
        """The rows that are left out, or that have no account, are removed."""
        rows, present = self._rows, set()
        for key, account, values in readings:
            if account:
                present.add(key)
                row = rows.get(key)
                if row is None or row.values != values or row.account is not account:
                    self.set(key, account, values)
        for key in rows.keys() - present:
            self.remove(key)

    def set(self, key: Hashable, account: Account, values: Values) -> None:
        row = self._rows.get(key)
        if row is None or row.account is not account:
            self.remove(key)
            row = self._rows[key] = _Row(account, (None,) * len(values), [None] * len(values))
            account.holders += 1
        self._move(row, values)

    def remove(self, key: Hashable) -> None:
        if row := self._rows.pop(key, None):
            self._move(row, (None,) * len(row.values))
            row.account.holders -= 1

    def _move(self, row: _Row, values: Values) -> None:
        for column in compress(range(len(values)), map(ne, row.values, values)):
            before, value = row.values[column], values[column]
            cell = row.cells[column] or self._ledger.hold(row.account, self._metrics[column], *self._labels)
            cell.add((value or 0) - (before or 0))
            row.cells[column] = None if value is None else cell
            if value is None:
                self._ledger.release(row.account, cell)
        row.values = values
