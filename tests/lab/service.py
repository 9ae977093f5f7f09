"""A long-lived program in a lab, with its log."""

import signal
import subprocess
from contextlib import contextmanager

from tests.lab.support import SLOWDOWN, wait_for


class Service:
    """`argv` and `env` may be changed between `stop` and `start`."""

    def __init__(self, lab, name, argv, env=None, user=None):
        self.lab, self.name, self.argv, self.env, self.user = lab, name, argv, env, user
        self.log_path = lab.directory / f"{name}-{len(lab.services)}.log"
        self.log_path.touch()
        self.process = None
        lab.services.append(self)

    @property
    def pid(self):
        return self.process.pid

    def launch(self):
        with self.log_path.open("a") as log:
            return self.lab.spawn(
                self.argv, env=self.env, user=self.user, stdout=log, stderr=subprocess.STDOUT
            )

    def is_ready(self):
        return True

    def start(self):
        self.process = self.launch()
        self.wait_for(self.is_ready, f"{self.name} to be ready")
        return self

    def wait_for(self, condition, what, timeout=90):
        """Like `wait_for`, but fails at once, with the log, if the program exits."""

        def while_running():
            assert self.process.poll() is None, f"{self.name} exited:\n{self.log()[-3000:]}"
            return condition()

        return wait_for(while_running, what, timeout)

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        return self.process.wait(60 * SLOWDOWN)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def restart(self):
        self.stop()
        return self.start()

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def log(self):
        return self.log_path.read_text(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
