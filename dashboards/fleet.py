"""The fleet dashboard: what is wrong where, then the worst nodes and jobs. It needs only level=job."""

from collections.abc import Callable

from grafana_foundation_sdk.models.dashboard import Dashboard

from allocscope.model import metrics
from allocscope.model.metrics import Metric
from dashboards import links, variables, verdict
from dashboards.layout import page
from dashboards.panels import (
    BYTES,
    BYTES_PER_SECOND,
    CORES,
    COUNT,
    MEGAHERTZ,
    PER_SECOND,
    RANGE,
    RATIO,
    STEP,
    Column,
    Panel,
    figure,
    graph,
    lines,
    listing,
    top,
    worst,
)
from dashboards.promql import (
    AGENT,
    GROUP,
    JOB,
    OVERHEAD,
    RECENT,
    STATEDB,
    TARGET,
    TASK,
    TERMINAL,
    Lookback,
    Scope,
    labelled,
)

FLEET = Scope(variables.NODES, variables.JOBS)
WORST_NODES = 8


def load(metric: Metric, *matchers: str, by: str = "instance", window: Lookback = RECENT) -> str:
    """A counter's rate or a gauge's value, from the nodes' own sums."""
    select = FLEET.node if metric.owner_labels else FLEET.plain
    values = window.value(metric, select(metric, *matchers))
    if by == "instance":
        return f"max by (instance) (sum by ({TARGET}) ({values}))"
    return FLEET.total(values, by)


def busy(window: Lookback = RECENT) -> str:
    cores = load(metrics.HOST_CPU_SECONDS, 'mode="busy"', window=window)
    return f"{cores} / max by (instance) ({window.gauge(FLEET.plain(metrics.HOST_CORES))})"


def first_screen() -> list[Panel]:
    build = FLEET.plain(metrics.BUILD_INFO)
    harmed = f"group by (instance) ({FLEET.plain(metrics.FINDING, verdict.HARM)})"
    judging = verdict.judging(FLEET)
    return [
        verdict.headline(FLEET),
        figure("Nodes", "Hosts whose allocscope answers.", COUNT, f"count({FLEET.once(build)})"),
        figure(
            "With harm",
            "Nodes with a warning or a critical finding.",
            COUNT,
            f"count({harmed}) or 0 * group({judging})",
            limit=1,
        ),
        figure(
            "Partly unknown",
            "Nodes in the table of what is unknown.",
            COUNT,
            f"count({verdict.unknown_nodes(FLEET)}) or 0 * group({build})",
            limit=1,
        ),
        figure(
            "Allocations",
            "Those that have not ended.",
            COUNT,
            FLEET.total(FLEET.plain(metrics.ALLOCATIONS, 'state="live"')),
        ),
        figure(
            "Tasks' CPU",
            "All tasks, over the last five minutes.",
            CORES,
            load(metrics.CPU_SECONDS, TASK, by=""),
        ),
        figure(
            "Nomad's CPU",
            "Agents, executors, loggers and container runtimes, over the last five minutes.",
            CORES,
            load(metrics.CPU_SECONDS, OVERHEAD, by=""),
        ),
        verdict.wrong(FLEET, *FLEET.jobs).span(24).height(8),
        verdict.unknown(FLEET).span(24).height(5),
    ]


def earlier() -> list[Panel]:
    findings = FLEET.plain(metrics.FINDING, verdict.HARM, *FLEET.jobs)
    nodes = f"count by (kind) (group by (kind, instance) (max_over_time({STEP.over(findings)})))"
    labels = f"kind, instance, {JOB}"
    minutes = f"count_over_time((group by ({labels}) (last_over_time({findings}[1m])))[{RANGE.duration}:1m])"
    judging = verdict.judging(FLEET)
    return [
        graph(
            "Nodes with harm, by finding",
            "To see who did it, end the time range on the peak.",
            COUNT,
            lines(nodes, "kind", judging),
            stacked=True,
        )
        .span(24)
        .decimals(0),
        listing(
            "Harm in the time range",
            "Every warning and critical finding, and for how long it held.",
            labels,
            Column("Minutes", COUNT, top(minutes, 100)),
        ),
    ]


