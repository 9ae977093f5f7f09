"""Show allocscope at work on real troubles of a Nomad client, in a lab that it removes afterwards."""

import argparse
import os
import subprocess
import sys
import time

from tests.lab import loads
from tests.lab.agent import ALLOCSCOPE
from tests.lab.sandbox import Lab
from tests.lab.scenario import Scenario
from tests.lab.support import Unavailable

STORIES = {
    "consul-polling": "fetches all of Consul's services and checks every 5 s",
    "proc-scans": "is idle, but its executors list /proc every 5 s",
    "statedb-syncs": "crashes every second, and Nomad syncs state.db each time",
    "cpu-over-reservation": "reserves 100 MHz and uses a third of a core",
    "cpu-under-reservation": "reserves 2,000 MHz and sleeps",
    "cpu-starved": "has to share its core with a job that spins far past its reservation",
    "memory-near-limit": "holds 120 of its 128 MB",
    "terminal-evals": "has finished, yet is evaluated whenever the node's eligibility changes",
}
FLOOD_SECONDS = 20


def show(scenario, *arguments, meanwhile=lambda: None):
    """Run an allocscope command on our own terminal. Returns its exit status."""
    print(f"\n$ allocscope {' '.join(arguments)}", flush=True)
    with scenario.lab.network():
        command = subprocess.Popen([ALLOCSCOPE, *arguments])
    while True:
        try:
            return command.wait(3)
        except subprocess.TimeoutExpired:
            meanwhile()


def run(args):
    started = time.monotonic()

    def progress(step):
        print(f"[{time.monotonic() - started:3.0f} s] {step}", flush=True)

    flood_ended = []

    def flood(scenario):
        progress(f"Letting a batch job flood its logs for {FLOOD_SECONDS} s, while nobody looks")
        scenario.cluster.run(loads.log_flood(seconds=FLOOD_SECONDS))
        flood_ended.append(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()))

    with Lab() as lab:
        scenario = Scenario(lab, args.finished, progress, before=flood)
        scenario.starve()
        print("\nWhat allocscope has to find, without being told:")
        for kind, story in STORIES.items():
            print(f"  {scenario.jobs[kind]['ID']:<15} {story}")
        window = ["--seconds", str(args.seconds)]
        found = show(scenario, "diagnose", *window, meanwhile=lambda: scenario.toggle_eligibility(1)) == 1
        shown = show(scenario, "top", "--once", "--by", "job") == 0
        print("\nThe flood of logs is long over, but the agent has recorded it:")
        recalled = show(scenario, "diagnose", "--at", *flood_ended, "--seconds", str(FLOOD_SECONDS)) == 1
        if args.shell:
            print(f"\nThis shell is on the lab's network; Prometheus is at {scenario.prometheus.url}.")
            print("Try `allocscope top` or `nomad status`. Leave the shell to end the demo.", flush=True)
            path = f"{ALLOCSCOPE.parent}:{scenario.cluster.client.argv[0].parent}:{os.environ['PATH']}"
            with lab.network():
                subprocess.run(["bash", "--norc"], env=lab.environment({"PATH": path, "TERM": "xterm"}))
    print()
    progress("Removed the lab")
    return 0 if found and shown and recalled else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.lab.demo", description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="how long diagnose watches (default 20)")
    parser.add_argument("--finished", type=int, default=200, help="finished batch allocations (default 200)")
    parser.add_argument("--shell", action="store_true", help="end in a shell on the lab's network")
    try:
        sys.exit(run(parser.parse_args()))
    except Unavailable as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
