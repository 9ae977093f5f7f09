"""A task starts children and never waits for them."""

from tests.casebook.scenes import python_job

SCENE = "tasks"
FORKS = "for _ in range(200):\n  if not os.fork(): os._exit(0)\n"


def stage(scene):
    scene.run(python_job("careless", FORKS, cpu=100))


def expect(answer):
    answer.finds("process-leak", "careless", cause="never waits", severity="warning")


def mend(scene):
    scene.replace(python_job("careless", FORKS + "  os.wait()", cpu=100))
