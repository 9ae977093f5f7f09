"""agent-down."""

from allocscope.findings.finding import Advice, Finding
from allocscope.findings.kind import Inquiry, Kind, Limit
from allocscope.findings.readings import AGENT
from allocscope.model import metrics
from allocscope.model.units import count
from allocscope.model.window import values

TASKS = Limit("tasks", 1, "task that runs while no client agent does")


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    # An agent that restarts is missing from one reading.
    if any(values(sample, metrics.CLIENT_INFO).total() for sample in window.samples[-2:]):
        return None
    # Another agent may be a server, or a client that could not be identified. Only the first is no help.
    was_identified = window.served(metrics.CLIENT_RESTARTS).by("node_id")
    if AGENT in window.pids and not was_identified:
        return None
    helped = {(owner.alloc_id, owner.task) for owner in window.pids if owner.role in ("executor", "logmon")}
    tasks = {
        owner: 1.0 for owner in window.pids if owner.role == "task" and (owner.alloc_id, owner.task) in helped
    }
    if len(tasks) < inquiry.limit(TASKS):
        return None
    return Finding(
        "warning",
        "stopped",
        len(tasks) / inquiry.limit(TASKS),
        "The Nomad agent is not running, but its tasks are.",
        f"{count(len(tasks), 'task runs', 'tasks run')} on with no agent in charge.",
        [
            Advice(
                "Tasks outlive their agent. The servers will give their allocations up for lost, and may"
                " start copies elsewhere.",
                "'journalctl -u nomad' shows why it stopped. Start it again, and it takes its tasks back."
                " To stop the tasks too, drain the node before you stop Nomad.",
            )
        ],
        [],
        victims=inquiry.rank(tasks, lambda of: count(of(tasks), "task")),
    )


KIND = Kind(
    "agent-down",
    "Tasks run without their Nomad agent",
    {"stopped": "No client agent was found in two readings."},
    (TASKS,),
    rule,
    needs=(metrics.PROCESS_INFO,),
    each_job=True,
)
