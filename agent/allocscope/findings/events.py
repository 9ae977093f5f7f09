"""What happened within a window that is no finding, but explains what the host did."""

from itertools import pairwise
from typing import NamedTuple

from allocscope.findings.kind import listed
from allocscope.model import metrics
from allocscope.model.sample import Sample
from allocscope.model.units import count
from allocscope.model.window import Window, values

AGENT_RESTART, AGENT_STOP = "agent-restart", "agent-stop"


class Event(NamedTuple):
    # Unix seconds. Most events are known only to the next reading.
    time: float
    kind: str
    text: str


def events_in(window: Window) -> list[Event]:
    found = [Event(time, "allocscope-restart", "allocscope restarted.") for time in window.restarts]
    found += agent_events(window)
    by_hand = window.increase(metrics.TASK_RESTARTS).where(cause="operator").by("alloc_id")
    if by_hand:
        time = next(
            later.time
            for earlier, later in pairwise(window.samples)
            if later is window.last or _restarts_by_hand(later) > _restarts_by_hand(earlier)
        )
        jobs = sorted({window.allocation(alloc_id).job_name or alloc_id[:8] for alloc_id in by_hand})
        text = f"An operator restarted tasks of {listed(jobs)} {count(sum(by_hand.values()), 'time')}."
        found.append(Event(time, "operator-restart", text))
    return sorted(found)


def agent_events(window: Window) -> list[Event]:
    """Restarts of the Nomad client agent, and its absence at the end."""
    found = []
    known: dict[str, str] = {}
    stopped_at = None
    for sample in window.samples:
        clients = {labels["node_id"]: labels["pid"] for labels, _ in values(sample, metrics.CLIENT_INFO)}
        for node_id, pid in clients.items():
            started = values(sample, metrics.CLIENT_START_TIME).by("node_id").get(node_id, 0)
            within = window.start < started <= sample.time
            if known.get(node_id, pid) != pid or (within and node_id not in known):
                verb = (
                    "restarted"
                    if node_id in known or window.increase(metrics.CLIENT_RESTARTS).total()
                    else "started"
                )
                text = f"The Nomad agent {verb}, and is now PID {pid}."
                found.append(Event(started if within else sample.time, AGENT_RESTART, text))
        known |= clients
        stopped_at = (stopped_at or sample.time) if known.keys() - clients.keys() else None
    if stopped_at is not None:
        found.append(Event(stopped_at, AGENT_STOP, "The Nomad agent stopped, and has not come back."))
    return found


def _restarts_by_hand(sample: Sample) -> float:
    return values(sample, metrics.TASK_RESTARTS, node=True).where(cause="operator").total()
