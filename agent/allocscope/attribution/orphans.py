"""Why processes have outlived their task, from what the kernel noted when the task was launched."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

from allocscope.attribution import ids
from allocscope.kernel.layouts.owners import MAIN, Process
from allocscope.model.owner import Owner

Cause = Literal["never_started", "abandoned", "executor_died", "left_cgroup", "no_cgroup"]


class Launch(NamedTuple):
    """Of a task by its executor. The cgroups are those in which each began, or 0 if that was not seen."""

    happened: bool
    executors_cgroup: int
    mains_cgroup: int


def causes(
    orphans: dict[int, Owner], processes: Iterable[Process], launch_of: Callable[[int], Launch | None]
) -> set[tuple[Owner, Cause]]:
    """`orphans` are by id. One whose cause cannot be shown is left out."""
    alive: dict[int, list[Process]] = defaultdict(list)
    for process in processes:
        alive[process.owner_id].append(process)
    found: set[tuple[Owner, Cause]] = set()
    for owner_id, owner in orphans.items():
        task_id = ids.task_of(owner_id)
        if owner.role in ("executor", "task") and (launch := launch_of(task_id)):
            executors = alive[ids.executor_of(task_id)]
            cause = _of_executor(launch, bool(executors), alive[task_id])
            if not cause and owner.role == "task":
                cause = _of_descendants(launch, alive[task_id])
            if cause:
                found.add((owner, cause))
    # A logger stays for as long as anything holds its task's output open.
    loggers = [owner for owner in orphans.values() if owner.role in ids.LOGGERS]
    return found | {
        (logger, cause) for logger in loggers for owner, cause in found if owner[1:] == logger[1:]
    }


def _of_executor(launch: Launch, executor_lives: bool, of_task: Collection[Process]) -> Cause | None:
    if not launch.happened:
        return "never_started"
    if any(process.flags & MAIN for process in of_task):
        return "abandoned" if executor_lives else "executor_died"
    return None


def _of_descendants(launch: Launch, of_task: Collection[Process]) -> Cause | None:
    if not launch.mains_cgroup:
        return None
    if launch.mains_cgroup == launch.executors_cgroup:
        return "no_cgroup"
    return "left_cgroup" if any(process.cgroup != launch.mains_cgroup for process in of_task) else None
