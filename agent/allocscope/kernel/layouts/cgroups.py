"""The structures of bpf/cgroups.bpf.c."""

from typing import NamedTuple

from allocscope.kernel.layouts import Layout


class Member(NamedTuple):
    start: int
    memory: int
    cpu: int
    unified: int
    owner: int
    pid: int


class Watch(NamedTuple):
    memory: int = 0
    cpu: int = 0
    unified: int = 0
    memory_id: int = 0
    cpu_id: int = 0
    unified_id: int = 0
    own_memory: int = 0
    populated: int = 0
    usage: int = 0
    watermark: int = 0
    limit_hits: int = 0
    limit: int = 0
    has_quota: int = 0
    periods: int = 0
    throttled_periods: int = 0
    throttled_time: int = 0
    io_some: int = 0
    io_full: int = 0
    memory_some: int = 0
    memory_full: int = 0
    cpu_some: int = 0
    cpu_full: int = 0


MEMBER = Layout("cgroups", "member", start="Q", memory="Q", cpu="Q", unified="Q", owner="I", pid="I")
WATCH = Layout("cgroups", "watch", **dict.fromkeys(Watch._fields, "Q"))
