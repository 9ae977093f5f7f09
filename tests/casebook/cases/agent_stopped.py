"""Nomad has been stopped, and its tasks run on with nobody to look after them (hashicorp/nomad#17134)."""

from tests.lab import jobs

SCENE = "no-agent"


def stage(scene):
    scene.pid(scene.run(jobs.service("left-running", driver="exec"))[0])
    scene.cluster.client.stop()
    scene.agent.expect(0, "client_info")


def expect(answer):
    answer.finds("agent-down", "left-running", "victims", cause="outlive", remedy="Start it again")
    assert answer.document["headline"].startswith("The Nomad agent is not running")
