"""The test's own process stands in for the agent: it holds the lock on a made-up state.db."""

import os
import subprocess
import sys

import pytest

from tests.lab.fake_nomad_api import FakeNomad
from tests.lab.fake_nomad_state import SECRET, StateFile
from tests.lab.inventory import HURRIED, SPEED, Driver


@pytest.fixture
def file(tmp_path):
    file = StateFile(tmp_path / "client")
    yield file
    file.close()


@pytest.fixture
def nomad():
    with FakeNomad(SPEED) as nomad:
        yield nomad


@pytest.fixture
def start(nomad):
    drivers = []

    def start(pids=None, address=nomad.url, token=SECRET, pace=None, **options):
        environ = {"NOMAD_ADDR": address, "NOMAD_TOKEN": token}
        options["timing"] = HURRIED._replace(**pace or {})
        drivers.append(Driver([os.getpid()] if pids is None else pids, environ, **options))
        return drivers[-1]

    yield start
    for driver in drivers:
        driver.inventory.close()


@pytest.fixture
def idle_process():
    processes = []

    def spawn(*flags, **options):
        argv = [sys.executable, "-S", "-c", "print(flush=True); input()", "agent", *flags]
        processes.append(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options))
        processes[-1].stdout.readline()
        return processes[-1].pid

    yield spawn
    for process in processes:
        process.communicate(b"\n")
