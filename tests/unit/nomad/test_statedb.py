import itertools
import os
import random
import struct
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.nomad import statedb
from allocscope.nomad.allocation import Task
from allocscope.nomad.bolt import Unreadable
from allocscope.nomad.statedb import StateDb
from allocscope.nomad.wire import NOT_ENDED
from tests.lab import fake_nomad_state as fake
from tests.lab.fake_nomad_state import LONG_AGO, SECRET, StateFile, alloc_id, allocation, encode


@pytest.fixture
def new_file(tmp_path):
    """A file left locked until the next collection would pass for the agent's in the inventory's tests."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            closing(StateFile(tmp_path, *arguments, **options))
        )


def walked(file, db=None):
    db = db or StateDb()
    assert db.walk(file.fd)
    return db


def names(db):
    return {key: (*each.spec.job, each.spec.job_type) for key, each in db.allocations.items()}


def rewrites(file, db):
    return walked(file, db).take_changes().rewrites


def fill(file, count, state="running"):
    for number in range(count):
        file.put(allocation(number, f"job{number}"), state)
    file.commit()
    return {alloc_id(number): ("default", f"job{number}", "group", "service") for number in range(count)}


def snapshot(file, key):
    """Nomad's minutely rewrite: the same allocation in other bytes."""
    file.allocations[key][b"alloc_identities"] = encode(file.txid)


@pytest.mark.parametrize("page_size", [4096, 16384, 65536])
def test_every_allocation_of_a_deep_tree(new_file, page_size):
    file = new_file(page_size)
    expected = fill(file, 1500 if page_size == 4096 else 50)
    assert names(walked(file)) == expected


def test_what_is_kept(file):
    record = allocation(
        1, "etl/dispatch-17-0a1b2c3d", parent="etl", type="batch", tasks=("a", "b"), Namespace="n"
    )
    record["Job"]["Meta"] |= {"team": "job", "tier": "1", "long": "x" * 1000}
    record["Job"]["TaskGroups"][0]["Meta"] = {"team": "group"}
    record["Job"]["TaskGroups"][0]["Tasks"][1]["Templates"] = [{"EmbeddedTmpl": f'{{{{key "{SECRET}"}}}}'}]
    file.put(record)
    file.allocations[record["ID"]][b"task-a"] = fake.task_bucket("dead")
    file.commit()
    db = walked(file, StateDb(["team", "tier", "absent", "long"]))
    kept = db.allocations[record["ID"]]
    assert kept.spec.job == ("n", "etl", "group")
    assert kept.spec.meta == ("group", "1", "", "x" * 256)
    assert kept.spec.tasks == (
        Task("a", 100, 64, driver="exec"),
        Task("b", 100, 64, driver="exec", consul_calls=1, renders="disk"),
    )
    assert (kept.ended, kept.live) == ((LONG_AGO, NOT_ENDED), True)
    assert SECRET not in repr(vars(db))


@pytest.mark.parametrize("left", [{b"acknowledged_state": b"\x80"}, {b"task-main": fake.task_bucket("dead")}])
def test_bucket_made_again_after_its_deletion_is_no_allocation(file, left):
    expected = fill(file, 2)
    db = walked(file)
    db.take_changes()
    del expected[alloc_id(0)]
    file.allocations |= {alloc_id(0): left, alloc_id(7): left}
    file.commit()
    db.peek(file.fd)
    assert walked(file, db).take_changes() == statedb.Changes([(alloc_id(0), None)])
    for each in (db, walked(file)):
        assert (names(each), each.damaged) == (expected, set())


def test_layout_of_nomad_0_9(new_file):
    file = new_file(version=b"2")
    record = allocation(1, "cron/periodic-17", parent="cron", type="batch")
    record |= {"AllocatedResources": None, "TaskResources": {"main": {"CPU": 500, "MemoryMB": 256}}}
    del record["Namespace"], record["NodeName"], record["Job"]["Namespace"]
    file.put(record, "dead")
    file.commit()
    [kept] = walked(file).allocations.values()
    assert (kept.spec.job, kept.spec.tasks) == (
        ("default", "cron", "group"),
        (Task("main", 500, 256, driver="exec"),),
    )
    assert not kept.live


