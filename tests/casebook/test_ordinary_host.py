"""An ordinary host over a longer time: nothing above `info`, in any window or in the agent's own verdicts.

ALLOCSCOPE_ORDINARY_MINUTES sets how long it runs. Half an hour is 30.
"""

import itertools
import os
import time

import pytest

from tests.casebook import book
from tests.casebook.cases import ordinary_host
from tests.casebook.scenes import SCENES, Scene, with_group
from tests.lab import jobs
from tests.lab.support import wait_for

MINUTES = float(os.environ.get("ALLOCSCOPE_ORDINARY_MINUTES", "4"))


def deploy(scene):
    update = {"MaxParallel": 4, "MinHealthyTime": 2 * 10**9, "HealthCheck": "task_states"}
    job = with_group(ordinary_host.WEB, Update=update) | {"Meta": {"release": str(time.time())}}
    scene.cluster.submit(job)


def drain(scene):
    """With no other node, what is drained comes back here once the node is eligible again."""
    cluster = scene.cluster
    cluster.post(f"/v1/node/{cluster.node_id}/drain", {"DrainSpec": {"Deadline": 5 * 10**9}})
    wait_for(lambda: not cluster.get(f"/v1/node/{cluster.node_id}")["Drain"], "the drain to end")
    cluster.set_eligible(True)


def run_a_batch(scene):
    scene.cluster.submit(jobs.batch(f"one-off-{time.time():.0f}", "sleep 5", count=3, cpu=100))


@pytest.mark.slow
@pytest.mark.timeout(60 * MINUTES + 300)
def test_nothing_is_above_info(lab):
    scene = Scene(lab, SCENES["ordinary"])
    ordinary_host.stage(scene)
    chores = itertools.cycle([ordinary_host.during, deploy, drain, run_a_batch])
    warnings, end = [], time.monotonic() + 60 * MINUTES
    while time.monotonic() < end:
        samples = scene.watch(60, lambda: next(chores)(scene))
        warnings += book.Answer(samples).warnings().values()
        served = scene.agent.scrape("node").select("finding")
        warnings += [each.labels for each in served if each.labels["severity"] != "info"]
    assert warnings == []
