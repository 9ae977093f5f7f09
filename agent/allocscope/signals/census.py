"""The census: a count of the processes that are alive now, which gives each owner's PID and its orphans."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress, repeat
from operator import ne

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
        # The table at the last reading: its keys, and each of its values.
        self._keys = b""
        self._counts: tuple[bytes, ...] = ()
        self._processes: dict[int, int] = registry.ledger.new_table()
        self.oldest_pids: dict[int, int] = registry.ledger.new_table()
        # The processes of each id that were orphans at the last reading.
        self.orphans: dict[int, int] = {}
        # `Registry.namings` when the PIDs were listed, or None if one has changed since.
        self._listed: int | None = None
        # The ids that may have orphans, and the allocations that were whole when they were picked.
        self._suspects: list[tuple[int, Identity, Owner]] = []
        self._whole: Collection[str] | None = None

    def take(self) -> None:
        """Spends time only on the owners whose count has changed."""
        self._walk()
        keys, values = self._table.dump(empty=True)
        owner_ids, counts = integers(keys, U32), HEADCOUNT.split(values)
        earlier: Sequence[bytes | None] = self._counts
        if keys != self._keys:
            before = dict(zip(integers(self._keys, U32), self._counts, strict=True))
            earlier = list(map(before.pop, owner_ids, repeat(None)))
            for owner_id in before:
                self._note(owner_id, None)
        for index in compress(range(len(counts)), map(ne, counts, earlier)):
            count = Headcount._make(HEADCOUNT.unpack(counts[index]))
            # A parent that is ending may be left with nothing but zombies.
            self._note(owner_ids[index], count if count.processes else None)
        self._keys, self._counts = keys, counts

    def _note(self, owner_id: int, count: Headcount | None) -> None:
        # Host processes come and go all the time, and are not listed.
        if owner_id & ids.ROLE_MASK and self.oldest_pids.get(owner_id) != (count and count.oldest_pid):
            self._listed = None
        if count:
            self._registry.resolve(owner_id)
            self.oldest_pids[owner_id], self._processes[owner_id] = count.oldest_pid, count.processes
        elif owner_id in self.oldest_pids:
            del self.oldest_pids[owner_id], self._processes[owner_id]
        if self._holdings:
            self._holdings.changes[owner_id] = count

    def publish_holdings(self) -> None:
        if self._holdings:
            self._holdings.publish()

    def list_processes(self) -> None:
        if self._listed == self._registry.namings:
            return
        self._listed, self._whole = self._registry.namings, None
        self._ledger.plain[PROCESS_INFO] = {
            b'%b,pid="%d"' % (identity.account.labels, pid): 1
            for owner_id, identity, _ in self._named()
            if identity.account
            and identity.account.labels
            # An agent's or helper's children keep its id, and must not take its place when it has gone.
            and ((pid := self.oldest_pids[owner_id]) == identity.pid or ids.role_of(owner_id) == "task")
        }

    def find_orphans(self, whole: Collection[str], ended_for: Callable[[str, str], float | None]) -> None:
        """`ended_for` says how many seconds ago an allocation's task ended. None has in those of `whole`."""
        if whole is not self._whole:
            self._whole = whole
            self._suspects = [
                (owner_id, identity, owner)
                for owner_id, identity, owner in self._named()
                if owner.task
                and owner.role not in ("runtime", "agent")
                and (identity.superseded or owner.alloc_id not in whole)
            ]
        now = self._ledger.clock()
        orphans: Counter[Owner] = Counter()
        pids: dict[tuple[str, ...], int] = {}
        self.orphans = {}
        for owner_id, identity, owner in self._suspects:
            # By design a finished task's logger stays until the whole allocation ends.
            ended = ended_for(owner.alloc_id, "" if owner.role in LOGGERS else owner.task) or 0
            if ended >= ORPHAN_SECONDS or (
                identity.superseded and now - identity.superseded >= ORPHAN_SECONDS
            ):
                self.orphans[owner_id] = self._processes[owner_id]
                orphans[owner] += self._processes[owner_id]
                pids[*owner, str(self.oldest_pids[owner_id])] = 1
        self._ledger.gauge(ORPHANS, orphans)
        self._ledger.replace(ORPHAN_PROCESS_INFO, pids)

    def _named(self) -> Iterator[tuple[int, Identity, Owner]]:
        """The ids that have processes and a name, other than the host's."""
        for owner_id in self.oldest_pids:
            identity = self._registry.identities[owner_id]
            if identity.owner and identity.owner.role != "host":
                yield owner_id, identity, identity.owner