def test_layout_of_nomad_0_6_to_0_8(new_file):
    file = new_file(version=None)
    db = StateDb()
    for state, rewritten in (
        ("running", []),
        ("running", [(alloc_id(1), "alloc")]),
        ("dead", [(alloc_id(1), "task")]),
    ):
        mutable = {
            "AllocClientStatus": str(file.txid),
            "TaskStates": {"main": {"State": state, "Events": [{"Type": state}]}},
        }
        file.allocations[alloc_id(1)] = {
            b"alloc": encode({"Alloc": allocation(1)}),
            b"mutable": encode(mutable),
            b"main": {b"simple-all": encode(SECRET)},
        }
        file.commit()
        assert rewrites(file, db) == rewritten
        assert (names(db)[alloc_id(1)][1], db.allocations[alloc_id(1)].live) == ("web", state == "running")


def test_job_whose_own_id_looks_like_a_childs_keeps_it(file):
    file.put(allocation(1, "a/periodic-1"))
    file.commit()
    assert names(walked(file))[alloc_id(1)][1] == "a/periodic-1"


@pytest.mark.parametrize("version", [b"4", b"1", b""])
def test_unknown_schema_gives_no_names(new_file, version):
    file = new_file(version=version)
    fill(file, 2)
    db = StateDb()
    with pytest.raises(Unreadable, match="schema version"):
        db.walk(file.fd)
    assert not db.allocations


def test_unknown_bbolt_format(file):
    fake.write_meta(file.fd, 2, 2, 3, version=3)
    with pytest.raises(Unreadable, match="format, 3"):
        StateDb().walk(file.fd)


def test_rewrites_and_their_causes(file):
    fill(file, 3)
    file.put(allocation(9), "dead")
    file.commit()
    db = StateDb()
    assert rewrites(file, db) == []
    file.commit()
    file.commit()
    assert rewrites(file, db) == []
    file.put(allocation(0, "job0"), "pending", restarts=1)
    snapshot(file, alloc_id(1))
    snapshot(file, alloc_id(9))
    file.commit()
    assert dict(rewrites(file, db)) == {alloc_id(0): "task", alloc_id(1): "alloc", alloc_id(9): "alloc"}
    file.put(allocation(9), "dead", restarts=1)
    del file.allocations[alloc_id(2)]
    file.commit()
    changes = walked(file, db).take_changes()
    assert changes.rewrites == [(alloc_id(9), "task")]
    assert changes.allocations == [(alloc_id(9), db.allocations[alloc_id(9)]), (alloc_id(2), None)]


@pytest.mark.parametrize("state", ["running", "dead"])
def test_nomads_shutdown_changes_no_task_state(file, state):
    """It writes every task's `local_state` again, with its maps in a new order."""
    fill(file, 1, state)
    db = walked(file)
    file.allocations[alloc_id(0)][b"task-main"][b"local_state"] += b"\0"
    file.commit()
    assert rewrites(file, db) == [(alloc_id(0), "alloc")]


def test_buckets_of_unlike_sizes_and_shapes(file):
    chance = random.Random(0)
    expected = {}
    for number in range(30):
        tasks = [f"t{each}" for each in range(chance.choice([1, 2, 2, 100]))]
        padding = {"Payload": "x" * chance.choice([0, 5000, 50_000])}
        file.put(allocation(number, tasks=tasks, job_fields=padding), chance.choice(["running", "dead"]))
        expected[alloc_id(number)] = tasks
    file.commit()
    db = walked(file)
    assert {key: [task.name for task in each.spec.tasks] for key, each in db.allocations.items()} == expected
    file.commit()
    file.commit()
    assert rewrites(file, db) == []


def test_children_of_a_job_share_a_spec_unless_they_differ(file):
    for number, megabytes in enumerate([64, 64, 65]):
        record = allocation(number, f"etl/dispatch-17-0000000{number}", parent="etl", type="batch")
        record["AllocatedResources"]["Tasks"]["main"]["Memory"]["MemoryMB"] = megabytes
        file.put(record)
    file.commit()
    first, second, larger = (walked(file).allocations[alloc_id(number)].spec for number in range(3))
    assert first is second
    assert [task.memory_mib for task in first.tasks + larger.tasks] == [64, 65]


