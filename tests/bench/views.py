"""What `top --once` and `diagnose` add to their window, from the start of the process to its exit."""

import argparse
import itertools
import statistics
import subprocess
import time

from prometheus_client.parser import text_string_to_metric_families

from allocscope.model.sample import labels_of, parse
from tests.lab.agent import ALLOCSCOPE
from tests.lab.synthetic import BusyHost, serving

COMMANDS = (("top", "--once"), ("top", "--json"), ("diagnose",), ("diagnose", "--json"))
WINDOW_SECONDS = 1
RUNS = 3
# Three owners each: the last has 5,000.
ALLOCATIONS = (10, 500, 1667)


def added_seconds(url, command):
    def run():
        started = time.perf_counter()
        argv = [ALLOCSCOPE, *command, f"--agent={url}", f"--seconds={WINDOW_SECONDS}"]
        result = subprocess.run(argv, capture_output=True)
        assert result.returncode in (0, 1) and result.stdout, result.stderr
        return time.perf_counter() - started - WINDOW_SECONDS

    return statistics.median(run() for _ in range(RUNS))


def print_row(name, url):
    print(f"| {name} | " + " | ".join(f"{added_seconds(url, command):.2f} s" for command in COMMANDS) + " |")


def compare_parsers(scrape):
    started = time.process_time()
    labels = [labels_of(text) for family in parse(scrape, 0).series.values() for text in family]
    ours = time.process_time() - started
    list(text_string_to_metric_families(scrape.decode()))
    theirs = time.process_time() - started - ours
    print(f"\nParsing {len(labels):,} series takes {1000 * ours:.0f} ms;", end=" ")
    print(f"prometheus-client takes {theirs / ours:.0f} times as long.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agent", metavar="URL", help="time a running agent instead of made-up hosts")
    args = parser.parse_args()
    print("| Added to the window by | " + " | ".join(f"`{' '.join(command)}`" for command in COMMANDS) + " |")
    print("|---" * (len(COMMANDS) + 1) + "|")
    if args.agent:
        print_row(args.agent, args.agent)
        return
    scrapes = {}
    for allocations in ALLOCATIONS:
        host = BusyHost(allocations)
        # Rendered beforehand, so that the time is the command's own. Each run reads the two in turn.
        scrapes[allocations] = pair = [host.scrape(), host.scrape()]
        series = pair[1].count(b"\nallocscope_")
        with serving(itertools.cycle(pair).__next__) as url:
            print_row(f"{allocations:,} allocations, {series:,} series", url)
    compare_parsers(scrapes[500][1])


if __name__ == "__main__":
    main()
