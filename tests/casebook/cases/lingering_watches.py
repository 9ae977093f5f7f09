"""Eighteen batch allocations with templates have ended, and their connections to Consul stay open."""

from tests.casebook.scenes import templates
from tests.lab import jobs

SCENE = "render-loops"


def stage(scene):
    for number in range(9):
        scene.consul.put(f"/v1/kv/batch/{number}", b"value")
    text = "".join(f'{{{{key "batch/{number}"}}}}' for number in range(9))
    scene.run(jobs.batch("mailer", "sleep 1", count=18, Templates=templates(text)))


def expect(answer):
    answer.finds(
        "consul-connection-cap", "mailer", "suspects", cause="allocation ends", remedy="http_max_conns"
    )


def mend(scene):
    scene.raise_consuls_cap()
