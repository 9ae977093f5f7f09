"""Which file systems announce their syncs, and what a host's mounts therefore allow without fentry."""

from collections.abc import Iterable
from pathlib import Path

from allocscope.kernel.mounts import Mount

# The events of each driver, with the program of bpf/fsync.bpf.c for each. The first set that attaches
# is used. An end comes first, so that no sync begins whose end is missed.
EVENTS = {
    "ext4": ({"ext4_sync_file_exit": "event_ends", "ext4_sync_file_enter": "event_begins"},),
    "xfs": ({"xfs_file_fsync": "event_without_end", "xfs_dir_fsync": "event_without_end"},),
    "btrfs": (
        {"btrfs_sync_file_exit": "event_ends", "btrfs_sync_file_enter": "event_begins"},
        {"btrfs_sync_file": "event_without_end"},
    ),
}
# These store data although the kernel lists them as needing no device.
_STORAGE = {"zfs", "nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "virtiofs"}
# Of the file systems in user space, those that ordinary hosts mount and that store nothing.
_VIEWS = {"fuse.lxcfs", "fuse.gvfsd-fuse", "fuse.portal"}
_BOOT_DIRECTORIES = ("/boot/", "/efi/")


def driver_of(kind: str) -> str:
    return "ext4" if kind == "ext3" else kind


def kinds_on_devices() -> set[str]:
    lines = Path("/proc/filesystems").read_text().splitlines()
    return {line.strip() for line in lines if not line.startswith("nodev")}


def storage(mounts: Iterable[Mount], on_devices: set[str]) -> dict[str, str]:
    """The drivers through which a task or Nomad may sync, each with one of its mount points."""
    found: dict[str, str] = {}
    for mount in mounts:
        stores = mount.kind in on_devices or mount.kind in _STORAGE or mount.kind.startswith("fuse.")
        is_for_booting = f"{mount.point}/".startswith(_BOOT_DIRECTORIES)
        if stores and mount.writable and mount.kind not in _VIEWS and not is_for_booting:
            found.setdefault(driver_of(mount.kind), mount.point)
    return found
