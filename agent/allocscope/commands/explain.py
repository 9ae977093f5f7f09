"""`allocscope explain`: which code in a process or allocation causes the load."""

import argparse
import contextlib
import time
from pathlib import Path

from allocscope.collector import Collector, following
from allocscope.commands import layout
from allocscope.commands.stacks import profile
from allocscope.commands.stacks.recorder import Recorder
from allocscope.commands.stacks.subject import Subject, find_allocation, find_process, parse_target
from allocscope.commands.stacks.symbols import Symbols
from allocscope.errors import UserError
from allocscope.kernel import host
from allocscope.model.sample import parse
from allocscope.model.text import printable
from allocscope.model.units import between
from allocscope.model.window import Window
from allocscope.settings import from_arguments

# Two of an executor's scans.
DEFAULT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs root, and the distribution's BCC: python3-bpfcc or python3-bcc."
    parser.add_argument("target", metavar="PID|ALLOC", help="a PID, or the start of an allocation's id")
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
    settings = from_arguments(argparse.Namespace())._replace(collectors=frozenset({"statedb"}))
    # BCC starts while the probes load.
    with contextlib.closing(Symbols()) as symbols, following(settings) as collector:
        subject = _find(target, collector)
        symbols.wait_until_ready()
        if args.output:
            _write(args.output, "", "a")
        try:
            recorded = Recorder(collector, subject, symbols).record(args.seconds)
        finally:
            layout.progress("")
    if args.output:
        _write(args.output, profile.as_folded(recorded), "w")
    if args.json:
        layout.print_json(profile.as_json(recorded))
    else:
        layout.print_lines(profile.as_lines(recorded, args.min_percent / 100))
    return 0


def _find(target: int | str, collector: Collector) -> Subject:
    names = Window(parse(b"".join(collector.render()), time.monotonic()))
    return (
        find_process(target, collector, names) if isinstance(target, int) else find_allocation(target, names)
    )


def _write(path: Path, text: str, mode: str) -> None:
    """Appending nothing tries the path before the wait, and spares what the file holds."""
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"cannot write {printable(str(path))}: {error.strerror}") from None
