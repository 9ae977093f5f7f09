"""What each guest of the suite runs.

A boot, and the first run of each program in it, cost half a minute. A pass therefore holds several files,
but no more than can be run again in a few minutes.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.lab import programs
from tests.vm import image, live, unpacked
from tests.vm.guest import Guest

PYTEST = ["pytest", "-v", "--tb=short", "--durations=10", "-p", "no:cacheprovider"]
# The tests of test_signals.py that look at nothing that `--hooks` changes.
SAME_WITH_ANY_HOOKS = "test_usage or loggers_are_named or oom_kills"


class Pass(NamedTuple):
    name: str
    guest: Guest
    command: list[str]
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


def inside(*names):
    return [f"tests/vm/inside/test_{name}.py" for name in names]


def tests(kernel, name, *arguments, options=""):
    return Pass(f"{kernel}-{name}", Guest(kernel, options), [*PYTEST, *arguments])


def live_tests(kernel, number, first="", until="~"):
    return tests(kernel, f"live-{number}", *live.selection(kernel, first, until))


def docker(kernel, site, *agents):
    chosen = " or ".join(f"[{each}" for each in agents)
    chosen = f"({chosen}) and not (([events or [tracepoint) and ({SAME_WITH_ANY_HOOKS}))"
    command = ["env", f"ALLOCSCOPE_GUEST_SITE={site}", *PYTEST, *inside("signals"), "-k", chosen]
    return Pass(f"{kernel}-docker-{site}", Guest(kernel), command)


SMOKE = Pass(
    "smoke",
    Guest("6.1"),
    [*PYTEST, *inside("service", "signals"), "-m", "not slow", "-k", "test_service or [first"],
)
SERVICE = inside("service", "consul")
# Their subject is systemd or our Python, which are the same under both kernels.
OF_SYSTEMD_ALONE = "dockers_sockets or watchdog or credential"
CONTAINERS = inside("containerd", "task_health", "podman")

# The longest come first, so that the cores finish together.
FULL = [
    live_tests("6.12", 1, until="l"),
    live_tests("6.1", 1, until="f"),
    live_tests("6.1", 2, "f", "l"),
    live_tests("6.12", 2, "l"),
    *(tests(kernel, "containers", *CONTAINERS) for kernel in image.KERNELS),
    live_tests("6.1", 3, "l", "s"),
    live_tests("6.1", 4, "s"),
    # Each kernel meets Docker here with every hook, and its other cgroup driver in test_task_health.py.
    docker("6.1", "systemd", "first", "late", "events", "tracepoint"),
    docker("6.12", "cgroupfs", "first", "events", "tracepoint", "restarted"),
    *(tests(kernel, "file-systems", *inside("file_systems")) for kernel in image.KERNELS),
    tests("6.1", "service", *SERVICE),
    Pass("6.1-package", Guest("6.1", bare=True), ["sh", "/mnt/package.sh"], prepare_packages),
    docker("6.1", "old-nomad", "first", "late"),
    # Debian's 6.12 has no memory controller for cgroup v1.
    tests("6.1", "cgroup-v1", *inside("task_health"), options="systemd.unified_cgroup_hierarchy=0 psi=0"),
    tests("6.12", "service", *SERVICE, "-k", f"not ({OF_SYSTEMD_ALONE})"),
    Pass(unpacked.ARM64, Guest(unpacked.ARM64), [*PYTEST, *inside("arm64")]),
    tests("6.12", "controller-off", *inside("controller_off"), options="cgroup_disable=memory psi=0"),
]
# Debian 11 will leave the mirrors, so this one runs only when it is named.
TOO_OLD = Pass(unpacked.TOO_OLD, Guest(unpacked.TOO_OLD), [*PYTEST, *inside("old_kernel")])
PASSES = (SMOKE, *FULL, TOO_OLD)
