"""`allocscope explain`: which code in a process, job or allocation causes the load."""

import argparse
import contextlib
from pathlib import Path

from allocscope.collector import following
from allocscope.commands import layout
from allocscope.commands.stacks import profile
from allocscope.commands.stacks.recorder import StackRecorder
from allocscope.commands.stacks.subject import current_names, find_named, find_process, parse_target
from allocscope.commands.stacks.symbols import Symbols
from allocscope.errors import UserError
from allocscope.kernel import host
from allocscope.model.text import printable
from allocscope.model.units import between
from allocscope.settings import from_arguments

# Two of an executor's scans.
DEFAULT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs root, and the distribution's BCC: python3-bpfcc or python3-bcc."
    parser.add_argument(
        "target", metavar="PID|JOB|ALLOC", help="a PID, a job's name, or the start of an allocation's id"
    )
    parser.add_argument(
        "--seconds",
        type=between(float, 1, 600),
        default=DEFAULT_SECONDS,
        metavar="N",
        help="how long to record (default: %(default)s; 65 covers the agent's snapshot)",
    )
    parser.add_argument(
        "--min-percent",
        type=between(float, 0, 100),
        default=5,
        metavar="P",
        help="leave out branches with a smaller share (default: %(default)s)",
    )
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="also write folded stacks, for a flame graph"
    )
    parser.add_argument("--json", action="store_true", help="print every stack as JSON")


def main(args: argparse.Namespace) -> int:
    target = parse_target(args.target)
    host.require_all()
    settings = from_arguments(argparse.Namespace())
    settings = settings._replace(collectors=settings.collectors & {"consul"} | {"statedb"})
    # BCC starts while the probes load.
    with contextlib.closing(Symbols()) as symbols, following(settings) as collector:
        names = current_names(collector)
        subject = (
            find_process(target, collector, names) if isinstance(target, int) else find_named(target, names)
        )
        symbols.wait_until_ready()
        if args.output:
            _write(args.output, "", "a")
        try:
            recorded = StackRecorder(collector, subject, symbols).record(args.seconds)
        finally:
            layout.progress("")
    if args.output:
        _write(args.output, profile.as_folded(recorded), "w")
    if args.json:
        layout.print_json(profile.as_json(recorded))
    else:
        layout.print_lines(profile.as_lines(recorded, args.min_percent / 100))
    return 0


def _write(path: Path, text: str, mode: str) -> None:
    """Appending nothing tries the path before the wait, and spares what the file holds."""
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"cannot write {printable(str(path))}: {error.strerror}") from None
