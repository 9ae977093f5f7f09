"""A logmon no longer reads its task's FIFO, and the task hangs in a write (hashicorp/nomad#11278)."""

import signal

from tests.casebook.scenes import python_job
from tests.lab.support import wait_for

SCENE = "tasks"
# It is not the first thread that prints.
PRINTS = """
    import contextlib, threading
    def work():
        while True:
            with contextlib.suppress(BrokenPipeError): os.write(1, b'x' * 999 + b'\\n')
            time.sleep(0.02)
    threading.Thread(target=work).start()
"""
# This one waits too, but for a pipe and a FIFO of its own.
PIPES = """
    os.mkfifo('local/own')
    if os.fork(): os.dup2(os.open('local/own', os.O_RDWR), 1)
    else: os.dup2(os.pipe()[1], 1)
    os.write(1, b'x' * (1 << 20))
"""
JOB = python_job("stuck", PRINTS)


def stage(scene):
    [alloc_id] = scene.run(JOB, python_job("plumber", PIPES))
    scene.signal(scene.pid(alloc_id, "logmon"), signal.SIGSTOP)


def expect(answer):
    finding = answer.finds("log-blocked", "stuck", cause="stopped reading", remedy="alloc restart")
    assert [(each["nomad_job"], each["role"]) for each in finding["culprits"]] == [("stuck", "logmon")]
    assert answer.named("log-blocked", "victims") == ["stuck"]


def mend(scene):
    [logmon] = scene.answer.findings["log-blocked"]["culprits"]
    scene.signal(logmon["pid"])
    printed = scene.cluster.output(logmon["alloc_id"])
    scene.cluster.post(f"/v1/client/allocation/{logmon['alloc_id']}/restart", {})
    wait_for(lambda: scene.cluster.output(logmon["alloc_id"]) != printed, "the logs to flow again")
