"""What a core is worth, in Nomad's MHz."""

import os

import pytest

from tests.lab.host import Host
from tests.lab.nomad import TOTAL_COMPUTE_MHZ
from tests.lab.puppet import run_puppet


def test_core_hertz_follows_total_compute_and_a_reserved_core_is_worth_that(lab):
    # On a machine with one core, it can be reserved only while nothing else runs.
    host = Host(lab)
    core_hertz = TOTAL_COMPUTE_MHZ * 1e6 / os.cpu_count()
    puppet = run_puppet(host.cluster, Resources={"Cores": 1, "MemoryMB": 128})
    host.agent.expect(pytest.approx(core_hertz, abs=1e6), "node_core_hertz")
    # Else a task that uses just its own core would seem to be over, or under, its reservation.
    host.agent.expect(pytest.approx(core_hertz, abs=1e6), "task_cpu_reserved_hertz", alloc_id=puppet.alloc_id)
    host.cluster.stop_job(puppet.job)
    with host.another_agent("--node.core-mhz=1234") as told:
        told.expect(1234e6, "node_core_hertz")
