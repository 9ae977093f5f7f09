"""oom."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer
from allocscope.findings.readings import more_memory
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, size
from allocscope.model.window import values

KILLS = Limit("kills", 1, "killed process")

# With less than this share available at some reading, the host itself may have run out.
_TIGHT = 0.1
_HOST = Advice(
    "The host was nearly out of memory, so the kernel possibly killed a process that was within its own"
    " limit.",
    "'journalctl -k' says which limit was reached. Move the suspects, or set more aside in the client's"
    " reserved block: Nomad's helpers count against no task.",
)
_OTHER = Advice(
    "A process that is no task was killed, possibly at the memory limit of its own service.",
    "'journalctl -k' names the cgroup that ran out. Raise its limit.",
)


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    total = window.increase(metrics.OOM_KILLS, node=True).total()
    if not total:
        return None
    named = window.increase(metrics.OOM_KILLS).by_owner()
    kills = inquiry.heeded(named)
    total -= sum(named.values()) - sum(kills.values())
    if total < inquiry.limit(KILLS):
        return None
    limits = (
        window.highest(metrics.MEMORY_RESERVED).by_owner() | window.highest(metrics.MEMORY_MAX).by_owner()
    )
    limits |= window.highest(metrics.MEMORY_LIMIT).by_owner()

    def describe(of: Summer[Owner]) -> str:
        each = of(limits) / (of(dict.fromkeys(limits, 1)) or 1)
        return count(of(kills), "kill") + (f", limit {size(each)}" if each else "")

    culprits = inquiry.rank(kills, describe)
    memory = window.now(metrics.HOST_MEMORY).total()
    tightest = min(window.samples, key=lambda sample: values(sample, metrics.HOST_MEMORY_AVAILABLE).total())
    available = values(tightest, metrics.HOST_MEMORY_AVAILABLE).total()
    tasks = [owner for owner in kills if owner.role == "task"]
    advice, suspects = [], []
    if 0 < available < _TIGHT * memory:
        held = inquiry.reaching(values(tightest, metrics.MEMORY_ANON).by_owner(), memory / 10)
        suspects = inquiry.rank(held, lambda of: f"held {size(of(held))}", memory)
        advice.append(_HOST)
    elif tasks:
        cause = "The host had memory to spare, so the task" if memory else "Possibly the task"
        advice.append(
            Advice(f"{cause} reached its own limit.", f"{more_memory(window, tasks)}, or find the leak.")
        )
    if not advice or (len(tasks) < len(kills) and _HOST not in advice):
        advice.append(_OTHER)
    return Finding(
        "critical",
        "host" if _HOST in advice else "limit",
        total / inquiry.limit(KILLS),
        f"{who(culprits)} was killed for lack of memory.",
        f"The kernel's OOM killer ended {count(total, 'process', 'processes')}.",
        advice,
        culprits,
        [f"The host had at least {size(available)} of {size(memory)} available"] if memory else [],
        suspects,
    )


KIND = Kind(
    "oom",
    "A process was killed for lack of memory",
    {"limit": "The host had memory to spare.", "host": "The host was nearly out of memory."},
    (KILLS,),
    rule,
    needs=(metrics.OOM_KILLS,),
    each_job=True,
    events=("limit", "host"),
)
