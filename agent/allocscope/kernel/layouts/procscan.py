"""The structures of bpf/procscan.bpf.c."""

from allocscope.kernel.layouts import Layout

MOUNT_USER = Layout(
    "procscan", "mount_user", version="Q", namespace="I", thread="I", is_being_set_up="?", may_unmount="?"
)
KEPT_ROOT = Layout("procscan", "kept_root", pid="I", descriptor="I")

# The values of the enum in bpf/procfs_mounts.h.
CHANGED, VACATED, TRACED = range(3)
