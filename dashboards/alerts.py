"""The alert rules. They read only node and job sums, and need no recording rule."""

from collections.abc import Iterator
from typing import NamedTuple

from allocscope.findings import thresholds as limits
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from dashboards.links import JOB_UID, NODE_UID
from dashboards.promql import (
    AGENT,
    EXECUTOR,
    OVERHEAD,
    RECENT,
    STATEDB,
    TARGET,
    TASK,
    TERMINAL,
    Lookback,
    Scope,
    one_of,
)

ALL = Scope()
# How long one event keeps its alert firing.
EVENT_WINDOW = Lookback.of(600)
SUSTAINED = "10m"

NODE = "{{ $labels.instance }}"
JOB = "{{ $labels.namespace }}/{{ $labels.nomad_job }}"
JOB_OR_ROLE = "{{ if $labels.nomad_job }}job " + JOB + "{{ else }}role {{ $labels.role }}{{ end }}"
COUNT = '{{ printf "%.0f" $value }}'
NUMBER = '{{ printf "%.1f" $value }}'
BYTES = "{{ humanize1024 $value }}B"
PERCENT = "{{ humanizePercentage $value }}"

NODE_PAGE = f"/d/{NODE_UID}?var-node={{{{ urlquery $labels.instance }}}}"
JOB_PAGE = (
    f"/d/{JOB_UID}?var-namespace={{{{ urlquery $labels.namespace }}}}"
    "&var-nomad_job={{ urlquery $labels.nomad_job }}"
)


class Alert(NamedTuple):
    """`kind` is the runbook's section. Where a kind has several limits, `cause` tells their rules apart."""

    kind: str
    expression: str
    summary: str
    next_step: str
    cause: str = ""
    duration: str = SUSTAINED
    severity: str = "warning"
    page: str = NODE_PAGE

    @property
    def name(self) -> str:
        return "Allocscope" + self.kind.removeprefix("allocscope-").title().replace("-", "")

    def rule(self, runbook_url: str) -> dict[str, object]:
        labels = {"severity": self.severity, "kind": self.kind, "cause": self.cause}
        annotations = {
            "summary": self.summary,
            "description": self.next_step,
            "runbook_url": f"{runbook_url}#{self.kind}",
            "dashboard": self.page,
        }
        return {
            "alert": self.name,
            "expr": self.expression,
            "for": self.duration,
            "labels": {name: value for name, value in labels.items() if value},
            "annotations": {name: value for name, value in annotations.items() if value},
        }


def node_rate(metric: Metric, *matchers: str) -> str:
    """`without` keeps the target's own labels, such as a datacenter, by which alerts are routed."""
    labels = ", ".join(("role", *metric.labels))
    return f"sum without ({labels}) ({RECENT.rate(ALL.node(metric, *matchers))})"


def node_gauge(metric: Metric, *matchers: str) -> str:
    return f"sum without (role) ({ALL.node(metric, *matchers)})"


def busiest_jobs(metric: Metric, *matchers: str) -> str:
    """A sentence for the description of a node's alert, which Prometheus fills in by a query."""
    selector = ALL.job(metric, "job=%q", "instance=%q", *matchers)
    load = RECENT.value(metric, selector)
    query = f"sort_desc(topk(3, sum by (namespace, nomad_job) ({load}) > 0))"
    return (
        f"{{{{ with printf `{query}` $labels.job $labels.instance | query }}}} Busiest jobs:"
        "{{ range $i, $job := . }}{{ if $i }},{{ end }} "
        "{{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}"
    )


def by_job_else_role(of_jobs: str, of_roles: str) -> str:
    """The node's own sums cover what belongs to no job, and a target that is scraped at level=node."""
    return f"({of_jobs})\nor ignoring (namespace, nomad_job, task_group)\n({of_roles})"


