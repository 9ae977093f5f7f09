"""Snapshots: made, anonymized, opened anywhere, and never trusted."""

import json
import random
import re
import resource
import subprocess
import sys
import zlib
from pathlib import Path

import msgspec
import pytest

from allocscope.commands import snapshot as snapshot_command
from allocscope.history import frames
from allocscope.history.anonymize import KEPT_LABELS
from allocscope.history.archive import Archive
from allocscope.history.snapshot import CheckLine
from allocscope.model import metrics
from allocscope.model.sample import parse
from tests.lab.agent import ALLOCSCOPE
from tests.lab.recording import MIDNIGHT

# Written by the first release that recorded. Every later one must open them: never make them anew.
SAMPLES = Path(__file__).with_name("samples")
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


def test_only_labels_that_exist_are_exempt_from_anonymizing():
    served = {"le", *(label for each in metrics.TABLE for label in each.labels + each.owner_labels)}
    assert served >= KEPT_LABELS


@pytest.mark.parametrize("source", [("--from", SAMPLES / "v1.snapshot"), ("--history.dir", SAMPLES / "v1")])
def test_the_first_format_still_opens(command, source):
    status, document = command("diagnose", "--json", *source, "--at", STORM)
    (finding,) = (each for each in document["findings"] if each["kind"] == "consul-polling")
    culprit = finding["culprits"][0]
    assert (status, document["seconds"]) == (1, 70)
    assert (culprit["nomad_job"], culprit["alloc_id"][:8], culprit["pid"]) == ("checkout", "bf428e1d", 1002)
    assert "40 req/s" in finding["summary"]


def test_the_first_format_gives_every_series_as_it_was_served():
    *_, last = Archive.in_directory(SAMPLES / "v1").readings(0, STORM)
    served = parse((SAMPLES / "v1.txt").read_bytes(), 0).series
    assert {name: last.sample().series[name] for name in served} == served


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


def with_segments(*segments):
    about = json.loads((SAMPLES / "v1.snapshot").read_bytes().split(b"\n")[1])["about"]
    header = {"about": about, "segments": [[STORM - 900, len(each)] for each in segments]}
    return b"allocscope snapshot 1\n%b\n%b" % (json.dumps(header).encode(), b"".join(segments))


def framed(content):
    stream = zlib.compress(content if isinstance(content, bytes) else msgspec.msgpack.encode(content), 1)
    return len(stream).to_bytes(4, "little") + zlib.adler32(stream).to_bytes(4, "little") + stream


BOMBS = {
    "one frame": lambda: [framed(bytes(40 << 20))],
    "many frames": lambda: [framed([1, 1, {0: [bytes(20 << 20)]}, [], []]) * 50],
    "many segments": lambda: [framed([1, 1, {0: [bytes(20 << 20)]}, [], []])] * 200,
    "many names": lambda: [framed([1, 1, {}, [], ["ab"] * 400_000]) * 100],
    "many series": lambda: [framed([1, 1, {0: [[], 1, [], [0] * 3_000_000]}, [["m", 1]], ["a"]])],
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_one_that_expands_past_the_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path, bomb):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, [512 << 20] * 2)
        resource.setrlimit(resource.RLIMIT_CPU, [10] * 2)

    (tmp_path / "bomb").write_bytes(with_segments(*BOMBS[bomb]()))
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
        (b"allocscope snapshot 2\n", "a later allocscope"),
        (b"allocscope snapshot 1\n" + b"[" * 10**5, "header is damaged"),
        (with_segments(), "holds no history"),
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
    if isinstance(value, str) and chance.random() < 0.8:
        wrong = chance.choice(['""', '"\x1b[2J\u202e"', '"-1"', '"' + "9" * 5000 + '"', '"\\', '"²"'])
        parts = re.split(r'("[^"]*")', value)
        parts[chance.randrange(1, len(parts), 2) if len(parts) > 1 else 0] = wrong
        return "".join(parts)
    numbers = [0, 1, -1, 2**64 - 1, -(2**63), 10**14]
    return chance.choice(numbers if isinstance(value, int) else [*numbers, None, [], "", [[]]])


@pytest.mark.parametrize("seeds", [range(120), pytest.param(range(120, 6000), marks=pytest.mark.slow)])
def test_any_snapshot_gives_an_answer_or_one_line(tmp_path, command, seeds):
    whole = (SAMPLES / "v1.snapshot").read_bytes()
    decoded = [msgspec.msgpack.decode(each) for each in frames.unpack(whole.split(b"\n", 2)[2])]
    again = ["snapshot", "--anonymize", "--output", tmp_path / "again"]
    for seed in seeds:
        chance, changed = random.Random(seed), list(decoded)
        if seed % 5:
            for index in chance.choices([0, 0, 0, -1, -2, -3, -8], k=2):
                changed[index] = mutated(changed[index], chance)
            content = with_segments(b"".join(map(framed, changed)))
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
