"""What is alive now: each owner's PID, memory and orphans."""

import mmap
from collections import Counter
from collections.abc import Callable

from allocscope.attribution import ids
from allocscope.attribution.ids import LOGGERS
from allocscope.attribution.ledger import Account
from allocscope.attribution.registry import Identity, Registry
from allocscope.attribution.rows import Rows, Sink
from allocscope.kernel.bpf import Map
from allocscope.kernel.layouts import U32, integers
from allocscope.kernel.layouts.usage import HEADCOUNT
from allocscope.model.metrics import MEMORY_ANON, MEMORY_RSS, MEMORY_SWAP, ORPHANS, PROCESS_INFO
from allocscope.model.owner import Owner

ORPHAN_SECONDS = 60


class _Pages:
    __slots__ = ("sink",)

    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def add(self, amount: int) -> None:
        self.sink.add(amount * mmap.PAGESIZE)


class Census:
    def __init__(self, table: Map, walk: Callable[[], object], registry: Registry, *, memory: bool) -> None:
        self._table = table
        self._walk = walk
        self._registry = registry
        self._ledger = registry.ledger
        self._memory = Rows(registry, self._route, gauge=True) if memory else None
        self._processes: dict[int, int] = {}
        self.oldest_pids: dict[int, int] = {}
        self._listed: object = None
        self._of_tasks: list[tuple[int, Identity, Owner, str]] = []

    def take(self) -> None:
        self._walk()
        keys, values = self._table.dump(empty=True)
        owner_ids = integers(keys, U32).tolist()
        self.oldest_pids = dict(zip(owner_ids, HEADCOUNT.column(values, "oldest_pid"), strict=True))
        self._processes = dict(zip(owner_ids, HEADCOUNT.column(values, "processes"), strict=True))
        for owner_id in self.oldest_pids.keys() - self._registry.identities.keys():
            self._registry.resolve(owner_id)
        if self._memory:
            pages = HEADCOUNT.rows(values, "rss_pages", "anon_pages", "swap_pages")
            self._memory.update(zip(owner_ids, pages, strict=True))
            self._memory.keep_only(self.oldest_pids.keys())

    def publish(self, ended_for: Callable[[str, str], float | None]) -> None:
        """`ended_for` says how many seconds ago an allocation's task ended."""
        # Host processes come and go all the time, and are not listed.
        state = [each for each in self.oldest_pids.items() if each[0] & ids.ROLE_MASK], self._registry.namings
        if state != self._listed:
            self._listed = state
            self._list_processes()
        now = self._ledger.clock()
        orphans: Counter[Owner] = Counter()
        for owner_id, identity, owner, task in self._of_tasks:
            ended = ended_for(owner.alloc_id, task) or 0
            if ended >= ORPHAN_SECONDS or (
                identity.superseded and now - identity.superseded >= ORPHAN_SECONDS
            ):
                orphans[owner] += self._processes[owner_id]
        self._ledger.gauge(ORPHANS, orphans)

    def _list_processes(self) -> None:
        pids: dict[bytes, int] = {}
        self._of_tasks = []
        for owner_id, pid in self.oldest_pids.items():
            identity = self._registry.identities[owner_id]
            owner, account = identity.owner, identity.account
            if not owner or not account or not account.labels or owner.role == "host":
                continue
            # An agent's or helper's children keep its id, and must not take its place when it has gone.
            if pid == identity.pid or ids.role_of(owner_id) == "task":
                pids[b'%b,pid="%d"' % (account.labels, pid)] = 1
            if owner.task and owner.role != "runtime":
                # By design a finished task's logger stays until the whole allocation ends.
                self._of_tasks.append(
                    (owner_id, identity, owner, "" if owner.role in LOGGERS else owner.task)
                )
        self._ledger.plain[PROCESS_INFO] = pids

    def _route(self, account: Account, detail: int, column: int) -> Sink:
        return _Pages(self._ledger.cell(account, (MEMORY_RSS, MEMORY_ANON, MEMORY_SWAP)[column]))
