"""Builds the guests' disks, kernels and Python libraries, and caches each under a hash of its recipe."""

import hashlib
import lzma
import shutil
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

from tests.lab import programs
from tests.lab.support import file_lock

CHECKOUT = Path(__file__).parents[2]
CACHE = programs.CACHE / "vm"
SUITE = "bookworm"
PYTHON_VERSION = "3.11"
KERNELS = {"6.1": "linux-image-amd64", "6.12": "linux-image-6.12-amd64"}

# A host as it is before allocscope's package arrives: no Python and no libbpf.
BARE_PACKAGES = ["busybox-static", "dbus", "kmod", "procps", "systemd", "systemd-sysv", "udev"]
FULL_PACKAGES = [
    *BARE_PACKAGES,
    *KERNELS.values(),
    *("apparmor", "containernetworking-plugins", "docker.io", "iproute2"),
    *("bpftool", "curl", "libbpf1", "make", "openssl", "python3", "strace"),
    *("btrfs-progs", "xfsprogs"),
    # The last four let an ordinary user run Podman.
    *("crun", "podman", "dbus-user-session", "fuse-overlayfs", "slirp4netns", "uidmap"),
]
TEST_LIBRARIES = ["hypothesis", "prometheus-client", "py-rattler", "pytest", "pytest-timeout", "trustme"]
# Unpacking these is a third of the build, and a guest has no such hardware.
UNUSED_PATHS = [
    *(
        f"/lib/modules/*/kernel/drivers/{kind}/*"
        for kind in ("gpu", "iio", "infiniband", "media", "scsi", "usb")
    ),
    *(f"/lib/modules/*/kernel/drivers/net/{kind}/*" for kind in ("ethernet", "wireless")),
    "/lib/modules/*/kernel/sound/*",
    *(f"/usr/share/{kind}/*" for kind in ("locale", "man")),
]
BOOT_MODULES = ["virtio_pci", "virtio_blk", "virtio_rng", "crc32c_generic", "ext4", "9pnet_virtio", "9p"]

# The initial RAM disk mounts everything, so that the bare guest needs no modules of its own.
INIT = """\
#!/busybox sh
/busybox mount -t devtmpfs dev /dev
# Of a module's variants, those for another CPU fail to load.
for module in /modules/*; do /busybox insmod $module; done
set -e
/busybox mount -t ext4 /dev/vda /root
/busybox mount -t ext4 /dev/vdb /root/srv
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 exchange /root/mnt
exec /busybox switch_root /root /sbin/init
"""
FILES = {
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest\n::1 localhost\n",
    "etc/resolv.conf": "",
    "etc/systemd/system/guest-command.service": """\
[Unit]
Wants=dbus.service
# A gentler power-off waits 90 s for dockerd and for Nomad's executors.
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
Type=oneshot
TasksMax=infinity
ExecStart=/bin/sh /mnt/command
""",
}


def run(*command, **options):
    """Runs a step of the build, and shows its output only if it fails."""
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stdout}{command[0]} failed with status {done.returncode}")
    return done.stdout


def cached(name, recipe, build):
    """The directory that `build` filled for this recipe. What older recipes left is removed."""
    directory = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with file_lock(CACHE / f"{name}.lock"):
        if not (directory / "complete").exists():
            print(f"Building {directory}", file=sys.stderr, flush=True)
            run("rm", "-rf", "--one-file-system", *CACHE.glob(f"{name}-*"))
            directory.mkdir()
            build(directory)
            (directory / "complete").touch()
    return directory


def make_disk(tree, disk, size):
    run("mkfs.ext4", "-q", "-d", tree, disk, size)


def bootstrap(tree, packages, *options, suite=SUITE):
    """From the host's own Debian mirror if it serves our suite; with none, mmdebstrap picks Debian's."""
    own = Path("/etc/apt/sources.list.d/debian.sources")
    sources = own.read_text() if own.exists() else ""
    run(
        *("env", "INITRD=No", "mmdebstrap", "--mode=root", *options, f"--include={','.join(packages)}"),
        *(suite, tree, *(["-"] if f"{SUITE}-security" in sources else [])),
        input=sources.replace(SUITE, suite),
    )


def _install_debian(directory, packages):
    tree = directory / "tree"
    bootstrap(
        *(tree, packages, "--variant=apt", "--architectures=amd64", "--dpkgopt=force-unsafe-io"),
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in UNUSED_PATHS),
    )
    for name, text in FILES.items():
        (tree / name).write_text(text)
    make_disk(tree, directory / "root.img", "6G")
    return tree


