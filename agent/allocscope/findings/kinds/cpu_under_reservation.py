"""cpu-under-reservation."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, unmeasured_tasks
from allocscope.findings.readings import unknown_reservations
from allocscope.model import metrics
from allocscope.model.units import count, megahertz
from allocscope.model.window import values

RATIO = Limit("ratio", 0.1, "of its reservation that a task uses at most")
MHZ = Limit("mhz", 1000, "MHz that such tasks of one job leave unused")

# Nomad's default. Nobody chose it, so leaving it unused is no finding, however many tasks do.
_DEFAULT_RESERVATION_HERTZ = 100e6


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    reserved = window.now(metrics.CPU_RESERVED).at_least(_DEFAULT_RESERVATION_HERTZ + 1).by_owner()
    if not reserved or window.unknown(metrics.CPU_SECONDS):
        return None
    # Only a task that was measured throughout can be called idle. One that waits for a CPU is not idle
    # either.
    measured = set(values(window.first, metrics.PROCESS_INFO).by_owner())
    measured &= window.now(metrics.TASK_MEASURED).by_owner().keys()
    measured -= window.increase(metrics.TASK_STARTS).by_owner().keys()
    cores, waiting = (
        window.rate(each).by_owner() for each in (metrics.CPU_SECONDS, metrics.CPU_WAIT_SECONDS)
    )
    used, idle = {}, {}
    for task in reserved.keys() & measured:
        if hertz := window.core_hertz_of(task.alloc_id):
            used[task] = cores.get(task, 0) * hertz
            if used[task] + waiting.get(task, 0) * hertz <= reserved[task] * inquiry.limit(RATIO):
                idle[task] = reserved[task] - used[task]
    limit = inquiry.limit(MHZ) * 1e6
    unused = inquiry.reaching(inquiry.heeded(idle), limit)
    if not unused:
        return None
    culprits = inquiry.rank(unused, lambda of: f"{of(used) / 1e6:,.0f} of {megahertz(of(reserved))}")
    return Finding(
        "info",
        "idle",
        sum(unused.values()) / limit,
        f"{who(culprits)} reserves CPU that it does not use.",
        f"{count(len(unused), 'task uses', 'tasks use')} {megahertz(sum(used[task] for task in unused))}"
        " against"
        f" a reservation of {megahertz(sum(reserved[task] for task in unused))}.",
        [
            Advice(
                "Nomad places nothing else on reserved CPU, used or not.",
                "A short window misses peaks: see 'allocscope report' for the last weeks, then lower"
                " resources.cpu.",
            )
        ],
        culprits,
    )


KIND = Kind(
    "cpu-under-reservation",
    "A task reserves CPU that it does not use",
    {"idle": "The task was measured throughout, and was nearly idle."},
    (RATIO, MHZ),
    rule,
    needs=(metrics.CPU_SECONDS, metrics.CPU_RESERVED),
    blind=lambda window: unknown_reservations(window) or unmeasured_tasks(window),
    each_job=True,
    alert_after="6h",
)
