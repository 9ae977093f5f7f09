"""The fleet dashboard: the worst nodes and jobs. It reads nothing finer than level=job."""

from collections.abc import Callable

from grafana_foundation_sdk.models.dashboard import Dashboard

from allocscope.findings import thresholds as limits
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from dashboards import links, variables
from dashboards.panels import (
    BYTES,
    BYTES_PER_SECOND,
    CORES,
    COUNT,
    MEGAHERTZ,
    NEEDS_CORE_HERTZ,
    PER_SECOND,
    RANGE,
    RATIO,
    STEP,
    Column,
    Panel,
    figure,
    graph,
    listing,
    page,
    top,
    worst,
)
from dashboards.promql import AGENT, OVERHEAD, RECENT, STATEDB, TARGET, TASK, TERMINAL, Scope, Window

FLEET = Scope((variables.NODES,), variables.JOBS)
JOB = "namespace, nomad_job"
GROUP = f"{JOB}, task_group"
WORST_NODES = 10


def load(metric: Metric, *matchers: str, by: str = "instance", window: Window = RECENT) -> str:
    """A counter's rate or a gauge's value, from the nodes' own sums."""
    selector = FLEET.node(metric, *matchers)
    values = window.value(metric, selector)
    # A pinned sum only ranks the nodes. Without the search for doubles, Prometheus works it out once.
    return f"sum by ({by}) ({values})" if window.pinned else FLEET.total(values, by)


def overhead(metric: Metric, by: str) -> str:
    return f"{load(metric, OVERHEAD, by=by)} / ({load(metric, TASK, by=by)} > 0)"


def summary() -> list[Panel]:
    build, probes = FLEET.plain(metrics.BUILD_INFO), FLEET.plain(metrics.PROBE_UP)
    kills = FLEET.total(FLEET.events(FLEET.node(metrics.OOM_KILLS), RANGE))
    usage_works = FLEET.plain(metrics.PROBE_UP, 'probe="usage"') + " == 1"
    known = f"{FLEET.series('up')} and on ({TARGET}) last_over_time({RANGE.over(build)})"
    firing = FLEET.series("ALERTS", 'alertname=~"Allocscope.+"', 'alertstate="firing"')
    alert_labels = f"alertname, severity, instance, {JOB}"
    return [
        figure("Nodes", "Hosts whose allocscope answers.", COUNT, f"count({FLEET.once(build)})", width=3),
        figure(
            "Unreachable",
            "Targets that answered earlier in the time range, and now fail to.",
            COUNT,
            f"sum(1 - ({known}))",
            limit=1,
            width=3,
        ),
        figure(
            "Probes down",
            "What a probe that is down measures is missing from every panel.",
            COUNT,
            f"sum(1 - min by (instance, probe) ({probes}))",
            limit=1,
            width=3,
        ),
        figure(
            "Live allocations",
            "Allocations that have not ended.",
            COUNT,
            FLEET.total(FLEET.plain(metrics.ALLOCATIONS, 'state="live"')),
            width=3,
        ),
        figure(
            "Nomad's CPU against tasks",
            "Agents, executors, loggers and the container runtime, as a share of what the tasks use.",
            RATIO,
            overhead(metrics.CPU_SECONDS, ""),
            limit=limits.OVERHEAD_SHARE_OF_TASKS,
        ),
        figure(
            "Nomad's memory against tasks",
            "The same for private memory, which counts Nomad's shared binary for none of its helpers.",
            RATIO,
            overhead(metrics.MEMORY_ANON, ""),
            limit=limits.OVERHEAD_SHARE_OF_TASKS,
        ),
        figure(
            "OOM kills",
            "Processes of any role that the OOM killer ended in the time range.",
            COUNT,
            f"{kills}\nor 0 * count({usage_works})",
            limit=limits.OOM_KILLS,
        ),
        listing(
            "Alerts firing",
            "allocscope's alerts at the end of the time range, if this Prometheus evaluates them.",
            alert_labels,
            Column("", COUNT, f"group by ({alert_labels}) ({firing})"),
            width=24,
            empty="None, or the alert rules are not loaded",
        ).height(6),
    ]


