"""The structures of bpf/usage.bpf.c."""

from allocscope.kernel.layouts import Layout

SETTINGS = Layout("usage", "settings", start="Q")
HEADCOUNT = Layout(
    "usage",
    "headcount",
    rss_pages="Q",
    anon_pages="Q",
    swap_pages="Q",
    oldest_start="Q",
    oldest_pid="I",
    processes="I",
)
