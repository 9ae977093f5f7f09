"""nomad-overhead."""

from collections.abc import Mapping
from typing import NamedTuple

from allocscope.findings.events import agent_events
from allocscope.findings.finding import Advice, Finding, Party, who
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer
from allocscope.findings.readings import AGENT, as_tasks, free_memory_share, of_a_core, percent
from allocscope.findings.versions import client_has, without_logmon
from allocscope.model import metrics
from allocscope.model.owner import OVERHEAD_ROLES, Owner
from allocscope.model.units import count, number, size
from allocscope.model.window import Window

TASKS = Limit("tasks", 0.5, "times the tasks' CPU or memory that Nomad's own processes use")
# On a nearly empty node the agent alone outweighs the tasks, so there must be enough of it to matter too.
CORES = Limit("cores", 0.5, "cores that they use at least, beyond what starting tasks takes")
HOST_CPU = Limit("host-cpu", 0.05, "of the host's CPUs that they use at least")
HOST_MEMORY = Limit("host-memory", 0.0625, "of the host's memory that they hold at least")
API_BYTES = Limit("api-bytes", 2_000_000, "bytes a second that callers exchange with a busy agent's HTTP API")
CHROOTS = Limit(
    "chroots",
    0.01,
    "of its time that the agent spends on large chroots for batch tasks; five times as much is a warning",
)

_LEAST_BYTES = 2**29
_HARMFUL_CHROOTS = 5
# Memory that Nomad holds does harm once it is this much of the host's, or once no more than this is
# available.
_SCARCE = 0.25
_START_SECONDS, _ROUTINE_STARTS = 1, 20
# Callers of the API or chroots are a finding from this much CPU in the agent.
_BUSY_AGENT_CORES = 0.2
# What an agent spends on them, to share its CPU time out: for a byte and a connection.
_BYTE_SECONDS, _CONNECTION_SECONDS = 1e-7, 1e-3
# A quicker build may have been mostly a wait for the disk or the CPU.
_LARGE_CHROOT_SECONDS = 0.5

_CALLERS = Advice(
    "The culprits keep calling the agent's HTTP API, as a loop around 'nomad alloc logs' or a poller does.",
    "Make them follow a stream or use blocking queries, and call less often. A log shipper can read the files"
    " in the allocation's logs directory instead.",
)
_CHROOTS = Advice(
    "For each exec or java task the agent builds a chroot, file by file, and deletes it afterwards.",
    "List only what the tasks need in the client's chroot_env, start the job less often, or use another"
    " driver.",
)
_ON_BEHALF = Advice(
    "The agent renders templates or downloads artifacts for the culprits.",
    "Make their templates change less often, and their artifacts smaller.",
)
_AGENT = Advice(
    "No caller, chroot or template was seen to account for the agent's CPU time. Possibly it goes to the"
    " statistics of its allocations, or to a server in the same process.",
    "'sudo allocscope explain' with the agent's PID shows where the time goes.",
)