def nodes() -> list[Panel]:
    def lines(metric: Metric, *matchers: str) -> Callable[[Window], str]:
        return lambda window: load(metric, *matchers, window=window)

    def worst_nodes(
        title: str, text: str, unit: str, of: Callable[[Window], str], limit: float | None = None
    ) -> Panel:
        description = f"{text} The {WORST_NODES} highest nodes of the time range; click a line to open one."
        query = worst(WORST_NODES, "instance", of)
        panel = graph(title, description, unit, {"{{instance}}": query}, limit=limit)
        return panel.data_links([links.LINE_TO_NODE])

    cap = limits.CONSUL_CONNECTION_CAP_SHARE * limits.CONSUL_CONNECTION_CAP
    sent, syncs = limits.CONSUL_RESPONSE_BYTES_PER_SECOND, limits.STATEDB_SYNCS_PER_SECOND
    return [
        listing(
            "Nodes",
            "Every node over the last five minutes of the time range. Orange is past an alert's limit.",
            "instance",
            Column("Nomad's CPU", CORES, load(metrics.CPU_SECONDS, OVERHEAD), limits.OVERHEAD_CORES),
            Column("Tasks' CPU", CORES, load(metrics.CPU_SECONDS, TASK)),
            Column("Nomad against tasks", RATIO, overhead(metrics.CPU_SECONDS, "instance")),
            Column(
                "Nomad's memory", BYTES, load(metrics.MEMORY_ANON, OVERHEAD), limits.OVERHEAD_MEMORY_BYTES
            ),
            Column(
                "Consul reads",
                PER_SECOND,
                load(metrics.CONSUL_REQUESTS, 'method="GET"'),
                limits.CONSUL_READS_PER_SECOND,
            ),
            Column("From Consul", BYTES_PER_SECOND, load(metrics.CONSUL_RESPONSE_BYTES), sent),
            Column("Consul connections", COUNT, load(metrics.CONSUL_CONNECTIONS), cap),
            Column("state.db syncs", PER_SECOND, load(metrics.FSYNCS, STATEDB), syncs),
            Column("/proc scans", PER_SECOND, load(metrics.PROC_SCANS), limits.PROC_SCANS_PER_SECOND),
            width=24,
        ),
        worst_nodes(
            "Received from Consul",
            "Responses to all callers on a node.",
            BYTES_PER_SECOND,
            lines(metrics.CONSUL_RESPONSE_BYTES),
            sent,
        ),
        worst_nodes(
            "state.db syncs", "A commit is two syncs.", PER_SECOND, lines(metrics.FSYNCS, STATEDB), syncs
        ),
        worst_nodes(
            "/proc scans",
            "Listings of every process on a node.",
            PER_SECOND,
            lines(metrics.PROC_SCANS),
            limits.PROC_SCANS_PER_SECOND,
        ),
        worst_nodes(
            "Nomad's CPU",
            "The agent, its helpers and the container runtime.",
            CORES,
            lines(metrics.CPU_SECONDS, OVERHEAD),
            limits.OVERHEAD_CORES,
        ),
        worst_nodes(
            "Nomad agent's memory",
            "Private memory. A floor that keeps rising is a leak.",
            BYTES,
            lines(metrics.MEMORY_ANON, AGENT),
        ),
        worst_nodes(
            "Tasks waiting for a CPU",
            "The cores that tasks would have used as well, had they been free.",
            CORES,
            lines(metrics.CPU_WAIT_SECONDS, TASK),
        ),
    ]


