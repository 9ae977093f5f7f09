"""consul-polling."""

from allocscope.findings.consul_users import health_polled, template_users
from allocscope.findings.finding import Advice, Finding, Party, severity_of, who
from allocscope.findings.kind import REPEATS, Inquiry, Kind, Limit
from allocscope.findings.readings import new_allocations
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, number, size
from allocscope.model.window import Values, Window

# A settled agent makes about 1 a second, and an allocation whose health is undecided 4.
READS = Limit("reads", 20, "GET requests a second from all callers")
BYTES = Limit("bytes", 500_000, "bytes of responses a second to all callers")
# Three callers that fetch both lists every 5 s, as executors did before Nomad 0.6.
LIST_READS = Limit(
    "list-reads", 1, "request a second for the full lists, except from Nomad's agent and Consul"
)
# One such caller, once the lists reach 50 KB.
LIST_BYTES = Limit("list-bytes", 10_000, "bytes of those lists a second")

# These return everything on the node, so their cost is callers times services.
LIST_ROUTES = ("/v1/agent/services", "/v1/agent/checks")
# These keep the node's services registered, so they have a reason to list them.
_REGISTRARS = ("agent", "consul")
_HEALTH_READS_PER_SECOND = 4
# Three times Nomad's default min_healthy_time.
_STUCK_SECONDS = 30
# A caller gets advice of its own from this share of the load.
_NOTABLE_SHARE = 0.2

_EXECUTORS = Advice(
    "Before Nomad 0.6 every executor fetches all of the node's services and checks every 5 s, even for a task"
    " that has none.",
    "Upgrade to Nomad 0.6 or later, then replace the allocations: a running executor keeps its old binary.",
)
_CALLERS = Advice(
    "The callers ask Consul again and again.",
    "Make them wait for a change with blocking queries (?index=) or a template block, fetch one service"
    " rather than a whole list, or poll less often.",
)
_POLLS = "The Nomad agent fetches all services and checks twice a second for each allocation whose health"
_HEALTH = {
    "deployment": Advice(
        f"{_POLLS} a deployment is waiting for.",
        "Fix the suspects' Consul checks if they fail; 'nomad deployment list' shows a stuck deployment."
        ' Otherwise lower max_parallel, or set health_check = "task_states" in their update block.',
    ),
    "migrate": Advice(
        f"{_POLLS} is undecided. Outside a deployment it does so for the migrate block, until the checks pass"
        " or its healthy_deadline ends.",
        'Fix the suspects\' Consul checks if they fail, or set health_check = "task_states" in their migrate'
        " block. The update block has no effect here.",
    ),
}
_TEMPLATES = Advice(
    "The Nomad agent watches each Consul key or service in each task's templates, and fetches it again"
    " whenever it changes.",
    "Watch fewer, smaller and steadier keys and services in the first suspect's templates.",
)
_UNEXPLAINED = Advice(
    "No template and no undecided allocation accounts for the agent's requests. They are possibly for"
    " check_restart, or for a Connect task that reaches Consul through the agent.",
    "'sudo allocscope explain' with the agent's PID shows which of its parts makes them.",
)


class _Traffic:
    """Reads and received bytes, of all routes or of the full lists alone."""

    def __init__(self, window: Window, *, node: bool, lists_only: bool) -> None:
        self.plain = window.increase(metrics.CONSUL_REQUESTS, node=node).where(method="GET")
        self.encrypted = window.increase(metrics.CONSUL_TLS_EXCHANGES, node=node)
        self.received = window.increase(metrics.CONSUL_RESPONSE_BYTES, node=node)
        if lists_only:
            self.plain = self.plain.where(route=LIST_ROUTES).without(role=_REGISTRARS)
            self.received = self.received.where(route=LIST_ROUTES).without(role=_REGISTRARS)
            self.encrypted = Values({})
        self.reads = self.plain.total() + self.encrypted.total()
        # Whether shares are of the bytes, and not of the reads.
        self.by_bytes = False

    def share(self, **matches: str | tuple[str, ...]) -> float:
        if self.by_bytes:
            return self.received.where(**matches).total() / (self.received.total() or 1)
        return (self.plain.where(**matches).total() + self.encrypted.where(**matches).total()) / (
            self.reads or 1
        )


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    everything, lists = (_Traffic(window, node=True, lists_only=only) for only in (False, True))
    overall = {
        "reads": inquiry.times_over(everything.reads, READS),
        "bytes": inquiry.times_over(everything.received.total(), BYTES),
    }
    if 0 < everything.reads < REPEATS:
        overall["bytes"] = 0
    listing = {
        "list-reads": inquiry.times_over(lists.reads, LIST_READS),
        "list-bytes": inquiry.times_over(lists.received.total(), LIST_BYTES) * (lists.reads >= REPEATS),
    }
    lists_only = max(overall.values()) < 1
    cause, excess = max((listing if lists_only else overall).items(), key=lambda item: item[1])
    if excess < 1:
        return None
    node, owned = lists if lists_only else everything, _Traffic(window, node=False, lists_only=lists_only)
    node.by_bytes = cause.endswith("bytes")

    def traffic(requests: float, response_bytes: float) -> str:
        rate = f"{number(requests / window.seconds)} req/s, " if requests else ""
        return f"{rate}{size(response_bytes / window.seconds)}/s"

    reads, received = owned.plain.by_owner(), owned.received.by_owner()
    for owner, exchanges in owned.encrypted.by_owner().items():
        reads[owner] = reads.get(owner, 0) + exchanges
    loads, whole = (received, node.received.total()) if node.by_bytes else (reads, node.reads)
    culprits = inquiry.rank(loads, lambda of: traffic(of(reads), of(received)), whole)

    route_reads = node.plain.by("route") | {"opaque": node.encrypted.total()}
    route_bytes = node.received.by("route")
    route_loads = route_bytes if node.by_bytes else route_reads
    evidence = [
        f"{'Under TLS, estimated' if route == 'opaque' else route}:"
        f" {traffic(route_reads.get(route, 0), route_bytes.get(route, 0))}"
        for route in sorted(route_loads, key=lambda route: -route_loads[route])[:3]
        if route_loads[route] >= whole / 20
    ]
    advice, suspects = (
        _of_the_agent(inquiry, node) if node.share(role="agent") >= _NOTABLE_SHARE else ([], [])
    )
    advice += [_EXECUTORS] * (node.share(role="executor") >= _NOTABLE_SHARE)
    advice += [_CALLERS] * (not advice or node.share(role=("task", "host", "runtime")) >= _NOTABLE_SHARE)
    headline = f"{who(culprits)} keeps Consul busy."
    if suspects and culprits and culprits[0].name == "agent":
        headline = f"The Nomad agent keeps Consul busy, probably for {who(suspects)}."
    what = "its full lists of services and checks" if lists_only else "data"
    routine = _is_a_deployment(window, node, excess)
    return Finding(
        "info" if routine else "warning" if lists_only else severity_of(excess),
        cause,
        excess,
        headline,
        f"{count(len(loads), 'caller asks', 'callers ask')} Consul for {what}:"
        f" {traffic(node.reads, node.received.total())}.",
        advice,
        culprits,
        evidence,
        suspects,
    )


