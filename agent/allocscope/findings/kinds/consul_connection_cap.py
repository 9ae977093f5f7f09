"""consul-connection-cap."""

from allocscope.findings.consul_users import template_users
from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, Summer
from allocscope.findings.readings import AGENT
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.sample import Sample
from allocscope.model.units import count, number
from allocscope.model.window import values

CAP = Limit("cap", 200, "connections from one address, if Consul's own setting cannot be read")
SHARE = Limit("share", 0.8, "of that cap in use")
REFUSALS = Limit("refusals", 1, "connection that Consul turned away")

# From this share of the connections, a holder is a culprit even if it is refused too.
_NOTABLE_SHARE = 0.2
_RAISE = "raise limits.http_max_conns_per_client in Consul's configuration and reload it"
_ABANDONED = Advice(
    "The caller closes blocking queries before Consul has answered. Consul holds each socket until the"
    " query's wait ends, and counts it against the cap.",
    f"Give the caller a timeout longer than the query's wait, or a shorter ?wait=. Until then, {_RAISE}.",
)
_LINGERING = Advice(
    "Nomad does not cancel a template's blocking queries when its allocation ends, so their connections stay"
    " for up to 5 minutes.",
    f"Use fewer Consul calls in the templates of the suspects' short allocations, or {_RAISE}.",
)
_TEMPLATES = Advice(
    "The Nomad agent holds one connection for each Consul key or service in each task's templates.",
    f"Read many keys with one 'ls' or 'tree' call in the first suspect's templates, or {_RAISE}.",
)
_SHARED = Advice(
    "All callers from one address share the cap, and each blocking query holds a connection.",
    f"Make the culprits reuse and close their connections, or {_RAISE}.",
)


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    # Only a Consul on this host shows its own side.
    own_side = any(values(sample, metrics.CONSUL_ADDRESS_CONNECTIONS).total() for sample in window.samples)

    def crowd(sample: Sample) -> float:
        if own_side:
            return max(values(sample, metrics.CONSUL_ADDRESS_CONNECTIONS).by("address").values(), default=0)
        return values(sample, metrics.CONSUL_CONNECTIONS, node=True).total()

    peak = max(reversed(window.samples), key=crowd)
    held, cap = crowd(peak), _cap(inquiry)
    refusals = window.increase(metrics.CONSUL_REFUSED, node=True).total()
    crowding = held / (cap * inquiry.limit(SHARE)) if cap else 0
    refusing = refusals >= inquiry.limit(REFUSALS)
    if crowding < 1 and not refusing:
        return None

    sockets = values(peak, metrics.CONSUL_HELD if own_side else metrics.CONSUL_CONNECTIONS)
    sockets = sockets.without(source="other")
    holders, abandoned = sockets.by_owner(), sockets.where(state="abandoned").by_owner()
    refused = window.increase(metrics.CONSUL_REFUSED).by_owner()
    hoarders = inquiry.reaching(holders, held * _NOTABLE_SHARE) or holders
    # A burst between two readings leaves only its refusals, which then point at those who made it.
    blamed = hoarders if crowding >= 0.5 or not refused else refused
    others = inquiry.reaching(holders, held / 20) if blamed is hoarders else {}
    blamed = {**{each: load for each, load in others.items() if each not in refused}, **blamed}

    def describe(of: Summer[Owner]) -> str:
        figures = ((of(holders), "held"), (of(abandoned), "abandoned"), (of(refused), "refused"))
        return ", ".join(f"{number(figure)} {what}" for figure, what in figures if figure)

    culprits = inquiry.rank(blamed, describe, held if crowding >= 0.5 else 0)
    victims = inquiry.rank({each: n for each, n in refused.items() if each not in blamed}, describe)
    advice, suspects = [], []
    if sum(n for each, n in abandoned.items() if each != AGENT) >= held * _NOTABLE_SHARE > 0:
        advice.append(_ABANDONED)
    if holders.get(AGENT, 0) >= held * _NOTABLE_SHARE > 0:
        suspects = template_users(inquiry, by_renders=False)
        lingering = window.now(metrics.LINGERING_CONSUL_CALLS, node=True).total()
        live = window.now(metrics.TEMPLATE_CONSUL_CALLS, node=True).total()
        advice += [_LINGERING if lingering > live else _TEMPLATES] * bool(suspects)
    headline = f"{who(culprits)} uses up Consul's connections"
    if suspects and culprits[0].name == "agent":
        headline += f", probably for {who(suspects)}"
    summary = f"{count(held, 'connection is', 'connections are')} open to Consul"
    summary += f", which allows {number(cap)} from one address." if cap else "."
    addresses = values(peak, metrics.CONSUL_ADDRESS_CONNECTIONS).by("address")
    source = (
        f"from {max(addresses, key=addresses.__getitem__)}" if addresses else "from all addresses together"
    )
    return Finding(
        "critical" if refusing or cap <= held <= cap + 1 else "warning",
        "refused" if refusing else "open",
        max(crowding, 1),
        headline + (f", and {who(victims)} is refused." if victims else "."),
        f"Consul refused {count(refusals, 'connection')}. {summary}" if refusals else summary,
        advice or [_SHARED],
        culprits,
        [f"They come {source}"] * bool(held),
        suspects,
        victims,
    )


def _cap(inquiry: Inquiry) -> float:
    """Zero if Consul has none."""
    configured = [cap for _, cap in inquiry.window.served(metrics.CONSUL_CONNECTION_LIMIT)]
    if configured and CAP.name not in inquiry.changed_limits:
        return max(configured)
    return inquiry.limit(CAP)


KIND = Kind(
    "consul-connection-cap",
    "Consul's connections are running out",
    {"open": "The cap is nearly reached.", "refused": "Consul has turned connections away."},
    (CAP, SHARE, REFUSALS),
    rule,
    needs=(metrics.CONSUL_CONNECTIONS, metrics.CONSUL_REFUSED),
    events=("refused",),
)
