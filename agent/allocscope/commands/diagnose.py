"""`allocscope diagnose`: watch for a while, then print findings and remedies."""

import argparse
import math
import time

from allocscope import settings
from allocscope.commands import layout, source
from allocscope.commands.diagnosis import as_json, as_lines
from allocscope.findings import thresholds
from allocscope.findings.consul import Crowding
from allocscope.findings.verdict import judge
from allocscope.model.units import between
from allocscope.model.window import Window

# Often enough to catch a peak of connections, and to notice early that the agent has gone.
SAMPLE_SECONDS = 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 without findings, 1 with findings, 2 after an error."
    parser.add_argument(
        "--seconds",
        type=between(float, 1, 3600),
        default=thresholds.WINDOW_SECONDS,
        metavar="N",
        help="how long to watch (default: %(default)s, which covers Nomad's 60 s snapshot)",
    )
    parser.add_argument("--all", action="store_true", help="list every culprit, not only the first few")
    parser.add_argument("--json", action="store_true", help="print JSON, with every culprit")
    parser.add_argument(
        "--consul.max-connections",
        dest="consul_cap",
        type=between(int, 1, 10**7),
        default=thresholds.CONSUL_CONNECTION_CAP,
        metavar="N",
        help="Consul's limits.http_max_conns_per_client (default: %(default)s)",
    )
    source.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    consul_ports = settings.from_arguments(args).consul_ports
    with source.connect(args) as agent:
        crowding = Crowding(args.consul_cap, consul_ports if agent.local else ())
        try:
            window = _watch(agent, args.seconds, crowding)
        finally:
            layout.progress("")
    verdict = judge(window, crowding)
    if args.json:
        layout.print_json(as_json(window, verdict))
    else:
        layout.print_lines(as_lines(window, verdict, every_culprit=args.all))
    return 1 if verdict.findings else 0


def _watch(agent: source.Source, seconds: float, crowding: Crowding) -> Window:
    window = Window(agent.first)
    crowding.observe(agent.first)
    start, steps = agent.first.steady_time, math.ceil(seconds / SAMPLE_SECONDS)
    for step in range(1, steps + 1):
        while (wait := start + seconds * step / steps - time.monotonic()) > 0:
            left = math.ceil(start + seconds - time.monotonic())
            layout.progress(f"Watching through {agent.name}: {left} s left")
            time.sleep(min(wait, 1))
        crowding.observe(window.extend(agent.sample()).last)
    return window