class _Work(NamedTuple):
    """What the agent is seen to do for others, each a second."""

    api_bytes: dict[Owner, float]
    connections: dict[Owner, float]
    chroot_seconds: dict[Owner, float]

    @classmethod
    def of(cls, window: Window) -> "_Work":
        exchanged = window.rate(metrics.API_RESPONSE_BYTES).by_owner()
        for owner, sent in window.rate(metrics.API_REQUEST_BYTES).by_owner().items():
            exchanged[owner] = exchanged.get(owner, 0) + sent
        exchanged.pop(AGENT, None)
        opened = window.rate(metrics.API_CONNECTIONS_OPENED).without(role="agent").by_owner()
        builds = as_tasks(window.rate(metrics.CHROOT_SECONDS).by_owner())
        large = {
            task: rate for task, rate in builds.items() if rate * window.seconds >= _LARGE_CHROOT_SECONDS
        }
        return cls(exchanged, opened, large)

    @property
    def calls(self) -> dict[Owner, float]:
        """In cores, roughly."""
        return {
            owner: rate * _BYTE_SECONDS + self.connections.get(owner, 0) * _CONNECTION_SECONDS
            for owner, rate in self.api_bytes.items()
        }


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    cores = window.rate(metrics.CPU_SECONDS, node=True).by("role")
    memory = window.now(metrics.MEMORY_ANON, node=True).by("role")
    starts = min(window.increase(metrics.TASK_STARTS, node=True).total(), _ROUTINE_STARTS)
    starts += len(window.allocations) * bool(agent_events(window))
    floor = max(inquiry.limit(CORES), inquiry.limit(HOST_CPU) * window.now(metrics.HOST_CORES).total())
    cpu_excess = (_nomads(cores) - starts * _START_SECONDS / window.seconds) / max(
        floor, cores.get("task", 0) * inquiry.limit(TASKS)
    )
    work = _Work.of(window)
    if cores.get("agent", 0) >= _BUSY_AGENT_CORES:
        cpu_excess = max(cpu_excess, sum(work.api_bytes.values()) / inquiry.limit(API_BYTES))
    brief = (
        n for task, n in work.chroot_seconds.items() if "batch" in window.allocation(task.alloc_id).job_type
    )
    chroot_excess = sum(brief) / inquiry.limit(CHROOTS)
    host_memory = window.now(metrics.HOST_MEMORY).total()
    memory_excess = _nomads(memory) / max(
        inquiry.limit(HOST_MEMORY) * host_memory, _LEAST_BYTES, memory.get("task", 0) * inquiry.limit(TASKS)
    )
    if max(cpu_excess, chroot_excess) >= 1:
        cause = "cpu"
        culprits, advice, headline = _busy(inquiry, work, cores, chroots=chroot_excess >= 1)
    elif memory_excess >= 1 and host_memory:
        cause = "memory"
        culprits, advice, headline = _large(inquiry, memory)
    else:
        return None
    scarce = _nomads(memory) >= _SCARCE * host_memory or (free_memory_share(window) or 0) <= _SCARCE
    harmful = max(cpu_excess, chroot_excess / _HARMFUL_CHROOTS) >= 1 if cause == "cpu" else scarce
    by_role = cores if cause == "cpu" else memory
    roles = sorted(by_role.keys() & set(OVERHEAD_ROLES), key=lambda role: -by_role[role])
    processes = window.now(metrics.PROCESSES, node=True).by("role")
    return Finding(
        "warning" if harmful else "info",
        cause,
        max(cpu_excess, chroot_excess) if cause == "cpu" else memory_excess,
        headline,
        f"Nomad's own processes use {of_a_core(_nomads(cores))} and {size(_nomads(memory))};"
        f" its tasks use {of_a_core(cores.get('task', 0))} and {size(memory.get('task', 0))}.",
        advice,
        culprits,
        [
            f"{role}{f' ({number(processes.get(role, 0))} processes)' * (processes.get(role, 0) > 1)}:"
            f" {of_a_core(cores.get(role, 0))}, {size(memory.get(role, 0))}"
            for role in roles
            if by_role[role] >= _nomads(by_role) / 20
        ],
    )


def _nomads(by_role: Mapping[str, float]) -> float:
    return sum(by_role.get(role, 0) for role in OVERHEAD_ROLES)


def _busy(
    inquiry: Inquiry, work: _Work, by_role: Mapping[str, float], *, chroots: bool
) -> tuple[list[Party], list[Advice], str]:
    window = inquiry.window
    cores = window.rate(metrics.CPU_SECONDS).where(role=OVERHEAD_ROLES).by_owner()
    own = cores.pop(AGENT, 0)
    # The agent's own time goes to those for whom it is seen to work, if that work is enough to explain it.
    calls = inquiry.reaching(work.calls, own / 20)
    files = work.chroot_seconds if chroots else inquiry.reaching(work.chroot_seconds, own / 20)
    seen = sum(calls.values()) + sum(files.values())
    loads = dict(cores) if seen else cores | {AGENT: own}
    for owner, cost in (*calls.items(), *files.items()):
        loads[owner] = loads.get(owner, 0) + own * cost / seen
    cores[AGENT] = own

    def describe(of: Summer[Owner]) -> str:
        parts = (
            f"{size(of(work.api_bytes))}/s with the API" if of(calls) else "",
            f"{number(of(work.chroot_seconds) * window.seconds)} s building chroots" if of(files) else "",
            of_a_core(of(cores)) if of(cores) >= of(loads) / 10 else "",
        )
        return ", ".join(filter(None, parts))

    whole = sum(loads.values())
    culprits = inquiry.rank(inquiry.reaching(loads, whole / 100) or loads, describe, whole)
    explanations = [
        (own * sum(calls.values()) / (seen or 1), _CALLERS, "{} keeps the Nomad agent busy through its API."),
        (
            own * sum(files.values()) / (seen or 1),
            _CHROOTS,
            "{} keeps the Nomad agent busy building chroots.",
        ),
        (own * (not seen), _AGENT, "The Nomad agent uses much CPU."),
        (by_role.get("agent", 0) - own, _ON_BEHALF, "{} keeps the Nomad agent busy."),
        *(
            (by_role.get(role, 0), advice, "Nomad's helpers for {} use much CPU.")
            for role, advice in _busy_helpers(window).items()
        ),
    ]
    explanations.sort(key=lambda each: (not (chroots and each[1] is _CHROOTS), -each[0]))
    most = explanations[0][0]
    advice = list(dict.fromkeys(advice for load, advice, _ in explanations[:3] if load >= most / 2))
    leaders = [party for party in culprits if party.name != "agent" and party.share >= 0.1]
    return culprits, advice, explanations[0][2].format(who(leaders or culprits))


