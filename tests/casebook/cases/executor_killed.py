"""An executor is killed, and its task lives on beside the one that replaces it (hashicorp/nomad#24219)."""

from tests.casebook.scenes import restarting
from tests.lab import jobs

SCENE = "services"


def stage(scene):
    scene.signal(scene.pid(scene.run(restarting(jobs.service("httpd")))[0], "executor"))


def expect(answer):
    answer.finds("orphans", "httpd", first=False, cause="executor died")
