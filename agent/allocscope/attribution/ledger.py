"""Sums what the signals charge, at the owner, job and node levels; bounds and expires the series."""

import functools
import sys
import time
from collections.abc import Callable, Collection, Mapping
from itertools import repeat
from typing import Any

from msgspec import Struct

from allocscope.model.labels import label_text
from allocscope.model.metrics import DROPPED, DURATION_BOUNDS, OWNER_LABELS, Metric
from allocscope.model.owner import Job, Owner, Role

OWNER_LINGER_SECONDS = 300
JOB_LINGER_SECONDS = 3600
MAX_OWNER_SERIES = 100_000
MAX_JOB_SERIES = 50_000
MAX_NODE_SERIES_OF_A_METRIC = 5_000
MAX_PLAIN_SERIES = 20_000
_SPARSE_BYTES_PER_ENTRY = 200
# Each reading sets the same few plain series again.
_plain_key = functools.lru_cache(256)(label_text)

# Rendered labels to value. Plain dicts of integers keep a series near 100 bytes and let C code render them.
Series = dict[bytes, int]


def _shrink(*tables: dict[Any, Any]) -> None:
    """A dict keeps the room of its deleted entries until it is filled anew."""
    for table in tables:
        if sys.getsizeof(table) > _SPARSE_BYTES_PER_ENTRY * (len(table) + 10):
            entries = table.copy()
            table.clear()
            table.update(entries.items())


class Sums:
    """One owned metric at its three levels."""

    __slots__ = ("edition", "job", "job_cells", "metric", "node", "owner")

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.owner: Series = {}
        self.job: Series = {}
        self.node: Series = {}
        # How many cells have added to each job's series and have not been released.
        self.job_cells: dict[bytes, int] = {}
        # See `Ledger.edition`. Each change of a series sets it to None.
        self.edition: object = None


class Total:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0

    def add(self, amount: int) -> None:
        self.value += amount


class Histogram:
    """Its buckets are not cumulative; the last is for what exceeds every bound."""

    def __init__(self) -> None:
        self.buckets = [Total() for _ in range(len(DURATION_BOUNDS) + 1)]
        self.sum = Total()

    def totals(self) -> list[int]:
        return [each.value for each in (*self.buckets, self.sum)]


class PlainCounter:
    __slots__ = ("key", "series")

    def __init__(self, series: Series, key: bytes) -> None:
        self.series = series
        self.key = key
        series.setdefault(key, 0)

    def add(self, amount: int) -> None:
        self.series[self.key] += amount


class JobAccount:
    __slots__ = ("cells", "labels", "last_active")

    def __init__(self, job: Job, now: float) -> None:
        self.labels = label_text(Job._fields, job)
        self.cells: list[tuple[Sums, bytes]] = []
        self.last_active = now


class Cell(Struct, eq=False, gc=False):
    """One owner's series of one metric, with the keys of the job and node series that it adds to."""

    sums: Sums
    node_key: bytes
    owner_key: bytes | None = None
    job_key: bytes | None = None
    unplaced: int = 0
    holders: int = 0

    def add(self, amount: int) -> None:
        sums = self.sums
        sums.edition = None
        sums.node[self.node_key] += amount
        if self.owner_key:
            sums.owner[self.owner_key] += amount
        if self.job_key:
            sums.job[self.job_key] += amount
        else:
            self.unplaced += amount


class Account:
    """An owner's cells. It stays while something holds it, and for a while after its last use."""

    __slots__ = ("cells", "holders", "job", "labels", "last_active", "owner")

    def __init__(self, owner: Owner, *, listed: bool) -> None:
        self.owner = owner
        self.labels = label_text(OWNER_LABELS, owner) if listed else None
        self.cells: list[Cell] = []
        self.job: JobAccount | None = None
        self.holders = 0
        self.last_active = 0.0


