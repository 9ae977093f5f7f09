"""cpu-over-reservation."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, unmeasured_tasks
from allocscope.findings.kinds.memory_thrashing import thrashing_tasks
from allocscope.findings.readings import unknown_reservations
from allocscope.model import metrics
from allocscope.model.units import count, megahertz
from allocscope.model.window import values

RATIO = Limit("ratio", 1.5, "times its reservation that a task uses")
# This spares small tasks, whose ratio swings widely.
MHZ = Limit("mhz", 200, "MHz that all such tasks together use beyond their reservations")


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    reserved = (
        values(window.first, metrics.CPU_RESERVED).by_owner() | window.now(metrics.CPU_RESERVED).by_owner()
    )
    # Script checks and page faults have kinds of their own, and more CPU is no remedy for either.
    beside = window.rate(metrics.TASK_EXEC_CPU_SECONDS).by_owner()
    used = {
        task: (cores - beside.get(task, 0)) * (window.core_hertz_of(task.alloc_id) or 0)
        for task, cores in window.rate(metrics.CPU_SECONDS).at_least(0.001).by_owner().items()
        if task in reserved
    }
    over = {
        task: used[task] - reserved[task]
        for task in used
        if used[task] >= reserved[task] * inquiry.limit(RATIO)
    }
    thrashing = thrashing_tasks(window) if over else {}
    over = inquiry.heeded({task: hertz for task, hertz in over.items() if task not in thrashing})
    limit = inquiry.limit(MHZ) * 1e6
    if sum(over.values()) < limit:
        return None
    # Many small gaps count together, but are not worth naming beside a large one.
    over = inquiry.reaching(over, limit) or over
    culprits = inquiry.rank(over, lambda of: f"{of(used) / 1e6:,.0f} of {megahertz(of(reserved))}")
    return Finding(
        "info",
        "use",
        sum(over.values()) / limit,
        f"{who(culprits)} uses more CPU than it reserves.",
        f"{count(len(over), 'task uses', 'tasks use')} {megahertz(sum(used[task] for task in over))} against"
        " a"
        f" reservation of {megahertz(sum(reserved[task] for task in over))}.",
        [
            Advice(
                "Nomad places tasks by what they reserve, and lets them use any idle CPU. It counts this node"
                " as emptier than it is, and these tasks will slow down when it fills.",
                "Raise resources.cpu to what the task uses; 'allocscope report' gives that over weeks. If the"
                " use is a surprise, 'allocscope explain' with the allocation shows the code.",
            )
        ],
        culprits,
    )


KIND = Kind(
    "cpu-over-reservation",
    "A task uses more CPU than it reserves",
    {"use": "The task's own code uses it."},
    (RATIO, MHZ),
    rule,
    needs=(metrics.CPU_SECONDS, metrics.CPU_RESERVED),
    blind=lambda window: unknown_reservations(window) or unmeasured_tasks(window),
    each_job=True,
    alert_after="15m",
    follows=("cpu-starved", "cpu-throttled", "restart-loop", "log-flood", "disk-io", "nomad-overhead"),
)
