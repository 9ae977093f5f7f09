"""Runs passes of tests, each in a fresh guest and one guest to a core. Logs go to build/vm/."""

import argparse
import fnmatch
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.lab import programs
from tests.vm import guest, image, unpacked

RESULTS = image.CHECKOUT / "build/vm"
TIMEOUT_SECONDS = 60 * 60
PYTEST = ["pytest", "-v", "--tb=short", "--durations=10", "-p", "no:cacheprovider"]
SERVICE, SIGNALS = "tests/vm/inside/test_service.py", "tests/vm/inside/test_signals.py"
FILE_SYSTEMS = "tests/vm/inside/test_file_systems.py"
TASK_HEALTH = "tests/vm/inside/test_task_health.py"
CONSUL = "tests/vm/inside/test_consul.py"
RUNTIMES = ["tests/vm/inside/test_podman.py", "tests/vm/inside/test_containerd.py"]

# Live tests that can mean nothing in the guest, and why.
NOT_IN_GUEST = {
    **dict.fromkeys(
        ("tests/live/test_dashboards.py", "tests/live/test_demo.py", "tests/live/test_diagnose.py"),
        "judge the rates of the demo's loads, which need a CPU at full speed",
    ),
    "tests/live/test_explain.py": "needs BCC; test_explain_probe.py covers the kernel's side",
}


class Pass(NamedTuple):
    name: str
    kernel: str
    command: list[str]
    bare: bool = False
    # Puts what the command needs into the exchange directory.
    prepare: Callable[[Path], None] = lambda exchange: None


def prepare_packages(exchange):
    package = (sys.executable, image.CHECKOUT / "packaging/package.py")
    for release, name in enumerate(("first.deb", "second.deb"), start=1):
        output = exchange / "packages"
        image.run(*package, f"--release={release}", output)
        next(output.glob("*.deb")).rename(exchange / name)
        shutil.rmtree(output)
    # One file, since the exchange directory is slow for many.
    image.run(*package, "--tree=/usr/local", output)
    shutil.make_archive(exchange / "tree", "tar", output)
    shutil.rmtree(output)
    for script in (Path(__file__).with_name("package.sh"), image.CHECKOUT / "packaging/install.sh"):
        shutil.copy(script, exchange)
    (exchange / "nomad").symlink_to(programs.nomad(programs.OLDEST_NOMAD))


def site(kernel, name, *agents):
    command = [
        "env",
        f"ALLOCSCOPE_GUEST_SITE={name}",
        *PYTEST,
        SIGNALS,
        "-k",
        " or ".join(f"[{each}" for each in agents),
    ]
    return Pass(f"{kernel}-docker-{name}", kernel, command)


LIVE = [*PYTEST, "tests/live", "-m", "not slow", *(f"--deselect={test}" for test in NOT_IN_GUEST)]
SMOKE = Pass("smoke", "6.1", [*PYTEST, SERVICE, SIGNALS, "-m", "not slow", "-k", "test_service or [first"])
# The longest come first, so that the cores finish together.
FULL = [
    *(Pass(f"{kernel}-live", kernel, LIVE) for kernel in image.KERNELS),
    *(site(kernel, "systemd", "first", "late", "events", "tracepoint") for kernel in image.KERNELS),
    *(site(kernel, "cgroupfs", "first", "restarted") for kernel in image.KERNELS),
    site("6.1", "old-nomad", "first", "late"),
    *(Pass(f"{kernel}-runtimes", kernel, [*PYTEST, *RUNTIMES]) for kernel in image.KERNELS),
    *(Pass(f"{kernel}-file-systems", kernel, [*PYTEST, FILE_SYSTEMS]) for kernel in image.KERNELS),
    *(Pass(f"{kernel}-task-health", kernel, [*PYTEST, TASK_HEALTH]) for kernel in image.KERNELS),
    Pass(unpacked.ARM64, unpacked.ARM64, [*PYTEST, "tests/vm/inside/test_arm64.py"]),
    *(Pass(f"{kernel}-service", kernel, [*PYTEST, SERVICE, CONSUL]) for kernel in image.KERNELS),
    Pass("6.1-package", "6.1", ["sh", "/mnt/package.sh"], bare=True, prepare=prepare_packages),
]
# Debian 11 will leave the mirrors, so this one runs only when it is named.
TOO_OLD = Pass(unpacked.TOO_OLD, unpacked.TOO_OLD, [*PYTEST, "tests/vm/inside/test_old_kernel.py"])
PASSES = (SMOKE, *FULL, TOO_OLD)


def fetch_programs(passes):
    """A guest has no network."""
    programs.consul()
    programs.nomad()
    if passes != [SMOKE]:
        programs.prometheus()
        programs.podman_driver()
        for version in programs.NOMAD_VERSIONS:
            programs.nomad(version)


def run_pass(each, follow):
    """Returns whether it passed. Its output is shown as it comes if `follow`, and otherwise if it fails."""
    started = time.monotonic()
    exchange = RESULTS / each.name
    shutil.rmtree(exchange, ignore_errors=True)
    exchange.mkdir(parents=True)
    each.prepare(exchange)
    try:
        stream = sys.stdout if follow else subprocess.DEVNULL
        status = guest.run(each.kernel, each.command, exchange, TIMEOUT_SECONDS, each.bare, stream)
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
    with ThreadPoolExecutor(args.guests) as pool:
        passed = list(pool.map(lambda each: run_pass(each, follow=len(passes) == 1), passes))
    if failed := [each.name for each, ok in zip(passes, passed, strict=True) if not ok]:
        return f"Failed: {', '.join(failed)}"
    return 0


if __name__ == "__main__":
    sys.exit(main())
