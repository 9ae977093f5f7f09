"""The real programs, fetched once into a cache outside the checkout. Nothing is installed on the host.

`python -m tests.lab.programs [NAME[=VERSION]...]` fills the cache and prints the paths.
"""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab.support import Unavailable, file_lock, timeout_paused

CACHE = Path(os.environ.get("ALLOCSCOPE_LAB_CACHE", "/var/cache/allocscope-lab"))
NOMAD_VERSIONS = ("1.3.14", "1.4.9", "1.5.6", "1.6.3", "1.7.7", "1.9.7", "1.11.2", "1.11.3")
OLDEST_NOMAD, NEWEST_NOMAD = NOMAD_VERSIONS[0], NOMAD_VERSIONS[-1]


def nomad(version=NEWEST_NOMAD):
    return from_conda("nomad", version)


def consul(version="1.7.3"):
    return from_conda("consul", version)


def podman_driver():
    return from_conda("nomad-driver-podman", "0.5.2")


def prometheus():
    return _from_debian("prometheus", "prometheus")


def promtool():
    return _from_debian("prometheus", "promtool")


def process_exporter():
    return _from_debian("prometheus-process-exporter", "prometheus-process-exporter")


def cadvisor():
    """Debian 12 has none."""
    return _from_debian("cadvisor", "cadvisor", suite="bullseye")


def atop():
    return _from_debian("atop", "atop")


def bpftrace():
    return _from_debian("bpftrace", "bpftrace")


def tcpdump():
    return _from_debian("tcpdump", "tcpdump")


def system(name):
    """A program that tests/apt-packages.txt installs."""
    if path := shutil.which(name, path="/usr/sbin:/usr/bin:/sbin:/bin"):
        return Path(path)
    raise Unavailable(f"{name} is not installed; see tests/apt-packages.txt")


def cached(name, fill):
    """The directory `name` in the cache, which `fill` makes unless an earlier run finished it."""
    directory = CACHE / name
    finished = directory / ".finished"
    if finished.exists():
        return directory
    umask = os.umask(0o022)  # Nomad also runs as an ordinary user.
    try:
        CACHE.mkdir(parents=True, exist_ok=True)
        with file_lock(CACHE / f"{name}.lock"), timeout_paused():
            if not finished.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                fill(directory)
                finished.touch()
    except Exception as error:
        cause = getattr(error, "stderr", None) or error
        raise Unavailable(f"cannot fetch {name} into {CACHE}: {cause}") from error
    finally:
        os.umask(umask)
    return directory


def from_conda(name, version):
    async def install(directory):
        import rattler

        downloads = directory / "downloads"
        records = await rattler.solve(
            ["conda-forge"], [f"{name}=={version}"], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, directory, cache_dir=downloads, show_progress=False)
        shutil.rmtree(downloads)

    def fill(directory):
        # While a browser is open, Playwright's event loop occupies this thread.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, install(directory)).result()

    return cached(f"{name}-{version}", fill) / "bin" / name


def _from_debian(package, program, suite=None):
    """Unpack the package and what it needs: installing it would enable a service."""

    def unpack(directory):
        def run(*command):
            return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout

        if suite:
            # With package lists of its own, so that the machine's stay as they are.
            [mirror, *_] = run("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
            (directory / "sources.list").write_text(f"deb {mirror} {suite} main\n")
            (directory / "lists").mkdir()
            places = {"Etc::sourcelist": "sources.list", "Etc::sourceparts": "none", "State::lists": "lists"}
            apt = ["apt-get", *(f"-oDir::{key}={directory / name}" for key, name in places.items())]
            run(*apt, f"-oDir::Cache={directory}/lists", "update")
            run(*apt, f"-oDir::Cache={directory}/lists", "download", package)
            shutil.rmtree(directory / "lists")
        else:
            plan = run("apt-get", "install", "--simulate", "--reinstall", "--no-install-recommends", package)
            run("apt-get", "download", *re.findall(r"^Inst (\S+)", plan, re.MULTILINE))
        for archive in directory.glob("*.deb"):
            run("dpkg", "--extract", archive, directory)
            archive.unlink()
        (directory / "launch").mkdir()
        libraries = ":".join(map(str, directory.glob("usr/lib/*-linux-gnu")))
        for binary in directory.glob("usr/bin/*"):
            launcher = directory / "launch" / binary.name
            launcher.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH="{libraries}" exec "{binary}" "$@"\n')
            launcher.chmod(0o755)

    return cached(package, unpack) / "launch" / program


if __name__ == "__main__":
    for wanted in sys.argv[1:] or ["nomad", f"nomad={OLDEST_NOMAD}", "consul", "prometheus"]:
        program, *version = wanted.split("=")
        print(globals()[program.replace("-", "_")](*version))
