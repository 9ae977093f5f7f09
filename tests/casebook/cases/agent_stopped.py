"""Nomad has been stopped, and its tasks run on with nobody to look after them (hashicorp/nomad#17134)."""

from tests.lab import jobs

SCENE = "no-agent"
JOB = jobs.service("left-running", driver="exec")


def stage(scene):
    scene.pid(scene.run(JOB)[0])
    scene.cluster.client.stop()
    scene.agent.expect(0, "client_info")


def expect(answer):
    answer.finds("agent-down", "left-running", "victims", cause="outlive", remedy="Start it again")
    assert answer.document["headline"].startswith("The Nomad agent is not running")


def mend(scene):
    [task] = scene.answer.findings["agent-down"]["victims"]
    scene.cluster.client.start()
    scene.agent.expect(1, "client_info")
    assert scene.pid(scene.cluster.wait(JOB)[0]) == task["pid"], "it takes its tasks back"
