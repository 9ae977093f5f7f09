"""Two templates of one task use `timestamp`, and are rendered without end (hashicorp/nomad#20618)."""

from tests.casebook.scenes import templates
from tests.lab import jobs

SCENE = "render-loops"
TEXTS = ['{{timestamp}} {{key "stamped"}}', "{{timestamp}}"]


def stage(scene):
    scene.consul.put("/v1/kv/stamped", b"one")
    scene.run(jobs.service("stamped", Templates=templates(*TEXTS)))
    scene.consul.put("/v1/kv/stamped", b"two")


def expect(answer):
    answer.finds("template-renders", "stamped", first=False, remedy="1.9.7")
