"""The structures of bpf/tcp.bpf.c."""

from allocscope.kernel.layouts import Layout

SETTINGS = Layout("tcp", "settings", remote="I")
