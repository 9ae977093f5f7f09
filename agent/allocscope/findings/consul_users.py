"""For whom the Nomad agent asks Consul. Its requests do not say, so these are suspects."""

from allocscope.findings.finding import Party
from allocscope.findings.kind import Inquiry, Summer
from allocscope.findings.readings import as_tasks
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count
from allocscope.model.window import Window

HEALTH_REASONS = ("deployment", "migrate")


def health_polled(window: Window) -> dict[str, dict[Owner, float]]:
    """The allocations whose checks the agent polls, by the reason."""
    watched = window.highest(metrics.ALLOC_CONSUL_WATCH_INFO)
    polled = {reason: watched.where(reason=reason).by_owner() for reason in HEALTH_REASONS}
    return {reason: allocations for reason, allocations in polled.items() if allocations}


def template_users(inquiry: Inquiry, *, by_renders: bool) -> list[Party]:
    """Each Consul call in a template holds one connection, and changes of its answer bring renders."""
    window = inquiry.window
    calls = window.now(metrics.TEMPLATE_CONSUL_CALLS).by_owner()
    lingering = window.now(metrics.LINGERING_CONSUL_CALLS).by_owner()
    counted = {task.alloc_id for task in calls}
    watching = window.now(metrics.ALLOC_CONSUL_WATCH_INFO).where(reason="template").by_owner()
    # A template that comes from a file makes at least one call, or none.
    loads = {each: 1.0 for each in watching if each.alloc_id not in counted} | calls | lingering
    renders = as_tasks(window.increase(metrics.TEMPLATE_RENDERS).by_owner())
    if by_renders:
        all_calls = sum(loads.values())
        # A few renders say little: Nomad puts a render off for as long as its data keeps changing.
        all_renders = sum(renders.get(task, 0) for task in loads) + 20
        loads = {
            task: load / all_calls + 2 * renders.get(task, 0) / all_renders for task, load in loads.items()
        }

    def describe(of: Summer[Owner]) -> str:
        parts = (
            f"{count(of(calls), 'Consul call')} in templates" if of(calls) else "",
            f"ended, had {count(of(lingering), 'Consul call')}" if of(lingering) else "",
            count(of(renders), "render") if of(renders) and by_renders else "",
        )
        return ", ".join(filter(None, parts)) or "has templates in files"

    return inquiry.rank(loads, describe)
