"""Boots a guest under software emulation, with one CPU and no network device, for one command."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.lab import programs
from tests.vm import image, unpacked

# What the guest sees. /srv is thrown away at power-off; /mnt is the exchange directory on the host.
CHECKOUT = "/srv/allocscope"
VENV = "/srv/venv"
# At random addresses, QEMU would translate each new process's code afresh: Nomad starts four times slower.
# On a busy host the kernel would distrust the TSC, and turn to a clock that is slow to emulate.
SPEED_OPTIONS = "mitigations=off init_on_alloc=0 norandmaps tsc=reliable"
# The console, and QEMU's options. The Cortex-A72 is that of the first Graviton.
BOARDS = {
    "x86_64": ("ttyS0", "-cpu", "qemu64"),
    "aarch64": ("ttyAMA0", "-machine", "virt", "-cpu", "cortex-a72"),
}
NOT_COPIED = shutil.ignore_patterns(".*", "__pycache__", "build", "dist")

COMMAND = f"""\
export HOME=/root LANG=C.UTF-8 PATH={VENV}/bin:$PATH PYTHONUNBUFFERED=1
export ALLOCSCOPE_GUEST=1 ALLOCSCOPE_REQUIRE_LIVE=1 ALLOCSCOPE_LAB_SLOWDOWN=5
export ALLOCSCOPE_LAB_CACHE={programs.CACHE}
mount --mkdir /dev/vdc {programs.CACHE}
cd {CHECKOUT}
{{command}} >>/mnt/output 2>&1
echo $? >/mnt/status
"""


class Guest(NamedTuple):
    kernel: str
    # For the kernel's command line.
    options: str = ""
    # Without Python, libbpf or the checkout.
    bare: bool = False

    @property
    def machine(self):
        return "aarch64" if self.kernel == unpacked.ARM64 else "x86_64"


class GuestFailed(Exception):
    """The guest ended without reporting its command's status."""


def _stage_python(staging, machine):
    """The checkout with its compiled probes, installed in a virtual environment as on the host."""
    shutil.copytree(image.CHECKOUT, staging / "allocscope", ignore=NOT_COPIED, symlinks=True)
    site = staging / f"venv/lib/python{image.PYTHON_VERSION}/site-packages"
    shutil.copytree(image.libraries(machine), site, copy_function=os.link)
    (site / "allocscope.pth").write_text(f"{CHECKOUT}/agent\n")
    (staging / "venv/pyvenv.cfg").write_text("home = /usr/bin\n")
    scripts = staging / "venv/bin"
    scripts.mkdir()
    for name in ("python", "python3"):
        (scripts / name).symlink_to("/usr/bin/python3")
    for name in ("allocscope", "pytest"):
        launcher = f"#!{VENV}/bin/python\nimport runpy\nrunpy.run_module({name!r}, run_name='__main__')\n"
        (scripts / name).write_text(launcher)
        (scripts / name).chmod(0o755)
    # pytest caches bytecode of its own, for the test modules and plugins whose assertions it rewrites.
    warm_up = (
        f"python -m compileall -q {CHECKOUT}; cd {CHECKOUT}; pytest --collect-only tests/live tests/vm/inside"
    )
    image.run_as_guest(
        staging, "/srv", "env", f"PATH={VENV}/bin", "ALLOCSCOPE_GUEST=1", "/bin/sh", "-c", f"{warm_up}; true"
    )


@contextmanager
def staged(machine, bare):
    """The disk that guests of this kind have at /srv. Any number of them can boot from it."""
    # Beside the cache, so that its files are staged as hard links.
    image.CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=image.CACHE, prefix="run-") as scratch:
        staging, payload = Path(scratch, "srv"), Path(scratch, "payload.img")
        (staging / "allocscope" if bare else staging).mkdir(parents=True)
        if not bare:
            _stage_python(staging, machine)
        image.make_disk(staging, payload, "1G")
        yield payload


def _qemu(guest, payload, exchange):
    kernel, machine = guest.kernel, guest.machine
    root = unpacked.arm64() if machine == "aarch64" else image.bare() if guest.bare else image.full()
    disks = [root / "root.img", payload, image.lab_programs() / "programs.img"]
    options = f"quiet panic=-1 {SPEED_OPTIONS} {guest.options} systemd.unit=guest-command.service"
    boot = unpacked.KERNELS.get(kernel, image.full)()
    console, *board = BOARDS[machine]
    return [
        *(f"qemu-system-{machine}", *board, "-accel", "tcg,thread=single", "-smp", "1", "-m", "4096"),
        *("-nic", "none", "-display", "none", "-vga", "none", "-monitor", "none", "-no-reboot"),
        *("-serial", f"file:{exchange}/console", "-device", "virtio-rng-pci", "-snapshot"),
        *("-kernel", boot / f"vmlinuz-{kernel}", "-initrd", boot / f"initrd-{kernel}"),
        *(word for disk in disks for word in ("-drive", f"file={disk},format=raw,if=virtio")),
        *("-virtfs", f"local,path={exchange},mount_tag=exchange,security_model=none"),
        *("-append", f"console={console} {options}"),
    ]


def run(guest, payload, command, exchange, timeout, stream=None):
    """Runs `command` as root, copies its output to `stream` as it comes, and returns its status.

    The guest has `exchange` at /mnt. It leaves `output`, `status` and the kernel's `console` there.
    """
    exchange.mkdir(parents=True, exist_ok=True)
    status = exchange / "status"
    status.unlink(missing_ok=True)
    (exchange / "output").write_bytes(b"")
    (exchange / "command").write_text(COMMAND.format(command=shlex.join(map(str, command))))
    qemu = ["timeout", "--foreground", str(timeout), *_qemu(guest, payload, exchange)]
    with subprocess.Popen(qemu, stdin=subprocess.DEVNULL) as emulator:
        follow = ["tail", "--bytes=+1", "--follow", f"--pid={emulator.pid}", "-s0.2", exchange / "output"]
        with subprocess.Popen(follow, stdout=stream or sys.stdout):
            emulator.wait()
    # QEMU exits with 0 even after a kernel panic.
    if not status.exists():
        console = (exchange / "console").read_text(errors="replace")
        cause = f"ran for over {timeout} s" if emulator.returncode == 124 else "ended without a result"
        raise GuestFailed(f"the {guest.kernel} guest {cause}; its console ends with:\n{console[-3000:]}")
    return int(status.read_text())
