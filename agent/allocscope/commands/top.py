"""`allocscope top`: a table of who causes which load."""

import argparse
import os
import sys

from allocscope.commands import layout, source, top_rows, top_table
from allocscope.model.units import between
from allocscope.model.window import Window

# Pollers and scanning executors wake every 5 s: in a shorter window they come and go.
DEFAULT_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "In the live table, ? lists the keys and the columns."
    parser.add_argument(
        "--by", choices=top_rows.GROUPINGS, default="owner", help="what a row sums (default: owner)"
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
        default=DEFAULT_SECONDS,
        metavar="N",
        help="the time over which rates are taken (default: %(default)s)",
    )
    parser.add_argument("--once", action="store_true", help="print one table and exit, as in a pipe")
    parser.add_argument("--json", action="store_true", help="print one table as JSON and exit")
    source.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    choice = top_table.Choice(args.by, args.sort, args.filter)
    interactive = sys.stdout.isatty() and sys.stdin.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    with source.connect(args) as agent:
        if interactive and not (args.once or args.json):
            from allocscope.commands import top_screen

            top_screen.show(agent, choice, args.seconds)
            return 0
        window = Window(agent.first).extend(agent.sample(at=agent.first.steady_time + args.seconds))

    rows = top_table.select(top_rows.rows(window, choice.grouping), choice)
    if args.json:
        layout.print_json(
            {
                "seconds": round(window.seconds, 3),
                "nodes": window.nodes,
                "unknown": top_table.unknown(window),
                "rows": [row.as_json() for row in rows],
            }
        )
    else:
        # In a pipe, grep must find every name, and the columns must not depend on the load.
        piped = not sys.stdout.isatty()
        width = None if piped and "COLUMNS" not in os.environ else layout.terminal_width()
        table = top_table.Table(rows, choice, width, whole_names=piped)
        heading = [layout.styled(line, layout.BOLD) for line in table.heading()]
        layout.print_lines([*top_table.summary(window), "", *heading, *map(table.line, rows)])
    return 0
