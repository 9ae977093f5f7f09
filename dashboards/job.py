"""The job dashboard: use against reservation, for the whole job and for each allocation."""

from collections.abc import Callable

from grafana_foundation_sdk.models.dashboard import Dashboard

from allocscope.findings import thresholds as limits
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from dashboards import links, variables
from dashboards.panels import (
    BAR,
    BYTES,
    BYTES_PER_SECOND,
    CORES,
    COUNT,
    MEGAHERTZ,
    NEEDS_ALLOC_LEVEL,
    NEEDS_CORE_HERTZ,
    PER_SECOND,
    RANGE,
    RATIO,
    STEP,
    Column,
    Panel,
    bars,
    figure,
    graph,
    listing,
    page,
    worst,
)
from dashboards.promql import EXECUTOR, RECENT, TASK, Scope, Window, sole_pid, with_labels

JOB = Scope((variables.NODES,), variables.JOBS)
ALLOCATION = "instance, alloc_id"
BUSIEST_ALLOCATIONS = 20


def allocations(window: Window) -> str:
    return f"last_over_time({window.over(JOB.plain(metrics.ALLOC_INFO, *JOB.jobs))})"


def of_allocations(expression: str, window: Window, by: str = ALLOCATION) -> str:
    """Per-owner series carry no job, so alloc_info picks those of this one."""
    return JOB.total(f"({expression}) and on (alloc_id) {allocations(window)}", by)


def used_megahertz(window: Window, by: str = ALLOCATION) -> str:
    cores = f"{window.rate(JOB.plain(metrics.CPU_SECONDS, TASK))} and on (alloc_id) {allocations(window)}"
    return f"{JOB.total(JOB.hertz(f'({cores})', window), by)} / 1e6"


def held(metric: Metric, window: Window, *matchers: str, by: str = ALLOCATION) -> str:
    return f"({of_allocations(window.gauge(JOB.plain(metric, *matchers)), window, by)} > 0)"


def summary() -> list[Panel]:
    used, reserved = JOB.megahertz_used(), JOB.megahertz_reserved()
    used_lines = JOB.megahertz_used("task_group", STEP)
    reserved_lines = JOB.megahertz_reserved("task_group", averaged=False)
    memory, memory_reserved = JOB.job(metrics.MEMORY_ANON, TASK), JOB.job(metrics.MEMORY_RESERVED)
    lately = "averaged over the last five minutes of the time range"
    return [
        figure("CPU used", f"All tasks, {lately}.", MEGAHERTZ, used),
        figure("CPU reserved", f"All tasks, {lately}.", MEGAHERTZ, reserved),
        figure(
            "CPU against reservation",
            "100% is exactly what the job reserves.",
            RATIO,
            f"{used} / ({reserved} > 0)",
            limit=limits.CPU_OVER_RATIO,
        ),
        figure("Memory used", "The tasks' private memory, without page cache.", BYTES, JOB.total(memory)),
        figure("Memory reserved", metrics.MEMORY_RESERVED.help, BYTES, JOB.total(memory_reserved)),
        figure(
            "Nodes",
            "Hosts on which a task of this job is running.",
            COUNT,
            f"count({JOB.total(memory, 'instance')} > 0)",
        ),
        graph(
            "CPU by task group",
            "In Nomad's MHz: CPU time, times each node's total compute for one core.",
            MEGAHERTZ,
            {"{{task_group}}": used_lines, "Reserved: {{task_group}}": reserved_lines},
            width=12,
        ).no_value(NEEDS_CORE_HERTZ),
        graph(
            "Memory by task group",
            "The tasks' private memory. The page cache, which also counts towards a limit, is left out.",
            BYTES,
            {
                "{{task_group}}": JOB.total(memory, "task_group"),
                "Reserved: {{task_group}}": JOB.total(memory_reserved, "task_group"),
            },
            width=12,
        ),
    ]


def tasks() -> Panel:
    by = f"{ALLOCATION}, task"
    hertz = JOB.plain(metrics.CPU_RESERVED)
    reserved, mean_reserved = (
        f"({of_allocations(expression, RECENT, by)} / 1e6 > 0)"
        for expression in (f"max_over_time({RECENT.over(hertz)})", RECENT.mean(hertz))
    )
    # Right also for a task that ran for only a part of the five minutes.
    share = f"{used_megahertz(RECENT, by)} / {mean_reserved}"
    cpu_seconds = JOB.plain(metrics.CPU_SECONDS, TASK)
    rows = f"last_over_time({RECENT.over(cpu_seconds)})"
    executors = sole_pid(JOB.plain(metrics.PROCESS_INFO, EXECUTOR), by)
    cores = with_labels(of_allocations(RECENT.rate(cpu_seconds), RECENT, by), by, "pid", executors, rows)
    groups = f"topk by (alloc_id) (1, {allocations(RECENT)})"
    return listing(
        "Tasks",
        "Each task while it ran in the last five minutes. The PID is its executor's; Docker has none.",
        f"{ALLOCATION}, task_group, task, pid",
        Column("CPU used", MEGAHERTZ, f"{share} * {reserved}"),
        Column("CPU reserved", MEGAHERTZ, reserved),
        Column("Against reservation", RATIO, share, limits.CPU_OVER_RATIO),
        # Hidden: it brings the PID and the group.
        Column("", CORES, f"({cores})\n* on (alloc_id) group_left (task_group) {groups}"),
        Column("Memory used", BYTES, held(metrics.MEMORY_ANON, RECENT, TASK, by=by)),
        Column("Memory reserved", BYTES, held(metrics.MEMORY_RESERVED, RECENT, by=by)),
        width=24,
        empty=NEEDS_ALLOC_LEVEL,
    )


