"""What decides the hooks: the kernel's features, and the host's mounts."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.errors import UserError
from allocscope.kernel import features, mounts
from allocscope.kernel.features import Requirement
from allocscope.kernel.mounts import Mount
from allocscope.signals import file_systems


def test_missing_features_are_named_with_the_kernel_that_has_them_all():
    needed = [
        Requirement("wheels", (5, 13), lambda: False),
        Requirement("doors", (6, 1), lambda: True),
        Requirement("brakes", (5, 9), lambda: False),
    ]
    with pytest.raises(UserError) as caught:
        features.require(needed)
    assert caught.value.cause.endswith("lacks wheels (new in Linux 5.13), brakes (new in Linux 5.9)")
    assert caught.value.remedy == "boot Linux 5.13 or later"


def line(mount, tags=()):
    """As the kernel writes it."""
    device = f"{os.major(mount.device)}:{os.minor(mount.device)}"
    options = "rw,nosuid" if mount.writable else "ro"
    fields = ("31", "1", device, mount.root, mount.point, options, *tags, "-", mount.kind, "proc", "rw")
    return os.fsencode(" ".join(fields)) + b"\n"


ESCAPES = {ord(char): f"\\{ord(char):03o}" for char in " \t\n\\"}
PATHS = st.one_of(st.binary().map(os.fsdecode), st.just("a - proc b")).map(
    lambda name: f"/{name}".translate(ESCAPES)
)
MOUNTS = st.builds(
    Mount,
    st.builds(os.makedev, st.integers(0, 4095), st.integers(0, 2**20 - 1)),
    *(PATHS, PATHS, st.sampled_from(["proc", "ext4", "fuse.proc"]), st.booleans()),
)


@given(st.lists(MOUNTS, max_size=4), st.lists(st.sampled_from(["shared:1", "master:2"]), max_size=2))
def test_mount_tables_are_read_back(written, tags):
    table = b"".join(line(mount, tags) for mount in written)
    assert list(mounts.parse(table)) == written
    assert list(mounts.parse(table, "proc")) == [mount for mount in written if mount.kind == "proc"]


ORDINARY = {
    "/": "ext4",
    "/old": "ext3",
    "/boot": "ext2",
    "/boot/efi": "vfat",
    "/run": "tmpfs",
    "/proc": "proc",
    "/var/lib/lxcfs": "fuse.lxcfs",
    "/var/lib/docker/overlay2/1/merged": "overlay",
}


@pytest.mark.parametrize("kind", ["zfs", "nfs4", "f2fs", "fuse.juicefs", "xfs"])
@pytest.mark.parametrize("writable", [False, True])
def test_storage_is_what_can_be_written_and_synced(kind, writable):
    table = [Mount(0, "/", point, each, True) for point, each in ORDINARY.items()]
    table.append(Mount(0, "/", "/bootleg", kind, writable))
    found = file_systems.storage(table, {"ext2", "ext3", "ext4", "vfat", "f2fs", "xfs"})
    assert found == {"ext4": "/"} | ({kind: "/bootleg"} if writable else {})