def roles() -> list[Panel]:
    return [
        graph(
            title,
            f"{text} of all selected nodes, by who uses it. `host` is whatever is not Nomad's or Consul's.",
            unit,
            {"{{role}}": load(metric, by="role", window=STEP)},
            stacked=True,
            width=12,
        )
        for title, text, unit, metric in (
            ("CPU by role", "CPU time", CORES, metrics.CPU_SECONDS),
            ("Memory by role", "Private memory", BYTES, metrics.MEMORY_ANON),
        )
    ]


def reservations() -> list[Panel]:
    used, reserved = FLEET.megahertz_used(GROUP), f"({FLEET.megahertz_reserved(GROUP)} > 0)"
    return [
        listing(
            title,
            f"The task groups that {text}, summed over nodes and averaged over the last five minutes.",
            GROUP,
            Column(heading, MEGAHERTZ, top(difference)),
            Column("Reserved", MEGAHERTZ, f"{reserved}\nand {top(difference)}"),
            width=12,
            empty=NEEDS_CORE_HERTZ,
        )
        for title, text, heading, difference in (
            (
                "CPU over reservation",
                "use the most CPU beyond their reservation",
                "Excess",
                f"{used} - {reserved}",
            ),
            (
                "CPU reserved and unused",
                "leave the most of their reservation idle",
                "Unused",
                f"{reserved} - {used}",
            ),
        )
    ]


def jobs() -> list[Panel]:
    def busiest(title: str, text: str, unit: str, metric: Metric, *matchers: str) -> Panel:
        by = f"{JOB}, role"
        rate = FLEET.total(RECENT.rate(FLEET.job(metric, *matchers)), by)
        description = f"{text} The highest jobs in the last five minutes of the time range."
        return listing(title, description, by, Column("Rate", unit, top(rate)))

    def happened(title: str, text: str, metric: Metric, *matchers: str) -> Panel:
        count = FLEET.total(FLEET.events(FLEET.job(metric, *matchers), RANGE), JOB)
        return listing(title, f"{text} Counted over the time range.", JOB, Column("Count", COUNT, top(count)))

    orphans = FLEET.total(FLEET.job(metrics.ORPHANS), f"instance, {JOB}")
    return [
        *reservations(),
        busiest("Consul traffic by job", "Bytes received.", BYTES_PER_SECOND, metrics.CONSUL_RESPONSE_BYTES),
        busiest(
            "/proc scans by job", "An executor scans when it has no cgroup.", PER_SECOND, metrics.PROC_SCANS
        ),
        busiest(
            "state.db rewrites by job",
            "Commits that rewrote one of the job's allocations.",
            PER_SECOND,
            metrics.STATEDB_REWRITES,
        ),
        happened("OOM kills by job", "Processes that the OOM killer ended.", metrics.OOM_KILLS),
        happened("Restart loops by job", metrics.TASK_LOOP_STARTS.help, metrics.TASK_LOOP_STARTS),
        happened(
            "Needless evaluations by job",
            "Evaluations that a node's update caused, though the job's allocations there had ended.",
            metrics.NODE_UPDATE_EVALS,
            TERMINAL,
        ),
        busiest(
            "Helpers' CPU by job",
            "What Nomad's own processes use on a job's behalf.",
            CORES,
            metrics.CPU_SECONDS,
            OVERHEAD,
        ).span(12),
        listing(
            "Orphans by job",
            metrics.ORPHANS.help,
            f"instance, {JOB}",
            Column("Processes", COUNT, top(orphans)),
            width=12,
        ),
    ]


def build() -> Dashboard:
    return page(
        links.FLEET_UID,
        "Fleet",
        "Which nodes and jobs cause the most load, and what Nomad itself costs. "
        "The namespace and the job narrow the section on jobs.",
        [
            variables.datasource(),
            *(
                variables.any_of(choice())
                for choice in (variables.node, variables.namespace, variables.nomad_job)
            ),
        ],
        {
            "Summary": summary(),
            "Worst nodes": nodes(),
            "Nomad against its tasks": roles(),
            "Worst jobs": jobs(),
        },
    )
