"""A task does not listen on the port that is checked, so its check_restart block keeps restarting it."""

from allocscope.model import metrics
from tests.casebook.scenes import jobs_in, python_job, restarting, with_group

SCENE = "templates-tls"
CHECK = {"Type": "tcp", "Interval": 10**9, "Timeout": 10**9}
LISTENS = """
    server = socket.create_server(('127.0.0.1', int(os.environ['NOMAD_PORT_http'])))
    while True: server.accept()[0].close()
"""


def job(source, grace):
    check = CHECK | {"CheckRestart": {"Limit": 1, "Grace": grace * 10**9}}
    service = {"Name": "deaf", "Provider": "nomad", "PortLabel": "http", "Checks": [check]}
    job = restarting(python_job("deaf", source, Services=[service]), delay=0.1)
    return with_group(job, Networks=[{"DynamicPorts": [{"Label": "http"}]}])


def stage(scene):
    scene.cluster.submit(job("", grace=1))


def awaits(window):
    return "deaf" in jobs_in(window, window.increase(metrics.TASK_LOOP_STARTS))


def expect(answer):
    answer.finds("restart-loop", "deaf", first=False, cause="deaf: The task fails a health check")
    assert "Fix the check" in answer.findings["restart-loop"]["remedy"]


def mend(scene):
    scene.replace(job(LISTENS, grace=3))
