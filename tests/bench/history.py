"""What history takes, and how fast a full week of it answers. Beside real allocations, against atop.

The week is half an hour of a made-up host, recorded by the real recorder and repeated with later times.
"""

import argparse
import math
import subprocess
import tempfile
import time
from pathlib import Path

import msgspec

from allocscope.history import frames
from allocscope.history.archive import Archive
from allocscope.history.store import STEPS_BETWEEN_KEYS
from allocscope.history.stored_form import SEGMENT_SECONDS, SegmentName
from allocscope.history.writer import SegmentWriter
from tests.bench.measure import cpu_seconds, figure, print_table, ratio
from tests.lab import jobs, programs
from tests.lab.agent import ALLOCSCOPE, DEFAULT_PORT, Allocscope
from tests.lab.nomad import Cluster
from tests.lab.recording import MIDNIGHT, Recording
from tests.lab.sandbox import Lab
from tests.lab.working_host import WorkingHost

DAY = 86_400
READINGS_IN_A_WEEK = 7 * DAY // 10
# Keys are too rare to fall into a short span, so their share is added.
KEYS_PER_READING = 1 / STEPS_BETWEEN_KEYS + 10 / SEGMENT_SECONDS
RUNS = 3
# Wakes each second to compute and to log.
BUSY = "while :; do for n in $(seq $((RANDOM % 2000))); do :; done; echo $RANDOM; sleep 1; done"


def record_half_an_hour(directory, allocations):
    host = WorkingHost(allocations)
    with Recording(host, directory, judging=True) as recording:
        recording.run(SEGMENT_SECONDS // 10, host.work)
    return recording.pages[-1].count(b"\nallocscope_")


def repeat(source, target, days):
    """Only the two times at the head of each frame change."""
    head = msgspec.msgpack.Decoder(list[msgspec.Raw])
    paths = sorted(source.iterdir())
    segments = [[head.decode(each) for each in frames.unpack(path.read_bytes())] for path in paths]
    number = 0
    for shift in range(0, 1000 * days * DAY, 1000 * SEGMENT_SECONDS):
        for segment in segments:
            shifted = [
                [msgspec.msgpack.decode(each) + shift for each in frame[:2]] + frame[2:] for frame in segment
            ]
            name = SegmentName(number := number + 1, shifted[0][0] // 1000)
            (target / str(name)).write_bytes(
                b"".join(frames.pack(msgspec.msgpack.encode(each)) for each in shifted)
            )


def seconds_of(*arguments):
    def run():
        started = time.perf_counter()
        done = subprocess.run([ALLOCSCOPE, *map(str, arguments)], capture_output=True)
        assert done.returncode in (0, 1) and done.stdout, done.stderr
        return time.perf_counter() - started

    return figure([run() for _ in range(RUNS)], "s", 2)


def week(allocations, days):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        recorded, full = Path(name, "recorded"), Path(name, "full")
        series = record_half_an_hour(recorded, allocations)
        reading_bytes = sum(path.stat().st_blocks * 512 for path in recorded.iterdir()) / (
            SEGMENT_SECONDS // 10
        )
        full.mkdir()
        repeat(recorded, full, days)
        end = MIDNIGHT + days * DAY - 10
        with Recording(WorkingHost(0), full, cap=10**11, start=end + 10) as agent, agent.serving() as url:
            agent.run(1)
            source = "--agent", url
            print_table(
                [f"{allocations} busy allocations, {series:,} series, {days} days", "Figure"],
                ["A reading on disk", f"{reading_bytes:,.0f} B"],
                ["A week on disk", f"{reading_bytes * READINGS_IN_A_WEEK / 1e6:,.0f} MB"],
                # The last reading of a file is the slowest, as all before it are added up.
                ["`diagnose --at`, oldest file", seconds_of("diagnose", *source, "--at", MIDNIGHT + 1790)],
                ["`diagnose --at`, newest file", seconds_of("diagnose", *source, "--at", end)],
                ["`top --at`", seconds_of("top", *source, "--at", end)],
                ["`diagnose --since` 20 minutes", seconds_of("diagnose", *source, "--since", "20m")],
                ["`diagnose --since` a day", seconds_of("diagnose", *source, "--since", "1d")],
            )


def key_costs(directory):
    """The CPU seconds and the bytes of one key, written anew from the last reading."""
    *_, last = Archive.in_directory(directory).readings(0, 2**33)
    last = last._replace(columns=dict(last.columns))
    started = time.process_time()
    key = SegmentWriter(last).frame(last)
    return time.process_time() - started, len(key)


def beside_atop(allocations, minutes):
    """Two agents run side by side, and only one records. Nobody scrapes, so each takes its own readings."""
    with Lab(memory_mb=14_000) as lab:
        # Its helpers are small enough for hundreds of allocations.
        cluster = Cluster(lab, "1.3.14")
        recording = Allocscope(lab)
        started = time.monotonic()
        without = Allocscope(lab, "--history.size=0", port=DEFAULT_PORT + 1)
        directory, log = lab.directory / "history", lab.directory / "atop.raw"
        atop = lab.spawn([programs.atop(), "-w", log, "10"], env={"ATOPACCT": ""})
        for number in range(allocations // 10):
            cluster.run(jobs.service(f"job-{number}", BUSY, "exec", count=10, memory=16), timeout=300)

        def costs():
            stored = sum(path.stat().st_size for path in directory.iterdir())
            return *(cpu_seconds(each.pid) for each in (recording, without, atop)), stored, log.stat().st_size

        # A new agent judges more often. The span begins between two readings, so that it cuts none.
        age = time.monotonic() - started
        time.sleep(max(60, 10 * math.ceil(age / 10 + 1)) + 6 - age)
        before = costs()
        time.sleep(60 * minutes)
        on, off, theirs, our_bytes, their_bytes = (
            (b - a) / (6 * minutes) for a, b in zip(before, costs(), strict=True)
        )
        key_cpu, key_bytes = (each * KEYS_PER_READING for each in key_costs(directory))

    def cpu(name, seconds):
        share = ratio([seconds], [theirs]) if seconds > 0 else "lost in the noise"
        return [name, f"{1000 * seconds:.1f} ms", f"{1000 * theirs:.1f} ms", share]

    our_bytes += key_bytes
    print_table(
        [f"Each 10 s, beside {allocations} allocations", "allocscope", "atop", "Ratio"],
        cpu("CPU of the whole agent", on + key_cpu),
        cpu("CPU of the agent with `--history.size=0`", off),
        cpu("CPU of recording, which is the difference", on + key_cpu - off),
        ["Bytes", f"{our_bytes:,.0f}", f"{their_bytes:,.0f}", ratio([our_bytes], [their_bytes])],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocations", type=int, default=100)
    parser.add_argument("--days", type=int, default=7, help="0 leaves the made-up host out")
    parser.add_argument("--minutes", type=int, default=1, help="beside atop; 0 leaves that out")
    args = parser.parse_args()
    if args.days:
        week(args.allocations, args.days)
    if args.minutes:
        beside_atop(args.allocations, args.minutes)


if __name__ == "__main__":
    main()
