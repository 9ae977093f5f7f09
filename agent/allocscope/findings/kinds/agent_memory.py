"""agent-memory."""

from allocscope.findings.finding import Advice, Finding
from allocscope.findings.growth import time_left
from allocscope.findings.kind import Inquiry, Kind, Limit
from allocscope.findings.readings import AGENT, ended_by_job, percent
from allocscope.findings.versions import forget_ended_allocations
from allocscope.model import metrics
from allocscope.model.units import count, duration, number, size

# Go's collector lets a steady heap swing by up to a factor of two, so the lowest values are compared.
RATIO = Limit("ratio", 1.5, "times its lowest memory of up to six hours ago that the Nomad agent holds")
BYTES = Limit("bytes", 256 * 2**20, "bytes by which it has grown in that time")
SHARE = Limit("share", 0.25, "of the host's memory that it holds, growing or not")
LEAST_BYTES = Limit("least-bytes", 2**30, "bytes that this share must come to")

_MANY_ENDED = 200
_LEAK = Advice(
    "Few ended allocations were seen, so this is possibly a leak, or a Nomad server on the same host.",
    "Take heap profiles with 'nomad operator debug', then restart the agent. Its tasks keep running.",
)


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    held = window.now(metrics.MEMORY_ANON, node=True).where(role="agent").total()
    floors = window.now(metrics.AGENT_MEMORY_FLOOR).by("period")
    age = window.now(metrics.AGENT_MEMORY_FLOOR_AGE).total()
    earlier, latest = floors.get("earlier", 0), floors.get("latest", 0)
    grown = latest - earlier if earlier and age and latest >= inquiry.limit(RATIO) * earlier else 0
    memory = window.now(metrics.HOST_MEMORY).total()
    largeness = held / max(inquiry.limit(SHARE) * memory, inquiry.limit(LEAST_BYTES)) if memory else 0
    growing = grown >= inquiry.limit(BYTES)
    if not growing and largeness < 1:
        return None
    available = window.now(metrics.HOST_MEMORY_AVAILABLE).total()
    seconds_left = available * age / grown if growing and memory else None
    ended = ended_by_job(window)
    many = sum(ended.values()) >= _MANY_ENDED
    carrying = Advice(
        f"The agent holds each allocation that the servers list for the node, with its whole job, and"
        f" {number(sum(ended.values()))} of them have ended. Possibly they take up the memory.",
        f"{forget_ended_allocations(window)} If it stays large, restart the agent. Its tasks keep running.",
    )
    return Finding(
        "warning",
        "growing" if growing else "large",
        max(grown / inquiry.limit(BYTES), largeness),
        "The Nomad agent's memory keeps growing."
        if growing
        else "The Nomad agent holds much of the host's memory.",
        f"The agent has grown from {size(earlier)} to {size(latest)} in {duration(age)}."
        + time_left(seconds_left, "the host runs out")
        if growing
        else f"The agent holds {size(held)}, {percent(held / memory)} of the host's memory.",
        [carrying if many else _LEAK],
        inquiry.rank({AGENT: held}, lambda of: size(held)),
        suspects=inquiry.rank(ended, lambda of: count(of(ended), "ended allocation")) if many else [],
        seconds_left=seconds_left,
    )


KIND = Kind(
    "agent-memory",
    "The Nomad agent's memory grows",
    {
        "growing": "It has grown while its live allocations have not.",
        "large": "It holds a large part of the host.",
    },
    (RATIO, BYTES, SHARE, LEAST_BYTES),
    rule,
    needs=(metrics.HOST_MEMORY, metrics.MEMORY_ANON),
    alert_after="1h",
)
