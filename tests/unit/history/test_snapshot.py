"""Snapshots: made, anonymized, opened anywhere, and never trusted."""

import json
import random
import re
import resource
import shutil
import subprocess
import sys
import zlib
from functools import reduce
from pathlib import Path

import msgspec
import pytest

from allocscope.commands import snapshot as snapshot_command
from allocscope.findings.verdict import judge
from allocscope.history import frames
from allocscope.history.anonymize import KEPT_LABELS, anonymized
from allocscope.history.archive import Archive
from allocscope.history.segment import Segment
from allocscope.history.snapshot import CheckLine
from allocscope.history.stored_form import VERSION
from allocscope.model import metrics
from allocscope.model.sample import labels_of, parse
from allocscope.model.window import Window
from tests.casebook import book
from tests.lab.agent import ALLOCSCOPE
from tests.lab.recording import MIDNIGHT, Recording
from tests.lab.synthetic import Host

# Each was written when its format was new. Every later release must open them: never make them anew.
SAMPLES = Path(__file__).with_name("samples")
RECORDINGS = book.DIRECTORY / "recordings"
VERSIONS = range(1, VERSION + 1)
STORM = MIDNIGHT + 33 * 60
NAMES = (
    "checkout",
    "shop",
    "billing",
    "backup-tool",
    "node-1",
    "f00dcafe",
    "bf428e1d",
    "api",
    "vda",
    "/srv/x",
)


@pytest.fixture
def save(night, command, tmp_path, monkeypatch):
    monkeypatch.setattr(
        snapshot_command, "run_check", lambda _: [CheckLine("api", "warning", "/srv/x is shut")]
    )

    def run(*flags):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.snapshot"
        status, text = command("snapshot", "--history.dir", night[0], "--output", path, *flags)
        assert (status, text.startswith(f"Wrote {path}")) == (0, True), text
        return path

    return run


def unpacked(path):
    _, header, rest = path.read_bytes().split(b"\n", 2)
    return header + b"".join(frames.unpack(rest))


@pytest.mark.parametrize("flags", [("--at", STORM), ("--since", MIDNIGHT + 600, "--at", MIDNIGHT + 6000)])
def test_a_snapshot_gives_the_diagnosis_that_the_history_gave(night, command, save, flags):
    status, expected = command("diagnose", "--json", "--history.dir", night[0], *flags)
    found_status, found = command("diagnose", "--json", "--from", save(*flags))
    about = found.pop("snapshot")
    assert (found_status, found | {"notes": []}) == (status, expected | {"notes": []})
    assert (about["versions"]["kernel"], about["check"][0]["detail"]) == ("6.1.0", "/srv/x is shut")


def test_a_snapshot_holds_what_led_up_to_its_window(command, save):
    path = save("--at", STORM + 600)
    assert command("diagnose", "--from", path)[0] == 0
    assert command("diagnose", "--from", path, "--at", "10m")[0] == 1


def test_anonymizing_leaves_no_name_and_the_same_findings(command, save):
    plain, hidden = save("--at", STORM), save("--at", STORM, "--anonymize")
    assert all(name.encode() in unpacked(plain) for name in NAMES)
    words = set(re.findall(r'="([^"]*)"', unpacked(hidden).decode("latin-1")))
    assert [word for word in words if word.startswith(NAMES) and word != "node-1"] == []
    assert b"/srv/x" not in unpacked(hidden)
    before, after = (command("diagnose", "--json", "--from", path)[1]["findings"] for path in (plain, hidden))
    text = json.dumps(before)
    for label in ("alloc_id", "namespace", "nomad_job", "task_group", "task"):
        old, new = before[0]["culprits"][0][label], after[0]["culprits"][0][label]
        text = re.sub(rf'(?<=[" @/]){old}(?=[" @/])(?!":)', new, text)
    assert json.loads(text) == after


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.troubled.*")), ids=lambda path: path.stem)
def test_anonymizing_a_real_host_leaves_no_name_and_every_finding(path):
    def judged(readings):
        first, *later = (each.sample() for each in readings)
        window = reduce(Window.extend, later, Window(first))
        verdict = judge(window)
        found = {
            kind: (each.severity, each.cause, sorted(round(party.share, 6) for party in each.culprits))
            for kind, each in verdict.findings.items()
        }
        return window, (found, verdict.unknown.keys(), verdict.healthy)

    readings = list(Segment(path.read_bytes(), int(path.suffix[2:])))
    hidden = list(anonymized(lambda: readings))
    window, expected = judged(readings)
    assert judged(hidden)[1] == expected
    names = {*window.allocations, *(each.nomad_job for each in window.allocations.values())}
    labels = {text for each in hidden for series in each.sample().series.values() for text in series}
    # A job may be called like one of allocscope's own words.
    left = {value for text in labels for name, value in labels_of(text).items() if name not in KEPT_LABELS}
    assert names and not names & left