class Ledger:
    """Not thread-safe: the collector calls it under its lock."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.owned: dict[Metric, Sums] = {}
        self.plain: dict[Metric, Series] = {}
        self.histograms: dict[Metric, dict[bytes, Histogram]] = {}
        # Metrics that are not being measured. Their last values would pass for present ones.
        self.withheld: Collection[Metric] = ()
        self._accounts: dict[Owner, Account] = {}
        self._unnamed: dict[str, Account] = {}
        self._accounts_of: dict[str, list[Account]] = {}
        self._jobs: dict[Job, JobAccount] = {}
        self._job_of: dict[str, JobAccount] = {}
        self._placed: Mapping[str, Job] = {}
        self._gauges: dict[Metric, Mapping[Owner, int]] = {}
        # The plain metrics whose series change in place.
        self._counted: set[Metric] = set()
        self._job_counters: dict[tuple[Metric, bytes], float] = {}
        self._keys: dict[bytes, bytes] = {}
        self._tables: list[dict[Any, Any]] = []
        self._owner_series = 0
        self._job_series = 0

    def charge(self, metric: Metric, owner: Owner, amount: int, *labels: str) -> None:
        """Add to an owned metric, and so to its job and node sums."""
        if amount:
            self.cell(self.account(owner), metric, *labels).add(amount)

    def gauge(self, metric: Metric, values: Mapping[Owner, int]) -> None:
        """Set an owned gauge for all owners at once. A zero is served; an owner that is left out is not."""
        before = self._gauges.get(metric, {})
        if values == before:
            return
        for owner, value in values.items() - before.items():
            account = self.account(owner)
            cell = self.cell(account, metric) if owner in before else self.hold(account, metric)
            cell.add(value - before.get(owner, 0))
        for owner in before.keys() - values.keys():
            account = self.account(owner)
            cell = self.cell(account, metric)
            cell.add(-before[owner])
            self.release(account, cell)
        self._gauges[metric] = {self._accounts[owner].owner: value for owner, value in values.items()}

    def count(self, metric: Metric, amount: int, *labels: str) -> None:
        """Add to a plain counter; zero makes the series appear. One about a job expires like a job's sums."""
        series = self._counts(metric)
        key = _plain_key(metric.labels, labels)
        if key not in series and len(series) >= MAX_PLAIN_SERIES:
            self.drop("series")
            return
        series[key] = series.get(key, 0) + amount
        if metric.level == "job":
            self._job_counters[metric, key] = self.clock()

    def counter(self, metric: Metric, *labels: str) -> PlainCounter:
        """A plain series that stays for good; for labels from a closed set."""
        return PlainCounter(self._counts(metric), label_text(metric.labels, labels))

    def histogram(self, metric: Metric, *labels: str) -> Histogram:
        """It stays for good; for labels from a closed set."""
        histograms, key = self.histograms.setdefault(metric, {}), label_text(metric.labels, labels)
        return histograms.get(key) or histograms.setdefault(key, Histogram())

    def replace(
        self, metric: Metric, rows: Mapping[tuple[str, ...], int], extra_labels: tuple[str, ...] = ()
    ) -> None:
        """Replace every series of a plain gauge. Each key holds the label values, `extra_labels` last."""
        if len(rows) > MAX_PLAIN_SERIES:
            self.drop("series", len(rows) - MAX_PLAIN_SERIES)
        names = metric.labels + extra_labels
        keys = map(_plain_key, repeat(names, MAX_PLAIN_SERIES), rows)
        self.plain[metric] = dict(zip(keys, rows.values(), strict=False))

    def drop(self, table: str, amount: int = 1) -> None:
        self.count(DROPPED, amount, table)

    def place(self, jobs: Mapping[str, Job]) -> None:
        """Give the job of every allocation now on the node. What they were charged before is summed now."""
        now = self.clock()
        self._placed = dict(jobs)
        for alloc_id, job in jobs.items():
            if alloc_id not in self._job_of:
                if job not in self._jobs:
                    self._jobs[job] = JobAccount(job, now)
                self._job_of[alloc_id] = job_account = self._jobs[job]
                for account in self._accounts_of.get(alloc_id, ()):
                    account.job = job_account
                    for cell in account.cells:
                        self._link_job(cell, job_account)

    def account(self, owner: Owner) -> Account:
        account = self._accounts.get(owner)
        if account is None:
            # Each of a task's owners comes with its own copy of the same names.
            owner = owner._replace(alloc_id=sys.intern(owner.alloc_id), task=sys.intern(owner.task))
            account = self._accounts[owner] = Account(owner, listed=True)
            if owner.alloc_id:
                account.job = self._job_of.get(owner.alloc_id)
                self._accounts_of.setdefault(owner.alloc_id, []).append(account)
        account.last_active = self.clock()
        return account

    def unnamed(self, role: Role) -> Account:
        """The account for loads of which only the role is known. They count at the node level alone."""
        if role not in self._unnamed:
            self._unnamed[role] = Account(Owner(role), listed=False)
        return self._unnamed[role]

    def cell(self, account: Account, metric: Metric, *labels: str) -> Cell:
        """The series to add to, which appears with this call. Hold the account for as long as it is kept."""
        sums = self.owned.get(metric) or self.owned.setdefault(metric, Sums(metric))
        detail = b"," + label_text(metric.labels, labels) if labels else b""
        role = b'role="%b"' % account.owner.role.encode()
        if role + detail not in sums.node and len(sums.node) >= MAX_NODE_SERIES_OF_A_METRIC:
            self.drop("series")
            detail = b"," + label_text(metric.labels, ["other"] * len(labels))
        node_key = role + detail
        # An account has few cells, and each user keeps the one that it gets. An index would only take room.
        for cell in account.cells:
            if cell.sums is sums and cell.node_key == node_key:
                return cell
        cell = Cell(sums, self._shared(node_key))
        account.cells.append(cell)
        sums.edition = None
        sums.node.setdefault(cell.node_key, 0)
        if account.labels:
            self._link_owner(cell, account.owner, account.labels, detail)
        if account.job:
            self._link_job(cell, account.job)
        return cell

    def hold(self, account: Account, metric: Metric, *labels: str) -> Cell:
        """A gauge's series, which is served until all that hold it have released it."""
        cell = self.cell(account, metric, *labels)
        cell.holders += 1
        return cell

    def release(self, account: Account, cell: Cell) -> None:
        """The job's sum goes with its last part: what has ended is not at zero, but absent."""
        cell.holders -= 1
        if cell.holders:
            return
        sums = cell.sums
        account.cells.remove(cell)
        self._unlink_owner(cell)
        if cell.job_key and account.job:
            sums.job_cells[cell.job_key] -= 1
            if not sums.job_cells[cell.job_key]:
                account.job.cells.remove((sums, cell.job_key))
                self._unlink_job(sums, cell.job_key)

    def by_owner(self, metric: Metric) -> Mapping[bytes, int]:
        """What an owned metric stands at, by `Account.labels`."""
        return self.owned[metric].owner if metric in self.owned else {}

    def edition(self, metric: Metric) -> object:
        """Equals an earlier result only if what the metric serves has not changed since."""
        if metric in self.withheld:
            return None
        if sums := self.owned.get(metric):
            sums.edition = sums.edition or object()
            return sums.edition
        if histograms := self.histograms.get(metric):
            return {key: each.totals() for key, each in histograms.items()}
        # A table that is only ever replaced stands for itself, and in a tuple it first compares by identity.
        return (self.plain[metric].copy() if metric in self._counted else self.plain.get(metric),)

    def expire(self) -> None:
        now = self.clock()
        for account in [each for each in self._accounts.values() if not each.holders]:
            if now - account.last_active < OWNER_LINGER_SECONDS:
                continue
            if any(account.owner in values for values in self._gauges.values()):
                account.last_active = now
            else:
                self._close(account)
        for alloc_id in self._job_of.keys() - self._placed.keys():
            if alloc_id not in self._accounts_of:
                del self._job_of[alloc_id]
        for job_account in self._job_of.values():
            job_account.last_active = now
        for job, job_account in list(self._jobs.items()):
            if now - job_account.last_active >= JOB_LINGER_SECONDS:
                del self._jobs[job]
                for sums, key in job_account.cells:
                    self._unlink_job(sums, key)
        self._expire_job_counters(now)

    def new_table(self) -> dict[Any, Any]:
        """For a caller's lasting table of owners, which `compact` then shrinks with the ledger's own."""
        self._tables.append({})
        return self._tables[-1]

    def compact(self) -> None:
        self._keys.clear()
        _shrink(self._accounts, self._accounts_of, self._jobs, self._job_of, *self._tables)
        for sums in self.owned.values():
            _shrink(sums.owner, sums.job, sums.job_cells)

    def _counts(self, metric: Metric) -> Series:
        if metric not in self._counted:
            self._counted.add(metric)
            self.plain[metric] = dict(self.plain.get(metric, {}))
        return self.plain[metric]

    def _expire_job_counters(self, now: float) -> None:
        if not self._job_counters:
            return
        here = tuple({label_text(Job._fields[:2], job[:2]) for job in self._placed.values()})
        for (metric, key), last_active in list(self._job_counters.items()):
            if key.startswith(here):
                self._job_counters[metric, key] = now
            elif now - last_active >= JOB_LINGER_SECONDS:
                del self._job_counters[metric, key], self.plain[metric][key]

    def _shared(self, key: bytes) -> bytes:
        """One object for equal keys, of which thousands of cells would each hold a copy."""
        return self._keys.setdefault(key, key)

    def _link_owner(self, cell: Cell, owner: Owner, labels: bytes, detail: bytes) -> None:
        if self._owner_series >= MAX_OWNER_SERIES:
            self.drop("series")
            return
        names = cell.sums.metric.owner_labels
        if names != OWNER_LABELS:
            labels = self._shared(label_text(names, [getattr(owner, name) for name in names]))
        cell.owner_key = labels + detail
        cell.sums.owner[cell.owner_key] = 0
        self._owner_series += 1

    def _unlink_owner(self, cell: Cell) -> None:
        if cell.owner_key:
            del cell.sums.owner[cell.owner_key]
            cell.owner_key = cell.sums.edition = None
            self._owner_series -= 1

    def _link_job(self, cell: Cell, job: JobAccount) -> None:
        sums, series = cell.sums, cell.sums.job
        key = self._shared(b"%b,%b" % (job.labels, cell.node_key))
        if key not in series:
            if self._job_series >= MAX_JOB_SERIES:
                self.drop("series")
                return
            series[key] = sums.job_cells[key] = 0
            job.cells.append((sums, key))
            self._job_series += 1
        series[key] += cell.unplaced
        sums.job_cells[key] += 1
        cell.job_key, cell.unplaced, sums.edition = key, 0, None

    def _unlink_job(self, sums: Sums, key: bytes) -> None:
        del sums.job[key], sums.job_cells[key]
        sums.edition = None
        self._job_series -= 1

    def _close(self, account: Account) -> None:
        owner = account.owner
        del self._accounts[owner]
        for cell in account.cells:
            self._unlink_owner(cell)
        if owner.alloc_id:
            # With no job known at all, names are switched off or probe_up tells of their loss.
            if self._jobs and not account.job and any(cell.unplaced for cell in account.cells):
                self.drop("job_names")
            siblings = self._accounts_of[owner.alloc_id]
            siblings.remove(account)
            if not siblings:
                del self._accounts_of[owner.alloc_id]
