"""The structures of bpf/explain.bpf.c."""

from allocscope.kernel.layouts import Layout

SETTINGS = Layout("explain", "settings", pid="I", owner="I")
IMAGE = Layout("explain", "image", inode="Q", start_code="Q", end_code="Q", start_stack="Q")
# Images and stacks stay bytes, and are unpacked only the first time that they are seen.
SAMPLE = Layout(
    "explain",
    "sample",
    event="H",
    route="H",
    owner="I",
    pid="I",
    parent_pid="I",
    command="16s",
    image="32s",
    parent_image="32s",
    user="1016s",
    kernel="512s",
)
RATION = Layout("explain", "ration", missed="Q", period="Q", taken="Q")
