"""Damage of any shape takes the frames that it touches, and never gives a wrong figure."""

import errno
import os
import random
import re
from itertools import pairwise
from typing import NamedTuple

import msgspec
import pytest

from allocscope.history import frames
from allocscope.history.archive import Archive
from allocscope.history.segment import Segment
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.sample import parse
from tests.lab.recording import MIDNIGHT, Recording
from tests.lab.synthetic import AGENT, Host

READINGS = 180


class Place(NamedTuple):
    start: int
    end: int
    reading: int
    is_key: bool


class Written(NamedTuple):
    data: bytes
    places: list[Place]
    # What /metrics served, by the time of the reading.
    served: dict


def ours(series):
    return {name: series[name] for name in series if name.startswith("allocscope_") and "history" not in name}


def write(directory, start, seed):
    """Allocations, processes and whole metrics come and go all the time."""
    host, chance, running, served = Host(), random.Random(seed), [], {}

    def churn():
        if chance.random() < 0.1 or not running:
            running.append(host.allocate(f"job-{chance.randrange(3)}"))
        if len(running) > 2:
            for owner in running.pop(chance.randrange(3)).pids:
                for table in (host.pids, *host.gauges.values()):
                    table.pop(owner, None)
        for owner in (AGENT, Owner("host", process=f"cron-{chance.randrange(60)}"), running[0].task):
            host.charge(metrics.CPU_SECONDS, owner, chance.randrange(1, 5000) * 10**6)
        host.gauges[metrics.MEMORY_ANON][running[-1].task] = 4096 * chance.randrange(10**5)
        host.gauges[metrics.ZOMBIES] = {running[0].task: 2} if chance.random() < 0.3 else {}
        if host.clock > 700:
            host.ask_consul(running[0].task, "/v1/agent/services", 3)

    with Recording(host, directory, start=start) as recording:
        for _ in range(READINGS):
            now = recording.now
            served[now] = ours(parse(recording.run(1, churn).pages[-1], 0).series)
    data = next(directory.iterdir()).read_bytes()
    edges = [*(found.start() for found in re.finditer(frames.MARK, data)), len(data)]
    heads = map(msgspec.msgpack.decode, frames.unpack(data))
    places = [Place(*ends, head[3], not head[4]) for ends, head in zip(pairwise(edges), heads, strict=True)]
    return Written(data, places, served)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write(tmp_path_factory.mktemp("written"), MIDNIGHT, 1)


@pytest.fixture(scope="module")
def older_file(tmp_path_factory):
    return write(tmp_path_factory.mktemp("older"), MIDNIGHT - 7 * 86_400, 2).data


