"""The node dashboard: what is wrong on one host, and the allocation and PID behind each load."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from allocscope.model import metrics
from allocscope.model.metrics import Metric
from dashboards import links, owners, variables, verdict
from dashboards.layout import page
from dashboards.owners import A_TASK, OWNER
from dashboards.panels import (
    BAR,
    BYTES,
    BYTES_PER_SECOND,
    CORES,
    COUNT,
    NEEDS_ALLOC_LEVEL,
    PER_SECOND,
    RANGE,
    RATIO,
    SECONDS,
    STEP,
    Column,
    Panel,
    bars,
    figure,
    graph,
    lines,
    listing,
    top,
)
from dashboards.promql import (
    AGENT,
    GROUP,
    JOB,
    OVERHEAD,
    RECENT,
    STATEDB,
    TASK,
    Lookback,
    OneTarget,
    Scope,
)

NODE = OneTarget((*variables.NODES, variables.matches("job", "scrape_job")), variables.JOBS)
OWNER_COLUMNS = f"{JOB}, alloc, task, role, process, pid, alloc_id"
MOST_ROWS = 30
# A heading, a unit and a metric.
Load = tuple[str, str, Metric]
CPU: Load = ("CPU", CORES, metrics.CPU_SECONDS)
MEMORY: Load = ("Memory", BYTES, metrics.MEMORY_ANON)
DISK_WRITES: Load = ("Disk writes", BYTES_PER_SECOND, metrics.DISK_WRITTEN)
FROM_CONSUL: Load = ("From Consul", BYTES_PER_SECOND, metrics.CONSUL_RESPONSE_BYTES)
SYNCS: Load = ("Syncs", PER_SECOND, metrics.FSYNCS)
SCANS: Load = ("Scans", PER_SECOND, metrics.PROC_SCANS)


def of_node(metric: Metric, *matchers: str, by: str = "", window: Lookback = RECENT) -> str:
    select = NODE.node if metric.owner_labels else NODE.plain
    return NODE.total(window.value(metric, select(metric, *matchers)), by)


def split(
    title: str, unit: str, metric: Metric, label: str, *matchers: str, text: str = "", **more: str
) -> Panel:
    """A stack with a line for each value of a label."""
    queries = lines(of_node(metric, *matchers, by=label, window=STEP), label, NODE.measuring(metric))
    return graph(title, text or metric.help, unit, queries | more, stacked=True)


def slowest(title: str, metric: Metric, label: str) -> Panel:
    buckets = NODE.total(STEP.rate(NODE.buckets(metric)), f"le, {label}")
    # A step without any call has no quantile; the comparison drops its NaN.
    queries = {f"{{{{{label}}}}}": f"histogram_quantile(0.99, {buckets}) >= 0"}
    return graph(f"{title}, 99th percentile", metric.help, SECONDS, queries, empty="No call was timed")


def happened(title: str, metric: Metric, label: str, selector: str, text: str = "") -> Panel:
    counts = NODE.total(NODE.events(selector, BAR), label)
    return bars(title, text or metric.help, lines(counts, label, NODE.measuring(metric)))


def by_owner(metric: Metric) -> str:
    return owners.chosen(NODE, NODE.total(RECENT.value(metric, NODE.plain(metric)), OWNER))


def owner_table(title: str, text: str, rows: str, *loads: Load, empty: str = NEEDS_ALLOC_LEVEL) -> Panel:
    columns = [
        Column(heading, unit, owners.or_zero(NODE, metric, by_owner(metric), rows, OWNER))
        for heading, unit, metric in loads
    ]
    return listing(
        title,
        f"{text} Rates cover the last five minutes of the time range, and the PID is that of the row's role.",
        OWNER_COLUMNS,
        Column("", COUNT, owners.named(NODE, rows, OWNER)),
        *columns,
        hidden=["alloc_id", "namespace"],
        empty=empty,
    )


def busiest(title: str, *loads: Load) -> list[Panel]:
    """Two tables, ordered by the first load. The one by job also finds a load that is spread thinly."""
    (heading, unit, first), by = loads[0], f"{JOB}, role"
    of_jobs = NODE.total(RECENT.value(first, NODE.job(first)), by)
    return [
        listing(
            f"{title} by job",
            f"{first.help} The highest jobs in the last five minutes.",
            by,
            Column(heading, unit, top(of_jobs)),
            width=12,
            height=7,
        ),
        owner_table(f"{title} by allocation and PID", first.help, top(by_owner(first), MOST_ROWS), *loads),
    ]


def culprits() -> Panel:
    def blamed(rows: str, by: str, *matchers: str) -> str:
        """Those that a finding names. Its severity outweighs any use of CPU."""
        gravest = f"max by ({by}) ({verdict.ranked(NODE, by, *NODE.jobs, *matchers)})"
        return f"(({rows}) + on ({by}) group_left () 1e4 * {gravest})"

    lately = f"last_over_time({RECENT.over(NODE.plain(metrics.CPU_SECONDS))})"
    present = f"group by ({OWNER}) ({NODE.plain(metrics.PROCESS_INFO)} or {lately})"
    everyone = f"{by_owner(metrics.CPU_SECONDS)} or 0 * {present}"
    jobs = f"topk by (alloc_id) (1, {owners.allocations(NODE)})"
    in_jobs = f"({everyone}) * on (alloc_id) group_left ({GROUP}) {jobs}"
    helpers = blamed(in_jobs, f"{GROUP}, role")
    # Where the agent does the work for a job, the job's tasks stand for it.
    running = f"({in_jobs}) and on ({OWNER}) {NODE.plain(metrics.PROCESS_INFO, TASK)}"
    tasks = blamed(running, GROUP, AGENT)
    others = blamed(everyone, "role, process, alloc_id", 'nomad_job=""')
    rows = f"topk({MOST_ROWS}, sum by ({OWNER}) ({helpers} or {tasks} or {others}))"
    text = "The processes behind the findings: those of the gravest first, and among them the busiest."
    return owner_table(
        "The culprits' allocations and PIDs",
        text,
        rows,
        CPU,
        MEMORY,
        DISK_WRITES,
        FROM_CONSUL,
        SCANS,
        empty="No culprit, or not scraped at level=alloc",
    ).height(7)


def first_screen() -> list[Panel]:
    cores, memory = of_node(metrics.HOST_CORES), of_node(metrics.HOST_MEMORY)
    busy = of_node(metrics.HOST_CPU_SECONDS, 'mode="busy"')
    fullest = f"max(1 - {NODE.plain(metrics.DISK_AVAILABLE)} / {NODE.plain(metrics.DISK_SIZE)})"
    return [
        verdict.headline(NODE),
        figure("CPU busy", "The share of all cores, over the last five minutes.", RATIO, f"{busy} / {cores}"),
        figure(
            "Memory used",
            "What cannot be had without swapping.",
            RATIO,
            f"1 - {of_node(metrics.HOST_MEMORY_AVAILABLE)} / {memory}",
        ),
        figure("Disk used", "The fullest filesystem under Nomad's directories.", RATIO, fullest),
        figure(
            "Allocations", "Those that have not ended.", COUNT, of_node(metrics.ALLOCATIONS, 'state="live"')
        ),
        figure(
            "Tasks' CPU", "All tasks, over the last five minutes.", CORES, of_node(metrics.CPU_SECONDS, TASK)
        ),
        figure(
            "Nomad's CPU",
            "The agent, executors, loggers and container runtimes.",
            CORES,
            of_node(metrics.CPU_SECONDS, OVERHEAD),
        ),
        verdict.wrong(NODE, *NODE.jobs, hidden=["instance", "namespace"]),
        verdict.unknown(NODE, hidden=["instance"]),
        culprits(),
    ]


def tasks() -> list[Panel]:
    cpu = NODE.total(RECENT.rate(NODE.plain(metrics.CPU_SECONDS, TASK)), A_TASK)
    running = f"group by ({A_TASK}) ({NODE.plain(metrics.TASK_MEASURED)})"
    rows = owners.chosen(NODE, f"{cpu} or 0 * {running}")
    measured = owners.chosen(
        NODE, f"{cpu} or 0 * group by ({A_TASK}) ({NODE.plain(metrics.TASK_MEASURED)} == 1)"
    )
    return [
        listing(
            "Each task",
            f"Over the last five minutes. {owners.HEALTH}",
            f"{JOB}, alloc, task, pid, instance, alloc_id",
            Column("", COUNT, owners.named(NODE, rows, A_TASK, role=(TASK,))),
            Column("CPU", CORES, measured),
            *owners.health(NODE, measured),
            hidden=["instance", "alloc_id", "namespace"],
            height=10,
            empty=NEEDS_ALLOC_LEVEL,
        ),
        split("Waiting for a CPU", CORES, metrics.CPU_WAIT_SECONDS, "role"),
        split(
            "Host stalled",
            RATIO,
            metrics.HOST_PRESSURE,
            "resource",
            'extent="some"',
            text="The share of the time in which something waited for a CPU, memory or a disk.",
        ),
    ]


def usage() -> list[Panel]:
    return [
        split("CPU by role", CORES, metrics.CPU_SECONDS, "role"),
        split("Memory by role", BYTES, metrics.MEMORY_ANON, "role"),
        split("Major faults", PER_SECOND, metrics.MAJOR_FAULTS, "role"),
        *busiest(
            "CPU", CPU, MEMORY, ("Threads", COUNT, metrics.THREADS), ("Open files", COUNT, metrics.OPEN_FILES)
        ),
    ]


def disk_and_network() -> list[Panel]:
    sent: Load = ("TCP out", BYTES_PER_SECOND, metrics.TCP_SENT)
    busy = f"max by (device) ({STEP.rate(NODE.plain(metrics.DISK_BUSY))})"
    return [
        split("Disk writes by role", BYTES_PER_SECOND, metrics.DISK_WRITTEN, "role"),
        graph(
            "Disk busy",
            "The share of the time with a request in flight, under Nomad's directories.",
            RATIO,
            lines(busy, "device", NODE.plain(metrics.DISK_SIZE)),
        ),
        split("Disk reads by role", BYTES_PER_SECOND, metrics.DISK_READ, "role"),
        *busiest("Disk writes", DISK_WRITES, ("Disk reads", BYTES_PER_SECOND, metrics.DISK_READ), SYNCS),
        split("TCP sent by role", BYTES_PER_SECOND, metrics.TCP_SENT, "role"),
        *busiest(
            "TCP sent",
            sent,
            ("TCP in", BYTES_PER_SECOND, metrics.TCP_RECEIVED),
            ("From Nomad", BYTES_PER_SECOND, metrics.API_RESPONSE_BYTES),
        ),
    ]


def watched_for() -> Panel:
    watches = NODE.plain(metrics.ALLOC_CONSUL_WATCH_INFO, 'reason!="template"')
    jobs = f"topk by (alloc_id) (1, {owners.allocations(NODE)})"
    polled = f"count by ({JOB}) ({jobs} and on (alloc_id) {watches})"
    calls = top(NODE.total(NODE.job(metrics.TEMPLATE_CONSUL_CALLS), JOB))
    return listing(
        "For whom the agent calls Consul",
        "Suspects when the agent keeps Consul busy: the calls in each job's templates, "
        "and its allocations whose health the agent polls.",
        JOB,
        Column("Template calls", COUNT, calls, absent=""),
        Column("Polled", COUNT, top(polled), absent=""),
        width=12,
        height=7,
    )


def consul() -> list[Panel]:
    requests = metrics.CONSUL_REQUESTS
    under_tls = of_node(metrics.CONSUL_TLS_EXCHANGES, window=STEP)
    cap = f"max({NODE.plain(metrics.CONSUL_CONNECTION_LIMIT)} > 0)"
    return [
        split("Consul requests by route", PER_SECOND, requests, "route", **{"TLS (estimated)": under_tls}),
        split("Received from Consul", BYTES_PER_SECOND, metrics.CONSUL_RESPONSE_BYTES, "role"),
        split(
            "Consul connections", COUNT, metrics.CONSUL_CONNECTIONS, "role", **{"Limit for one address": cap}
        ),
        slowest("Consul's latency", metrics.CONSUL_DURATION, "route"),
        happened("Refused by Consul", metrics.CONSUL_REFUSED, "role", NODE.node(metrics.CONSUL_REFUSED)),
        watched_for(),
        *busiest(
            "Consul traffic",
            FROM_CONSUL,
            ("Requests", PER_SECOND, requests),
            ("Connections", COUNT, metrics.CONSUL_CONNECTIONS),
        ),
    ]


def nomad() -> list[Panel]:
    return [
        split("state.db commits", PER_SECOND, metrics.STATEDB_COMMITS, "kind"),
        split(
            "Allocations by state",
            COUNT,
            metrics.ALLOCATIONS,
            "state",
            text="Terminal and collected allocations have ended, and still cause commits to state.db.",
        ),
        split(
            "Time in state.db syncs",
            RATIO,
            metrics.FSYNC_SECONDS,
            "file",
            STATEDB,
            text="The share of the time that the agent waits for them.",
        ),
        busiest("state.db rewrites", ("Rewrites", PER_SECOND, metrics.STATEDB_REWRITES))[0],
        split("/proc scans by role", PER_SECOND, metrics.PROC_SCANS, "role"),
        *busiest("/proc scans", SCANS, ("Opens", PER_SECOND, metrics.PROC_OPENS), CPU),
    ]


def events() -> list[Panel]:
    def counted(metric: Metric) -> str:
        return owners.chosen(NODE, NODE.total(NODE.events(NODE.plain(metric), RANGE), OWNER), RANGE)

    starts, kills = counted(metrics.TASK_STARTS), counted(metrics.OOM_KILLS)
    rows = f"{top(kills, MOST_ROWS)} * 1e6 or {top(starts, MOST_ROWS)}"
    evaluations = metrics.NODE_UPDATE_EVALS
    return [
        happened("Task restarts by cause", metrics.TASK_RESTARTS, "cause", NODE.node(metrics.TASK_RESTARTS)),
        happened(
            "Evaluations caused by this node",
            evaluations,
            "allocs",
            NODE.job(evaluations),
            "By the state of the job's allocations here. Those for `terminal` ones are needless.",
        ),
        listing(
            "Starts and OOM kills by allocation",
            "Counted over the time range.",
            OWNER_COLUMNS,
            Column("", COUNT, owners.named(NODE, rows, OWNER, window=RANGE)),
            Column("OOM kills", COUNT, owners.or_zero(NODE, metrics.OOM_KILLS, kills, rows, OWNER)),
            Column("Starts", COUNT, owners.or_zero(NODE, metrics.TASK_STARTS, starts, rows, OWNER)),
            hidden=["alloc_id"],
            empty=NEEDS_ALLOC_LEVEL,
        ),
    ]


def itself() -> list[Panel]:
    identity = "node_name, node_id, nomad_version"
    works = {"0": ("No", "red"), "1": ("Yes", "green")}
    probes = f"min by (probe, hook) ({NODE.plain(metrics.PROBE_UP)})"
    version = f"group by (version) ({NODE.plain(metrics.BUILD_INFO)})"
    nodes = f"group by ({identity}) ({NODE.plain(metrics.NODE_INFO)})"
    clients = f"{nodes} * on () group_left (version) topk(1, {version})"
    return [
        listing(
            "Nomad clients",
            "Each client on this host, and the version of allocscope.",
            f"{identity}, version",
            Column("", COUNT, clients),
            height=4,
        ),
        listing(
            "Probes",
            "What a probe that does not work would measure is unknown.",
            "probe, hook",
            Column("", COUNT, f"-{probes}"),
            Column("Works", COUNT, probes, words=works),
            width=12,
            empty="No answer",
        ),
        happened("Dropped entries", metrics.DROPPED, "table", NODE.plain(metrics.DROPPED)),
        graph(
            "allocscope's CPU",
            "Its own process. Time in its probes counts for the processes that trigger them.",
            CORES,
            {"CPU": STEP.rate(NODE.series("process_cpu_seconds_total"))},
        ),
        graph(
            "allocscope's memory",
            "Resident memory.",
            BYTES,
            {"Resident": NODE.series("process_resident_memory_bytes")},
        ),
    ]


def build() -> Dashboard:
    scraped = Scope(('instance="$node"',)).plain(metrics.BUILD_INFO)
    return page(
        links.NODE_UID,
        "Node",
        "What is wrong on one host, with the job, the allocation and the PID behind each load. "
        "The namespace and the job narrow the tables.",
        [
            variables.datasource(),
            *variables.cluster(),
            variables.node(),
            variables.choice("scrape_job", "Scrape job", f"label_values({scraped}, job)"),
            variables.any_of(variables.namespace()),
            variables.any_of(variables.nomad_job()),
        ],
        first_screen(),
        {
            "Health of the tasks": tasks(),
            "CPU and memory": usage(),
            "Disk and network": disk_and_network(),
            "Consul": consul(),
            "state.db and /proc": nomad(),
            "Restarts, kills and evaluations": events(),
            "Nomad and allocscope": itself(),
        },
    )
