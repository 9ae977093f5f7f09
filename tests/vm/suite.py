"""Runs passes of tests, each in a fresh guest and one guest to a core. Logs go to build/vm/."""

import argparse
import fnmatch
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tests.lab import programs
from tests.vm import guest, image
from tests.vm.passes import PASSES, SMOKE

RESULTS = image.CHECKOUT / "build/vm"
# Only to end a guest that hangs. On a slow or busy machine the longest pass needs over half of this.
TIMEOUT_SECONDS = 60 * 60


def fetch_programs(passes):
    """A guest has no network."""
    programs.consul()
    programs.nomad()
    if passes != [SMOKE]:
        programs.prometheus()
        programs.podman_driver()
        for version in programs.NOMAD_VERSIONS:
            programs.nomad(version)


def run_pass(each, payloads, follow):
    """Returns whether it passed. Its output is shown as it comes if `follow`, and otherwise if it fails."""
    started = time.monotonic()
    exchange = RESULTS / each.name
    shutil.rmtree(exchange, ignore_errors=True)
    exchange.mkdir(parents=True)
    each.prepare(exchange)
    try:
        stream = sys.stdout if follow else subprocess.DEVNULL
        payload = payloads[each.guest.machine, each.guest.bare]
        status = guest.run(each.guest, payload, each.command, exchange, TIMEOUT_SECONDS, stream)
        failure = status and f"status {status}"
    except guest.GuestFailed as error:
        failure = str(error)
    if failure and not follow:
        print((exchange / "output").read_text(errors="replace"))
    verdict = f"FAILED with {failure}" if failure else "passed"
    print(f"{each.name} {verdict} after {time.monotonic() - started:.0f} s; see {exchange}", flush=True)
    return not failure


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.vm.suite", description=__doc__)
    names = [each.name for each in PASSES]
    parser.add_argument(
        "patterns", nargs="*", default=["6.*"], metavar="PASS", help=f"a name or pattern: {', '.join(names)}"
    )
    parser.add_argument("--guests", type=int, default=len(os.sched_getaffinity(0)), help="how many at once")
    args = parser.parse_args()
    passes = [
        each for each in PASSES if any(fnmatch.fnmatch(each.name, pattern) for pattern in args.patterns)
    ]
    if not passes:
        parser.error(f"no pass matches; choose from {', '.join(names)}")
    with ThreadPoolExecutor(2) as pool:
        for step in [pool.submit(image.libraries), pool.submit(fetch_programs, passes)]:
            step.result()
    with ExitStack() as disks, ThreadPoolExecutor(args.guests) as pool:
        kinds = {(each.guest.machine, each.guest.bare) for each in passes}
        payloads = {kind: disks.enter_context(guest.staged(*kind)) for kind in kinds}
        passed = list(pool.map(lambda each: run_pass(each, payloads, follow=len(passes) == 1), passes))
    if failed := [each.name for each, ok in zip(passes, passed, strict=True) if not ok]:
        return f"Failed: {', '.join(failed)}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
