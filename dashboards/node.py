"""The node dashboard: each kind of load on one host, and who causes it."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from allocscope.findings import thresholds as limits
from allocscope.model import metrics
from allocscope.model.metrics import OWNER_LABELS, Metric
from dashboards import links, variables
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
    graph,
    listing,
    page,
    top,
)
from dashboards.promql import (
    AGENT,
    RECENT,
    STATEDB,
    TERMINAL,
    OneTarget,
    Scope,
    Window,
    sole_pid,
    with_labels,
)

NODE = OneTarget((variables.NODES, variables.matches("job", "scrape_job")), variables.JOBS)
OWNER = ", ".join(OWNER_LABELS)
JOB = "namespace, nomad_job"
OWNER_COLUMNS = f"{JOB}, alloc_id, task, role, process, pid"
LATELY = "in the last five minutes of the time range"


def split(metric: Metric, label: str, *matchers: str) -> dict[str, str]:
    """A line for each value of a label."""
    selector = NODE.node(metric, *matchers) if metric.owner_labels else NODE.plain(metric, *matchers)
    return {f"{{{{{label}}}}}": NODE.total(STEP.value(metric, selector), label)}


def slowest(metric: Metric, label: str) -> dict[str, str]:
    buckets = NODE.total(STEP.rate(NODE.buckets(metric)), f"le, {label}")
    # A step without any call has no quantile; the comparison drops its NaN.
    return {f"{{{{{label}}}}}": f"histogram_quantile(0.99, {buckets}) >= 0"}


def with_job(expression: str, rows: str, window: Window = RECENT) -> str:
    allocations = f"last_over_time({window.over(NODE.plain(metrics.ALLOC_INFO))})"
    return with_labels(expression, "alloc_id", JOB, f"topk by (alloc_id) (1, {allocations})", rows)


def named(expression: str, selector: str, window: Window = RECENT) -> str:
    """Adds the PID and the job to sums by owner. An owner that has neither keeps its row."""
    rows = f"last_over_time({window.over(selector)})"
    pids = sole_pid(NODE.plain(metrics.PROCESS_INFO), OWNER)
    return with_job(with_labels(expression, OWNER, "pid", pids, rows), rows, window)


def culprits(title: str, heading: str, unit: str, metric: Metric) -> list[Panel]:
    """Two tables. The one by job also finds a load that is spread over many small allocations."""
    of_jobs = NODE.total(RECENT.value(metric, NODE.job(metric)), f"{JOB}, role")
    of_owners = NODE.total(RECENT.value(metric, NODE.plain(metric)), OWNER)
    when = LATELY if metric.kind == "counter" else "at the end of the time range"
    return [
        listing(
            f"{title} by job",
            f"{metric.help} The highest jobs {when}.",
            f"{JOB}, role",
            Column(heading, unit, top(of_jobs)),
        ),
        listing(
            f"{title} by allocation and PID",
            f"{metric.help} The highest owners {when}. The PID is that of the row's role.",
            OWNER_COLUMNS,
            Column(heading, unit, named(top(of_owners, 20), NODE.plain(metric))),
            width=16,
            empty=NEEDS_ALLOC_LEVEL,
        ),
    ]


def summary() -> list[Panel]:
    identity = "node_name, node_id, nomad_version"
    return [
        listing(
            "Nomad clients",
            metrics.NODE_INFO.help,
            identity,
            Column("", COUNT, f"group by ({identity}) ({NODE.plain(metrics.NODE_INFO)})"),
            width=12,
        ).height(6),
        listing(
            "Nomad agents",
            "Each Nomad agent on this host. Two agents are summed under the one role.",
            "pid",
            Column("", COUNT, f"group by (pid) ({NODE.plain(metrics.PROCESS_INFO, AGENT)})"),
            width=4,
            empty=NEEDS_ALLOC_LEVEL,
        ).height(6),
        graph(
            "Allocations",
            "Terminal and collected allocations have ended, and still cause commits to state.db.",
            COUNT,
            split(metrics.ALLOCATIONS, "state"),
            stacked=True,
        ).height(6),
    ]


def usage() -> list[Panel]:
    def by_role(title: str, unit: str, metric: Metric) -> Panel:
        return graph(f"{title} by role", metric.help, unit, split(metric, "role"), stacked=True)

    return [
        by_role("CPU", CORES, metrics.CPU_SECONDS),
        by_role("Waiting for a CPU", CORES, metrics.CPU_WAIT_SECONDS),
        by_role("Memory", BYTES, metrics.MEMORY_ANON),
        *culprits("CPU", "CPU", CORES, metrics.CPU_SECONDS),
        *culprits("Memory", "Private memory", BYTES, metrics.MEMORY_ANON),
        by_role("Disk reads", BYTES_PER_SECOND, metrics.DISK_READ),
        by_role("Disk writes", BYTES_PER_SECOND, metrics.DISK_WRITTEN),
        by_role("Swap", BYTES, metrics.MEMORY_SWAP),
    ]


def consul() -> list[Panel]:
    requests, responses = metrics.CONSUL_REQUESTS, metrics.CONSUL_RESPONSE_BYTES
    watches = NODE.plain(metrics.ALLOC_CONSUL_WATCH_INFO)
    return [
        graph("Consul requests by role", requests.help, PER_SECOND, split(requests, "role"), stacked=True),
        graph("Consul requests by route", requests.help, PER_SECOND, split(requests, "route"), stacked=True),
        graph(
            "Received from Consul by route",
            "`opaque` is TLS, or a connection that is older than allocscope.",
            BYTES_PER_SECOND,
            split(responses, "route"),
            limit=limits.CONSUL_RESPONSE_BYTES_PER_SECOND,
            stacked=True,
        ),
        *culprits("Consul requests", "Requests", PER_SECOND, requests),
        *culprits("Consul traffic", "Received", BYTES_PER_SECOND, responses),
        graph(
            "Consul connections",
            "Open connections. The dashed line is Consul's default cap for one source address.",
            COUNT,
            split(metrics.CONSUL_CONNECTIONS, "role"),
            limit=limits.CONSUL_CONNECTION_CAP,
            stacked=True,
        ),
        graph(
            "Consul's latency, 99th percentile",
            metrics.CONSUL_DURATION.help,
            SECONDS,
            slowest(metrics.CONSUL_DURATION, "route"),
        ),
        bars(
            "Failed Consul requests",
            "429 is the connection cap or a rate limit, 403 a token that lacks a right, 5xx Consul's fault.",
            {"{{code}}": NODE.total(NODE.events(NODE.node(requests, 'code=~"403|429|5.."'), BAR), "code")},
        ),
        listing(
            "Suspects for the agent's own Consul load",
            "The agent watches Consul for templates and during deployments. Its requests name no "
            "allocation, so these are suspects, not measured culprits.",
            f"{JOB}, alloc_id, reason",
            Column("", COUNT, with_job(f"group by (alloc_id, reason) ({watches})", watches)),
            width=24,
            empty=NEEDS_ALLOC_LEVEL,
        ).height(6),
    ]


def statedb() -> list[Panel]:
    return [
        graph(
            "Syncs by file",
            "Calls of fsync and fdatasync. The dashed line is the alert's limit for state.db.",
            PER_SECOND,
            split(metrics.FSYNCS, "file"),
            limit=limits.STATEDB_SYNCS_PER_SECOND,
        ),
        graph(
            "Time in state.db syncs",
            "The share of the time that the agent waits for them. Other state changes queue meanwhile.",
            RATIO,
            split(metrics.FSYNC_SECONDS, "file", STATEDB),
            limit=limits.STATEDB_SYNC_TIME_SHARE,
        ),
        graph(
            "Sync latency, 99th percentile",
            metrics.FSYNC_DURATION.help,
            SECONDS,
            slowest(metrics.FSYNC_DURATION, "file"),
        ),
        graph(
            "state.db commits",
            metrics.STATEDB_COMMITS.help,
            PER_SECOND,
            split(metrics.STATEDB_COMMITS, "kind"),
            stacked=True,
        ),
        graph(
            "Written to state.db",
            metrics.STATEDB_WRITTEN.help,
            BYTES_PER_SECOND,
            {"Written": STEP.rate(NODE.plain(metrics.STATEDB_WRITTEN))},
        ),
        graph(
            "Size of state.db",
            "The file never shrinks by itself.",
            BYTES,
            {"Size": NODE.plain(metrics.STATEDB_SIZE)},
        ),
        *culprits("state.db rewrites", "Rewrites", PER_SECOND, metrics.STATEDB_REWRITES),
        *culprits("Syncs of any file", "Syncs", PER_SECOND, metrics.FSYNCS),
    ]


def proc() -> list[Panel]:
    return [
        graph(
            "/proc scans by role",
            "Listings of every process. An executor without a cgroup makes one every five seconds.",
            PER_SECOND,
            split(metrics.PROC_SCANS, "role"),
            limit=limits.PROC_SCANS_PER_SECOND,
            stacked=True,
            width=12,
        ),
        graph(
            "/proc opens by role",
            "Files opened below another process's /proc/PID: the cost of the scans.",
            PER_SECOND,
            split(metrics.PROC_OPENS, "role"),
            stacked=True,
            width=12,
        ),
        *culprits("/proc scans", "Scans", PER_SECOND, metrics.PROC_SCANS),
    ]


def lifecycles() -> list[Panel]:
    def counted(selector: str, by: str, window: Window = RANGE) -> str:
        return NODE.total(NODE.events(selector, window), by)

    def owners(title: str, heading: str, metric: Metric) -> Panel:
        selector = NODE.plain(metric)
        is_counter = metric.kind == "counter"
        amounts = counted(selector, OWNER) if is_counter else NODE.total(selector, OWNER)
        return listing(
            title,
            metric.help + (" Counted over the time range." if is_counter else ""),
            OWNER_COLUMNS,
            Column(heading, COUNT, named(top(amounts, 20), selector, RANGE)),
            width=12,
            empty=NEEDS_ALLOC_LEVEL,
        )

    evaluations = metrics.NODE_UPDATE_EVALS
    return [
        bars(
            "Evaluations caused by this node",
            "By the state of the job's allocations here. Those for `terminal` ones are needless.",
            {"{{allocs}}": counted(NODE.job(evaluations), "allocs", BAR)},
        ),
        bars(
            "Task starts",
            metrics.TASK_STARTS.help,
            {"Starts": counted(NODE.node(metrics.TASK_STARTS), "", BAR)},
        ),
        bars(
            "OOM kills",
            metrics.OOM_KILLS.help,
            {"{{role}}": counted(NODE.node(metrics.OOM_KILLS), "role", BAR)},
        ),
        listing(
            "Needless evaluations by job",
            "Evaluations in the time range for jobs whose allocations here had ended, "
            "and how many of them turned a dead job pending.",
            JOB,
            Column("Evaluations", COUNT, counted(NODE.job(evaluations, TERMINAL), JOB)),
            Column("Revivals", COUNT, counted(NODE.job(metrics.JOB_REVIVALS), JOB)),
            width=12,
        ),
        owners("Task starts by allocation", "Starts", metrics.TASK_STARTS),
        owners("OOM kills by allocation", "Kills", metrics.OOM_KILLS),
        owners("Orphans by allocation", "Processes", metrics.ORPHANS),
    ]


def health() -> list[Panel]:
    probes = f"min by (probe, hook) ({NODE.plain(metrics.PROBE_UP)})"
    builds = f"group by (version, python_version) ({NODE.plain(metrics.BUILD_INFO)})"
    return [
        listing(
            "Probes",
            "The panels of a probe that does not work are empty, which does not mean healthy.",
            "probe, hook",
            Column("Works", "bool_yes_no", probes),
            ascending=True,
        ),
        bars(
            "Dropped entries",
            metrics.DROPPED.help,
            {"{{table}}": NODE.total(NODE.events(NODE.plain(metrics.DROPPED), BAR), "table")},
        ).height(9),
        listing("Version", metrics.BUILD_INFO.help, "version, python_version", Column("", COUNT, builds)),
        *(
            graph(title, description, unit, {title: expression}, width=6)
            for title, description, unit, expression in (
                (
                    "allocscope's CPU",
                    "Its own process. Time in its probes counts for the processes that trigger them.",
                    CORES,
                    STEP.rate(NODE.series("process_cpu_seconds_total")),
                ),
                (
                    "allocscope's memory",
                    "Resident memory.",
                    BYTES,
                    NODE.series("process_resident_memory_bytes"),
                ),
                (
                    "Scrape time",
                    "As Prometheus measures it.",
                    SECONDS,
                    NODE.series("scrape_duration_seconds"),
                ),
                ("Series", "Samples in each scrape.", COUNT, NODE.series("scrape_samples_scraped")),
            )
        ),
    ]


def build() -> Dashboard:
    scraped = Scope(('instance="$node"',)).plain(metrics.BUILD_INFO)
    return page(
        links.NODE_UID,
        "Node",
        "Each kind of load on one host, with the job, the allocation and the PID behind it. "
        "The namespace and the job narrow the tables by job, and the evaluations.",
        [
            variables.datasource(),
            variables.node(),
            variables.choice("scrape_job", "Scrape job", f"label_values({scraped}, job)"),
            variables.any_of(variables.namespace()),
            variables.any_of(variables.nomad_job()),
        ],
        {
            "Summary": summary(),
            "CPU, memory and disk": usage(),
            "Consul": consul(),
            "state.db": statedb(),
            "/proc": proc(),
            "Evaluations, restarts and kills": lifecycles(),
            "allocscope's own health": health(),
        },
    )
