"""The census follows the kernel's table, in whatever order that comes."""

from allocscope.attribution.ledger import Ledger
from allocscope.attribution.registry import Registry
from allocscope.kernel.layouts import U32
from allocscope.kernel.layouts.usage import HEADCOUNT, Headcount
from allocscope.model.owner import Owner
from allocscope.signals.census import ORPHAN_SECONDS, Census

NOTHING = Headcount(*[0] * len(Headcount._fields))


class World:
    """Stands in for the kernel's table."""

    def __init__(self):
        self.now, self.pids = 1000, {}
        self.registry = Registry(Ledger(lambda: self.now))
        self.census = Census(self, lambda: None, self.registry, None)

    def dump(self, *, empty):
        counts = (NOTHING._replace(oldest_pid=pid, processes=1) for pid in self.pids.values())
        return b"".join(map(U32.pack, self.pids)), b"".join(HEADCOUNT.pack(*each) for each in counts)

    def start(self, alloc_id, pid):
        owner_id = self.registry.mint("task")
        self.registry.name(owner_id, Owner("task", alloc_id, "main"))
        self.pids[owner_id] = pid
        return owner_id

    def orphans(self, whole):
        self.census.take()
        self.census.list_processes()
        self.census.find_orphans(whole, lambda alloc_id, _: None if alloc_id in whole else ORPHAN_SECONDS)
        return set(self.census.orphans)


def test_owners_come_change_places_and_go():
    world = World()
    a, b, c = (world.start(name, 1) for name in "abc")
    for pids in ({a: 1, b: 2}, {a: 1, b: 3}, {b: 1, a: 3}, {c: 1, a: 3}, {}, {c: 1}):
        world.pids = pids
        world.census.take()
        assert world.census.oldest_pids == pids


def test_an_orphan_is_found_when_only_its_allocation_or_its_successor_has_changed():
    world = World()
    a, b = world.start("a", 1), world.start("b", 2)
    assert world.orphans({"a", "b"}) == set()
    whole = {"b"}
    assert world.orphans(whole) == {a}
    world.start("b", 3)
    assert world.orphans(whole) == {a}
    world.now += ORPHAN_SECONDS
    assert world.orphans(whole) == {a, b}
