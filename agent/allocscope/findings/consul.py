"""consul-polling and consul-connection-cap."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from allocscope.findings import thresholds
from allocscope.findings.finding import (
    Advice,
    Culprit,
    Finding,
    culprit,
    ranked,
    severity_of,
    times_over,
)
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.sample import Sample
from allocscope.model.units import count, number, size
from allocscope.model.window import Values, Window, values

# These keep the node's services registered, so they have a reason to list them.
_REGISTRARS = ("agent", "consul")
# A role gets advice of its own from this share of the load.
_NOTABLE_SHARE = 0.2
_SUSPICIONS = {"template": "has templates", "deployment": "is in a deployment"}

_EXECUTORS = Advice(
    "Before Nomad 0.6 every executor fetches all of the node's services and checks every 5 s, even for a task"
    " that has none.",
    "Upgrade to Nomad 0.6 or later, then replace the allocations: a running executor keeps its old binary.",
)
_CALLERS = Advice(
    "The callers ask Consul again and again instead of waiting for a change.",
    "Make them use blocking queries (?index=) or a template block, fetch one service rather than a whole"
    " list, or poll less often.",
)
_DEPLOYMENTS = Advice(
    "The Nomad agent fetches all services and checks twice a second for each allocation whose health it is"
    " still deciding, and all checks once a second if any task uses check_restart.",
    "Look for a stuck deployment with 'nomad deployment list'. Lower max_parallel, or set health_check ="
    ' "task_states" in the update block.',
)
_TEMPLATES = Advice(
    "The Nomad agent keeps one watch open for each Consul key or service in each task's templates, and"
    " fetches it again whenever it changes.",
    "Watch fewer, smaller and steadier keys and services in the suspects' templates.",
)


def polling(window: Window) -> Finding | None:
    def loads(*, node: bool, lists_only: bool) -> tuple[Values, Values]:
        reads = window.increase(metrics.CONSUL_REQUESTS, node=node).where(method="GET")
        received = window.increase(metrics.CONSUL_RESPONSE_BYTES, node=node)
        if lists_only:
            reads = reads.where(route=thresholds.CONSUL_LIST_ROUTES).without(role=_REGISTRARS)
            received = received.where(route=thresholds.CONSUL_LIST_ROUTES).without(role=_REGISTRARS)
        return reads, received

    reads, received = loads(node=True, lists_only=False)
    lists, list_bytes = loads(node=True, lists_only=True)
    overall = max(
        times_over(window, reads.total(), thresholds.CONSUL_READS_PER_SECOND),
        times_over(window, received.total(), thresholds.CONSUL_RESPONSE_BYTES_PER_SECOND),
    )
    listing = times_over(window, lists.total(), thresholds.CONSUL_LIST_REQUESTS_PER_SECOND)
    if listing:
        listing = max(
            listing, times_over(window, list_bytes.total(), thresholds.CONSUL_LIST_BYTES_PER_SECOND)
        )
    if max(overall, listing) < 1:
        return None
    lists_only = overall < 1
    if lists_only:
        reads, received = lists, list_bytes

    def traffic(requests: float, response_bytes: float) -> str:
        rate = f"{number(requests / window.seconds)} req/s, " if requests else ""
        return f"{rate}{size(response_bytes / window.seconds)}/s"

    owner_reads, owner_bytes = (load.by_owner() for load in loads(node=False, lists_only=lists_only))
    all_reads, all_bytes = reads.total() or 1, received.total() or 1
    shares = {
        owner: owner_reads.get(owner, 0) / all_reads + owner_bytes.get(owner, 0) / all_bytes
        for owner in owner_reads.keys() | owner_bytes.keys()
    }
    route_reads, route_bytes = reads.by("route"), received.by("route")
    routes = sorted(
        route_bytes, key=lambda route: -route_reads.get(route, 0) / all_reads - route_bytes[route] / all_bytes
    )

    def notable(roles: tuple[str, ...], **matches: tuple[str, ...]) -> bool:
        return (
            reads.where(role=roles, **matches).total() / all_reads >= _NOTABLE_SHARE
            or received.where(role=roles, **matches).total() / all_bytes >= _NOTABLE_SHARE
        )

    other_routes = tuple(route for route in routes if route not in thresholds.CONSUL_LIST_ROUTES)
    deployments = notable(("agent",), route=(*thresholds.CONSUL_LIST_ROUTES, "opaque"))
    templates = notable(("agent",), route=other_routes)
    advice = [
        advice
        for advice, applies in (
            (_EXECUTORS, notable(("executor",))),
            (_DEPLOYMENTS, deployments),
            (_TEMPLATES, templates),
            (_CALLERS, notable(("task", "host", "runtime"))),
        )
        if applies
    ]
    what = "its full lists of services and checks" if lists_only else "data"
    return Finding(
        severity_of(overall),
        max(overall, listing),
        f"Consul sends {what} to {count(len(shares), 'caller')}: {traffic(reads.total(), received.total())}.",
        [
            f"{'TLS or other unreadable traffic' if route == 'opaque' else route}:"
            f" {traffic(route_reads.get(route, 0), route_bytes[route])}"
            for route in routes[:3]
        ],
        advice or [_CALLERS],
        ranked(window, shares, lambda owner: traffic(owner_reads.get(owner, 0), owner_bytes.get(owner, 0))),
        _suspects(window, "deployment" if deployments else "template") if deployments or templates else [],
    )


@dataclass
class Crowding:
    """Consul's connections at their most crowded during the window."""

    cap: int
    # Where Consul's sockets can be seen: empty if the agent is on another host.
    ports: tuple[int, ...]
    total: float = 0
    owners: Mapping[Owner, float] = field(default_factory=dict)
    sources: Mapping[tuple[str, str], int] = field(default_factory=dict)

    @property
    def limit(self) -> float:
        return self.cap * thresholds.CONSUL_CONNECTION_CAP_SHARE

    def observe(self, sample: Sample) -> None:
        total = values(sample, metrics.CONSUL_CONNECTIONS, node=True).total()
        if total <= self.total:
            return
        self.total = total
        self.owners = values(sample, metrics.CONSUL_CONNECTIONS).by_owner()
        if self.ports and total >= self.limit:
            from allocscope.nomad.consul_sockets import connections

            sources = connections(self.ports)
            # With most of them missing here, the callers talk to a Consul on another host or port.
            self.sources = dict(sources.most_common()) if sources.total() >= total / 2 else {}

    def connection_cap(self, window: Window) -> Finding | None:
        by_address: dict[str, int] = {}
        for (address, _), connections in self.sources.items():
            by_address[address] = by_address.get(address, 0) + connections
        busiest = max(by_address, key=by_address.__getitem__, default="")
        held = by_address.get(busiest, self.total)
        answers = window.increase(metrics.CONSUL_REQUESTS, node=True).by("code")
        refusals = answers.get("429", 0)
        if held < self.limit and refusals < thresholds.CONSUL_REFUSALS:
            return None

        evidence = [
            f"{address}: {number(connections)} {state}"
            for (address, state), connections in self.sources.items()
            if address == busiest
        ] or [f"{count(self.total, 'connection')} from all source addresses together"]
        if unanswered := answers.get("none"):
            evidence.append(f"{count(unanswered, 'request')} ended without an answer")
        if held > self.cap:
            evidence.append("If the cap has been raised, give it with --consul.max-connections")
        refused = window.increase(metrics.CONSUL_REQUESTS).where(code="429").by_owner()
        agent_share = self.owners.get(Owner("agent"), 0) / (self.total or 1)
        summary = f"{count(held, 'connection')} open to Consul, which allows {self.cap} from one address."
        return Finding(
            "critical" if refusals or held >= self.cap else "warning",
            max(held / self.limit, refusals),
            f"Consul refused {count(refusals, 'request')} with 429. {summary}" if refusals else summary,
            evidence,
            [
                *([_TEMPLATES] if agent_share >= _NOTABLE_SHARE else []),
                Advice(
                    "All callers on the loopback address share one cap, and each blocking query holds a"
                    " connection. Past the cap, service registration and templates fail.",
                    "Raise limits.http_max_conns_per_client in Consul's configuration and reload it, or make"
                    " the culprits reuse and close their connections.",
                ),
            ],
            ranked(
                window,
                {**dict.fromkeys(refused, 0), **self.owners},
                lambda owner: (
                    f"{number(self.owners.get(owner, 0))} open"
                    + (f", {number(refused[owner])} refused" if owner in refused else "")
                ),
            ),
            _suspects(window, "template") if agent_share >= _NOTABLE_SHARE else [],
        )


def _suspects(window: Window, likelier_reason: str) -> list[Culprit]:
    reasons: dict[str, list[str]] = {}
    for labels, _ in window.now(metrics.ALLOC_CONSUL_WATCH_INFO):
        reasons.setdefault(labels["alloc_id"], []).append(labels["reason"])
    return [
        culprit(
            window,
            Owner("task", alloc_id),
            ", ".join(_SUSPICIONS.get(why, why) for why in reasons[alloc_id]),
        )
        for alloc_id in sorted(
            reasons, key=lambda alloc_id: (likelier_reason not in reasons[alloc_id], alloc_id)
        )
    ]