def consul() -> Iterator[Alert]:
    lists = (one_of("route", limits.CONSUL_LIST_ROUTES), 'role!~"agent|consul"')
    requests, responses = metrics.CONSUL_REQUESTS, metrics.CONSUL_RESPONSE_BYTES
    for cause, metric, matchers, limit, load in (
        ("reads", requests, ('method="GET"',), limits.CONSUL_READS_PER_SECOND, f"answers {NUMBER} reads"),
        ("bytes", responses, (), limits.CONSUL_RESPONSE_BYTES_PER_SECOND, f"sends {BYTES}"),
        (
            "list-reads",
            requests,
            lists,
            limits.CONSUL_LIST_REQUESTS_PER_SECOND,
            f"lists its services or checks {NUMBER} times",
        ),
        (
            "list-bytes",
            responses,
            lists,
            limits.CONSUL_LIST_BYTES_PER_SECOND,
            f"sends {BYTES} of service and check lists",
        ),
    ):
        yield Alert(
            "consul-polling",
            f"{node_rate(metric, *matchers)} >= {limit}",
            f"Consul {load} a second for callers on {NODE}.",
            "Find the callers and the routes on the node's dashboard." + busiest_jobs(metric, *matchers),
            cause,
        )
    open_connections = f"{limits.CONSUL_CONNECTION_CAP_SHARE} * {limits.CONSUL_CONNECTION_CAP}"
    yield Alert(
        "consul-connection-cap",
        f"{node_gauge(metrics.CONSUL_CONNECTIONS)} >= {open_connections}",
        f"{COUNT} connections to Consul are open on {NODE}; "
        f"its default cap is {limits.CONSUL_CONNECTION_CAP} for each source address.",
        "Run `allocscope diagnose` there to count them by address."
        + busiest_jobs(metrics.CONSUL_CONNECTIONS),
        "open",
    )
    refusals = ALL.events(ALL.node(requests, 'code="429"'), EVENT_WINDOW)
    yield Alert(
        "consul-connection-cap",
        f"sum without (role, method, route, code) ({refusals}) >= {limits.CONSUL_REFUSALS}",
        f"Consul refused {COUNT} request(s) from {NODE} with status 429.",
        "Raise limits.http_max_conns_per_client, or reduce the watches."
        + busiest_jobs(metrics.CONSUL_CONNECTIONS),
        "refused",
        duration="0m",
        severity="critical",
    )


def scans_and_syncs() -> Iterator[Alert]:
    for cause, matchers, limit, who in (
        ("executors", (EXECUTOR,), limits.EXECUTOR_SCANS_PER_SECOND, "Executors"),
        ("all", (), limits.PROC_SCANS_PER_SECOND, "Processes"),
    ):
        yield Alert(
            "proc-scans",
            f"{node_rate(metrics.PROC_SCANS, *matchers)} >= {limit}",
            f"{who} on {NODE} list all of /proc {NUMBER} times a second.",
            "Run `allocscope explain` on a scanner's PID." + busiest_jobs(metrics.PROC_SCANS, *matchers),
            cause,
        )
    rewrites = "See which allocations are rewritten, and how many have ended." + busiest_jobs(
        metrics.STATEDB_REWRITES
    )
    yield Alert(
        "statedb-syncs",
        f"{node_rate(metrics.FSYNCS, STATEDB)} >= {limits.STATEDB_SYNCS_PER_SECOND}",
        f"Nomad on {NODE} syncs state.db {NUMBER} times a second.",
        rewrites,
        "rate",
    )
    yield Alert(
        "statedb-syncs",
        f"{node_rate(metrics.FSYNC_SECONDS, STATEDB)} >= {limits.STATEDB_SYNC_TIME_SHARE}",
        f"Nomad on {NODE} spends {PERCENT} of its time in syncs of state.db.",
        rewrites,
        "time",
    )


def reservations() -> Iterator[Alert]:
    used = f"({ALL.hertz(RECENT.rate(ALL.job(metrics.CPU_SECONDS, TASK)))})"
    # Averaged like the use, so that batch tasks which come and go are compared over the same time.
    reserved = f"(avg_over_time({RECENT.over(ALL.job(metrics.CPU_RESERVED, TASK))}) > 0)"
    summary = (
        f"Group {{{{ $labels.task_group }}}} of job {JOB} uses {PERCENT} of its CPU reservation on {NODE}."
    )
    yield Alert(
        "cpu-over-reservation",
        f"{used} / {reserved} >= {limits.CPU_OVER_RATIO}\n"
        f"and {used} - {reserved} >= {limits.CPU_OVER_EXCESS_HERTZ}",
        summary,
        "Raise resources.cpu, or find the busy code with `allocscope explain`.",
        duration="15m",
        page=JOB_PAGE,
    )
    yield Alert(
        "cpu-under-reservation",
        f"{used} / {reserved} <= {limits.CPU_UNDER_RATIO}\n"
        f"and {reserved} - {used} >= {limits.CPU_UNDER_UNUSED_HERTZ}",
        summary,
        "Check its peaks with `allocscope report`, then lower resources.cpu.",
        duration="6h",
        severity="info",
        page=JOB_PAGE,
    )


