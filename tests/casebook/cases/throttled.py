"""A task with a CPU quota, as cpu_hard_limit sets one, is throttled in every period."""

from tests.casebook.scenes import python_job

SCENE = "tasks"
SPINS = "while True:\n  end = time.time() + 0.04\n  while time.time() < end: pass\n  time.sleep(0.06)"
JOB = python_job("capped", SPINS, cpu=1000)


def stage(scene):
    scene.set_quota(scene.run(JOB)[0], 0.05)


def expect(answer):
    answer.finds("cpu-throttled", "capped", cause="quota", remedy="quota", severity="warning")
    assert "capped" not in answer.named("cpu-starved", "victims")


def mend(scene):
    scene.set_quota(scene.cluster.wait(JOB)[0], None)
