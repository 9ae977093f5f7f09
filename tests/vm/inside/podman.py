"""Debian's Podman, as root or as an ordinary user, and what Nomad's real driver needs to use it."""

import pwd
import shutil
import subprocess

from tests.lab import programs
from tests.vm.inside.machine import sh

IMAGE = "localhost/busybox:1"
NOMAD_CONFIG = """
plugin_dir = "{plugins}"
plugin "nomad-driver-podman" {{ config {{ socket_path = "unix://{run}/podman/podman.sock" }} }}
"""


def make_image_archive(machine):
    directory = machine.make_directory("image/bin")
    shutil.copy("/usr/bin/busybox", directory)
    return shutil.make_archive(machine.directory / "image", "tar", directory.parent)


class Podman:
    """Starts its API service at once, as systemd's units do."""

    def __init__(self, machine, user="root"):
        self.rootless, self._as_user, run, systemctl = user != "root", [], "/run", ["systemctl"]
        if self.rootless:
            subprocess.run(["useradd", "--create-home", user], capture_output=True)
            uid = pwd.getpwnam(user).pw_uid
            sh("systemctl", "start", "systemd-user-sessions", f"user@{uid}")
            run, systemctl = f"/run/user/{uid}", ["systemctl", "--user"]
            self._as_user = ["runuser", "-u", user, "--", "env", "-C", "/", f"XDG_RUNTIME_DIR={run}"]
        sh(*self._as_user, *systemctl, "start", "podman.socket")
        self.run("import", make_image_archive(machine), IMAGE)
        machine.on_close(lambda: self.run("rm", "--all", "--force", "--time=0"))
        self.nomad_config = NOMAD_CONFIG.format(plugins=programs.podman_driver().parent, run=run)

    def run(self, *arguments):
        return sh(*self._as_user, "podman", *arguments)

    def pid(self, container):
        return int(self.run("inspect", "--format={{.State.Pid}}", container))
