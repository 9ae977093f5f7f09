"""The agent holds a copy of a large job for each of the allocations that ended_allocations.py leaves."""

SCENE = "old-host"


def expect(answer):
    answer.finds("agent-memory", "agent", cause="with its whole job", remedy="restart the agent")
    answer.finds("agent-memory", "export", "suspects", remedy="nomad system gc")


def mend(scene):
    scene.collect_garbage()
    scene.cluster.client.restart()
