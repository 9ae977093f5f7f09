"""The census: a count of the processes that are alive now, which gives each owner's PID and its orphans."""

from collections import Counter
from collections.abc import Callable

from allocscope.attribution import ids
from allocscope.attribution.ids import LOGGERS
from allocscope.attribution.registry import Identity, Registry
from allocscope.kernel.bpf import Map
from allocscope.kernel.layouts import U32, integers
from allocscope.kernel.layouts.usage import HEADCOUNT, Headcount
from allocscope.model.metrics import ORPHAN_PROCESS_INFO, ORPHANS, PROCESS_INFO
from allocscope.model.owner import Owner
from allocscope.signals.holdings import Holdings

ORPHAN_SECONDS = 60


class Census:
    def __init__(
        self, table: Map, walk: Callable[[], object], registry: Registry, holdings: Holdings | None
    ) -> None:
        self._table = table
        self._walk = walk
        self._registry = registry
        self._ledger = registry.ledger
        self._holdings = holdings
        self._packed: dict[int, bytes] = {}
        self._processes: dict[int, int] = registry.ledger.new_table()
        self.oldest_pids: dict[int, int] = registry.ledger.new_table()
        # The processes of each id that were orphans at the last reading.
        self.orphans: dict[int, int] = {}
        # `Registry.namings` when the PIDs were listed, or None if one has changed since.
        self._listed: int | None = None
        self._of_tasks: list[tuple[int, Identity, Owner, str]] = []

    def take(self) -> None:
        """Spends time only on the owners whose count has changed."""
        self._walk()
        keys, values = self._table.dump(empty=True)
        before, self._packed = (
            self._packed,
            dict(zip(integers(keys, U32), HEADCOUNT.split(values), strict=True)),
        )
        for owner_id in before.keys() - self._packed.keys():
            self._note(owner_id, None)
        for owner_id, packed in self._packed.items():
            if packed != before.get(owner_id):
                count = Headcount._make(HEADCOUNT.unpack(packed))
                # A parent that is ending may be left with nothing but zombies.
                self._note(owner_id, count if count.processes else None)
        for owner_id in self.oldest_pids.keys() - self._registry.identities.keys():
            self._registry.resolve(owner_id)

    def _note(self, owner_id: int, count: Headcount | None) -> None:
        # Host processes come and go all the time, and are not listed.
        if owner_id & ids.ROLE_MASK and self.oldest_pids.get(owner_id) != (count and count.oldest_pid):
            self._listed = None
        if count:
            self.oldest_pids[owner_id], self._processes[owner_id] = count.oldest_pid, count.processes
        elif owner_id in self.oldest_pids:
            del self.oldest_pids[owner_id], self._processes[owner_id]
        if self._holdings:
            self._holdings.changes[owner_id] = count

    def publish_holdings(self) -> None:
        if self._holdings:
            self._holdings.publish()

    def publish(self, ended_for: Callable[[str, str], float | None]) -> None:
        """`ended_for` says how many seconds ago an allocation's task ended."""
        if self._listed != self._registry.namings:
            self._listed = self._registry.namings
            self._list_processes()
        now = self._ledger.clock()
        orphans: Counter[Owner] = Counter()
        pids: dict[tuple[str, ...], int] = {}
        self.orphans = {}
        for owner_id, identity, owner, task in self._of_tasks:
            ended = ended_for(owner.alloc_id, task) or 0
            if ended >= ORPHAN_SECONDS or (
                identity.superseded and now - identity.superseded >= ORPHAN_SECONDS
            ):
                self.orphans[owner_id] = self._processes[owner_id]
                orphans[owner] += self._processes[owner_id]
                pids[*owner, str(self.oldest_pids[owner_id])] = 1
        self._ledger.gauge(ORPHANS, orphans)
        self._ledger.replace(ORPHAN_PROCESS_INFO, pids)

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
            if owner.task and owner.role not in ("runtime", "agent"):
                # By design a finished task's logger stays until the whole allocation ends.
                self._of_tasks.append(
                    (owner_id, identity, owner, "" if owner.role in LOGGERS else owner.task)
                )
        self._ledger.plain[PROCESS_INFO] = pids