def read_back(data, written, chance):
    """The numbers of the readings that are left. Those beside each gap, and some others, are compared."""
    found = {round(each.time - MIDNIGHT) // 10: each for each in Segment(data)}
    assert [*found] == sorted(found)
    assert all(each.time == MIDNIGHT + each.steady_time == MIDNIGHT + 10 * n for n, each in found.items())
    checked = [n for n in found if n - 1 not in found or n + 1 not in found or chance.random() < 0.02]
    for number in chance.sample(checked, len(checked)):
        assert ours(found[number].sample().series) == written.served[found[number].time], number
    return {*found}


def touched(written, start, end):
    return {each for each in written.places if each.start < end and start < each.end}


SHAPES = {
    "zeros": lambda size, chance, older: bytes(size),
    "ones": lambda size, chance, older: b"\xff" * size,
    "noise": lambda size, chance, older: chance.randbytes(size),
    "marks": lambda size, chance, older: (frames.MARK * size)[:size],
    "a deleted file's blocks": lambda size, chance, older: older[chance.randrange(len(older)) :][:size],
    "missing": lambda size, chance, older: b"",
    "longer": lambda size, chance, older: chance.randbytes(2 * size),
}
SEEDS = [range(12), pytest.param(range(12, 400), marks=pytest.mark.slow)]


def test_keys_stand_at_both_ends_and_every_ten_minutes(written):
    assert [each.reading for each in written.places if each.is_key] == [0, 60, 120, 179]


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_damage_in_one_place_loses_no_reading_that_it_did_not_touch(written, older_file, shape, seeds):
    data = written.data
    for seed in seeds:
        chance = random.Random(f"{shape}{seed}")
        size = chance.choice([2, 9, 64, 512, 4096, 4096, 16384])
        key = chance.choice([each for each in written.places if each.is_key])
        start = max(0, chance.choice([chance.randrange(len(data)), key.start - chance.randrange(size)]))
        damaged = data[:start] + SHAPES[shape](size, chance, older_file) + data[start + size :]
        lost = {*range(READINGS)} - read_back(damaged, written, chance)
        assert lost <= {each.reading for each in touched(written, start, start + size)}, seed


@pytest.mark.parametrize("seeds", SEEDS)
def test_damage_in_many_places_also_loses_what_lies_between_two_with_no_key(written, older_file, seeds):
    for seed in seeds:
        chance, damaged, hit = random.Random(seed), bytearray(written.data), set()
        for _ in range(chance.randrange(2, 9)):
            shape = SHAPES[chance.choice([*SHAPES][:5])]
            filling = shape(chance.choice([2, 64, 512, 4096]), chance, older_file)
            start = chance.randrange(len(damaged) - len(filling))
            damaged[start : start + len(filling)] = filling
            hit |= touched(written, start, start + len(filling))
        broken = [each.reading for each in hit if not each.is_key]
        keys = [each.reading for each in written.places if each.is_key and each not in hit]
        due = {
            number
            for number in range(READINGS)
            for key in keys
            if not any(min(key, number) < step <= max(key, number) for step in broken)
        }
        assert read_back(bytes(damaged), written, chance) >= due, seed


def test_zeros_that_would_unpack_to_very_much_are_only_damage(written):
    run = frames.pack(b"ab" * 10**6)[:200] + bytes(2 * 10**6)
    middle = written.places[90].start
    assert (
        len(read_back(written.data[:middle] + run + written.data[middle:], written, random.Random(0)))
        == READINGS
    )


def test_a_frame_that_is_wholly_gone_is_made_up_for_by_its_neighbours(written):
    for start, end, *_ in [*written.places[:3], *written.places[59:64], *written.places[-2:]]:
        damaged = written.data[:start] + bytes(end - start) + written.data[end:]
        assert len(read_back(damaged, written, random.Random(start))) == READINGS


def test_blocks_in_the_wrong_order_or_written_twice_lose_only_the_frames_that_they_cut(written):
    blocks = [written.data[start : start + 4096] for start in range(0, len(written.data), 4096)]
    blocks[3:5] = blocks[4], blocks[3], blocks[4]
    assert len(read_back(b"".join(blocks), written, random.Random(0))) >= READINGS - 30


def test_every_reading_that_is_worked_out_backwards_is_as_it_was_served(written):
    closing_key = written.places[-1]
    steps = [written.data[start:end] for start, end, _, is_key in written.places if not is_key]
    found = list(Segment(b"".join(steps) + written.data[closing_key.start :]))
    assert {each.time: ours(each.sample().series) for each in found[::-9]}.items() <= written.served.items()
    assert {each.time: ours(each.sample().series) for each in found} == written.served


def test_a_sector_that_the_disk_cannot_read_takes_only_its_frames(written, tmp_path, monkeypatch):
    def read(descriptor, size, start, read=os.pread):
        if start <= 8192 < start + size:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(descriptor, size, start)

    (tmp_path / f"0000000001-{MIDNIGHT}.v2").write_bytes(written.data)
    monkeypatch.setattr(os, "pread", read)
    left = {round(each.time - MIDNIGHT) // 10 for each in Archive.in_directory(tmp_path).readings(0, 2**33)}
    assert set() < {*range(READINGS)} - left <= {each.reading for each in touched(written, 8192, 12288)}