def make_initrd(tree, release, initrd, modprobe):
    """`modprobe` runs that program on the modules of `tree`, and returns its output."""
    staging = initrd.with_suffix(".tree")
    for name in ("dev", "modules", "root"):
        (staging / name).mkdir(parents=True)
    shutil.copy(tree / "bin/busybox", staging)
    (staging / "init").write_text(INIT)
    (staging / "init").chmod(0o755)
    plan = modprobe("--set-version", release, "--show-depends", "--all", *BOOT_MODULES)
    in_order = dict.fromkeys(line.split()[1] for line in plan.splitlines() if line.startswith("insmod "))
    for position, path in enumerate(in_order):
        module = (tree / path[path.index("lib/modules/") :]).read_bytes()
        unpacked = lzma.decompress(module) if path.endswith(".xz") else module
        (staging / f"modules/{position:02}.ko").write_bytes(unpacked)
    names = "\n".join(str(path.relative_to(staging)) for path in sorted(staging.rglob("*")))
    run(programs.system("busybox"), "cpio", "-o", "-H", "newc", "-F", initrd, input=names, cwd=staging)
    shutil.rmtree(staging)


def full():
    """Holds root.img with the `tree` it was made from, and a vmlinuz-K and initrd-K for each kernel K."""

    def build(directory):
        tree = _install_debian(directory, FULL_PACKAGES)
        for kernel in KERNELS:
            (vmlinuz,) = tree.glob(f"boot/vmlinuz-{kernel}.*")
            shutil.copy(vmlinuz, directory / f"vmlinuz-{kernel}")
            release, modprobe = (
                vmlinuz.name.removeprefix("vmlinuz-"),
                partial(run, "chroot", tree, "modprobe"),
            )
            make_initrd(tree, release, directory / f"initrd-{kernel}", modprobe)

    return cached("full", (SUITE, FULL_PACKAGES, UNUSED_PATHS, FILES, BOOT_MODULES, INIT), build)


def bare():
    """Holds root.img."""

    def build(directory):
        shutil.rmtree(_install_debian(directory, BARE_PACKAGES))

    return cached("bare", (SUITE, BARE_PACKAGES, UNUSED_PATHS, FILES), build)


def libraries(machine="x86_64"):
    """Holds the project's dependencies and pytest at their locked versions, for the guest's Python."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *TEST_LIBRARIES]
    lock = CHECKOUT / "requirements-dev.txt"

    def build(directory):
        run(
            *(sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"),
            *("--python-version", PYTHON_VERSION, "--target", directory, "--constraint", lock),
            *(f"--platform=manylinux{glibc}_{machine}" for glibc in ("2014", "_2_28", "_2_34")),
            *wanted,
        )
        compile_bytecode(directory, "/srv/venv/lib/python3.11/site-packages")

    return cached(
        "libraries" if machine == "x86_64" else f"{machine}-libraries",
        (PYTHON_VERSION, wanted, lock.read_text()),
        build,
    )


def lab_programs():
    """Holds programs.img, a copy of all that the lab has fetched so far."""
    fetched = sorted(marker.parent for marker in programs.CACHE.glob("*/.finished"))

    def build(directory):
        staging = directory / "tree"
        staging.mkdir()
        for program in fetched:
            run("cp", "--archive", "--link", program, staging)
        make_disk(staging, directory / "programs.img", "4G")
        shutil.rmtree(staging)

    return cached("programs", fetched, build)


def run_as_guest(directory, guest_path, *command):
    """Runs one of the guest's programs at the host's speed, with `directory` visible at `guest_path`."""
    script = 'mount -t tmpfs srv "$1/srv" && mount --bind --mkdir "$2" "$1$3" && tree=$1 && shift 3'
    tree = full() / "tree"
    arguments = (tree, directory, guest_path, *command)
    return run(
        "unshare", "--mount", "--net", "sh", "-c", f'{script} && exec chroot "$tree" "$@"', "sh", *arguments
    )


def compile_bytecode(directory, guest_path):
    # The host's Python may be of another version, and compiling under emulation takes minutes.
    run_as_guest(directory, guest_path, "/usr/bin/python3", "-m", "compileall", "-q", guest_path)
