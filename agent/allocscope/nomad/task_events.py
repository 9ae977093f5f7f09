"""What the last ten events of a task, which is all that Nomad keeps, say about its starts and ends."""

from collections.abc import Sequence
from typing import Literal

from allocscope.nomad.wire import WireEvent

RestartCause = Literal["exit", "failed_start", "executor_lost", "check", "template", "operator", "other"]

_FAILED_STARTS = (
    "Driver Failure",
    "Setup Failure",
    "Failed Artifact Download",
    "Failed Validation",
    "Task hook failed",
)
_SIGNALS: dict[bytes, RestartCause] = {
    b"healthcheck: check": "check",
    b"User requested": "operator",
    b"change_mode restart": "template",
}


def last_restart_cause(events: Sequence[WireEvent]) -> RestartCause:
    """Judged by the events between the last restart and the start or restart before it."""
    cause: RestartCause = "other"
    last = cause
    signalled = False
    for event in events:
        if event.Type == "Restarting":
            last = cause
        if event.Type in ("Restarting", "Started"):
            cause, signalled = "other", False
        elif event.Type == "Restart Signaled":
            said = bytes(event.RestartReason) + bytes(event.DisplayMessage)
            cause, signalled = (
                next((why for phrase, why in _SIGNALS.items() if phrase in said), "other"),
                True,
            )
        elif event.Type in _FAILED_STARTS and not signalled:
            cause = "failed_start"
        elif event.Type == "Terminated" and not signalled:
            cause = "executor_lost" if b"executor: error waiting" in bytes(event.Message) else "exit"
    return last


def only_failed_to_start(events: Sequence[WireEvent]) -> bool:
    kinds = {event.Type for event in events}
    return not kinds.isdisjoint(_FAILED_STARTS) and kinds.isdisjoint(("Started", "Terminated"))


def directory_begun_at(events: Sequence[WireEvent]) -> float:
    """The Unix time at which the agent began to build the task's directory; 0 if no event tells."""
    begun = (each.Time for each in events if b"Building Task Directory" in bytes(each.Message))
    return next(begun, 0) / 1e9