def _health_share(window: Window, traffic: _Traffic, polled: int) -> float:
    """TLS hides the routes, but the pace at which Nomad polls is fixed."""
    hidden = min(
        traffic.encrypted.where(role="agent").total(), polled * _HEALTH_READS_PER_SECOND * window.seconds
    )
    return traffic.share(role="agent", route=LIST_ROUTES) + hidden / (traffic.reads or 1)


def _of_the_agent(inquiry: Inquiry, traffic: _Traffic) -> tuple[list[Advice], list[Party]]:
    polled = health_polled(inquiry.window)
    waiting = {allocation: 1.0 for allocations in polled.values() for allocation in allocations}
    health_share = _health_share(inquiry.window, traffic, len(waiting))
    template_share = traffic.share(role="agent") - health_share
    groups: list[tuple[float, list[Advice], list[Party]]] = []
    if waiting and health_share >= _NOTABLE_SHARE / 2:
        suspects = inquiry.rank(waiting, lambda of: f"health undecided in {count(of(waiting), 'allocation')}")
        groups.append((health_share, [_HEALTH[reason] for reason in polled], suspects))
    if template_share >= _NOTABLE_SHARE / 2 and (users := template_users(inquiry, by_renders=True)):
        groups.append((template_share, [_TEMPLATES], users))
    groups.sort(key=lambda group: -group[0])
    whole = sum(share for share, _, _ in groups)
    suspects = [
        each._replace(share=each.share * share / whole) for share, _, group in groups for each in group
    ]
    advice = [each for _, group_advice, _ in groups for each in group_advice]
    return advice or [_UNEXPLAINED], sorted(suspects, key=lambda party: -party.share)


def _is_a_deployment(window: Window, traffic: _Traffic, excess: float) -> bool:
    """Whether it is only what allocations take that have just come, or have since become healthy."""
    allocations: set[Owner] = {each for polled in health_polled(window).values() for each in polled}
    earlier = max(
        (each for each in window.samples if each.time <= window.end - _STUCK_SECONDS),
        default=window.first,
        key=lambda each: each.time,
    )
    undecided = (
        {each for polled in health_polled(Window(sample)).values() for each in polled}
        for sample in (earlier, window.last)
    )
    passing = 1 - len(set.intersection(*undecided)) / (len(allocations) or 1)
    # A template's first fetch of each key is followed by the query that waits for a change.
    first_reads = (
        2 * window.now(metrics.TEMPLATE_CONSUL_CALLS).where(alloc_id=new_allocations(window)).total()
    )
    routine = passing * _health_share(window, traffic, len(allocations)) * bool(allocations)
    return excess * (1 - routine - first_reads / (traffic.reads or 1)) < 1


KIND = Kind(
    "consul-polling",
    "Consul is polled heavily",
    {
        "reads": "There are too many requests.",
        "bytes": "The responses are too large.",
        "list-reads": "The full lists of services and checks are fetched too often.",
        "list-bytes": "Those lists are fetched again and again, and are large.",
    },
    (READS, BYTES, LIST_READS, LIST_BYTES),
    rule,
    needs=(metrics.CONSUL_REQUESTS, metrics.CONSUL_RESPONSE_BYTES),
    follows=("consul-connection-cap",),
)
