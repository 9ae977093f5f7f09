"""The structures of bpf/usage.bpf.c."""

from typing import NamedTuple

from allocscope.kernel.layouts import Layout


class Headcount(NamedTuple):
    rss: int
    swap: int
    anon: int
    largest_anon: int
    shared: int
    largest_shared: int
    oldest_start: int
    oldest_pid: int
    processes: int
    threads: int
    zombies: int
    forks: int
    open_files: int
    fullest_files: int
    fullest_limit: int


SETTINGS = Layout("usage", "settings", start="Q", page_size="Q")
HEADCOUNT = Layout("usage", "headcount", **dict(zip(Headcount._fields, 7 * "Q" + 8 * "I", strict=True)))
FULL_LOG = Layout("usage", "full_log", inode="Q", owner="I", tail="I")
ADDRESS_SPACE_SIZE = Layout("usage", "address_space_size", anon="Q", shared="Q", owner="I", pid="I")
