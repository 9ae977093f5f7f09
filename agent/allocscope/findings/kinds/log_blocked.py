"""log-blocked."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, unmeasured_tasks
from allocscope.model import metrics
from allocscope.model.units import count, duration
from allocscope.model.window import Window

SECONDS = Limit("seconds", 5, "seconds for which a task's log FIFO stays full and unread")


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    lasting = window.increase(metrics.LOG_BLOCKED_SECONDS).at_least(inquiry.limit(SECONDS)).by_owner()
    if not lasting:
        return None
    still = Window(window.samples[-2]).extend(window.last).increase(metrics.LOG_BLOCKED_SECONDS).by_owner()
    blocked = inquiry.heeded({task: lasting[task] for task in lasting.keys() & still.keys()})
    if not blocked:
        return None
    logmons = {task._replace(role="logmon"): seconds for task, seconds in blocked.items()}
    tasks = dict.fromkeys(blocked, 1.0)
    victims = inquiry.rank(blocked, lambda of: f"cannot print for {duration(of(blocked) / of(tasks))}")
    return Finding(
        "warning",
        "unread",
        max(blocked.values()) / inquiry.limit(SECONDS),
        f"{who(victims)} is blocked, because Nomad does not read its logs.",
        f"{count(len(blocked), 'task has', 'tasks have')} a full log FIFO, from which nothing was read for"
        f" {duration(max(blocked.values()))} of this window.",
        [
            Advice(
                "The task's logmon has stopped reading, so each thread that prints has to wait. Possibly the"
                " logmon got stuck when the task restarted, was stopped by a signal, or waits for a disk.",
                "Unless the disk is at fault, end the logmon with 'kill -9' and its PID, then run"
                " 'nomad alloc restart'. Nomad starts a new logmon with the task.",
            )
        ],
        inquiry.rank(logmons, lambda of: "reads nothing"),
        victims=victims,
    )


KIND = Kind(
    "log-blocked",
    "A task is blocked on its logs",
    {"unread": "The task's log FIFO is full, and its logmon reads nothing."},
    (SECONDS,),
    rule,
    # An agent of 0.1.0 has the same probe, but not this figure. It lacks the host's too.
    needs=(metrics.HOST_CORES, metrics.LOG_BLOCKED_SECONDS),
    blind=unmeasured_tasks,
    each_job=True,
)
