"""On Nomad 1.7.7, a task with ten templates renders them for ever after one key has changed once."""

from tests.casebook.scenes import templates
from tests.lab import jobs

SCENE = "render-loops"
TEXTS = [f'{{{{key "config/{number}"}}}}' for number in range(10)]


def stage(scene):
    for number in range(10):
        scene.consul.put(f"/v1/kv/config/{number}", b"first")
    scene.run(jobs.service("configured", Templates=templates(*TEXTS)))
    scene.consul.put("/v1/kv/config/0", b"second")


def expect(answer):
    answer.finds("template-renders", "configured", first=False, cause="1.7.7", remedy="1.9.7")


def mend(scene):
    scene.replace(jobs.service("configured", Templates=templates("".join(TEXTS))))
    scene.consul.put("/v1/kv/config/0", b"third")
