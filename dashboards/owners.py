"""Tables with a row for each owner or task, and its job and PID. They need level=alloc."""

from allocscope.model import metrics
from allocscope.model.metrics import OWNER_LABELS, Metric
from dashboards.panels import (
    BYTES,
    BYTES_PER_SECOND,
    CORES,
    RATIO,
    Column,
)
from dashboards.promql import (
    JOB,
    RECENT,
    TARGET,
    TASK,
    Lookback,
    Scope,
    memory_held,
    shortened,
    sole_pid,
    with_labels,
)

OWNER = ", ".join(OWNER_LABELS)
A_TASK = "instance, alloc_id, task"


def allocations(scope: Scope, window: Lookback = RECENT) -> str:
    """The chosen jobs' allocations, also those that ended within the window."""
    return f"last_over_time({window.over(scope.plain(metrics.ALLOC_INFO, *scope.jobs))})"


def chosen(scope: Scope, expression: str, window: Lookback = RECENT) -> str:
    """Per-owner series carry no job. This leaves out the allocations of jobs that were not chosen."""
    every = allocations(Scope(scope.targets), window)
    return f"({expression}) unless on (alloc_id) ({every} unless on (alloc_id) {allocations(scope, window)})"


def named(
    scope: Scope,
    rows: str,
    by: str,
    job_labels: str = JOB,
    role: tuple[str, ...] = (),
    window: Lookback = RECENT,
) -> str:
    """Adds the PID, the job and the short id. A row that has none of them stays."""
    pids = sole_pid(scope.plain(metrics.PROCESS_INFO, *role), by)
    jobs = f"topk by (alloc_id) (1, {allocations(scope, window)})"
    return shortened(
        with_labels(with_labels(rows, by, "pid", pids, rows), "alloc_id", job_labels, jobs, rows)
    )


def or_zero(scope: Scope, metric: Metric, values: str, rows: str, by: str) -> str:
    """The values of those rows. One without a value has zero if the metric is measured."""
    targets = "instance" if "instance" in by else ""
    zeros = f"0 * group by ({by}) ({rows}) and on ({targets}) {scope.measuring(metric)}"
    return f"({values}) and on ({by}) ({rows})\nor {zeros}"


def health(scope: Scope, rows: str) -> list[Column]:
    """What hurts each task of `rows`."""

    def rate(metric: Metric, *matchers: str) -> str:
        return scope.total(RECENT.rate(scope.plain(metric, *matchers)), A_TASK)

    def counted(heading: str, unit: str, metric: Metric) -> Column:
        return Column(heading, unit, or_zero(scope, metric, rate(metric, TASK), rows, A_TASK))

    def among(values: str) -> str:
        return f"({values}) and on ({A_TASK}) ({rows})"

    held = scope.total(memory_held(scope.plain, f"{TARGET}, alloc_id, task"), A_TASK)
    limit = scope.total(scope.plain(metrics.MEMORY_LIMIT), A_TASK)
    periods = rate(metrics.CPU_PERIODS)
    throttled = f"({rate(metrics.CPU_THROTTLED_PERIODS)} or 0 * {periods}) / ({periods} > 0)"
    return [
        counted("Waiting", CORES, metrics.CPU_WAIT_SECONDS),
        Column("Throttled", RATIO, among(throttled), absent=""),
        Column("Memory", BYTES, among(held)),
        Column("Of limit", RATIO, among(f"{held} / {limit}"), absent=""),
        counted("TCP in", BYTES_PER_SECOND, metrics.TCP_RECEIVED),
        counted("TCP out", BYTES_PER_SECOND, metrics.TCP_SENT),
    ]


HEALTH = (
    "Throttled is the share of a CPU quota's periods, and memory is what cannot be reclaimed. "
    "A cell is empty where there is no quota or limit, and ? where nothing was measured."
)
