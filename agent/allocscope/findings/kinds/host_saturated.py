"""host-saturated: a full host that no other finding explains."""

from collections.abc import Mapping, Sequence

from allocscope.findings.finding import Advice, Finding, Party, who
from allocscope.findings.kind import Inquiry, Kind, Limit
from allocscope.findings.readings import free_memory_share, host_cpu_share, of_a_core, percent
from allocscope.model import metrics
from allocscope.model.units import count, size

CPU = Limit("cpu", 0.9, "of the host's CPU time that is in use")
MEMORY = Limit("memory", 0.95, "of the host's memory that cannot be had without swapping")


def _remedy(culprits: Sequence[Party]) -> str:
    if culprits and culprits[0].members[0].role == "task":
        return "Move the first culprit to a node with more room, or make it use less."
    return "Stop or limit the first culprit, or set what it uses aside in the client's reserved block."


def rule(inquiry: Inquiry) -> Finding | None:
    return _memory(inquiry) or _cpu(inquiry)


def _memory(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    free = free_memory_share(window)
    if free is None or 1 - free < inquiry.limit(MEMORY):
        return None
    memory = window.now(metrics.HOST_MEMORY).total()
    held = window.now(metrics.MEMORY_ANON).by_owner() | window.now(metrics.MEMORY_UNRECLAIMABLE).by_owner()
    held = inquiry.reaching(held, memory / 50) or held
    culprits = inquiry.rank(held, lambda of: size(of(held)), memory)
    unseen = memory * (1 - free) - sum(held.values())
    return Finding(
        "warning",
        "memory",
        (1 - free) / inquiry.limit(MEMORY),
        f"The host is nearly out of memory, and {who(culprits[:1])} holds the most.",
        f"{size(free * memory)} of {size(memory)} is available.",
        [
            Advice(
                "Once it runs out, the kernel kills a process, even one that is within its own limit.",
                _remedy(culprits),
            )
        ],
        culprits,
        [f"{size(unseen)} is held by none of these, possibly by the kernel or a tmpfs"]
        * (unseen >= memory / 4),
    )


def _cpu(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    busy = host_cpu_share(window, "busy", "steal")
    if busy < inquiry.limit(CPU):
        return None
    cores = window.rate(metrics.CPU_SECONDS).at_least(0.001).by_owner()
    whole = window.rate(metrics.CPU_SECONDS, node=True).total()
    culprits = inquiry.rank(
        inquiry.reaching(cores, whole / 50) or cores, lambda of: of_a_core(of(cores)), whole
    )
    return Finding(
        "info",
        "cpu",
        busy / inquiry.limit(CPU),
        f"The host's CPUs are full, and {who(culprits[:1])} uses the most.",
        f"{count(window.now(metrics.HOST_CORES).total(), 'core is', 'cores are')} {percent(busy)} busy.",
        [
            Advice(
                "No task is seen to be pushed aside yet, but the host has no CPU to spare.", _remedy(culprits)
            )
        ],
        culprits,
    )


def is_explained(found: Mapping[str, Finding]) -> bool:
    """Whether this kind was found, but another finding already says who takes the same resource."""
    if KIND.name not in found:
        return False
    other = found.get("cpu-starved" if found[KIND.name].cause == "cpu" else "memory-thrashing")
    return other is not None and bool(other.culprits) and other.cause != "limit"


KIND = Kind(
    "host-saturated",
    "The host is full",
    {"cpu": "Its CPUs are busy.", "memory": "Its memory is nearly used up."},
    (CPU, MEMORY),
    rule,
    needs=(metrics.HOST_CORES, metrics.HOST_MEMORY),
)
