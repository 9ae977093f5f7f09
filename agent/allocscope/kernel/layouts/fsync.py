"""The structures of bpf/fsync.bpf.c."""

from allocscope.kernel.layouts import Layout

SETTINGS = Layout("fsync", "settings", duration_bounds="11Q")
DATABASE = Layout(
    "fsync", "database", transaction="Q", file_system="16s", holder="I", kind="I", wrote_data="I"
)
