"""`allocscope diagnose`: say what is wrong, who does it, and what helps."""

import argparse
import math
import time
from functools import partial

from allocscope.commands import layout, looking_back, past, source
from allocscope.commands.diagnosis import as_json, as_lines
from allocscope.commands.fleet import diagnosis as fleet_diagnosis
from allocscope.commands.fleet import flags as fleet
from allocscope.findings.kinds import consul_connection_cap
from allocscope.findings.verdict import WINDOW_SECONDS, judge
from allocscope.model.units import between
from allocscope.model.window import Window

# Often enough to catch a peak of connections, and to notice early that the agent has gone.
SAMPLE_SECONDS = 10
# Enough to tell steady growth from one jump.
LEAST_STEPS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 1 with a warning or a critical finding, 2 after an error, else 0."
    parser.add_argument(
        "--seconds",
        type=between(float, 1, 3600),
        metavar="N",
        help="watch for this long, instead of judging the last minute that the agent has recorded;"
        " with --at or --since, the length of the window",
    )
    parser.add_argument("--all", action="store_true", help="list every culprit, not only the first few")
    parser.add_argument("--json", action="store_true", help="print JSON, with every culprit")
    parser.add_argument(
        "--consul.max-connections",
        dest="consul_cap",
        type=between(int, 1, 10**7),
        metavar="N",
        help="Consul's limits.http_max_conns_per_client (default: what the agent found, else 200)",
    )
    past.add_arguments(parser)
    fleet.add_arguments(parser)
    source.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    cap = (consul_connection_cap.KIND.name, consul_connection_cap.CAP.name)
    limits = {cap: args.consul_cap} if args.consul_cap else {}
    if fleet.is_asked(args):
        return fleet_diagnosis.main(args)
    if past.is_asked(args):
        return looking_back.main(args, partial(judge, limits=limits))
    with source.connect(args, recorded_seconds=0 if args.seconds else WINDOW_SECONDS) as agent:
        try:
            window = agent.recorded_window() or _watch(agent, args.seconds or WINDOW_SECONDS)
        finally:
            layout.progress("")
    verdict = judge(window, limits)
    if args.json:
        layout.print_json(as_json(window, verdict))
    else:
        layout.print_lines(as_lines(window, verdict, every_culprit=args.all))
    return int(verdict.harmful)


def _watch(agent: source.Source, seconds: float) -> Window:
    window = Window(agent.first)
    start, steps = (
        agent.first.steady_time,
        max(math.ceil(seconds / SAMPLE_SECONDS), min(int(seconds), LEAST_STEPS)),
    )
    for step in range(1, steps + 1):
        while (wait := start + seconds * step / steps - time.monotonic()) > 0:
            left = math.ceil(start + seconds - time.monotonic())
            layout.progress(f"Watching through {agent.name}: {left} s left")
            time.sleep(min(wait, 1))
        window.extend(agent.sample())
    return window
