"""After one change of a Nomad variable, a task's templates are rendered every 5 s (hashicorp/nomad#24638)."""

from tests.casebook.scenes import templates
from tests.lab import jobs

SCENE = "render-loops"
TEXTS = ['{{with nomadVar "nomad/jobs/edge"}}{{.upstream}}{{end}}', "first", "second", "third"]


def stage(scene):
    def put(value):
        scene.cluster.server.request("/v1/var/nomad/jobs/edge", {"Items": {"upstream": value}}, "PUT")

    put("one")
    scene.run(jobs.service("edge", Templates=templates(*TEXTS)))
    put("two")


def expect(answer):
    answer.finds("template-renders", "edge", first=False, remedy="1.9.7")