def nodes() -> list[Panel]:
    def column(heading: str, unit: str, metric: Metric, *matchers: str) -> Column:
        zeros = f"0 * group by (instance) {FLEET.measuring(metric)}"
        return Column(heading, unit, f"{load(metric, *matchers)} or {zeros}")

    def worst_nodes(title: str, text: str, unit: str, of: Callable[[Lookback], str]) -> Panel:
        description = f"{text} The {WORST_NODES} highest nodes of the time range; click a line to open one."
        queries = {"{{instance}}": worst(WORST_NODES, "instance", of)}
        return graph(title, description, unit, queries).data_links([links.LINE_TO_NODE])

    def of(metric: Metric, *matchers: str) -> Callable[[Lookback], str]:
        return lambda window: load(metric, *matchers, window=window)

    return [
        listing(
            "All nodes",
            "Over the last five minutes of the time range, the worst first. A ? was not measured.",
            "instance",
            Column("Verdict", COUNT, verdict.of_nodes(FLEET), words=verdict.WORDS),
            Column("CPU busy", RATIO, busy()),
            Column(
                "Memory used",
                RATIO,
                f"1 - {load(metrics.HOST_MEMORY_AVAILABLE)} / {load(metrics.HOST_MEMORY)}",
            ),
            column("Nomad's CPU", CORES, metrics.CPU_SECONDS, OVERHEAD),
            column("Nomad's memory", BYTES, metrics.MEMORY_ANON, OVERHEAD),
            column("From Consul", BYTES_PER_SECOND, metrics.CONSUL_RESPONSE_BYTES),
            column("state.db syncs", PER_SECOND, metrics.FSYNCS, STATEDB),
            column("/proc scans", PER_SECOND, metrics.PROC_SCANS),
            height=12,
        ),
        worst_nodes("CPU busy", "The share of all cores.", RATIO, busy),
        worst_nodes(
            "Tasks waiting for a CPU",
            "The cores that tasks would have used as well, had they been free.",
            CORES,
            of(metrics.CPU_WAIT_SECONDS, TASK),
        ),
        worst_nodes(
            "Nomad's CPU by node",
            "The agent, its helpers and the container runtime.",
            CORES,
            of(metrics.CPU_SECONDS, OVERHEAD),
        ),
        worst_nodes(
            "Nomad agent's memory",
            "A floor that keeps rising is a leak.",
            BYTES,
            of(metrics.MEMORY_ANON, AGENT),
        ),
    ]


def reservations() -> list[Panel]:
    used, reserved = FLEET.megahertz_used(GROUP), FLEET.megahertz_reserved(GROUP)
    # A group that is measured and has no counter has used no CPU since allocscope started.
    negative = labelled(f"-{reserved}", part="reserved")
    excess = f"sum by ({GROUP}) ({used} or {negative})"
    return [
        listing(
            title,
            f"The task groups that {text}, summed over nodes and averaged over the last five minutes.",
            GROUP,
            Column(heading, MEGAHERTZ, top(sign + excess)),
            width=12,
            empty="None among those that are known in MHz",
        )
        for title, text, heading, sign in (
            ("CPU over reservation", "use the most CPU beyond their reservation", "Excess", ""),
            ("CPU reserved and unused", "leave the most of their reservation idle", "Unused", "-"),
        )
    ]


def jobs() -> list[Panel]:
    def table(title: str, description: str, column: Column) -> Panel:
        return listing(title, description, JOB, column, width=8)

    def busiest(title: str, text: str, unit: str, metric: Metric, *matchers: str) -> Panel:
        rate = FLEET.total(RECENT.rate(FLEET.job(metric, *matchers)), JOB)
        return table(
            title, f"{text} The highest jobs in the last five minutes.", Column("Rate", unit, top(rate))
        )

    def happened(title: str, text: str, metric: Metric, *matchers: str) -> Panel:
        count = FLEET.total(FLEET.events(FLEET.job(metric, *matchers), RANGE), JOB)
        return table(title, f"{text} Counted over the time range.", Column("Count", COUNT, top(count)))

    return [
        *reservations(),
        busiest(
            "Waiting for a CPU",
            "Time that tasks were ready to run and did not.",
            CORES,
            metrics.CPU_WAIT_SECONDS,
            TASK,
        ),
        busiest(
            "Nomad's CPU for a job", "Its executors, loggers and shims.", CORES, metrics.CPU_SECONDS, OVERHEAD
        ),
        busiest(
            "Received from Consul",
            "Responses to its tasks and executors.",
            BYTES_PER_SECOND,
            metrics.CONSUL_RESPONSE_BYTES,
        ),
        happened("OOM kills", "Processes that the OOM killer ended.", metrics.OOM_KILLS),
        happened("Restart loops", metrics.TASK_LOOP_STARTS.help, metrics.TASK_LOOP_STARTS),
        happened(
            "Needless evaluations",
            "Evaluations that a node's update caused, though the job's allocations there had ended.",
            metrics.NODE_UPDATE_EVALS,
            TERMINAL,
        ),
    ]


def build() -> Dashboard:
    return page(
        links.FLEET_UID,
        "Fleet",
        "What is wrong on which node, and who does it.",
        [
            variables.datasource(),
            *variables.cluster(),
            *(
                variables.any_of(choice())
                for choice in (variables.node, variables.namespace, variables.nomad_job)
            ),
        ],
        first_screen(),
        {"Earlier in the time range": earlier(), "Nodes": nodes(), "Jobs": jobs()},
    )
