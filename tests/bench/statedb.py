"""What following state.db costs, beside decoding all of it, and what its allocations cost in memory.

The file is made up, in the size and shape of Nomad 1.11's. Times are CPU time, the median of five.
"""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

from allocscope.nomad.statedb import StateDb
from tests.lab.fake_nomad_state import StateFile, alloc_id, allocation, encode

# Live and ended allocations.
CLIENTS = ((50, 0), (500, 0), (50, 2950), (500, 2500), (3000, 0))
RUNS = 5
# A decoder pays by the field, and a small job of Nomad's has about this many that are not read.
OTHER_FIELDS = {f"Field{number}": number for number in range(250)}
OTHER_KEYS = {
    b"acknowledged_state": encode("x" * 1400),
    b"alloc_consul_acl_token_identities": encode({"Tokens": []}),
    b"alloc_identities": encode({"Identities": []}),
}


def put(file, number, state, revision=0, restarts=0):
    job_fields = OTHER_FIELDS | {"Payload": revision}
    file.put(allocation(number, f"job{number % 20}", job_fields=job_fields), state, restarts=restarts)
    file.allocations[alloc_id(number)] |= OTHER_KEYS


def milliseconds(change, read):
    def run(revision):
        change(revision)
        started = time.process_time()
        read()
        return 1000 * (time.process_time() - started)

    return statistics.median(map(run, range(1, RUNS + 1)))


def measure(directory, live, ended):
    file = StateFile(directory)

    def snapshot(revision):
        for number in range(live + ended):
            put(file, number, "running" if number < live else "dead", revision)
        file.commit()

    def restart(revision):
        for step in range(2):
            put(file, 0, "running", restarts=2 * revision + step)
            file.commit()

    def arrive(revision):
        put(file, -revision, "pending")
        file.commit()

    snapshot(0)
    db = StateDb()
    tracemalloc.start()
    db.walk(file.fd)
    db.take_changes()
    kilobytes = tracemalloc.get_traced_memory()[0] / 1024
    tracemalloc.stop()
    times = [
        milliseconds(bool, lambda: StateDb().walk(file.fd)),
        *(milliseconds(change, lambda: db.walk(file.fd)) for change in (bool, restart, snapshot)),
        milliseconds(arrive, lambda: db.peek(file.fd)),
    ]
    assert len(db.allocations) == live + ended + RUNS and not db.damaged
    print(
        f"| {live} | {ended} | " + " | ".join(f"{each:.2f} ms" for each in times) + f" | {kilobytes:.0f} KB |"
    )


def main():
    columns = ["Live", "Ended", "Decode all", "Walk: no commit", "Walk: a task restarted"]
    columns += ["Walk: Nomad rewrote all", "Name a new one", "Memory"]
    print("| " + " | ".join(columns) + " |\n|" + " ---: |" * len(columns))
    for live, ended in CLIENTS:
        with tempfile.TemporaryDirectory() as directory:
            measure(Path(directory), live, ended)


if __name__ == "__main__":
    main()
