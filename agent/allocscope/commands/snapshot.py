"""`allocscope snapshot`: one file with a window, the output of `check` and the versions."""

import argparse
import platform
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from allocscope import __version__
from allocscope.commands import layout, past, source
from allocscope.commands.flags import Once
from allocscope.findings.verdict import WINDOW_SECONDS
from allocscope.history import snapshot
from allocscope.history.anonymize import anonymized
from allocscope.history.reading import Reading
from allocscope.history.snapshot import About, CheckLine
from allocscope.model import metrics
from allocscope.model.moments import clock_time
from allocscope.model.text import printable
from allocscope.model.units import size
from allocscope.model.window import Window
from allocscope.report import files

# Without --since, this much comes with the window, so that whoever opens it can see what led up to it.
LEAD_UP_SECONDS = 15 * 60


class _Checks(msgspec.Struct):
    checks: list[CheckLine]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Open it with 'allocscope diagnose --from FILE' or 'allocscope top --from FILE'."
    parser.add_argument(
        "--output", action=Once, type=Path, metavar="FILE", help="default: allocscope-TIME.snapshot"
    )
    parser.add_argument("--anonymize", action="store_true", help="replace every name and id")
    past.add_arguments(parser)
    source.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if args.output:
        files.check(args.output)
    chosen = past.open_past(args, WINDOW_SECONDS)
    archive, start, end, _ = chosen
    first = start - (WINDOW_SECONDS if args.since else LEAD_UP_SECONDS)
    if not (found := deque(archive.readings(start, end), maxlen=1)):
        raise archive.nothing_between(start, end)
    last = found[0]

    def readings() -> Iterator[Reading]:
        return archive.readings(first, end)

    checks = chosen.about.check if chosen.about else run_check(args)
    if args.anonymize:
        # The details name paths, addresses and jobs.
        checks = [CheckLine(each.name, each.status) for each in checks]
    was_anonymous = bool(chosen.about and chosen.about.anonymized)
    about = About(start, end, args.anonymize or was_anonymous, _versions(Window(last.sample())), checks)
    content = snapshot.encode(about, anonymized(readings) if args.anonymize else readings())
    path = args.output or Path(time.strftime("allocscope-%Y%m%dT%H%M%SZ.snapshot", time.gmtime(end)))
    files.replace(path, content)
    begins = next(readings()).time
    span = f"{clock_time(begins)} to {clock_time(last.time, beside=begins)}"
    lines = [f"Wrote {path} ({size(len(content))}): {span}."]
    if not about.anonymized:
        lines.append("It names your jobs, tasks, processes and node. --anonymize replaces those names.")
    layout.print_lines(map(printable, lines))
    return 0


def _versions(window: Window) -> dict[str, str]:
    """Those of the host that was recorded, and of this command."""

    def served(metric: metrics.Metric, label: str) -> str:
        return ", ".join(sorted(window.now(metric).by(label)))

    return {
        "allocscope": served(metrics.BUILD_INFO, "version"),
        "python": served(metrics.BUILD_INFO, "python_version"),
        "kernel": served(metrics.KERNEL_INFO, "release"),
        "nomad": served(metrics.NODE_INFO, "nomad_version"),
        "command": __version__,
    }


def run_check(args: argparse.Namespace) -> list[CheckLine]:
    if platform.system() != "Linux" or not source.Agent.from_arguments(args).address.is_local:
        return [CheckLine("check", "skipped", "the snapshot was made on another host than the agent's")]
    # -P: no code from the working directory.
    done = subprocess.run([sys.executable, "-P", "-m", "allocscope", "check", "--json"], capture_output=True)
    try:
        return msgspec.json.decode(done.stdout, type=_Checks).checks
    except msgspec.DecodeError:
        return [CheckLine("check", "failed", done.stderr.decode(errors="replace")[-2000:])]
