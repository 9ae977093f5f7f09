"""The job dashboard: its findings, and use against reservation for the whole job and for each task."""

from collections.abc import Callable

from grafana_foundation_sdk.models.dashboard import Dashboard

from allocscope.model import metrics
from allocscope.model.metrics import Metric
from dashboards import links, owners, variables, verdict
from dashboards.layout import page
from dashboards.owners import A_TASK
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
    lines,
    listing,
    worst,
)
from dashboards.promql import (
    EXECUTOR,
    GROUP,
    RECENT,
    TARGET,
    TASK,
    Lookback,
    Scope,
    memory_held,
    shortened,
)

JOB = Scope(variables.NODES, variables.JOBS)
ALLOCATION = "instance, alloc_id"
BUSIEST_ALLOCATIONS = 10
HELD = JOB.measured_whole(memory_held(JOB.job, f"{TARGET}, {GROUP}"))
MEMORY_RESERVED = f"{JOB.job(metrics.MEMORY_RESERVED)} and on ({TARGET}, {GROUP}) ({HELD})"


def of_allocations(expression: str, window: Lookback, by: str = ALLOCATION) -> str:
    """Per-owner series carry no job, so alloc_info picks those of this one."""
    return JOB.total(f"({expression}) and on (alloc_id) {owners.allocations(JOB, window)}", by)


def used_megahertz(window: Lookback, by: str = ALLOCATION) -> str:
    everywhere = window.rate(JOB.plain(metrics.CPU_SECONDS, TASK))
    cores = f"({everywhere} and on (alloc_id) {owners.allocations(JOB, window)})"
    # A host whose clients differ in their clock gives one for each allocation.
    clocks = window.gauge(JOB.plain(metrics.ALLOC_CORE_HERTZ))
    own_clock = f"{cores} * on ({TARGET}, alloc_id) group_left () {clocks}"
    return f"{JOB.total(f'{JOB.hertz(cores, window)} or {own_clock}', by)} / 1e6"


def gaps() -> list[str]:
    reserved = f"{JOB.job(metrics.CPU_RESERVED)} > 0"
    clockless = f"{reserved} unless on ({TARGET}) {JOB.plain(metrics.CORE_HERTZ)}"
    clusters = f"count(group by ($cluster_label) ({reserved})) > 1"
    return [
        verdict.gap(clusters, "Jobs of this name in several clusters are summed. Choose one under Cluster."),
        verdict.gap(clockless, "CPU in MHz: the node has no one figure for a core. Run allocscope check."),
    ]


def first_screen() -> list[Panel]:
    used, reserved = JOB.megahertz_used(), JOB.megahertz_reserved()
    used = f"({used} or 0 * {reserved})"
    where = "Only nodes on which all of a group's tasks are measured count."
    lately = f"Averaged over the last five minutes of the time range. {where}"
    nodes = JOB.total(f"{JOB.job(metrics.CPU_RESERVED)} > 0", "instance")
    return [
        verdict.headline(JOB, *JOB.jobs),
        figure(
            "Nodes",
            "Hosts on which this job has a live allocation.",
            COUNT,
            f"count({nodes}) or 0 * group({JOB.plain(metrics.ALLOCATIONS)})",
        ),
        figure("CPU used", lately, MEGAHERTZ, used),
        figure("CPU reserved", lately, MEGAHERTZ, reserved),
        figure(
            "Of reserved",
            f"100% is exactly the CPU that the job reserves. {where}",
            RATIO,
            f"{used} / ({reserved} > 0)",
        ),
        figure(
            "RAM used", f"What cannot be reclaimed, so without page cache. {where}", BYTES, JOB.total(HELD)
        ),
        figure("RAM reserved", where, BYTES, JOB.total(MEMORY_RESERVED)),
        verdict.wrong(
            JOB,
            leading=JOB.jobs,
            hidden=["cause", "namespace"],
            title="What is wrong on its nodes, and who does it",
        ),
        verdict.unknown(JOB, *gaps()),
        tasks(),
    ]


def tasks() -> Panel:
    hertz = JOB.plain(metrics.CPU_RESERVED)
    reserved, mean_reserved = (
        f"({of_allocations(expression, RECENT, A_TASK)} / 1e6 > 0)"
        for expression in (f"max_over_time({RECENT.over(hertz)})", RECENT.mean(hertz))
    )
    cores = of_allocations(RECENT.rate(JOB.plain(metrics.CPU_SECONDS, TASK)), RECENT, A_TASK)
    idle = f"0 * {of_allocations(JOB.plain(metrics.TASK_MEASURED) + ' == 1', RECENT, A_TASK)}"
    # Right also for a task that ran for only a part of the five minutes.
    share = f"({used_megahertz(RECENT, A_TASK)} or {idle} unless {cores}) / {mean_reserved}"
    return listing(
        "Its tasks",
        f"Each task while it ran in the last five minutes. The PID is its executor's. {owners.HEALTH}",
        "instance, alloc, task, pid, alloc_id, task_group",
        Column("", COUNT, owners.named(JOB, f"{cores} or 0 * {reserved}", A_TASK, "task_group", (EXECUTOR,))),
        Column("CPU", MEGAHERTZ, f"{share} * {reserved}"),
        Column("Of reserved", RATIO, share),
        *owners.health(JOB, f"{cores} or {idle}"),
        hidden=["alloc_id", "task_group"],
        height=7,
        empty="None is running, or not scraped at level=alloc",
    )


