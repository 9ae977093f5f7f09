"""terminal-evals, orphans, restart-loop and oom: what goes wrong as tasks end."""

from allocscope.findings import thresholds
from allocscope.findings.finding import Advice, Culprit, Finding, History, for_version, ranked
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, duration, number, size
from allocscope.model.window import Window

_PURGE = "purge finished jobs with 'nomad job stop -purge', and find out why the node keeps changing."
_UPGRADE = f"Upgrade the servers to Nomad 1.11.3 or later. Until then, {_PURGE}"
_EVALUATES = (
    "Before 1.11.2, servers evaluate every job with an allocation on a node, ended or not, whenever the"
    " node's status, eligibility or attributes change."
)
_EVALS_HISTORY: History = (
    ((0,), f"{_EVALUATES} This client runs {{nomad}}.", _UPGRADE),
    (
        (1, 11, 2),
        "Servers on {nomad} skip ended allocations, but not those of a service that should still run. Else"
        " the servers are older than this client.",
        f"Check the versions in 'nomad server members', stop or fix the failed service, or {_PURGE}",
    ),
)


def terminal_evals(window: Window) -> Finding | None:
    evals = window.increase(metrics.NODE_UPDATE_EVALS)
    by_job = {(labels["namespace"], labels["nomad_job"]): n for labels, n in evals.where(allocs="terminal")}
    total = sum(by_job.values())
    if total < thresholds.TERMINAL_EVALS:
        return None
    running = {owner.alloc_id for owner in window.pids}
    # One ended allocation is enough to cause its job's evaluations.
    ended = {alloc[:2]: alloc_id for alloc_id, alloc in window.allocations.items() if alloc_id not in running}
    evidence = [f"Its updates caused {count(evals.total(), 'evaluation')} in all"]
    if revivals := window.increase(metrics.JOB_REVIVALS).total():
        evidence.append(f"{number(revivals)} of them turned a dead job pending")
    culprits = []
    for job in sorted(by_job, key=lambda job: (-by_job[job], job)):
        alloc_id = ended.get(job, "")
        group = window.allocation(alloc_id).task_group
        culprits.append(
            Culprit("task", alloc_id, "", "", None, *job, group, count(by_job[job], "evaluation"))
        )
    return Finding(
        "warning",
        total / thresholds.TERMINAL_EVALS,
        f"This node caused {count(total, 'evaluation')} of {count(len(by_job), 'job')} whose allocations here"
        " have all ended.",
        evidence,
        for_version(window, _EVALS_HISTORY, Advice(_EVALUATES, _UPGRADE)),
        culprits,
    )


def orphans(window: Window) -> Finding | None:
    total = window.now(metrics.ORPHANS, node=True).total()
    if total < thresholds.ORPHAN_PROCESSES:
        return None
    left = window.now(metrics.ORPHANS).by_owner()
    memory = window.now(metrics.MEMORY_ANON).by_owner()
    cpu = window.increase(metrics.CPU_SECONDS).by_owner()
    advice = []
    if any(owner.role == "task" for owner in left):
        advice.append(
            Advice(
                "A task put processes in the background, and without a cgroup Nomad cannot find them.",
                "Look at each with ps, then end it. Keep the task in the foreground, or give it a cgroup.",
            )
        )
    if not advice or any(owner.role != "task" for owner in left):
        advice.append(
            Advice(
                "The agent lost track of its helpers, as it does when it restarts without its state.db.",
                "Check with 'nomad alloc status' that the allocation has ended, then end the PID.",
            )
        )
    return Finding(
        "warning",
        total / thresholds.ORPHAN_PROCESSES,
        f"{count(total, 'process is', 'processes are')} still alive over a minute after the task ended.",
        [
            f"Their owners hold {size(sum(memory.get(owner, 0) for owner in left))} and use"
            f" {sum(cpu.get(owner, 0) for owner in left) / window.seconds:.1%} of a core"
        ],
        advice,
        ranked(window, left, lambda owner: count(left[owner], "process", "processes")),
    )


def restart_loop(window: Window) -> Finding | None:
    looping = window.increase(metrics.TASK_LOOP_STARTS).by_owner()
    if not looping:
        return None
    starts = {
        task: n for task, n in window.increase(metrics.TASK_STARTS).by_owner().items() if task in looping
    }
    killed = starts.keys() & window.increase(metrics.OOM_KILLS).by_owner().keys()
    return Finding(
        "warning",
        sum(looping.values()) / metrics.RESTART_LOOP_STARTS,
        f"{count(len(looping), 'task keeps', 'tasks keep')} restarting:"
        f" {count(sum(starts.values()), 'start')} in {duration(window.seconds)}.",
        [f"The OOM killer struck {number(len(killed))} of them"] if killed else [],
        [
            Advice(
                "The task exits, fails its check_restart, or has a template that keeps changing. Each start"
                " costs a new executor and several commits to state.db.",
                "'nomad alloc status' shows why it restarts, and 'nomad alloc logs -stderr' what it said."
                " Meanwhile, raise the delay in its restart block.",
            )
        ],
        ranked(window, starts, lambda owner: count(starts[owner], "start")),
    )


def oom(window: Window) -> Finding | None:
    total = window.increase(metrics.OOM_KILLS, node=True).total()
    if total < thresholds.OOM_KILLS:
        return None
    kills = window.increase(metrics.OOM_KILLS).by_owner()
    reserved = window.now(metrics.MEMORY_RESERVED).by_owner()

    def describe(owner: Owner) -> str:
        return count(kills[owner], "kill") + (
            f", reserves {size(reserved[owner])}" if owner in reserved else ""
        )

    advice = []
    if any(owner.role == "task" for owner in kills):
        advice.append(
            Advice(
                "The task reached its memory limit, or the host ran out.",
                "Raise resources.memory or memory_max, or find the leak.",
            )
        )
    if not advice or any(owner.role != "task" for owner in kills):
        advice.append(
            Advice(
                "A process that is no task was killed, so the host or a service's cgroup ran out.",
                "'journalctl -k' says which. Set aside more in the client's reserved block: Nomad's helpers"
                " count against no task.",
            )
        )
    return Finding(
        "critical",
        total / thresholds.OOM_KILLS,
        f"The kernel killed {count(total, 'process', 'processes')} for lack of memory.",
        [f"{size(window.now(metrics.MEMORY_ANON, node=True).total())} of private memory is in use now"],
        advice,
        ranked(window, kills, describe),
    )
