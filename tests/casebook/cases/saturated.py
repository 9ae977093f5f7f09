"""A task uses every core, and has reserved them. Nobody is harmed, but the host is not simply healthy."""

import os

from tests.casebook.scenes import python_job

SCENE = "full-cpu"
SPINS = f"for _ in range({os.cpu_count()}):\n  if not os.fork(): break\nwhile True: pass"
JOB = python_job("solver", SPINS, cpu=19_000)


def stage(scene):
    scene.run(JOB)


def expect(answer):
    answer.finds("host-saturated", "solver", severity="info")
    assert answer.warnings() == {}


def mend(scene):
    scene.cluster.stop_job(JOB)