def each_allocation() -> list[Panel]:
    def busiest(
        title: str,
        text: str,
        unit: str,
        of: Callable[[Window], str],
        reserved: str = "",
        limit: float | None = None,
    ) -> Panel:
        highest = worst(BUSIEST_ALLOCATIONS, "alloc_id", of)
        # Nomad's own commands show the first eight characters of an id.
        short = f'label_replace({highest}, "alloc", "$1", "alloc_id", "(.{{8}}).*")'
        lines = {"{{alloc}} on {{instance}}": short}
        if reserved:
            lines["Reserved (largest)"] = f"max({reserved})"
        description = (
            f"{text} The {BUSIEST_ALLOCATIONS} highest of the time range; click one to open its node."
        )
        panel = graph(title, description, unit, lines, limit=limit, width=12)
        return panel.data_links([links.LINE_TO_NODE])

    def reserved_megahertz(window: Window) -> str:
        return f"({held(metrics.CPU_RESERVED, window)} / 1e6)"

    return [
        tasks(),
        busiest(
            "CPU by allocation",
            "All tasks of each allocation, in Nomad's MHz.",
            MEGAHERTZ,
            used_megahertz,
            reserved_megahertz(STEP),
        ),
        busiest(
            "CPU against reservation by allocation",
            "The dashed line is each allocation's own reservation.",
            RATIO,
            lambda window: f"({used_megahertz(window)}) / {reserved_megahertz(window)}",
            limit=1,
        ),
        busiest(
            "Memory by allocation",
            "The private memory of each allocation's tasks.",
            BYTES,
            lambda window: held(metrics.MEMORY_ANON, window, TASK),
            held(metrics.MEMORY_RESERVED, STEP),
        ),
        busiest(
            "Waiting for a CPU by allocation",
            "High on one node only: that node is crowded. High on all: the reservation is too small.",
            CORES,
            lambda window: of_allocations(window.rate(JOB.plain(metrics.CPU_WAIT_SECONDS, TASK)), window),
        ),
    ]


def side_effects() -> list[Panel]:
    def rates(title: str, unit: str, metric: Metric, label: str) -> Panel:
        lines = {f"{{{{{label}}}}}": JOB.total(STEP.rate(JOB.job(metric)), label)}
        return graph(title, metric.help, unit, lines, stacked=True)

    def happened(title: str, metric: Metric, label: str) -> Panel:
        return bars(
            title, metric.help, {f"{{{{{label}}}}}": JOB.total(JOB.events(JOB.job(metric), BAR), label)}
        )

    return [
        rates("CPU by role", CORES, metrics.CPU_SECONDS, "role"),
        rates("Consul requests", PER_SECOND, metrics.CONSUL_REQUESTS, "route"),
        rates("Received from Consul", BYTES_PER_SECOND, metrics.CONSUL_RESPONSE_BYTES, "route"),
        rates("/proc scans", PER_SECOND, metrics.PROC_SCANS, "role"),
        rates("state.db rewrites", PER_SECOND, metrics.STATEDB_REWRITES, "cause"),
        rates("Disk writes", BYTES_PER_SECOND, metrics.DISK_WRITTEN, "role"),
        happened("Task starts", metrics.TASK_STARTS, "task_group"),
        happened("OOM kills", metrics.OOM_KILLS, "task_group"),
        happened("Evaluations caused by node updates", metrics.NODE_UPDATE_EVALS, "allocs"),
    ]


def build() -> Dashboard:
    # All stands for the job's own nodes, which spares the per-allocation queries the rest of the fleet.
    anywhere = RANGE.over(Scope(jobs=variables.JOBS).job(metrics.CPU_SECONDS))
    nodes = variables.choice(
        "node", "Node", f"query_result(group by (instance) (last_over_time({anywhere})))"
    )
    return page(
        links.JOB_UID,
        "Job",
        "What one job uses against what it reserves, and the load that it puts on its nodes.",
        [
            variables.datasource(),
            variables.namespace(),
            variables.nomad_job(),
            variables.several(nodes.regex('/instance="(.*)"/')),
        ],
        {
            "Use against reservation": summary(),
            "Allocations": each_allocation(),
            "Load on its nodes": side_effects(),
        },
    )
