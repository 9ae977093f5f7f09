"""service-flapping."""

from collections import Counter
from itertools import pairwise

from allocscope.findings.events import agent_events
from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, duration, number
from allocscope.model.window import values

# Nomad compares its services with Consul's every 30 s, so a window holds two of these.
TIMES = Limit("times", 2, "separate times that the agent registers the services of one running allocation")

_REGISTER, _DEREGISTER = "/v1/agent/service/register", "/v1/agent/service/deregister/:id"
_ADVICE = {
    "removed": Advice(
        "The suspects remove services from this Consul agent, probably these, and Nomad puts them back within"
        " 30 s. A Nomad client does that to the services of any other that uses the same Consul agent.",
        "Give each Nomad client a Consul agent of its own, or stop whatever else removes them.",
    ),
    "differs": Advice(
        "Nobody was seen to remove the services. Possibly Consul holds them in another form than the job,"
        " so that Nomad keeps correcting them, or Consul keeps losing them.",
        "The Nomad agent's log at the level trace says which field differs. Check that Consul is not"
        " restarting.",
    ),
    "hidden": Advice(
        "TLS hides why. Possibly a second Nomad client on this Consul agent removes the services, or Consul"
        " holds them in another form than the job, so that Nomad keeps correcting them.",
        "'consul monitor -log-level=debug' shows each request to deregister. If two Nomad clients share this"
        " Consul agent, give each one of its own.",
    ),
}


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    plain = window.increase(metrics.CONSUL_REQUESTS, node=True).where(route=_REGISTER).total()
    hidden = window.increase(metrics.CONSUL_TLS_REGISTRATIONS, node=True).total()
    if max(plain, hidden) < inquiry.limit(TIMES):
        return None
    # An allocation registers all of its services at once, so it is the occasions that count.
    totals = (
        values(each, metrics.CONSUL_TLS_REGISTRATIONS).by("alloc_id")
        | values(each, metrics.CONSUL_REQUESTS).where(route=_REGISTER).by("alloc_id")
        for each in window.samples
    )
    times = Counter(
        alloc_id
        for before, after in pairwise(totals)
        for alloc_id in before
        if after.get(alloc_id, 0) > before[alloc_id]
    )
    started = window.increase(metrics.TASK_STARTS).by("alloc_id")
    flapping = inquiry.heeded(
        {
            Owner("task", alloc_id): float(n)
            for alloc_id, n in times.items()
            if alloc_id and alloc_id not in started and n >= inquiry.limit(TIMES)
        }
    )
    if not flapping or agent_events(window):
        return None
    # This node's agent removes its own allocations' services when they end, and then names them.
    removals = window.increase(metrics.CONSUL_REQUESTS).where(route=_DEREGISTER).by_owner()
    affected = {task.alloc_id for task in flapping}
    removals = {
        owner: n
        for owner, n in removals.items()
        if owner.role != "agent" or not owner.alloc_id or owner.alloc_id in affected
    }
    cause = "removed" if removals else "hidden" if hidden > plain else "differs"
    jobs = inquiry.rank(flapping, lambda of: f"registered {number(of(flapping))}+ times")
    return Finding(
        "warning",
        cause,
        max(flapping.values()) / inquiry.limit(TIMES),
        f"{who(jobs)} has services that "
        + ("come and go in Consul." if removals else "Nomad registers in Consul again and again."),
        f"The agent registered the services of {count(len(flapping), 'running allocation')} at least"
        f" {count(min(flapping.values()), 'time')} in {duration(window.seconds)}.",
        [_ADVICE[cause]],
        [] if removals else jobs,
        suspects=inquiry.rank(removals, lambda of: count(of(removals), "removal")),
        victims=jobs if removals else [],
    )


KIND = Kind(
    "service-flapping",
    "A service comes and goes in Consul",
    {
        "removed": "Something removes services from this Consul agent.",
        "differs": "Nothing was seen to remove them.",
        "hidden": "TLS hides whether anything removes them.",
    },
    (TIMES,),
    rule,
    needs=(metrics.CONSUL_REQUESTS, metrics.CONSUL_TLS_REGISTRATIONS),
    each_job=True,
)