def test_change_is_seen_when_the_root_returns_to_its_page(file):
    fill(file, 1)
    db = walked(file)
    returns = 0
    for restarts in range(1, 7):
        root = db._buckets[alloc_id(0)].root
        for state in ("pending", "dead" if restarts == 6 else "running"):
            file.put(allocation(0, "job0"), state, restarts=restarts)
            file.commit()
        assert rewrites(file, db) == [(alloc_id(0), "task")]
        returns += db._buckets[alloc_id(0)].root == root
    assert returns
    assert not db.allocations[alloc_id(0)].live


def test_only_what_changed_is_decoded(file):
    fill(file, 100, "dead")
    for number in range(100, 120):
        file.put(allocation(number))
    file.commit()
    db = walked(file)
    for number in range(100):
        file.allocations[alloc_id(number)][b"alloc"] = b"not msgpack" * 300
    file.commit()
    file.put(allocation(100), "pending")
    file.commit()
    assert Counter(cause for _, cause in rewrites(file, db)) == {"alloc": 100, "task": 1}
    assert not db.damaged


def test_peek_names_an_allocation_that_no_walk_sees(file):
    fill(file, 200)
    db = walked(file)
    for number in (1000, 1001):
        db.take_changes()
        file.put(allocation(number, "brief"))
        file.commit()
        db.peek(file.fd)
        del file.allocations[alloc_id(number)]
        file.commit()
        db.peek(file.fd)
        (_, seen), gone = walked(file, db).take_changes().allocations
        assert (seen.spec.job.nomad_job, gone) == ("brief", (alloc_id(number), None))


def test_unfinished_commit_and_torn_meta_page_show_the_commit_before(file):
    expected = fill(file, 5)
    file.put(allocation(7))
    file.commit(finish=False)
    assert names(walked(file)) == expected
    file.commit()
    os.pwrite(file.fd, b"\xff", file.txid % 2 * 4096 + 73)
    assert names(walked(file)) == expected


def test_older_copy_counts_no_rewrites(file):
    expected = fill(file, 5)
    copy = file.path.read_bytes()
    file.put(allocation(0, "job0"), "dead")
    file.put(allocation(7))
    file.commit()
    db = walked(file)
    os.pwrite(file.fd, copy, 0)
    assert (rewrites(file, db), names(db)) == ([], expected)


@pytest.mark.parametrize("seed", range(6))
def test_commits_in_the_middle_of_a_walk(file, monkeypatch, seed):
    """Between any two reads the writer may commit several times, and so reuse any page."""
    chance = random.Random(seed)
    everything = fill(file, 40)
    staying = set(map(alloc_id, range(30)))
    db = walked(file)
    made, counted = Counter(), Counter()

    def write():
        number = chance.randrange(40)
        if number >= 30 and chance.random() < 0.5:
            file.allocations.pop(alloc_id(number), None)
        else:
            state = chance.choice(["running", "pending"])
            file.put(allocation(number, f"job{number}"), state, restarts=file.txid)
            made[alloc_id(number)] += 1
        file.commit()

    pread = os.pread

    def interrupted(*arguments):
        for _ in range(3 * (chance.random() < 0.03)):
            write()
        return pread(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", interrupted)
        for _ in range(8):
            write()
            db.peek(file.fd)
            counted.update(key for key, _ in rewrites(file, db))
            assert not db.damaged
            assert staying <= db.allocations.keys()
            assert names(db).items() <= everything.items()
    assert counted
    assert counted <= made
    assert walked(file, db).allocations == walked(file).allocations


def test_walk_gets_through_gaps_too_short_for_a_batch(file, monkeypatch):
    expected = fill(file, 40)
    reads = itertools.count(1)
    pread = os.pread

    def interrupted(*arguments):
        if next(reads) % 25 == 0:
            file.commit()
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", interrupted)
    assert names(walked(file)) == expected


def test_walk_gives_up_on_a_writer_that_leaves_no_gap(file, monkeypatch):
    expected = fill(file, 2)
    db = walked(file)
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: file.commit() or pread(*arguments))
    assert not db.walk(file.fd)
    assert names(db) == expected


