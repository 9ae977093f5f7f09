"""Figures that several rules read in the same way."""

from collections.abc import Collection, Mapping

from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Job, Owner
from allocscope.model.window import Window, values

AGENT = Owner("agent")


def percent(share: float) -> str:
    return f"{share:.1%}".replace(".0%", "%") if share < 0.095 else f"{share:,.0%}"


def of_a_core(cores: float) -> str:
    return f"{percent(cores)} of a core" if cores < 0.995 else f"{cores:.1f} cores"


def as_tasks(loads: Mapping[Owner, float]) -> dict[Owner, float]:
    """What Nomad's own processes do for a task, under the name of that task."""
    tasks: dict[Owner, float] = {}
    for owner, load in loads.items():
        task = Owner("task", owner.alloc_id, owner.task)
        tasks[task] = tasks.get(task, 0) + load
    return tasks


def host_cpu_share(window: Window, *modes: str) -> float:
    seconds = window.increase(metrics.HOST_CPU_SECONDS)
    return seconds.where(mode=modes).total() / (seconds.total() or 1)


def free_memory_share(window: Window) -> float | None:
    memory = window.now(metrics.HOST_MEMORY).total()
    return next((free / memory for _, free in window.served(metrics.HOST_MEMORY_AVAILABLE) if memory), None)


def reserved_cores(window: Window) -> dict[Owner, float]:
    """Of the tasks that were live at either end of the window, where the speed of a core is known."""
    hertz = (
        values(window.first, metrics.CPU_RESERVED).by_owner() | window.now(metrics.CPU_RESERVED).by_owner()
    )
    return {task: hertz[task] / core for task in hertz if (core := window.core_hertz_of(task.alloc_id))}


def unknown_reservations(window: Window) -> str | None:
    """Why use cannot be set against reservations."""
    if not window.now(metrics.CPU_RESERVED, node=True).total():
        # Without state.db, as with `nomad agent -dev`, reservations come from the API.
        return window.unknown(metrics.CPU_RESERVED) or window.probe_problem("statedb")
    if (
        window.core_hertz
        or window.now(metrics.CPU_RESERVED).by_owner().keys() <= reserved_cores(window).keys()
    ):
        return None
    return "the MHz of a core is not known (see 'allocscope check')"


def new_allocations(window: Window) -> set[str]:
    """Those that arrived within the window."""
    if not window.increase(metrics.TASK_STARTS, node=True).total():
        return set()
    started = window.increase(metrics.TASK_STARTS).by("alloc_id")
    return started.keys() - values(window.first, metrics.PROCESS_INFO).by("alloc_id").keys()


def by_device(window: Window, metric: Metric) -> dict[str, float]:
    """A disk's rate or present value. Two of Nomad's directories on one device count once."""
    series = window.rate(metric) if metric.kind == "counter" else window.served(metric)
    return {labels["device"]: value for labels, value in series}


def more_memory(window: Window, tasks: Collection[Owner]) -> str:
    """The start of a remedy. Nomad ignores memory_max unless oversubscription is on."""
    honoured = window.highest(metrics.MEMORY_MAX).by_owner().keys() & set(tasks)
    if not honoured:
        return "Raise resources.memory"
    return "Raise resources.memory_max" + (" or, where there is none, memory" * (len(honoured) < len(tasks)))


def unknown_disks(window: Window) -> str | None:
    return None if window.now(metrics.DISK_SIZE).total() else "no disk under Nomad's directories was found"


def ended_by_job(window: Window) -> dict[Job, float]:
    """The terminal and the collected allocations that the client carries."""
    ended: dict[Job, float] = {}
    for labels, allocations in window.now(metrics.ENDED_ALLOCATIONS):
        job = Job(labels["namespace"], labels["nomad_job"], "")
        ended[job] = ended.get(job, 0) + allocations
    return ended
