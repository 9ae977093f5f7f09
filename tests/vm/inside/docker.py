"""Debian's Docker, with images made here, and what Nomad needs to drive it."""

import json
import shutil
from pathlib import Path

from tests.lab import cgroups
from tests.vm.inside.machine import sh

IMAGE = "local/busybox:1"
CNI_PLUGINS = ("bridge", "firewall", "host-local", "loopback", "portmap")
# Nomad places no bridged group unless the plugins state a version, and Debian builds them without one.
CNI_WRAPPER = """\
#!/bin/sh
[ -n "$CNI_COMMAND" ] && exec /usr/lib/cni/{name}
echo "CNI {name} plugin v{version}" >&2
"""
NOMAD_CONFIG = """
client {{ cni_path = "{cni_path}" }}
plugin "docker" {{
  config {{
    infra_image = "{image}"
    gc {{ image = false }}
  }}
}}
"""


class Docker:
    """Starts at once. `settings` go into daemon.json."""

    def __init__(self, machine, cgroup_driver, **settings):
        settings |= {"exec-opts": [f"native.cgroupdriver={cgroup_driver}"], "live-restore": True}
        Path("/etc/docker/daemon.json").write_text(json.dumps(settings))
        sh("systemctl", "start", "docker")
        machine.on_close(self._stop)
        assert sh("docker", "info", "--format={{.CgroupDriver}}") == cgroup_driver
        self._import_image(machine)
        self.nomad_config = NOMAD_CONFIG.format(cni_path=self._wrap_cni_plugins(machine), image=IMAGE)

    def _import_image(self, machine):
        programs = machine.make_directory("image/bin")
        shutil.copy("/usr/bin/busybox", programs)
        archive = shutil.make_archive(machine.directory / "image", "tar", programs.parent)
        # With this command it also serves as Nomad's pause container.
        sh("docker", "import", '--change=CMD ["/bin/busybox", "sleep", "86400"]', archive, IMAGE)

    def _wrap_cni_plugins(self, machine):
        directory = machine.make_directory("cni")
        packaged = sh("dpkg-query", "--show", "--showformat=${Version}", "containernetworking-plugins")
        for name in CNI_PLUGINS:
            (directory / name).write_text(CNI_WRAPPER.format(name=name, version=packaged.split("+")[0]))
            (directory / name).chmod(0o755)
        return directory

    def _stop(self):
        if containers := sh("docker", "ps", "--quiet").split():
            sh("docker", "kill", *containers)
        sh("systemctl", "stop", "docker.socket", "docker")

    def pid(self, container):
        return int(sh("docker", "inspect", "--format={{.State.Pid}}", container))


def cgroup_of(pid):
    return cgroups.ROOT / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")