def lifecycles() -> Iterator[Alert]:
    evaluations = ALL.events(ALL.job(metrics.NODE_UPDATE_EVALS, TERMINAL), EVENT_WINDOW)
    yield Alert(
        "terminal-evals",
        f"sum without (allocs) ({evaluations}) >= {limits.TERMINAL_EVALS}",
        f"Updates of {NODE} caused {COUNT} evaluation(s) of job {JOB}, whose allocations there had ended.",
        "Upgrade servers that are older than Nomad 1.11.3, or purge finished jobs.",
        duration="0m",
    )
    yield Alert(
        "orphans",
        by_job_else_role(
            f"{ALL.job(metrics.ORPHANS)} >= {limits.ORPHAN_PROCESSES}",
            f"{ALL.node(metrics.ORPHANS)} >= {limits.ORPHAN_PROCESSES}",
        ),
        f"{COUNT} process(es) of {JOB_OR_ROLE} on {NODE} outlived their task.",
        "Run `allocscope diagnose` there to see whose they are.",
    )
    loops = ALL.events(ALL.job(metrics.TASK_LOOP_STARTS), Lookback.of(metrics.RESTART_LOOP_SECONDS))
    yield Alert(
        "restart-loop",
        f"sum without (role) ({loops})",
        f"A task in group {{{{ $labels.task_group }}}} of job {JOB} keeps restarting on {NODE}.",
        "Read the task's events with `nomad alloc status`.",
        duration="0m",
        page=JOB_PAGE,
    )
    yield Alert(
        "oom",
        by_job_else_role(
            f"({ALL.events(ALL.job(metrics.OOM_KILLS), EVENT_WINDOW)}) >= {limits.OOM_KILLS}",
            f"({ALL.events(ALL.node(metrics.OOM_KILLS), EVENT_WINDOW)}) >= {limits.OOM_KILLS}",
        ),
        f"The OOM killer ended {COUNT} process(es) of {JOB_OR_ROLE} on {NODE}.",
        "Compare its memory with its limit, and the host's with what is reserved.",
        duration="0m",
    )


def overhead() -> Iterator[Alert]:
    for cause, total, metric, limit, load in (
        ("cpu", node_rate, metrics.CPU_SECONDS, limits.OVERHEAD_CORES, f"{NUMBER} cores"),
        ("memory", node_gauge, metrics.MEMORY_ANON, limits.OVERHEAD_MEMORY_BYTES, f"{BYTES} of memory"),
    ):
        nomad, tasks = total(metric, OVERHEAD), total(metric, TASK)
        yield Alert(
            "nomad-overhead",
            # With `unless`, a node that has never run a task counts as well.
            f"{nomad} >= {limit}\nunless {nomad} < {limits.OVERHEAD_SHARE_OF_TASKS} * {tasks}",
            f"Nomad's own processes on {NODE} use {load}, "
            f"at least {limits.OVERHEAD_SHARE_OF_TASKS:.0%} of what the tasks use.",
            "See which role it is on the node's dashboard." + busiest_jobs(metric, OVERHEAD),
            cause,
            duration="30m",
        )
    memory, ago = ALL.node(metrics.MEMORY_ANON, AGENT), Lookback.of(limits.AGENT_MEMORY_GROWTH_SECONDS)
    floor, earlier = f"min_over_time({memory}[30m])", f"min_over_time({memory}[30m] offset {ago.duration})"
    yield Alert(
        "agent-memory",
        f"{floor} - ({earlier} > 0) >= {limits.AGENT_MEMORY_GROWTH_BYTES}\n"
        f"and {floor} >= {limits.AGENT_MEMORY_GROWTH_RATIO} * {earlier}",
        f"The Nomad agent on {NODE} has grown by {BYTES} in {{{{ humanizeDuration {ago.seconds} }}}}.",
        "Compare its memory with the allocations that it carries.",
        # Outlasts the 30 minutes for which the small heap of a new agent is the earlier floor.
        duration="1h",
    )


def health() -> Iterator[Alert]:
    yield Alert(
        "probe-down",
        f"min without (hook) ({ALL.plain(metrics.PROBE_UP)}) == 0",
        f"The {{{{ $labels.probe }}}} probe on {NODE} is down, so what it measures is unknown.",
        "Run `allocscope check` there, and read allocscope's log.",
    )
    yield Alert(
        "counts-dropped",
        # Now and then the kernel skips a probe on any busy host, mostly for an event that was not ours.
        ALL.events(ALL.plain(metrics.DROPPED, 'table!="hook_runs"'), EVENT_WINDOW),
        f"allocscope on {NODE} dropped {COUNT} entries of its {{{{ $labels.table }}}} table.",
        "Figures by job and by allocation may be too low.",
        duration="0m",
    )
    build = ALL.plain(metrics.BUILD_INFO)
    yield Alert(
        "allocscope-down",
        f'up{{job=~".*allocscope.*"}} == 0\nor (up == 0 and on ({TARGET}) last_over_time({build}[1d]))',
        f"Prometheus cannot scrape allocscope on {NODE}.",
        "Check the service, and that --web.listen-address is one that Prometheus can reach.",
        "unreachable",
        duration="5m",
    )
    yield Alert(
        "allocscope-down",
        f"absent({build})",
        "Prometheus scrapes no allocscope at all, so no other allocscope alert can fire.",
        "Check the scrape configuration and its service discovery.",
        "absent",
        page="",
    )


def groups(runbook_url: str) -> list[dict[str, object]]:
    findings = [*consul(), *scans_and_syncs(), *reservations(), *lifecycles(), *overhead()]
    return [
        {"name": name, "rules": [alert.rule(runbook_url) for alert in alerts]}
        for name, alerts in (("allocscope-findings", findings), ("allocscope-health", list(health())))
    ]
