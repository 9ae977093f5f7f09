"""restart-loop."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import MOST_JOBS, Inquiry, Kind, Limit
from allocscope.findings.readings import as_tasks
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.model.units import count, duration
from allocscope.model.window import Window

STARTS = Limit(
    "starts",
    1,
    f"start that is a task's {metrics.RESTART_LOOP_STARTS}rd or later within"
    f" {metrics.RESTART_LOOP_SECONDS // 60} minutes",
)

_DELAY = " Meanwhile, raise the delay in its restart block."
_ADVICE = {
    "exit": Advice(
        "The task exits by itself, and Nomad starts it again.",
        f"'nomad alloc logs -stderr' shows what it said, and 'nomad alloc status' its exit code.{_DELAY}",
    ),
    "oom": Advice(
        "The kernel kills the task for lack of memory, and Nomad starts it again.",
        "Raise resources.memory, or find what makes it grow.",
    ),
    "failed-start": Advice(
        "The task fails before it runs.",
        f"'nomad alloc status' shows the driver's or the download's error. Correct the job.{_DELAY}",
    ),
    "check": Advice(
        "The task fails a health check, and its check_restart block restarts it.",
        "Fix the check, or raise grace and limit in check_restart if the task only needs longer to start.",
    ),
    "template": Advice(
        'A template of the task keeps changing, and its change_mode is "restart".',
        'Set change_mode = "signal" or "noop", or give the template a wait block or steadier data.',
    ),
    "executor-lost": Advice(
        "The task's executor dies, and Nomad starts the task again.",
        "executor.out in the task's directory and 'journalctl -k' show why the executor died.",
    ),
    "unknown": Advice(
        "Nomad's reason was not recorded. Possibly the task exits, fails a check or has a changing template.",
        f"'nomad alloc status' shows why it restarts.{_DELAY}",
    ),
}
_RECORDED = {cause.replace("-", "_"): cause for cause in _ADVICE}


def looping_tasks(window: Window) -> dict[Owner, float]:
    """How many of each task's starts in this window belong to a loop."""
    looping = window.increase(metrics.TASK_LOOP_STARTS).by_owner()
    # A task that cannot start may not get as far as an executor.
    failures = window.increase(metrics.TASK_RESTARTS).where(cause="failed_start").by_owner()
    if not looping and not failures:
        return {}
    so_far, lately = window.now(metrics.TASK_RESTARTS), window.increase(metrics.TASK_RESTARTS)
    unwanted = as_tasks(so_far.without(cause="operator").by_owner())
    by_hand = as_tasks(so_far.where(cause="operator").by_owner())
    only_by_hand = set(as_tasks(lately.where(cause="operator").by_owner()))
    only_by_hand -= as_tasks(lately.without(cause="operator").by_owner()).keys()
    restarts = metrics.RESTART_LOOP_STARTS - 1
    failing = {task: n for task, n in as_tasks(failures).items() if unwanted.get(task, 0) >= restarts}
    return failing | {
        task: starts
        for task, starts in looping.items()
        if task not in only_by_hand and (task not in by_hand or unwanted.get(task, 0) >= restarts)
    }


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    looping = {
        task: n for task, n in inquiry.heeded(looping_tasks(window)).items() if n >= inquiry.limit(STARTS)
    }
    if not looping:
        return None
    started = window.increase(metrics.TASK_STARTS).by_owner()
    starts = {task: max(started.get(task, 0), looping[task]) for task in looping}
    killed = window.increase(metrics.OOM_KILLS).by_owner()
    lately, so_far = window.increase(metrics.TASK_RESTARTS), window.now(metrics.TASK_RESTARTS)

    def cause_of(task: Owner) -> str:
        its = {"alloc_id": task.alloc_id, "task": task.task, "cause": tuple(_RECORDED)}
        recorded = lately.where(**its).by("cause") or so_far.where(**its).by("cause")
        cause = _RECORDED[max(recorded, key=recorded.__getitem__)] if recorded else "unknown"
        return "oom" if task in killed and cause in ("exit", "unknown") else cause

    culprits = inquiry.rank(starts, lambda of: count(of(starts), "start"))
    leaders = (party.members[0].owner for party in culprits[:MOST_JOBS])
    causes = {task: cause_of(task) for task in leaders}
    verb = "tried to start" if "failed-start" in causes.values() else "started"
    return Finding(
        "warning",
        next(iter(causes.values())),
        sum(looping.values()) / inquiry.limit(STARTS),
        f"{who(culprits)} keeps restarting.",
        f"Nomad {verb} {count(len(looping), 'task')}"
        f" {count(sum(starts.values()), 'time')} in {duration(window.seconds)}.",
        inquiry.advice_by_job(causes, _ADVICE),
        culprits,
        causes=causes,
    )


KIND = Kind(
    "restart-loop",
    "A task keeps restarting",
    {cause: advice.cause for cause, advice in _ADVICE.items()},
    (STARTS,),
    rule,
    needs=(metrics.TASK_STARTS,),
    wants=(metrics.TASK_RESTARTS,),
    each_job=True,
    events=tuple(_ADVICE),
    follows=("oom",),
)
