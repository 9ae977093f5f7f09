"""The flags that turn a command to the fleet."""

import argparse

from allocscope.commands.flags import Once
from allocscope.errors import UserError
from allocscope.report.options import add_prometheus_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("looking across the fleet")
    group.add_argument(
        "--prometheus", action=Once, metavar="URL", help="read every node from this Prometheus"
    )
    group.add_argument("--node", action=Once, metavar="NAME", help="only this node: its name, id or instance")
    add_prometheus_arguments(group)


def is_asked(args: argparse.Namespace) -> bool:
    if args.prometheus is None and args.node is not None:
        raise UserError("--node chooses among the nodes of a Prometheus", "add --prometheus, or use --agent")
    return args.prometheus is not None