def test_a_snapshot_that_was_cut_short_says_so_and_gives_what_it_has(command, save):
    path = save("--since", MIDNIGHT, "--at", MIDNIGHT + 6000)
    path.write_bytes(path.read_bytes()[:-20_000])
    status, document = command("diagnose", "--json", "--from", path)
    assert (status, "cut short" in document["notes"][-1]) == (1, True)
    assert "cut short" in command("diagnose", "--from", path, "--at", "1m")[1]


def test_only_labels_that_exist_are_exempt_from_anonymizing():
    served = {"le", *(label for each in metrics.TABLE for label in each.labels + each.owner_labels)}
    assert served >= KEPT_LABELS


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("flag", "suffix"), [("--from", ".snapshot"), ("--history.dir", "")])
def test_every_format_still_opens(command, version, flag, suffix):
    status, document = command("diagnose", "--json", flag, SAMPLES / f"v{version}{suffix}", "--at", STORM)
    (finding,) = (each for each in document["findings"] if each["kind"] == "consul-polling")
    culprit = finding["culprits"][0]
    assert (status, document["seconds"]) == (1, 70)
    assert (culprit["nomad_job"], culprit["alloc_id"][:8], culprit["pid"]) == ("checkout", "bf428e1d", 1002)
    assert "40 req/s" in finding["summary"]


@pytest.mark.parametrize("version", VERSIONS)
def test_every_format_gives_every_series_as_it_was_served(version):
    *_, last = Archive.in_directory(SAMPLES / f"v{version}").readings(0, STORM)
    served = parse((SAMPLES / f"v{version}.txt").read_bytes(), 0).series
    assert {name: last.sample().series[name] for name in served} == served


def test_the_sample_of_the_second_format_can_be_read_backwards():
    data = next((SAMPLES / "v2").iterdir()).read_bytes()
    whole, headless = ([dict(each.sample().series) for each in Segment(x)] for x in (data, data[100:]))
    assert whole == headless != []


def test_an_upgraded_agent_goes_on_in_a_directory_of_the_first_format(tmp_path, command):
    directory = shutil.copytree(SAMPLES / "v1", tmp_path / "history")
    with Recording(Host(), directory, start=STORM + 600) as recording, recording.serving() as url:
        recording.run(9)
        document = command("diagnose", "--json", "--agent", url, "--since", STORM - 120)[1]
    assert [each["kind"] for each in document["timeline"]] == ["consul-polling"]
    assert [each["cause"] for each in document["gaps"]] == ["not-running"]
    assert sorted(path.suffix for path in directory.iterdir()) == [".v1", ".v2"]


