"""A small task waits most of the time beside one that spins far past its reservation."""

import os

from tests.casebook.scenes import python_job

SCENE = "crowded-cpu"
SPINS = "while True: pass"


def stage(scene):
    forks = f"for _ in range({2 * os.cpu_count()}):\n  if not os.fork(): break\n"
    scene.run(
        python_job("small", SPINS, cpu=100), python_job("bully", forks + SPINS, cpu=500 * os.cpu_count())
    )


def expect(answer):
    answer.finds("cpu-starved", "bully", cause="more CPU than they reserve", remedy="larger reservation")
    answer.finds("cpu-starved", "small", "victims")
    assert "small" not in answer.named("cpu-starved")


def mend(scene):
    scene.replace(python_job("small", SPINS, cpu=9000))
