"""Which of the cgroups around a task's process holds that task alone."""

import re

from allocscope.nomad.paths import ALLOC_ID

# Before 1.7, on cgroup v1, Nomad names an exec task's cgroup with a random id.
_RANDOM = re.compile(rf".*/nomad/{ALLOC_ID}(?=/|$)")
# crun puts the processes, and the limits, one level below the scope that systemd makes.
_CONTAINER = re.compile(r".*/(?:[\w-]+[-:])?[0-9a-f]{64}(?:\.scope(?:/container)?)?(?=/|$)")


def own_cgroup(path: str, alloc_id: str, task: str, *, has_executor: bool) -> str | None:
    """The start of `path` that is the task's own. None if it only shares a cgroup, such as the agent's."""
    parts = path.split("/")
    names = {f"{alloc_id}.{task}", f"{alloc_id}.{task}.scope", f"{task}-{alloc_id}"}
    for depth, part in enumerate(parts):
        if part in names:
            return "/".join(parts[: depth + 1])
    # A container around an executor's task is the one in which Nomad itself runs.
    match = (_RANDOM if has_executor else _CONTAINER).match(path)
    return match[0] if match else None
