"""memory-near-limit."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.growth import growth, time_left
from allocscope.findings.kind import Inquiry, Kind, Limit, unmeasured_tasks
from allocscope.findings.readings import more_memory, percent
from allocscope.model import metrics
from allocscope.model.units import count, size
from allocscope.model.window import values

SHARE = Limit("share", 0.88, "of the hard limit in use")
MINUTES = Limit("minutes", 10, "minutes left for a task that grows steadily and has passed half of its limit")

_KILLED = "The kernel kills it when it reaches the limit."


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    limits = window.now(metrics.MEMORY_LIMIT).by_owner()
    held = window.now(metrics.MEMORY_UNRECLAIMABLE).by_owner()
    lowest = min(0.5, inquiry.limit(SHARE))
    shares = {
        task: held[task] / limit for task, limit in limits.items() if held.get(task, 0) >= lowest * limit > 0
    }
    if not (shares := inquiry.heeded(shares)):
        return None
    pace = growth(window, lambda sample: values(sample, metrics.MEMORY_UNRECLAIMABLE).by_owner())
    left = {task: (limits[task] - held[task]) / pace[task] for task in shares.keys() & pace.keys()}
    soon = {task for task, seconds in left.items() if seconds <= 60 * inquiry.limit(MINUTES)}
    near = {task: share for task, share in shares.items() if share >= inquiry.limit(SHARE) or task in soon}
    if not near:
        return None

    shared = window.now(metrics.TASK_MEMORY_SHARED).by_owner()
    more = more_memory(window, near)
    remedies = {
        "growing": Advice(
            f"The task's memory keeps growing. {_KILLED}", f"Find the leak. {more} to gain time."
        ),
        "tmpfs": Advice(
            "Most of it is files in a tmpfs, such as /dev/shm or the secrets directory, or shared memory."
            f" They count against the task and cannot be dropped. {_KILLED}",
            f"{more}, or keep those files on disk.",
        ),
        "heap": Advice(
            f"The task's processes hold it themselves. {_KILLED}",
            f"{more}, or lower the program's own heap limit.",
        ),
    }
    causes = {
        task: "tmpfs" if shared.get(task, 0) >= held[task] / 2 else "growing" if task in soon else "heap"
        for task in sorted(near, key=lambda task: (task not in soon, -near[task]))
    }
    worst = next(iter(causes))
    seconds_left = min((left[task] for task in near if left.get(task, 86_400) < 86_400), default=None)
    culprits = inquiry.rank(
        near,
        lambda of: (
            f"{size(of(held))} of {size(of(limits))}"
            + f", {size(of(shared))} in tmpfs" * (of(shared) >= of(held) / 10)
            + f", +{size(60 * of(pace))}/min" * (of(dict.fromkeys(soon, 1)) > 0)
        ),
    )
    return Finding(
        "warning",
        causes[worst],
        max(1, (1 - inquiry.limit(SHARE)) / max(1 - near[worst], 0.01)),
        f"{who(culprits)} is close to its memory limit.",
        f"{count(len(near), 'task holds', 'tasks hold up to')} {percent(max(near.values()))} of the limit in"
        f" memory that cannot be dropped.{time_left(seconds_left, 'the limit is reached')}",
        inquiry.advice_by_job(causes, remedies),
        culprits,
        seconds_left=seconds_left,
        causes=causes,
    )


KIND = Kind(
    "memory-near-limit",
    "A task is close to its memory limit",
    {
        "heap": "Its processes hold the memory.",
        "tmpfs": "Most of it is in a tmpfs or in shared memory.",
        "growing": "It grows steadily, and will reach the limit soon.",
    },
    (SHARE, MINUTES),
    rule,
    needs=(metrics.MEMORY_UNRECLAIMABLE, metrics.MEMORY_LIMIT),
    blind=unmeasured_tasks,
    each_job=True,
    follows=("oom", "memory-thrashing", "process-leak"),
)
