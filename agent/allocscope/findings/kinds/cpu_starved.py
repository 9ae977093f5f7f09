"""cpu-starved."""

from collections.abc import Mapping

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer, unmeasured_tasks
from allocscope.findings.kinds.memory_thrashing import thrashing_tasks
from allocscope.findings.readings import host_cpu_share, of_a_core, percent, reserved_cores
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count

WAIT = Limit("wait", 0.25, "of the time that a task waits for a CPU, apart from throttling")
SLOWDOWN = Limit("slowdown", 1.5, "times as long as its work would take without that waiting")
STEAL = Limit("steal", 0.2, "of all CPU time that the hypervisor gives to others")

_SATURATED = 0.85
# Less than this, beyond a reservation, pushes nobody aside.
_LEAST_CORES = 0.2
_PROTECT = (
    "A larger reservation gives the victims more weight, and resources.cores gives them cores of their own."
)
_ADVICE = {
    "tasks": Advice(
        "The culprits use far more CPU than they reserve. Nomad places tasks by their reservations, so it has"
        " left no room for that.",
        "Set the culprits' resources.cpu to what they use, so that Nomad makes room for them, or make them"
        " use less: 'allocscope explain' with the allocation shows the code.",
    ),
    "host": Advice(
        "Processes that Nomad does not schedule take the CPU, and Nomad counts it as free.",
        "Stop or limit the culprits, for example with CPUQuota= in their unit. If they belong here, set their"
        " CPU aside in the client's reserved block.",
    ),
    "nomad": Advice(
        "Nomad's own processes take the CPU, and no reservation covers them.",
        "'allocscope top --by role' shows which. Set their CPU aside in the client's reserved block.",
    ),
    "confined": Advice(
        "Nobody else takes much CPU. Possibly the task has more busy threads than the cores that it may use.",
        "Give it more resources.cores, or fewer threads, as with GOMAXPROCS.",
    ),
    "steal": Advice(
        "The hypervisor runs other machines on this one's CPUs, or its burst credits have run out.",
        "Move to an instance with dedicated CPUs, or drain the node.",
    ),
}


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    stolen = host_cpu_share(window, "steal")
    waits = window.rate(metrics.CPU_WAIT_SECONDS).at_least(inquiry.limit(WAIT)).where(role="task").by_owner()
    if not waits and stolen < inquiry.limit(STEAL):
        return None
    cores = window.rate(metrics.CPU_SECONDS).by_owner()
    # The kernel counts the time for which a quota holds a task back as waiting, for each of its threads.
    throttled = window.increase(metrics.CPU_THROTTLED_PERIODS).by_owner()
    periods = window.increase(metrics.CPU_PERIODS).by_owner()
    thrashing = thrashing_tasks(window)
    starved = {}
    for task, wait in inquiry.heeded(waits).items():
        wait *= 1 - throttled.get(task, 0) / max(periods.get(task, 0), 1)
        enough = max(inquiry.limit(WAIT), (inquiry.limit(SLOWDOWN) - 1) * cores.get(task, 0))
        if wait >= enough and task not in thrashing:
            starved[task] = wait

    busy, reserved = host_cpu_share(window, "busy", "steal"), reserved_cores(window)
    takers = _takers(inquiry, cores, reserved, saturated=busy >= _SATURATED)
    starved = {task: wait for task, wait in starved.items() if task not in takers}
    if takers or busy >= _SATURATED:
        # A task that has far more of the CPU than the takers is mostly in its own way.
        starved = {
            task: wait for task, wait in starved.items() if cores.get(task, 0) < 2 * sum(takers.values())
        }
    else:
        # Tasks that get more than they reserve, on a host with room, are only in each other's way.
        starved = {
            task: wait for task, wait in starved.items() if cores.get(task, 0) <= 1.1 * reserved.get(task, 0)
        }
    stealing = stolen >= inquiry.limit(STEAL)
    if not starved and not stealing:
        return None
    if not starved:
        takers = {}

    def taken(of: Summer[Owner]) -> str:
        return of_a_core(of(cores)) + (f", reserves {of_a_core(of(reserved))}" if of(reserved) else "")

    culprits = inquiry.rank(takers, taken)
    victims = inquiry.rank(
        starved, lambda of: f"waits {of(starved) / (of(starved) + of(cores)):.0%} of its time"
    )
    roles = (party.members[0].role for party in culprits)
    causes = list(
        dict.fromkeys(
            {"task": "tasks", "host": "host", "consul": "host"}.get(role, "nomad") for role in roles
        )
    )
    causes = [*["steal"] * stealing, *causes] or ["confined"]
    advice = [_ADVICE[cause] for cause in causes]
    if culprits:
        headline = f"{who(culprits)} takes the CPU that {who(victims)} waits for."
        advice[-1] = Advice(advice[-1].cause, f"{advice[-1].remedy} {_PROTECT}")
    else:
        headline = "The hypervisor takes this host's CPU." if stealing else f"{who(victims)} waits for a CPU."
    waiting = sum(starved.values())
    share = waiting / ((waiting + sum(cores.get(task, 0) for task in starved)) or 1)
    return Finding(
        "warning",
        causes[0],
        max(waiting / inquiry.limit(WAIT), stolen / inquiry.limit(STEAL)),
        headline,
        f"{count(len(starved), 'task waits', 'tasks wait')} for a CPU {percent(share)} of the time that"
        f" {'it wants' if len(starved) == 1 else 'they want'} one."
        if starved
        else f"{percent(stolen)} of the host's CPU time is stolen.",
        advice,
        culprits,
        [f"The host's CPUs are {percent(busy)} busy" + f", {percent(stolen)} stolen" * (stolen >= 0.02)]
        * bool(busy),
        victims=victims,
    )


def _takers(
    inquiry: Inquiry, cores: Mapping[Owner, float], reserved: Mapping[Owner, float], *, saturated: bool
) -> dict[Owner, float]:
    """Those who use the most CPU beyond what was reserved for them."""
    beyond = {owner: used - reserved.get(owner, 0) for owner, used in cores.items()}
    beyond = {owner: extra for owner, extra in beyond.items() if extra > 0}
    if not saturated:
        # Some CPUs are idle, so only one that has to wait as well can be on the victims' CPUs.
        waiting = inquiry.window.rate(metrics.CPU_WAIT_SECONDS).by_owner()
        beyond = {
            owner: extra for owner, extra in beyond.items() if waiting.get(owner, 0) >= cores[owner] / 20
        }
    most = max((sum(party.values()) for party in inquiry.by_party(beyond)), default=0)
    many_small = saturated and sum(beyond.values()) >= 3 * _LEAST_CORES
    takers = inquiry.reaching(beyond, most / 2 if many_small else max(most / 2, _LEAST_CORES))
    # A busy job's idle helpers and sidecars take nothing, and can be its victims.
    largest = {owner: max(party.values()) for party in inquiry.by_party(takers) for owner in party}
    return {owner: extra for owner, extra in takers.items() if extra >= largest[owner] / 3}


KIND = Kind(
    "cpu-starved",
    "A task waits for a CPU",
    {
        "tasks": "Other tasks use far more than they reserve.",
        "host": "Processes outside Nomad take the CPU.",
        "nomad": "Nomad's own processes take the CPU.",
        "confined": "The host has room, but not on the cores that the task may use.",
        "steal": "The hypervisor takes the CPU.",
    },
    (WAIT, SLOWDOWN, STEAL),
    rule,
    needs=(metrics.CPU_WAIT_SECONDS,),
    blind=unmeasured_tasks,
    each_job=True,
    follows=("nomad-overhead", "script-checks"),
)
