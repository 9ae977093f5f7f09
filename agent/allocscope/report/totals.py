"""What the advice frees and adds: each task's part, and sums in cores, GiB and money."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from allocscope.report.model import Report, Row, Sheet, TaskAdvice
from allocscope.report.options import Prices
from allocscope.report.resources import CPU, MEMORY, RESOURCES, Resource


class Share(NamedTuple):
    """A task's part in what all of its group's allocations reserve, in MHz or MB."""

    reserved: float
    # Negative where it needs more, and None where there is no advice.
    freed: float | None


class Line(NamedTuple):
    """One task of the report."""

    sheet: Sheet
    row: Row
    task: TaskAdvice
    shares: dict[Resource, Share]

    def large(self, resource: Resource) -> Share:
        """In cores or GiB."""
        reserved, freed = self.shares[resource]
        unit = self.sheet.core_mhz if resource is CPU else 1024
        return Share(reserved / unit, None if freed is None else freed / unit)

    @property
    def weight(self) -> float:
        """For ranking. Machines come with about 4 GiB to a core."""
        return abs(self.large(CPU).freed or 0) + abs(self.large(MEMORY).freed or 0) / 4


class Amounts(NamedTuple):
    reserved: float
    # None if no task has advice.
    freed: float | None
    added: float | None


class Sum(NamedTuple):
    tasks: int
    changes: int
    cores: Amounts
    gib: Amounts
    # For a month. None without prices.
    money: Amounts | None

    @classmethod
    def of(cls, lines: list[Line], prices: Prices) -> "Sum":
        cores, gib = (_amounts([line.large(resource) for line in lines]) for resource in RESOURCES)
        priced = [
            (price, each) for price, each in zip(prices, (cores, gib), strict=True) if price is not None
        ]

        def worth(part: int) -> float | None:
            known = [price * amount for price, each in priced if (amount := each[part]) is not None]
            return sum(known) if known else None

        money = Amounts(worth(0) or 0, worth(1), worth(2)) if priced else None
        return cls(len(lines), sum(line.task.changes for line in lines), cores, gib, money)


def lines_of(*sheets: Sheet) -> list[Line]:
    lines = []
    for sheet in sheets:
        for row in sheet.rows:
            shares = {resource: _shares(row, resource) for resource in RESOURCES}
            for task in row.tasks:
                lines.append(
                    Line(sheet, row, task, {each: shares[each][task.spec.name] for each in RESOURCES})
                )
    return lines


def ranked(lines: Iterable[Line]) -> list[Line]:
    """Tasks that lack something come first, as they are being harmed. Then the largest changes."""
    return sorted(lines, key=lambda line: (not line.task.lacks, not line.task.changes, -line.weight))


def breakdowns(report: Report, lines: list[Line]) -> dict[str, dict[str, Sum]]:
    """By namespace, and by the meta key if one was named."""

    def by(key: Callable[[Line], str]) -> dict[str, Sum]:
        parts = defaultdict(list)
        for line in lines:
            parts[key(line)].append(line)
        return {name: Sum.of(some, report.prices) for name, some in sorted(parts.items())}

    found = {"namespace": by(lambda line: line.row.group.key.namespace)}
    return found | ({"meta": by(lambda line: line.task.spec.meta)} if report.meta else {})


def oversubscription_note(sheet: Sheet) -> list[str]:
    """What turning it on would free, beyond the advice."""
    off = [row for row in sheet.rows if not row.group.oversubscribed]
    freed = 0.0
    for row in off:
        now = {task.spec.name: task.memory.after or 0 for task in row.tasks}
        then = {task.spec.name: task.if_oversubscribed or task.memory.after or 0 for task in row.tasks}
        freed += float(row.group.held(now) - row.group.held(then)) * row.count
    if not freed:
        return []
    state = "is off"
    if all(row.group.oversubscribed is None for row in off):
        state = "is taken to be off, as the Nomad token may not read the scheduler's settings"
    more = f"{freed / 1024:,.1f} GiB" if freed >= 1024 else MEMORY.text(freed)
    return [
        f"Memory oversubscription {state}, so memory is the limit."
        f" With it on, memory_max would free {more} more."
    ]


def _amounts(shares: list[Share]) -> Amounts:
    changes = [share.freed for share in shares if share.freed is not None]
    return Amounts(
        sum(share.reserved for share in shares),
        sum(change for change in changes if change > 0) if changes else None,
        sum(-change for change in changes if change < 0) if changes else None,
    )


def _shares(row: Row, resource: Resource) -> dict[str, Share]:
    """Lifecycle tasks share a reservation, so tasks are changed one by one, each getting what it moves."""
    held: dict[str, float] = {}

    def move(task: TaskAdvice, amount: float | None) -> float:
        before = float(row.group.held(held))
        held[task.spec.name] = (amount or 0) + task.spec.secrets * (resource is MEMORY)
        return float(row.group.held(held)) - before

    tasks = sorted(row.tasks, key=lambda task: task.spec.ends)
    reserved = {task.spec.name: move(task, task.of(resource).current) * row.count for task in tasks}
    shares = {}
    for task in sorted(tasks, key=lambda task: task.of(resource).change < 0):
        advice = task.of(resource)
        freed = None if advice.value is None else row.for_all(0 - move(task, advice.value))
        shares[task.spec.name] = Share(reserved[task.spec.name], freed)
    return shares
