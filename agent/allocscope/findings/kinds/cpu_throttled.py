"""cpu-throttled."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, unmeasured_tasks
from allocscope.findings.kinds.memory_thrashing import thrashing_tasks
from allocscope.findings.readings import of_a_core, percent
from allocscope.model import metrics
from allocscope.model.units import count, number

PERIODS = Limit("periods", 0.25, "of its periods in which a task uses up its quota")
TIME = Limit("time", 0.05, "of the time that it is held back")

_RAISE = "Raise resources.cpu, from which the quota follows"
_BY_DRIVER = Advice(
    "The task has a CPU quota, as cpu_hard_limit sets it, and is stopped whenever it has used that up, even"
    " while CPUs are idle.",
    f"{_RAISE}, or remove cpu_hard_limit from the task's config.",
)
_EXEC2 = Advice("The exec2 driver gives every task a CPU quota, and this one uses it up.", f"{_RAISE}.")
_BY_HAND = Advice(
    "The task's cgroup has a CPU quota, and the task is stopped whenever it has used that up. Unlike"
    " cpu_hard_limit for containers, its driver sets none, so possibly another tool did.",
    "Raise or remove the quota: cpu.max in the task's cgroup, or cpu.cfs_quota_us on cgroup v1. A larger"
    " resources.cpu does not change it.",
)
_ADVICE = {"exec2": _EXEC2, "raw_exec": _BY_HAND, "exec": _BY_HAND, "java": _BY_HAND, "qemu": _BY_HAND}


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    held = window.rate(metrics.CPU_THROTTLED_SECONDS).at_least(inquiry.limit(TIME)).by_owner()
    if not held:
        return None
    periods = window.increase(metrics.CPU_PERIODS).by_owner()
    throttled = window.increase(metrics.CPU_THROTTLED_PERIODS).by_owner()
    thrashing = thrashing_tasks(window)
    tasks = {
        task: share
        for task, share in inquiry.heeded(held).items()
        if throttled.get(task, 0) >= inquiry.limit(PERIODS) * periods.get(task, 0) > 0
        and task not in thrashing
    }
    if not tasks:
        return None
    cores = window.rate(metrics.CPU_SECONDS).by_owner()
    culprits = inquiry.rank(
        tasks, lambda of: f"{number(of(throttled))} of {count(of(periods), 'period')}, {of_a_core(of(cores))}"
    )
    drivers = {
        (labels["namespace"], labels["nomad_job"], labels["task_group"], labels["task"]): labels["driver"]
        for labels, _ in window.now(metrics.TASK_DRIVER_INFO)
    }
    used = (drivers.get((*window.allocation(task.alloc_id)[:3], task.task), "") for task in sorted(tasks))
    share = sum(throttled[task] for task in tasks) / sum(periods[task] for task in tasks)
    return Finding(
        "warning",
        "quota",
        share / inquiry.limit(PERIODS),
        f"{who(culprits)} is held back by its own CPU quota.",
        f"{count(len(tasks), 'task is', 'tasks are')} throttled in {percent(share)} of the quota's periods.",
        list(dict.fromkeys(_ADVICE.get(driver, _BY_DRIVER) for driver in used)),
        culprits,
    )


KIND = Kind(
    "cpu-throttled",
    "A task is held back by its CPU quota",
    {"quota": "The task uses up the quota of its own cgroup."},
    (PERIODS, TIME),
    rule,
    needs=(metrics.CPU_THROTTLED_PERIODS,),
    blind=unmeasured_tasks,
    each_job=True,
)
