"""A template reads a variable that keeps changing, and its change_mode is "restart"."""

import time

from allocscope.model import metrics
from tests.casebook.scenes import jobs_in, templates
from tests.lab import jobs

SCENE = "templates-tls"
TEXT = '{{with nomadVar "nomad/jobs/restless"}}{{.time}}{{end}}'


def job(change_mode):
    return jobs.service("restless", Templates=templates(TEXT, ChangeMode=change_mode, Splay=0))


def stage(scene):
    def change():
        items = {"time": str(time.time())}
        scene.cluster.server.request("/v1/var/nomad/jobs/restless", {"Items": items}, "PUT")

    change()
    scene.run(job("restart"))
    # Nomad puts a render off until its data has been still for 5 s.
    scene.repeat("the variable", change, 6)


def awaits(window):
    return "restless" in jobs_in(window, window.increase(metrics.TASK_LOOP_STARTS))


def expect(answer):
    answer.finds("restart-loop", "restless", first=False, cause="restless: A template", remedy='"noop"')


def mend(scene):
    scene.replace(job("noop"))
