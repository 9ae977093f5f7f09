"""What following state.db costs, and what its allocations cost in memory.

A real Nomad runs a small service and a small batch job. Their buckets are then copied into a large file,
under new ids and job names. Times are CPU time, the median of five.
"""

import os
import re
import statistics
import tempfile
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from allocscope.nomad import statedb
from allocscope.nomad.bolt import Snapshot
from allocscope.nomad.statedb import StateDb
from tests.bench.measure import print_table
from tests.lab import jobs
from tests.lab.fake_nomad_state import StateFile, alloc_id, encode
from tests.lab.nomad import Cluster
from tests.lab.sandbox import Lab

VERSIONS = ("1.11.3", "1.3.14")
# Live and ended allocations.
CLIENTS = ((500, 0), (500, 2500), (3000, 0))
JOBS = 100
RUNS = 5
LIVE, ENDED = jobs.service("live-job"), jobs.batch("ended-job")


def as_tree(snapshot, bucket):
    contents = snapshot.read(bucket)
    return contents.values | {key: as_tree(snapshot, each) for key, each in contents.buckets.items()}


def real_buckets(lab, version):
    """For the live job and the ended one: its id, and its allocation's id and bucket."""
    cluster = Cluster(lab, version, drivers=("raw_exec",))
    ids = {job["ID"]: cluster.run(job)[0] for job in (LIVE, ENDED)}
    cluster.client.stop()
    with lab.inside(cluster.state_db).open("rb") as file:
        snapshot = Snapshot(file.fileno())
        tree = as_tree(snapshot, snapshot.top().buckets[b"allocations"])
    return [(job, key, tree[key.encode()]) for job, key in ids.items()]


def replaced(value, old, new):
    if isinstance(value, dict):
        return {key: replaced(each, old, new) for key, each in value.items()}
    return value.replace(old, new)


def milliseconds(read, change=bool):
    def run(revision):
        change(revision)
        started = time.process_time()
        read()
        return 1000 * (time.process_time() - started)

    return statistics.median(map(run, range(1, RUNS + 1)))


def bare_first_read(file):
    """The first read's calls of pread and of the decoders, and nothing else."""
    calls = []
    pread = os.pread
    with mock.patch("os.pread", lambda *arguments: calls.append(arguments) or pread(*arguments)):
        StateDb().walk(file.fd)
    bucket = next(iter(file.allocations.values()))

    def replay():
        for arguments in calls:
            pread(*arguments)
        for _ in file.allocations:
            statedb._decode_alloc(bucket[b"alloc"])
            statedb._decode_task(bucket[b"task-main"][b"task_state"])

    return milliseconds(replay)


def measure(file, models, live, ended):
    def add(number):
        job, key, bucket = models[number >= live]
        bucket = replaced(bucket, key.encode(), alloc_id(number).encode())
        file.allocations[alloc_id(number)] = replaced(bucket, encode(job), encode(f"{job}-{number % JOBS}"))

    def restart(revision):
        task = file.allocations[alloc_id(0)][b"task-main"]
        for step in range(2):
            count = b"Restarts" + encode(2 * revision + step)
            task[b"task_state"] = re.sub(b"(?s)Restarts.", count, task[b"task_state"])
            file.commit()

    def snapshot(revision):
        """Nomad writes each `alloc` value again, its maps in a new order. Here an unread byte differs."""
        for bucket in file.allocations.values():
            bucket[b"alloc"] = re.sub(b"(?s)Priority.", b"Priority" + encode(revision), bucket[b"alloc"])
        file.commit()

    def arrive(revision):
        add(-revision)
        file.commit()

    for number in range(live + ended):
        add(number)
    file.commit()
    db = StateDb()
    tracemalloc.start()
    db.walk(file.fd)
    db.take_changes()
    kilobytes = tracemalloc.get_traced_memory()[0] / 1024
    tracemalloc.stop()
    times = [
        milliseconds(lambda: StateDb().walk(file.fd)),
        bare_first_read(file),
        *(milliseconds(lambda: db.walk(file.fd), change) for change in (bool, restart, snapshot)),
        milliseconds(lambda: db.peek(file.fd), arrive),
    ]
    assert len(db.allocations) == live + ended + RUNS and not db.damaged
    assert sum(not each.live for each in db.allocations.values()) == ended
    assert len(db.take_changes().rewrites) == RUNS * (1 + live + ended)
    return [*(f"{each:.2f} ms" for each in times), f"{kilobytes:.0f} KB"]


def main():
    with ExitStack() as labs:
        models = {version: real_buckets(labs.enter_context(Lab()), version) for version in VERSIONS}
    time.sleep(statedb.SETTLE_SECONDS)
    rows = []
    for version in VERSIONS:
        for live, ended in CLIENTS:
            with tempfile.TemporaryDirectory() as directory:
                file = StateFile(Path(directory))
                rows.append([version, live, ended, *measure(file, models[version], live, ended)])
                file.close()
    heading = ["Nomad", "Live", "Ended", "First read", "Its bare reads and decoding", "No commit"]
    heading += ["A task restarted", "Nomad's snapshot rewrote all", "Name a new one", "Memory"]
    print_table(heading, *rows)


if __name__ == "__main__":
    main()
