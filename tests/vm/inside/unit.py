"""allocscope under the shipped systemd unit."""

import os
import shutil
from pathlib import Path

from allocscope.model import metrics
from tests.lab.agent import ALLOCSCOPE, Allocscope
from tests.lab.sandbox import CHECKOUT
from tests.vm.inside.machine import sh

SHIPPED = CHECKOUT / "systemd"
UNITS = Path("/run/systemd/system")
SETTINGS = Path("/etc/allocscope")
PROBES = {"owners", *metrics.PROBES}


class UnitProcess:
    """Starts a unit, and stands for its main process as Popen would."""

    def __init__(self, name):
        self.name = name
        sh("systemctl", "start", name)
        self.pid = int(self.show("MainPID"))

    def show(self, setting):
        return sh("systemctl", "show", "--value", f"--property={setting}", self.name)

    def poll(self):
        return None if Path(f"/proc/{self.pid}").exists() else int(self.show("ExecMainStatus"))

    def send_signal(self, number):
        os.kill(self.pid, number)


class Unit(Allocscope):
    """The unit as shipped, without a drop-in. `env` goes into its environment file."""

    def __init__(self, machine, token=None, **env):
        self.token = token
        machine.on_close(self.stop)
        super().__init__(machine, env=env)

    def launch(self):
        program = Path("/usr/local/bin/allocscope")
        if not program.exists():
            program.symlink_to(ALLOCSCOPE)
            shutil.copy(SHIPPED / "allocscope.service", UNITS)
        shutil.rmtree(SETTINGS, ignore_errors=True)
        SETTINGS.mkdir()
        settings = "".join(f"{name}={value}\n" for name, value in self.env.items())
        (SETTINGS / "allocscope.env").write_text((SHIPPED / "allocscope.env").read_text() + settings)
        if self.token:
            (SETTINGS / "nomad-token").touch(0o600)
            (SETTINGS / "nomad-token").write_text(f"{self.token}\n")
        return UnitProcess("allocscope.service")

    def stop(self):
        sh("systemctl", "stop", "allocscope.service")

    def log(self):
        return sh("journalctl", "--unit=allocscope.service", "--output=short-monotonic")
