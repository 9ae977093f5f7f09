"""memory-thrashing."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer, unmeasured_tasks
from allocscope.findings.readings import free_memory_share, more_memory, percent
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, number, size
from allocscope.model.window import Window

FAULTS = Limit("faults", 50, "major page faults a second of a task whose cgroup or host is full")
STALLED = Limit("stalled", 0.1, "of the time that such a task is stalled on memory, on cgroup v2")

# A cold start faults too, but with room to keep what it has read.
_FULL = 0.85
_READS_BACK = (
    "The task fills its memory limit, so the kernel drops pages that the task then has to read back from"
    " disk. That also costs CPU time."
)
_STALLS = (
    "The task fills its memory limit, and waits while the kernel frees pages or reads them back. Possibly the"
    " files that it reads or writes do not fit beside its own memory."
)
_HOST = Advice(
    "The host is short of memory, so the kernel keeps dropping or swapping out pages that tasks still need.",
    "Move or shrink the culprits. Set memory aside for whatever runs outside tasks in the client's reserved"
    " block.",
)


def thrashing_tasks(
    window: Window, faults: float = FAULTS.default, stalled: float = STALLED.default
) -> dict[Owner, float]:
    """Each with how many times over a limit it is."""
    excess = window.rate(metrics.MAJOR_FAULTS).scaled(1 / faults).at_least(1).where(role="task").by_owner()
    stalls = (
        window.rate(metrics.PRESSURE).scaled(1 / stalled).at_least(1).where(resource="memory", extent="some")
    )
    excess |= {task: times for task, times in stalls.by_owner().items() if times > excess.get(task, 0)}
    if not excess or _host_is_full(window):
        return excess
    return {task: excess[task] for task in excess.keys() & _at_their_limit(window).keys()}


def _host_is_full(window: Window) -> bool:
    free = free_memory_share(window)
    return free is not None and free < 0.1


def _at_their_limit(window: Window) -> dict[Owner, float]:
    """The charge of each task that fills its limit."""
    pinned, cache = (
        window.now(each).by_owner() for each in (metrics.MEMORY_UNRECLAIMABLE, metrics.MEMORY_CACHE)
    )
    return {
        task: charge
        for task, limit in window.now(metrics.MEMORY_LIMIT).by_owner().items()
        if (charge := pinned.get(task, 0) + cache.get(task, 0)) >= _FULL * limit
    }


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    thrashing = inquiry.heeded(thrashing_tasks(window, inquiry.limit(FAULTS), inquiry.limit(STALLED)))
    if not thrashing:
        return None
    faults, read = (window.rate(each).by_owner() for each in (metrics.MAJOR_FAULTS, metrics.DISK_READ))
    charges, limits = _at_their_limit(window), window.now(metrics.MEMORY_LIMIT).by_owner()
    stalled = window.rate(metrics.PRESSURE).where(resource="memory", extent="some").by_owner()
    faulting = {task for task in thrashing if faults.get(task, 0) >= inquiry.limit(FAULTS)}
    tasks = dict.fromkeys(thrashing, 1.0)

    def describe(of: Summer[Owner]) -> str:
        parts = (
            f"{size(of(charges))} of {size(of(limits))}" if of(charges) else "",
            f"{number(of(faults))} faults/s" if of(faults) >= 1 else "",
            f"stalled {percent(of(stalled) / of(tasks))}" if of(stalled) >= 0.01 else "",
        )
        return ", ".join(filter(None, parts))

    if faulting:
        summary = (
            f"{count(len(thrashing), 'task has', 'tasks have')}"
            f" {number(sum(faults.get(task, 0) for task in thrashing))} major page faults a second, and"
            f" {size(sum(read.get(task, 0) for task in thrashing))}/s is read from disk."
        )
    else:
        summary = (
            f"{count(len(thrashing), 'task is', 'tasks are')} stalled on memory"
            f" {percent(sum(stalled[task] for task in thrashing) / len(thrashing))} of the time."
        )
    if cramped := {task: excess for task, excess in thrashing.items() if task in charges}:
        culprits = inquiry.rank(cramped, describe)
        advice = Advice(
            _READS_BACK if faulting & cramped.keys() else _STALLS,
            f"{more_memory(window, cramped)}. More CPU will not help.",
        )
        headline = f"{who(culprits)} thrashes at its memory limit."
        return Finding("warning", "limit", max(cramped.values()), headline, summary, [advice], culprits)

    memory = window.now(metrics.HOST_MEMORY).total()
    held = inquiry.reaching(window.now(metrics.MEMORY_ANON).by_owner(), memory / 10)
    culprits = inquiry.rank(held, lambda of: f"holds {size(of(held))}", memory)
    victims = inquiry.rank({task: excess for task, excess in thrashing.items() if task not in held}, describe)
    return Finding(
        "warning",
        "host",
        max(thrashing.values()),
        f"Tasks thrash, because {who(culprits, 'what runs here')} fills the host's memory.",
        summary,
        [_HOST],
        culprits,
        [f"{percent(free_memory_share(window) or 0)} of the host's memory is available"],
        victims=victims,
    )


KIND = Kind(
    "memory-thrashing",
    "A task thrashes for memory",
    {
        "limit": "The task fills its own limit.",
        "host": "The host has less than a tenth of its memory available.",
    },
    (FAULTS, STALLED),
    rule,
    needs=(metrics.HOST_MEMORY, metrics.MAJOR_FAULTS, metrics.MEMORY_LIMIT),
    blind=unmeasured_tasks,
    each_job=True,
)
