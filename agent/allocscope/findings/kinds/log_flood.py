"""log-flood."""

from allocscope.findings.finding import Advice, Finding, who
from allocscope.findings.kind import Inquiry, Kind, Limit, unmeasured_tasks
from allocscope.findings.readings import as_tasks, of_a_core
from allocscope.findings.versions import client_lacks, without_logmon
from allocscope.model import metrics
from allocscope.model.units import count, size

# At this pace Nomad's default of ten files of 10 MB holds less than two minutes.
BYTES = Limit("bytes", 1_000_000, "bytes a second that Nomad writes to the log files of one job")


def rule(inquiry: Inquiry) -> Finding | None:
    window = inquiry.window
    # Before Nomad 0.9 the executor writes the logs.
    writers = ("logmon", "executor") if client_lacks(window, (0, 9, 0)) else ("logmon",)
    if window.rate(metrics.DISK_WRITTEN, node=True).where(role=writers).total() < inquiry.limit(BYTES):
        return None
    logged = as_tasks(window.rate(metrics.DISK_WRITTEN).where(role=writers).by_owner())
    loud = {task: rate for task, rate in logged.items() if rate >= inquiry.limit(BYTES) / 100}
    loud = inquiry.reaching(inquiry.heeded(loud), inquiry.limit(BYTES))
    if not loud:
        return None
    copying = as_tasks(window.rate(metrics.CPU_SECONDS).where(role=(*writers, "docker_logger")).by_owner())
    culprits = inquiry.rank(loud, lambda of: f"logs {size(of(loud))}/s")
    return Finding(
        "warning",
        "output",
        sum(loud.values()) / inquiry.limit(BYTES),
        f"{who(culprits)} floods its logs.",
        f"{count(len(loud), 'task logs', 'tasks log')} {size(sum(loud.values()))} a second.",
        [
            Advice(
                "Nomad's logmon copies all that the task prints into its log files. The task stalls whenever"
                " logmon falls behind, and older lines are soon rotated away.",
                "Lower the task's log level; 'nomad alloc logs -tail' shows what it repeats."
                + without_logmon(window),
            )
        ],
        culprits,
        [
            f"Copying the logs takes {of_a_core(sum(copying.get(task, 0) for task in loud))}, outside any"
            " reservation"
        ],
    )


KIND = Kind(
    "log-flood",
    "A task floods its logs",
    {"output": "The task prints that much to its standard output or error."},
    (BYTES,),
    rule,
    needs=(metrics.DISK_WRITTEN,),
    blind=unmeasured_tasks,
    each_job=True,
)
