"""Guests whose packages are only unpacked: arm64, whose programs cannot run here, and an old kernel."""

import shutil
from functools import partial

from tests.vm import image

ARM64, TOO_OLD = "6.1-arm64", "5.10"
ARM64_PACKAGES = [
    *image.BARE_PACKAGES,
    *("base-files", "base-passwd", "bash", "coreutils", "dash", "libc-bin", "mount", "util-linux"),
    *("btrfs-progs", "e2fsprogs", "iproute2", "libbpf1", "linux-image-arm64", "python3", "xfsprogs"),
]
TOO_OLD_SOURCE = ("bullseye", ["busybox-static", "linux-image-amd64"])
# Where the x86-64 guest's tools find the tree that they work on.
_TREE = "/srv/tree"


def _unpack(directory, kernel, architecture, suite, packages):
    tree = directory / "tree"
    image.bootstrap(tree, packages, "--variant=extract", f"--architectures={architecture}", suite=suite)
    (vmlinuz,) = tree.glob("boot/vmlinuz-*")
    release = vmlinuz.name.removeprefix("vmlinuz-")
    shutil.copy(vmlinuz, directory / f"vmlinuz-{kernel}")
    run = partial(image.run_as_guest, tree, _TREE)
    run("/sbin/depmod", "--basedir", _TREE, release)
    modprobe = partial(run, "/sbin/modprobe", "--dirname", _TREE)
    image.make_initrd(tree, release, directory / f"initrd-{kernel}", modprobe)
    return tree


def arm64():
    """Holds root.img, a vmlinuz and an initrd."""

    def build(directory):
        tree = _unpack(directory, ARM64, "arm64", image.SUITE, ARM64_PACKAGES)
        # What the packages' scripts would have done, as far as the tests need it.
        for name in ("passwd", "group"):
            shutil.copy(tree / f"usr/share/base-passwd/{name}.master", tree / "etc" / name)
        for name in ("mnt", "srv", "usr/local/bin"):
            (tree / name).mkdir(parents=True, exist_ok=True)
        for name, text in {**image.FILES, "etc/machine-id": ""}.items():
            (tree / name).write_text(text)
        library = f"usr/lib/python{image.PYTHON_VERSION}"
        image.run_as_guest(
            *(tree, _TREE, "/usr/bin/python3", "-m", "compileall", "-q"),
            *("-d", f"/{library}", f"{_TREE}/{library}"),
        )
        image.make_disk(tree, directory / "root.img", "6G")
        shutil.rmtree(tree)

    return image.cached(
        "arm64", (image.SUITE, ARM64_PACKAGES, image.FILES, image.BOOT_MODULES, image.INIT), build
    )


def too_old():
    """Holds a vmlinuz and an initrd, which boot the usual guest."""

    def build(directory):
        shutil.rmtree(_unpack(directory, TOO_OLD, "amd64", *TOO_OLD_SOURCE))

    return image.cached("old-kernel", (TOO_OLD_SOURCE, image.BOOT_MODULES, image.INIT), build)


KERNELS = {ARM64: arm64, TOO_OLD: too_old}
