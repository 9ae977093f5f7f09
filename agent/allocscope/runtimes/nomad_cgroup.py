"""Drivers such as exec2, which start a task straight in the cgroup that Nomad has named after it."""

import re

from allocscope.kernel.layouts.owners import Cgroup
from allocscope.nomad.paths import ALLOC_ID
from allocscope.runtimes.runtime import Runtime, Task

_SCOPE = re.compile(rf"({ALLOC_ID})\.(.+)\.scope", re.DOTALL)
# By the name of the parent: cgroup v2 before Nomad 1.7, from then on, and cgroup v1.
_NAMES = {
    "nomad.slice": _SCOPE,
    "share.slice": _SCOPE,
    "reserve.slice": _SCOPE,
    "nomad": re.compile(rf"({ALLOC_ID})\.(.+)", re.DOTALL),
}


def parse_task_cgroup(parent: str, name: str) -> Task | None:
    match = _NAMES[parent].fullmatch(name) if parent in _NAMES else None
    return Task(match[1], match[2]) if match else None


class NomadCgroup(Runtime):
    def task_of_cgroup(self, cgroup: Cgroup) -> Task | None:
        # Any user can make cgroups of these names below their own.
        return parse_task_cgroup(cgroup.parent, cgroup.name) if cgroup.uid in self.nomad_uids else None
