"""cpu-over-reservation, cpu-under-reservation and nomad-overhead."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from allocscope.findings import thresholds
from allocscope.findings.finding import Advice, Culprit, Finding, ranked
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, megahertz, number, size
from allocscope.model.window import AllocationNames, Window, values

_OVERHEAD_ADVICE = {
    "agent": Advice(
        "The agent's work grows with the allocations that it carries, their templates and their statistics.",
        "'allocscope explain' with the agent's PID shows where its CPU time goes.",
    ),
    "executor": Advice(
        "Each raw_exec, exec, java and qemu task has an executor, a whole Nomad process that also gathers"
        " the task's statistics.",
        "Raise telemetry.collection_interval, and run fewer, larger tasks.",
    ),
    "logmon": Advice(
        "Each task has a logmon, a whole Nomad process that copies its output.",
        "Log less, or set disabled = true in the logs block of tasks whose logs go elsewhere.",
    ),
    "docker_logger": Advice(
        "Each Docker task has a docker_logger, a whole Nomad process that copies its output.",
        "Set disable_log_collection in the docker plugin if Docker ships the logs itself.",
    ),
    "runtime": Advice(
        "The container runtime has a shim for each container, and streams statistics and logs to Nomad.",
        "Log less, and run fewer, larger containers.",
    ),
}


def reservation_problem(window: Window) -> str | None:
    """Why use cannot be set against reservations."""
    if window.now(metrics.CPU_RESERVED).total():
        return None if window.core_hertz else "the MHz of a core is not known (see 'allocscope check')"
    # Without state.db, as with `nomad agent -dev`, reservations come from the API: above, none was needed.
    return window.probe_problem("statedb")


def over_reservation(window: Window) -> Finding | None:
    used = _hertz_used(window)
    reserved = (
        values(window.first, metrics.CPU_RESERVED).by_owner() | window.now(metrics.CPU_RESERVED).by_owner()
    )
    excess = {
        owner: used[owner] - hertz
        for owner, hertz in reserved.items()
        if used.get(owner, 0) >= hertz * thresholds.CPU_OVER_RATIO
    }
    if sum(excess.values()) < thresholds.CPU_OVER_EXCESS_HERTZ:
        return None
    # Many small gaps count together, but are not worth naming beside a large one.
    excess = _large_by_group(window, excess, thresholds.CPU_OVER_EXCESS_HERTZ) or excess
    waiting = window.increase(metrics.CPU_WAIT_SECONDS).where(role="task").by_owner()
    others_waited = sum(seconds for owner, seconds in waiting.items() if owner not in excess) / window.seconds
    return Finding(
        "warning",
        sum(excess.values()) / thresholds.CPU_OVER_EXCESS_HERTZ,
        _use_summary(excess, used, reserved),
        [f"The other tasks together wait for a CPU {others_waited:.0%} of the time"]
        * (others_waited >= 0.01),
        [
            Advice(
                "Nomad places tasks by what they reserve, and lets them use any idle CPU. It counts this node"
                " as emptier than it is, and these tasks will slow down when it fills.",
                "Raise resources.cpu to what the task uses; 'allocscope report' gives that over weeks. If the"
                " use is a surprise, 'allocscope explain' with the allocation shows the code.",
            )
        ],
        _use_culprits(window, excess, used, reserved),
    )


def under_reservation(window: Window) -> Finding | None:
    if window.probe_problem("usage") or not window.core_hertz:
        return None
    used = _hertz_used(window)
    reserved = window.now(metrics.CPU_RESERVED).by_owner()
    throughout = window.pids.keys() - window.increase(metrics.TASK_STARTS).by_owner().keys()
    idle = {
        task: hertz - used.get(task, 0)
        for task, hertz in reserved.items()
        if task in throughout
        and hertz > thresholds.DEFAULT_CPU_RESERVATION_HERTZ
        and used.get(task, 0) <= hertz * thresholds.CPU_UNDER_RATIO
    }
    unused = _large_by_group(window, idle, thresholds.CPU_UNDER_UNUSED_HERTZ)
    if not unused:
        return None
    return Finding(
        "info",
        sum(unused.values()) / thresholds.CPU_UNDER_UNUSED_HERTZ,
        _use_summary(unused, used, reserved),
        [f"The unused part comes to {count(sum(unused.values()) / window.core_hertz, 'core')}"],
        [
            Advice(
                "Nomad places nothing else on reserved CPU, used or not.",
                "A short watch misses peaks: see 'allocscope report' for the last weeks, then lower"
                " resources.cpu.",
            )
        ],
        _use_culprits(window, unused, used, reserved),
    )


def overhead(window: Window) -> Finding | None:
    cores = {
        role: s / window.seconds
        for role, s in window.increase(metrics.CPU_SECONDS, node=True).by("role").items()
    }
    memory = window.now(metrics.MEMORY_ANON, node=True).by("role")

    def nomads(by_role: Mapping[str, float]) -> float:
        return sum(by_role.get(role, 0) for role in thresholds.OVERHEAD_ROLES)

    def excess(by_role: Mapping[str, float], floor: float) -> float:
        return nomads(by_role) / max(floor, by_role.get("task", 0) * thresholds.OVERHEAD_SHARE_OF_TASKS)

    cpu_excess = excess(cores, thresholds.OVERHEAD_CORES)
    memory_excess = excess(memory, thresholds.OVERHEAD_MEMORY_BYTES)
    if max(cpu_excess, memory_excess) < 1:
        return None

    owner_cpu = window.increase(metrics.CPU_SECONDS).where(role=thresholds.OVERHEAD_ROLES).by_owner()
    owner_memory = window.now(metrics.MEMORY_ANON).where(role=thresholds.OVERHEAD_ROLES).by_owner()
    by_role, by_owner = (cores, owner_cpu) if cpu_excess >= memory_excess else (memory, owner_memory)
    roles = sorted(by_role.keys() & _OVERHEAD_ADVICE.keys(), key=lambda role: -by_role[role])
    processes = Counter(str(owner.role) for owner in owner_memory)
    return Finding(
        "warning",
        max(cpu_excess, memory_excess),
        f"Nomad's own processes use {count(nomads(cores), 'core')} and {size(nomads(memory))};"
        f" its tasks use {count(cores.get('task', 0), 'core')} and {size(memory.get('task', 0))}.",
        [
            f"{role}{f' ({processes[role]:,})' * (processes[role] > 1)}:"
            f" {cores.get(role, 0):.1%} of a core, {size(memory.get(role, 0))}"
            for role in roles
        ],
        [_OVERHEAD_ADVICE[role] for role in roles[:2] if by_role[role] >= by_role[roles[0]] / 2],
        ranked(
            window,
            by_owner,
            lambda owner: (
                f"{number(100 * owner_cpu.get(owner, 0) / window.seconds)}% CPU,"
                f" {size(owner_memory.get(owner, 0))}"
            ),
        ),
    )


def _large_by_group(window: Window, gaps: Mapping[Owner, float], limit: float) -> dict[Owner, float]:
    """The tasks of those task groups whose gaps add up to the limit."""
    groups: defaultdict[AllocationNames | str, dict[Owner, float]] = defaultdict(dict)
    for task, hertz in gaps.items():
        groups[window.allocations.get(task.alloc_id, task.alloc_id)][task] = hertz
    return {
        task: hertz
        for group in groups.values()
        if sum(group.values()) >= limit
        for task, hertz in group.items()
    }


def _hertz_used(window: Window) -> dict[Owner, float]:
    factor = (window.core_hertz or 0) / window.seconds
    return {
        owner: seconds * factor for owner, seconds in window.increase(metrics.CPU_SECONDS).by_owner().items()
    }


def _use_summary(
    tasks: Collection[Owner], used: Mapping[Owner, float], reserved: Mapping[Owner, float]
) -> str:
    return (
        f"{count(len(tasks), 'task uses', 'tasks use')} {megahertz(sum(used.get(task, 0) for task in tasks))}"
        f" against a reservation of {megahertz(sum(reserved[task] for task in tasks))}."
    )


def _use_culprits(
    window: Window, gaps: Mapping[Owner, float], used: Mapping[Owner, float], reserved: Mapping[Owner, float]
) -> list[Culprit]:
    return ranked(window, gaps, lambda task: f"{used.get(task, 0) / 1e6:,.0f} of {megahertz(reserved[task])}")