@pytest.mark.parametrize("shape", ["cycle", "shared children", "huge overflow"])
def test_trees_without_end(file, shape):
    top = [
        (b"allocations", struct.pack("QQ", 3, 0), 1),
        (b"meta", bytes(16) + fake.leaf([(b"version", b"3", 0)]), 1),
    ]
    fake.write_page(file.fd, 2, fake.leaf(top))
    for page in range(3, 15):
        child = 3 if shape == "cycle" else page + 1
        fake.write_page(file.fd, page, fake.branch([(b"k", child)] * 200))
    fake.write_page(file.fd, 15, fake.leaf([]))
    if shape == "huge overflow":
        os.pwrite(file.fd, b"\xff" * 4, 3 * 4096 + 12)
    fake.write_meta(file.fd, 10, 2, 16)
    with pytest.raises(Unreadable):
        StateDb().walk(file.fd)


def test_limit_of_allocations(file, monkeypatch):
    monkeypatch.setattr(statedb, "MAX_ALLOCATIONS", 5)
    fill(file, 6)
    with pytest.raises(Unreadable, match="more than 5"):
        StateDb().walk(file.fd)


def test_damaged_allocation_keeps_its_name_and_spoils_no_other(file):
    expected = fill(file, 3)
    db = walked(file)
    for key, value in ((alloc_id(0), b"\xc1"), (alloc_id(8), b"\x91" * 100_000)):
        file.allocations[key] = {b"alloc": b"\x81\xa1x" + value, b"task-main": fake.task_bucket()}
    file.commit()
    assert walked(file, db).take_changes().damaged == 2
    assert names(db) == expected
    del file.allocations[alloc_id(8)]
    fill(file, 3)
    assert not walked(file, db).damaged


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    with closing(StateFile(tmp_path_factory.mktemp("sound"))) as file:
        file.put(
            allocation(90, "parent/periodic-17", parent="parent", type="batch", Namespace="team"), "dead"
        )
        fill(file, 3)
        return file.path.read_bytes(), names(walked(file))


def names_in(content):
    fd = os.memfd_create("state.db")
    try:
        os.write(fd, content)
        db = StateDb(["team"])
        with suppress(Unreadable):
            db.walk(fd)
        return names(db)
    finally:
        os.close(fd)


def test_no_damaged_byte_gives_a_wrong_name(sound):
    content, expected = sound
    chance = random.Random(0)
    # Every byte that is neither padding nor one of the long fillers.
    plain = content.replace(SECRET.encode(), bytes(len(SECRET))).replace(b"xx", b"\0\0")
    places = [at for at in range(len(plain)) if plain[at] or at % 4096 < 80]
    lost = 0
    for at in places:
        changed = bytearray(content)
        changed[at] ^= 1 << chance.randrange(8)
        found = names_in(changed)
        assert found.items() <= expected.items(), at
        lost += found != expected
    assert lost > 500


@given(st.data())
def test_truncated_or_overwritten_files_give_no_wrong_name(sound, data):
    content, expected = sound
    changed = bytearray(content)
    place = st.integers(0, len(content))
    for at, junk in data.draw(st.lists(st.tuples(place, st.binary(max_size=64)), max_size=8)):
        changed[at : at + len(junk)] = junk
    for at, source in data.draw(st.lists(st.tuples(place, place), max_size=2)):
        changed[at & ~4095 : (at & ~4095) + 4096] = content[source & ~4095 : (source & ~4095) + 4096]
    assert names_in(changed[: data.draw(place | st.none())]).items() <= expected.items()


def test_recently_ended_allocation_is_still_checked(file):
    file.put(allocation(0), "dead", ended_at=time.time() + 60)
    file.commit()
    db = walked(file)
    for restarts in range(1, 9, 2):
        for step in (0, 1):
            file.put(allocation(0), "dead", ended_at=time.time() + 60, restarts=restarts + step)
            file.commit()
        assert rewrites(file, db) == [(alloc_id(0), "task")]