def over_time() -> list[Panel]:
    def busiest(
        title: str, text: str, unit: str, of: Callable[[Lookback], str], empty: str = NEEDS_ALLOC_LEVEL
    ) -> Panel:
        queries = {"{{alloc}} on {{instance}}": shortened(worst(BUSIEST_ALLOCATIONS, "alloc_id", of))}
        description = (
            f"{text} The {BUSIEST_ALLOCATIONS} highest of the time range; click one to open its node."
        )
        return graph(title, description, unit, queries, empty=empty).data_links([links.LINE_TO_NODE])

    def of(metric: Metric, *matchers: str) -> Callable[[Lookback], str]:
        return lambda window: of_allocations(window.value(metric, JOB.plain(metric, *matchers)), window)

    def fullest(window: Lookback) -> str:
        held, limit = (
            of_allocations(window.gauge(JOB.plain(metric)), window, A_TASK)
            for metric in (metrics.MEMORY_PEAK, metrics.MEMORY_LIMIT)
        )
        return f"max by ({ALLOCATION}) ({held} / {limit})"

    def against(used: str, reserved: str) -> dict[str, str]:
        return {"{{task_group}}": used, "Reserved: {{task_group}}": reserved}

    return [
        graph(
            "CPU by task group",
            "In Nomad's MHz: CPU time, times each node's total compute for one core.",
            MEGAHERTZ,
            against(
                JOB.megahertz_used("task_group", STEP), JOB.megahertz_reserved("task_group", averaged=False)
            ),
            empty=NEEDS_CORE_HERTZ,
        ),
        graph(
            "Memory by task group",
            "What cannot be reclaimed, so without page cache.",
            BYTES,
            against(JOB.total(HELD, "task_group"), JOB.total(MEMORY_RESERVED, "task_group")),
        ),
        busiest("CPU by allocation", "All tasks of each allocation.", MEGAHERTZ, used_megahertz),
        busiest(
            "Memory against its limit",
            "The peak of each allocation's fullest task. At 100% it is killed.",
            RATIO,
            fullest,
            "No limit is in force, or not scraped at level=alloc",
        ),
        busiest(
            "Waiting for a CPU",
            "High on one node only: that node is crowded. High on all: the reservation is too small.",
            CORES,
            of(metrics.CPU_WAIT_SECONDS, TASK),
        ),
        busiest(
            "Time spent throttled",
            "The share of the time that a CPU quota held it back.",
            RATIO,
            of(metrics.CPU_THROTTLED_SECONDS),
            "Never, or not scraped at level=alloc",
        ),
    ]


def side_effects() -> list[Panel]:
    def rates(title: str, unit: str, metric: Metric, label: str) -> Panel:
        queries = lines(JOB.total(STEP.rate(JOB.job(metric)), label), label, JOB.measuring(metric))
        return graph(title, metric.help, unit, queries, stacked=True)

    def happened(title: str, metric: Metric, label: str) -> Panel:
        counts = JOB.total(JOB.events(JOB.job(metric), BAR), label)
        return bars(title, metric.help, lines(counts, label, JOB.measuring(metric)))

    return [
        rates("CPU by role", CORES, metrics.CPU_SECONDS, "role"),
        rates("Disk writes", BYTES_PER_SECOND, metrics.DISK_WRITTEN, "role"),
        rates("TCP sent", BYTES_PER_SECOND, metrics.TCP_SENT, "task_group"),
        rates("Consul requests", PER_SECOND, metrics.CONSUL_REQUESTS, "route"),
        rates("/proc scans", PER_SECOND, metrics.PROC_SCANS, "role"),
        happened("Task restarts by cause", metrics.TASK_RESTARTS, "cause"),
        happened("OOM kills", metrics.OOM_KILLS, "task_group"),
        happened("Evaluations caused by node updates", metrics.NODE_UPDATE_EVALS, "allocs"),
    ]


def build() -> Dashboard:
    # All stands for the job's own nodes, which spares the per-allocation queries the rest of the fleet.
    anywhere = (
        RANGE.over(Scope((variables.CLUSTER,), variables.JOBS).job(metric))
        for metric in variables.NAMING_JOBS
    )
    its_nodes = " or ".join(f"group by (instance) (last_over_time({each}))" for each in anywhere)
    nodes = variables.choice("node", "Node", f"query_result({its_nodes})")
    return page(
        links.JOB_UID,
        "Job",
        "What is wrong with one job, what it uses against what it reserves, and its load on its nodes.",
        [
            variables.datasource(),
            *variables.cluster(),
            variables.namespace(),
            variables.nomad_job(),
            variables.several(nodes.regex('/instance="(.*)"/')),
        ],
        first_screen(),
        {"Use over time": over_time(), "Load on its nodes": side_effects()},
    )
