"""From Nomad 1.7 a raw_exec task is held to its memory, and killed at the default (hashicorp/nomad#19588)."""

from tests.casebook.scenes import python_job

SCENE = "tasks"
GROWS = "kept = b'x' * (400 << 20)\nprint('grown')"


def during(scene):
    scene.cluster.run(python_job("legacy", GROWS, memory=300), "failed")


def expect(answer):
    answer.finds(
        "oom",
        "legacy",
        first=False,
        cause="its own limit",
        remedy="Raise resources.memory",
        severity="critical",
    )


def mend(scene):
    scene.replace(python_job("legacy", GROWS, memory=600))
