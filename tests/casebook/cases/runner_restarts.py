"""A CI runner exits after each piece of work, and is restarted in place (hashicorp/nomad#28439)."""

from tests.casebook.scenes import restarting
from tests.lab import jobs

SCENE = "tasks"


def stage(scene):
    scene.run(restarting(jobs.service("runner", "sleep 8")))


def expect(answer):
    answer.finds("restart-loop", "runner", first=False, cause="exits by itself")
