"""script-checks."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, unmeasured_tasks
from allocscope.findings.readings import of_a_core
from allocscope.model import metrics
from allocscope.model.units import count

CORES = Limit("cores", 0.05, "cores that one job's commands use")
SHARE = Limit("share", 0.25, "of those tasks' CPU time that they make up")

# One or two commands are somebody at work with `nomad alloc exec`.
_REPEATED = 3
_REMEDY = "Use an http, tcp or grpc check, make the script cheaper, or raise its interval."
_ADVICE = {
    "checks": Advice(
        "Nomad runs a script check inside the task at every interval, and its CPU time counts as the task's.",
        _REMEDY,
    ),
    "commands": Advice(
        "Commands are run inside the task again and again. They are possibly script checks, and otherwise a"
        " change_script, 'nomad alloc exec' or the image's own health check.",
        _REMEDY,
    ),
}


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    beside = inquiry.heeded(window.rate(metrics.TASK_EXEC_CPU_SECONDS).by_owner())
    if sum(beside.values()) < inquiry.limit(CORES):
        return None
    cores = window.rate(metrics.CPU_SECONDS).by_owner()
    runs, ever = window.increase(metrics.TASK_EXECS).by_owner(), window.now(metrics.TASK_EXECS).by_owner()
    costly = {
        task: used
        for task, used in beside.items()
        if task in runs
        and ever.get(task, 0) >= _REPEATED
        and used >= inquiry.limit(SHARE) * cores.get(task, 0)
    }
    if not (costly := inquiry.reaching(costly, inquiry.limit(CORES))):
        return None
    # The agent reports each script check's result to Consul, under an id that proves the allocation.
    reported = (
        window.increase(metrics.CONSUL_REQUESTS).where(route="/v1/agent/check/update/:id").by("alloc_id")
    )
    cause = "checks" if any(task.alloc_id in reported for task in costly) else "commands"
    culprits = inquiry.rank(costly, lambda of: f"{count(of(runs), 'run')}, {of_a_core(of(costly))}")
    total = sum(costly.values())
    return Finding(
        "warning",
        cause,
        total / inquiry.limit(CORES),
        f"{who(culprits)} spends its CPU on"
        f" {'script checks' if cause == 'checks' else 'commands beside its task'}.",
        f"{count(sum(runs[task] for task in costly), 'command')} used {of_a_core(total)}. The tasks"
        " themselves"
        f" used {of_a_core(max(0, sum(cores.get(task, 0) for task in costly) - total))}.",
        [_ADVICE[cause]],
        culprits,
    )


KIND = Kind(
    "script-checks",
    "Script checks are costly",
    {
        "checks": "The agent reports their results to Consul, so they are script checks.",
        "commands": "They may also be other commands that are run inside the task.",
    },
    (CORES, SHARE),
    rule,
    # An agent of 0.1.0 has the same probe, but not these figures. It lacks the host's too.
    needs=(metrics.HOST_CORES, metrics.TASK_EXEC_CPU_SECONDS),
    blind=unmeasured_tasks,
    each_job=True,
)
