"""A task logs 12 MB a second."""

from tests.casebook.scenes import python_job

SCENE = "tasks"
LOGS = "while True:\n  os.write(1, (b'x' * 119 + b'\\n') * {lines})\n  time.sleep(0.1)"


def stage(scene):
    scene.run(python_job("chatty", LOGS.format(lines=10_000), cpu=100))


def expect(answer):
    answer.finds("log-flood", "chatty", remedy="log level")


def mend(scene):
    scene.replace(python_job("chatty", LOGS.format(lines=1), cpu=100))
