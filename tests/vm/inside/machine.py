"""The guest itself in the place of a lab: no namespaces, the real cgroup root, and systemd in charge."""

import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

from tests.lab import cgroups
from tests.lab.sandbox import Lab

# Leads to the guest from every network namespace in it. Reserved for documentation.
ADDRESS = "192.0.2.1"


def sh(*argv, **options):
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{argv} gave {result.returncode}: {result.stdout}{result.stderr}"
    return result.stdout.strip()


def mount_new(kind, point):
    """An empty directory on a file system of that kind."""
    backing = f"{point}.{kind}"
    if kind == "overlay":
        layers = {layer: f"{backing}/{layer}" for layer in ("lowerdir", "upperdir", "workdir")}
        sh("mkdir", "-p", *layers.values())
        sh("mount", "-t", kind, "-o", ",".join(map("=".join, layers.items())), kind, point)
    elif kind == "ext4":
        # That is what the guest's own disk has.
        sh("mkdir", backing)
        sh("mount", "--bind", backing, point)
    else:
        sh("truncate", "--size=512M", backing)
        sh(*(["busybox", "mkdosfs"] if kind == "vfat" else [f"mkfs.{kind}"]), backing)
        sh("mount", "-o", "loop", backing, point)


class Machine(Lab):
    """Each program runs in a systemd scope of its own."""

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="lab-", dir="/var/lib"))
        self.directory.chmod(0o755)
        self.make_directory("tmp").chmod(0o1777)
        self.groups = [cgroups.ROOT / "lab.slice", cgroups.ROOT / "nomad.slice"]
        if not cgroups.is_unified():
            self.groups = [cgroups.ROOT / "systemd/lab.slice", cgroups.ROOT / "freezer/nomad"]
        sh("ip", "address", "replace", f"{ADDRESS}/32", "dev", "lo")
        return self

    def __exit__(self, *_):
        self._cleanups.close()
        cgroups.destroy(self.groups)
        for child in self._children:
            child.wait()

    def command(self, argv, user=None, cwd=None):
        options = [f"--working-directory={cwd or self.directory}", f"--uid={user or 'root'}"]
        return ["systemd-run", "--quiet", "--scope", "--slice=lab.slice", *options, "--", *map(str, argv)]

    def inside(self, path):
        return Path(path)

    def network(self):
        return nullcontext()
