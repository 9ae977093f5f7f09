"""Which hooks an allocscope has attached, by the kernel's account, and what it says it leaves out."""

import re
from contextlib import suppress
from pathlib import Path

from tests.lab.support import wait_for


def tracepoints(pid):
    """One name for each program that the process has on one."""
    names = []
    for entry in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            names += re.findall(r"^tp_name:\s+(\w+)", entry.read_text(), re.MULTILINE)
    return names


def system_call_tracepoints(pid):
    return {name for name in tracepoints(pid) if name.startswith("sys_")}


def wait_until_free(agent):
    """Until it has no hook that every system call passes."""
    wait_for(lambda: not system_call_tracepoints(agent.pid), "the tracepoints to be detached", 30)


def hook_of(scrape, probe):
    [hook] = scrape.by("probe_up", "hook", probe=probe)
    return hook


def is_left_out(scrape, name):
    """A metric is either served, or absent with a reason."""
    if left_out := bool(scrape.select("unmeasured_info", metric=name)):
        assert not re.search(rf"^allocscope_(node_|job_)?{name}", scrape.text, re.MULTILINE)
    return left_out
