"""The structures of bpf/consul.bpf.c."""

from allocscope.kernel.layouts import Layout

SETTINGS = Layout("consul", "settings", duration_bounds="11Q", ports="16H")
OPEN_SOCKET = Layout("consul", "open_socket", caller="I", established="I", sent="I", received="I")