def _busy_helpers(window: Window) -> dict[str, Advice]:
    starts = window.rate(metrics.TASK_STARTS, node=True).total()
    if 60 * starts >= _ROUTINE_STARTS:
        churn = Advice(
            f"Nomad starts {number(60 * starts)} tasks a minute, and a whole Nomad process or two for each.",
            "Fold very short batch jobs into longer ones, and fix tasks that keep restarting.",
        )
        return dict.fromkeys(("executor", "logmon", "docker_logger", "runtime"), churn)
    statistics = "Raise telemetry.collection_interval"
    if client_has(window, (1, 10, 2)):
        statistics += ", or turn publish_allocation_metrics off; with it off, the interval has no effect"
    logs = Advice(
        "Each task has a logger, a whole Nomad process that copies its output.",
        f"Log less.{without_logmon(window)}",
    )
    return {
        "executor": Advice(
            "Each raw_exec, exec, java and qemu task has an executor. Possibly its time goes to gathering the"
            " statistics of the task's processes, or to starting script checks.",
            f"{statistics}. 'sudo allocscope explain' with an executor's PID shows the code.",
        ),
        "logmon": logs,
        "docker_logger": logs,
        "runtime": Advice(
            "The container runtime possibly spends it on streaming statistics and logs to Nomad.",
            f"{statistics}. Log less.",
        ),
    }


def _large(inquiry: Inquiry, by_role: Mapping[str, float]) -> tuple[list[Party], list[Advice], str]:
    window = inquiry.window
    memory = window.now(metrics.MEMORY_ANON).where(role=OVERHEAD_ROLES).by_owner()
    each = dict.fromkeys(memory, 1.0) | window.now(metrics.PROCESSES).by_owner()
    culprits = inquiry.rank(
        memory, lambda of: f"{size(of(memory))} in {count(of(each), 'process', 'processes')}"
    )
    aside = "Set that memory aside in the client's reserved block, so that Nomad does not give it to tasks."
    if by_role.get("agent", 0) >= _nomads(by_role) / 2:
        cause = (
            "The agent's memory grows with the allocations that it carries, and with a server in its process."
        )
        return culprits, [Advice(cause, aside)], "The Nomad agent holds much memory."
    tasks = len({(owner.alloc_id, owner.task) for owner in memory if owner.task}) or 1
    helpers = _nomads(by_role) - by_role.get("agent", 0)
    share = percent(helpers / window.now(metrics.HOST_MEMORY).total())
    advice = Advice(
        f"Each task has helpers that are whole Nomad processes. They hold {size(helpers / tasks)} of memory"
        " for"
        f" each task even when idle, {share} of the host's in all, and no reservation counts it.",
        f"Run fewer, larger tasks. {aside}{without_logmon(window)}",
    )
    leaders = [party for party in culprits if party.name != "agent"]
    return culprits, [advice], f"Nomad's helpers for {who(leaders)} hold much memory."


KIND = Kind(
    "nomad-overhead",
    "Nomad's own processes cost much",
    {"cpu": "They use much CPU, or the agent is kept busy.", "memory": "They hold much memory."},
    (TASKS, CORES, HOST_CPU, HOST_MEMORY, API_BYTES, CHROOTS),
    rule,
    needs=(metrics.HOST_MEMORY, metrics.CPU_SECONDS, metrics.MEMORY_ANON),
    wants=(metrics.API_RESPONSE_BYTES,),
    alert_after="30m",
    follows=("template-renders", "log-flood", "restart-loop", "proc-scans", "orphans", "consul-polling"),
)
