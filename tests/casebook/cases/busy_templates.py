"""One job has 40 templates on busy keys, among jobs with one template or with none that asks Consul."""

import base64
import os

from tests.casebook.scenes import templates
from tests.lab import jobs

SCENE = "tasks"
BUSY = [f"busy/{number}" for number in range(40)]


def watching(job_id, keys):
    return jobs.service(job_id, Templates=templates(*(f'{{{{key "{key}"}}}}' for key in keys)))


def stage(scene):
    def change():
        value = base64.b64encode(os.urandom(8).hex().encode()).decode()
        scene.consul.put("/v1/txn", [{"KV": {"Verb": "set", "Key": key, "Value": value}} for key in BUSY])

    change()
    scene.consul.put("/v1/kv/steady", b"value")
    plain = jobs.service("a-plain", Templates=templates('{{env "NOMAD_ALLOC_ID"}}'))
    scene.run(
        watching("router", BUSY), watching("a-small", ["steady"]), watching("z-small", ["steady"]), plain
    )
    scene.repeat("changes", change, 0.5)


def expect(answer):
    answer.finds("consul-polling", "router", "suspects", cause="templates", remedy="steadier keys")
    assert answer.named("consul-polling") == ["agent"]
    assert "a-plain" not in answer.named("consul-polling", "suspects")


def mend(scene):
    scene.replace(watching("router", ["steady"]))
