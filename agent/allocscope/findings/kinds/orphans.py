"""orphans."""

from collections import Counter
from typing import cast

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit
from allocscope.findings.readings import of_a_core
from allocscope.findings.versions import client_lacks
from allocscope.model import metrics
from allocscope.model.owner import Owner, Role
from allocscope.model.units import count, size

PROCESSES = Limit("processes", 1, "process that is alive a minute after its task ended")

_END = "Look at each PID with ps, then end it."
_ADVICE = {
    "never-started": Advice(
        "The task failed to start, and each failed start left its executor behind.",
        f"Correct the job: 'nomad alloc status' shows the driver's error. {_END}",
    ),
    "executor-died": Advice(
        "The task's executor died, so Nomad lost its hold on the task.",
        f"{_END} 'journalctl -k' shows whether the executor was killed for lack of memory.",
    ),
    "left-cgroup": Advice(
        "A process left its task's cgroup, so Nomad did not find it when the task stopped.",
        f"{_END} Keep the task from moving processes with sudo, su, systemd-run or cgexec, or use the exec"
        " driver.",
    ),
    "no-cgroup": Advice(
        "The task put processes in the background, and it has no cgroup by which Nomad could find them.",
        f"{_END} Keep the task in the foreground, or run the client as root so that tasks get cgroups.",
    ),
    "abandoned": Advice(
        "The executor and its task still run, but the agent no longer controls them. Possibly it restarted"
        " without its state.db.",
        f"Check with 'nomad alloc status' that the allocation has ended. {_END}",
    ),
    "unknown": Advice(
        "Nothing measured shows why. Possibly the task put them in the background, or the agent lost track of"
        " its helpers in a restart.",
        f"Check with 'nomad alloc status' that the allocation has ended. {_END}",
    ),
}
_FAILED_STARTS_FIXED = (1, 9, 4)


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    if not window.now(metrics.ORPHANS, node=True).total():
        return None
    left = inquiry.heeded(window.now(metrics.ORPHANS).by_owner())
    total = sum(left.values()) if inquiry.silenced else window.now(metrics.ORPHANS, node=True).total()
    if total < inquiry.limit(PROCESSES):
        return None
    info = window.now(metrics.ORPHAN_INFO)
    proved = {
        owner: cause for cause in _ADVICE for owner in info.where(cause=cause.replace("-", "_")).by_owner()
    }
    never_started = window.now(metrics.TASK_NEVER_STARTED).by_owner()
    causes: dict[Owner, str] = {}
    processes: Counter[str] = Counter()
    for owner in left:
        cause = "never-started" if Owner("task", owner.alloc_id, owner.task) in never_started else "unknown"
        causes[owner] = proved.get(owner, cause)
        processes[causes[owner]] += int(left[owner])
    causes = dict(sorted(causes.items(), key=lambda item: -processes[item[1]]))
    advice = dict(_ADVICE)
    if client_lacks(window, _FAILED_STARTS_FIXED):
        cause, remedy = advice["never-started"]
        advice["never-started"] = Advice(cause, f"{remedy} Nomad 1.9.4 and later end such executors.")
    memory, cores = window.now(metrics.MEMORY_ANON).by_owner(), window.rate(metrics.CPU_SECONDS).by_owner()
    # A task that was started anew has two PIDs, and only the orphan's may be named.
    pids = {
        Owner(cast(Role, labels["role"]), labels["alloc_id"], labels["task"]): int(labels["pid"])
        for labels, _ in window.now(metrics.ORPHAN_PROCESS_INFO)
        if labels["pid"].isdecimal()
    }
    culprits = inquiry.rank(
        left, lambda of: f"{count(of(left), 'process', 'processes')}, {size(of(memory))}", pids=pids
    )
    return Finding(
        "warning",
        next(iter(causes.values()), "unknown"),
        total / inquiry.limit(PROCESSES),
        f"{who(culprits, 'an ended task')} has left processes behind.",
        f"{count(total, 'process is', 'processes are')} still alive over a minute after the task ended.",
        inquiry.advice_by_job(causes, advice) or [advice["unknown"]],
        culprits,
        [
            f"Together they hold {size(sum(memory.get(owner, 0) for owner in left))} and use"
            f" {of_a_core(sum(cores.get(owner, 0) for owner in left))}"
        ]
        * (not window.unknown(metrics.MEMORY_ANON)),
        causes=causes,
    )


KIND = Kind(
    "orphans",
    "Processes outlive their task",
    {cause: advice.cause for cause, advice in _ADVICE.items()},
    (PROCESSES,),
    rule,
    needs=(metrics.ORPHANS, metrics.MEMORY_ANON),
    blind=lambda window: window.probe_problem("statedb"),
    each_job=True,
    follows=("restart-loop",),
)
