"""`allocscope top`: a table of who causes which load."""

import argparse
import contextlib
import os
import sys
from functools import partial

from allocscope.commands import layout, past, source, top_rows, top_table
from allocscope.commands.fleet import flags as fleet
from allocscope.commands.fleet.feed import FleetFeed
from allocscope.commands.top_feed import Feed, HostFeed, HostView, View
from allocscope.commands.top_table import Choice
from allocscope.errors import UserError
from allocscope.model.units import between
from allocscope.model.window import Window

DEFAULT_SECONDS = source.SHORTEST_WINDOW_SECONDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "In the live table, ? lists the keys and the columns."
    parser.add_argument(
        "--by",
        choices=(*top_rows.GROUPINGS, "node"),
        help="what a row sums (default: owner; in the fleet, node)",
    )
    parser.add_argument(
        "--sort", choices=top_table.SORTS, default="cpu", metavar="COLUMN", help="%(choices)s (default: cpu)"
    )
    parser.add_argument(
        "--filter", default="", metavar="TEXT", help="only rows with this in a name, id or PID"
    )
    parser.add_argument(
        "--seconds",
        type=between(float, 1, 300),
        metavar="N",
        help="the time over which rates are taken (default: 5 to 15, as the agent has recorded)",
    )
    parser.add_argument("--once", action="store_true", help="print one table and exit, as in a pipe")
    parser.add_argument("--json", action="store_true", help="print one table as JSON and exit")
    past.add_arguments(parser)
    fleet.add_arguments(parser)
    source.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    choice = Choice(args.by or "", args.sort, args.filter)
    if args.by == "node" and not fleet.is_asked(args):
        raise UserError("--by node is for a fleet", "add --prometheus")
    interactive = sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    once = args.once or args.json or not interactive
    with contextlib.ExitStack() as stack:
        feed, view = _begin(args, choice, once, stack)
        if view:
            if args.by and args.by not in view.groupings:
                raise UserError(
                    f"these rows can be summed only by {' or '.join(view.groupings)}",
                    "for the others, add --node and scrape with level=alloc",
                )
            choice.grouping = args.by or view.groupings[0]
        if view and once:
            _print(view, choice, args.json)
        else:
            from allocscope.commands import top_screen

            top_screen.show(feed, view, choice)
    return 0


def _begin(
    args: argparse.Namespace, choice: Choice, once: bool, stack: contextlib.ExitStack
) -> tuple[Feed, View | None]:
    """With the first view, unless the live screen has yet to measure it."""
    seconds = args.seconds or DEFAULT_SECONDS
    feed: Feed
    if fleet.is_asked(args):
        feed = FleetFeed(args, choice)
        return feed, feed.view()

    def connect() -> source.Source:
        return stack.enter_context(source.connect(args, 0 if args.seconds else seconds))

    if past.is_asked(args):
        archive, start, end, _ = past.open_past(args, seconds)
        has_present = args.snapshot is None and args.history_directory is None
        reopen = partial(past.open_archive, args) if has_present else lambda: archive
        feed = HostFeed(reopen, connect if has_present else None, end - start)
        feed.begin_in_past(archive, end)
        return feed, feed.view()
    agent = connect()
    feed = HostFeed(partial(past.open_archive, args), connect, seconds)
    if not once:
        feed.begin_live(agent)
        return feed, None
    if not (window := agent.recorded_window()):
        window = Window(agent.first).extend(agent.sample(at=agent.first.steady_time + seconds))
    return feed, HostView(window)


def _print(view: View, choice: Choice, as_json: bool) -> None:
    rows = top_table.select(view.rows(choice.grouping), choice)
    if as_json:
        layout.print_json(view.as_json() | {"rows": [row.as_json() for row in rows]})
    else:
        # In a pipe, grep must find every name, and the columns must not depend on the load.
        piped = not sys.stdout.isatty()
        width = None if piped and "COLUMNS" not in os.environ else layout.terminal_width()
        table = top_table.Table(rows, choice, width, whole_names=piped)
        heading = [layout.styled(line, layout.BOLD) for line in table.heading()]
        layout.print_lines(
            [*view.summary(), *filter(None, [view.notice]), "", *heading, *map(table.line, rows)]
        )
