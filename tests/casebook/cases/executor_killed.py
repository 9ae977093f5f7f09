"""An executor is killed, and its task lives on beside the one that replaces it (hashicorp/nomad#24219)."""

from allocscope.model import metrics
from tests.casebook.scenes import jobs_in, restarting
from tests.lab import jobs

SCENE = "services"


def stage(scene):
    scene.signal(scene.pid(scene.run(restarting(jobs.service("httpd")))[0], "executor"))


def awaits(window):
    return "httpd" in jobs_in(window, window.now(metrics.ORPHANS))


def expect(answer):
    answer.finds("orphans", "httpd", first=False, cause="httpd: The task's executor died")