@pytest.mark.parametrize("arguments", [["diagnose"], ["top", "--once"]])
def test_opening_one_needs_nothing_of_linux(arguments):
    code = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["ctypes", "fcntl", "resource", "pyroute2", "numpy", "curses"]))
        from allocscope.cli import main
        status = main()
        assert not [name for name in sys.modules if name.startswith("allocscope.kernel")]
        sys.exit(status)"""
    argv = [sys.executable, "-c", code, *arguments, "--from", SAMPLES / "v1.snapshot"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.stderr, "checkout" in done.stdout) == ("", True)


def with_segments(version, *segments):
    about = json.loads((SAMPLES / "v1.snapshot").read_bytes().split(b"\n")[1])["about"]
    header = {"about": about, "segments": [[STORM - 900, len(each)] for each in segments]}
    return b"allocscope snapshot %d\n%b\n%b" % (version, json.dumps(header).encode(), b"".join(segments))


def framed(version, content):
    stream = zlib.compress(content if isinstance(content, bytes) else msgspec.msgpack.encode(content), 1)
    header = len(stream).to_bytes(4, "little") + zlib.adler32(stream).to_bytes(4, "little")
    return frames.MARK * (version > 1) + header + stream


def holding(version, changes, names=(), labels=()):
    if version == 1:
        return framed(1, [1, 1, changes, names, labels])
    return framed(version, [1, 1, 1, 0, None, changes, dict(enumerate(names)), [*map(str.encode, labels)]])


BOMBS = {
    "one frame": lambda v: [framed(v, bytes(40 << 20))],
    "many frames": lambda v: [holding(v, {0: [bytes(20 << 20)]}) * 50],
    "many segments": lambda v: [holding(v, {0: [bytes(20 << 20)]})] * 200,
    "many that hold nonsense": lambda v: [framed(v, bytes(20 << 20))] * 200,
    "many that are damaged": lambda v: (
        [holding(v, {}) + (framed(v, bytes(60_000))[:-4] + b"oops") * 20] * 4096
    ),
    "many names": lambda v: [holding(v, {}, [], ["ab"] * 400_000) * 100],
    "many series": lambda v: [holding(v, {0: [[], 1, [], [0] * 3_000_000]}, [["m", 1]], ["a"])],
}


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("bomb", BOMBS)
def test_one_that_expands_past_the_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path, bomb, version):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, [512 << 20] * 2)
        resource.setrlimit(resource.RLIMIT_CPU, [10] * 2)

    (tmp_path / "bomb").write_bytes(with_segments(version, *BOMBS[bomb](version)))
    argv = [ALLOCSCOPE, "diagnose", "--from", tmp_path / "bomb"]
    done = subprocess.run(argv, capture_output=True, text=True, preexec_fn=cap)
    assert (done.returncode, bool(re.fullmatch(r".* expands to more than \d+ MiB\n", done.stderr))) == (
        2,
        True,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a snapshot"),
        (b"allocscope snapshot 1\r\n{}", "copied byte for byte"),
        (b"allocscope snapshot 3\n", "a later allocscope"),
        (b"allocscope snapshot 1\n" + b"[" * 10**5, "header is damaged"),
        (with_segments(VERSION), "holds no history"),
    ],
    ids=range(5),
)
def test_other_files_are_refused_in_one_line(tmp_path, command, content, message):
    (tmp_path / "file").write_bytes(content)
    status, text = command("diagnose", "--from", tmp_path / "file")
    assert (status, message in text, text.count("\n")) == (2, True, 1)


def mutated(value, chance):
    """Any part of a decoded frame may become something else, which checksums would not notice."""
    if isinstance(value, dict) and value and chance.random() < 0.9:
        key = chance.choice(list(value))
        return value | {key: mutated(value[key], chance)}
    if isinstance(value, list) and value and chance.random() < 0.9:
        index = chance.randrange(len(value))
        return [*value[:index], mutated(value[index], chance), *value[index + 1 :]]
    if isinstance(value, bytes) and chance.random() < 0.9:
        changed = mutated(value.decode(errors="replace"), chance)
        return changed.encode() + b"\xff" * chance.randrange(2) if isinstance(changed, str) else changed
    if isinstance(value, str) and chance.random() < 0.8:
        wrong = chance.choice(['""', '"\x1b[2J\u202e"', '"-1"', '"' + "9" * 5000 + '"', '"\\', '"²"'])
        parts = re.split(r'("[^"]*")', value)
        parts[chance.randrange(1, len(parts), 2) if len(parts) > 1 else 0] = wrong
        return "".join(parts)
    numbers = [0, 1, -1, 2**64 - 1, -(2**63), 10**14]
    return chance.choice(numbers if isinstance(value, int) else [*numbers, None, [], "", [[]]])


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 3000), marks=pytest.mark.slow)])
def test_any_snapshot_gives_an_answer_or_one_line(tmp_path, command, seeds, version):
    whole = (SAMPLES / f"v{version}.snapshot").read_bytes()
    unpack = frames.unpack if version > 1 else frames.unpack_row
    decoded = [msgspec.msgpack.decode(each) for each in unpack(whole.split(b"\n", 2)[2])]
    again = ["snapshot", "--anonymize", "--output", tmp_path / "again"]
    for seed in seeds:
        chance, changed = random.Random(seed), list(decoded)
        if seed % 5:
            for index in chance.choices([0, 0, 0, -1, -2, -3, -8], k=2):
                changed[index] = mutated(changed[index], chance)
            # Without its first key, it is read backwards.
            content = with_segments(
                version, b"".join(framed(version, each) for each in changed[seed % 5 == 1 :])
            )
        else:
            start = chance.randrange(len(whole) if seed % 2 else 400)
            content = (
                whole[:start] + chance.randbytes(chance.randrange(9)) + whole[start + chance.randrange(9) :]
            )
        (tmp_path / "file").write_bytes(content)
        arguments = chance.choice([["diagnose"], ["diagnose", "--since", "3m"], ["top", "--once"], again])
        status, text = command(*arguments, "--from", tmp_path / "file")
        assert status in (0, 1) or text.count("\n") == 1, seed
        assert text.replace("\n", "").isprintable(), seed
