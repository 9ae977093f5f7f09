"""Which allocations are on this host, which have left it, and how long ago each task ended."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct

from allocscope.attribution.ledger import OWNER_LINGER_SECONDS
from allocscope.nomad.allocation import Allocation
from allocscope.nomad.wire import ENDED_SOMETIME, NOT_ENDED

MAX_DEPARTED = 10_000


class ApiList(NamedTuple):
    """One node's allocations as the servers list them."""

    allocations: Mapping[str, Allocation]
    # True where no state.db tells what the client carries.
    supplies_names: bool


class _Departed(Struct, gc=False):
    """An allocation that is not on the node. Its name stays for as long as series of it may."""

    allocation: Allocation | None
    since: float
    wanted_at: float


class Roster:
    def __init__(self, clock: Callable[[], float], wall_clock: Callable[[], float]) -> None:
        self.present: Mapping[str, Allocation] = {}
        # Those, and the departed whose names are known.
        self.named: Mapping[str, Allocation] = {}
        # Those of `present` in which no task has ended. It is replaced whole.
        self.whole: Collection[str] = ()
        self.lists: list[ApiList] = []
        # The time up to which every allocation on the host is known.
        self.complete_at = 0.0
        self._clock, self._wall_clock = clock, wall_clock
        self._stored: dict[str, Allocation] = {}
        self._departed: dict[str, _Departed] = {}
        # When tasks that ended at an unknown time were first asked about.
        self._noticed: dict[tuple[str, str], float] = {}
        self._changed = False

    def store(self, alloc_id: str, allocation: Allocation | None) -> None:
        """What a state.db now holds for the allocation."""
        self._changed = True
        if allocation:
            self._stored[alloc_id] = allocation
        else:
            self._depart(alloc_id, _final(self._stored.pop(alloc_id, None), self._listed(alloc_id)))

    def take_lists(self, lists: list[ApiList]) -> None:
        if lists == self.lists:
            return
        for before, named in self.lists:
            for alloc_id, allocation in before.items() if named else ():
                if not any(names and alloc_id in listed for listed, names in lists):
                    self._depart(alloc_id, allocation)
        self.lists, self._changed = lists, True
        lately = self._wall_clock() - OWNER_LINGER_SECONDS
        # The API still lists an allocation that state.db held for too short a time to be read.
        for alloc_id, allocation in self._only_counted():
            if departed := self._departed.get(alloc_id):
                departed.allocation = _final(departed.allocation, allocation)
            elif alloc_id not in self._stored and min(allocation.ended, default=0) > lately:
                self._depart(alloc_id, allocation)

    def refresh(self) -> bool:
        """Brings `present` and `named` up to date, and returns whether they may have changed."""
        if not self._changed:
            return False
        self._changed = False
        self.present = present = self._stored.copy()
        for listed, names in self.lists:
            if names:
                present.update(listed)
        for alloc_id in self._departed.keys() & present.keys():
            del self._departed[alloc_id]
        self.named = {
            key: each.allocation for key, each in self._departed.items() if each.allocation
        } | present
        self.whole = {key for key, each in present.items() if max(each.ended, default=NOT_ENDED) == NOT_ENDED}
        return True

    def collected(self) -> Iterator[Allocation]:
        """Those that the client has deleted, and the servers still list."""
        for alloc_id, allocation in self._only_counted():
            if alloc_id not in self.present and (not allocation.live or alloc_id in self._departed):
                yield allocation

    def ended_for(self, alloc_id: str, task: str) -> float | None:
        """Seconds since the task ended, or with no `task` the whole allocation; None unless it has.

        Asking keeps a departed allocation's name.
        """
        if alloc_id not in self.present:
            if alloc_id not in self._departed:
                self._depart(alloc_id, self._listed(alloc_id))
            self._departed[alloc_id].wanted_at = self._clock()
        return self.since_end(alloc_id, task)

    def since_end(self, alloc_id: str, task: str = "") -> float | None:
        departed = None if alloc_id in self.present else self._departed.get(alloc_id)
        allocation = departed.allocation if departed else self.present.get(alloc_id)
        if allocation and max(allocation.ended, default=NOT_ENDED) != NOT_ENDED:
            pairs = zip(allocation.spec.tasks, allocation.ended, strict=True)
            times = [at for each, at in pairs if each.name == task] or allocation.ended
            if ENDED_SOMETIME in times and NOT_ENDED not in times:
                now = self._clock()
                return now - self._noticed.setdefault((alloc_id, task), now)
            if NOT_ENDED not in times:
                return max(self._wall_clock() - max(times), 0)
        # An allocation that is only new is absent from a reading made before it was asked about.
        return self._clock() - departed.since if departed and self.complete_at > departed.since else None

    def sweep(self) -> None:
        now = self._clock()
        kept = {
            key: each for key, each in self._departed.items() if now - each.wanted_at < OWNER_LINGER_SECONDS
        }
        if len(kept) < len(self._departed):
            self._departed, self._changed = kept, True
            # A dict does not shrink as it empties.
            self._stored = dict(self._stored.items())
        self._noticed = {key: at for key, at in self._noticed.items() if key[0] in self.named}

    def _listed(self, alloc_id: str) -> Allocation | None:
        return next((each[alloc_id] for each, _ in self.lists if alloc_id in each), None)

    def _only_counted(self) -> Iterator[tuple[str, Allocation]]:
        return (each for listed, names in self.lists if not names for each in listed.items())

    def _depart(self, alloc_id: str, allocation: Allocation | None) -> None:
        if len(self._departed) >= MAX_DEPARTED:
            del self._departed[next(iter(self._departed))]
        self._changed |= allocation is not None
        now = self._clock()
        self._departed[alloc_id] = _Departed(allocation, now, now)


def _final(stored: Allocation | None, listed: Allocation | None) -> Allocation | None:
    """The client may delete an allocation before its end has been read, which the servers then know."""
    return listed if not stored or (stored.live and listed and not listed.live) else stored
