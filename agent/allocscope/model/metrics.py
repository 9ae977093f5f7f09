"""The metric table: every name, label and meaning that /metrics serves."""

from typing import Literal, NamedTuple

PREFIX = "allocscope_"
Level = Literal["node", "job", "alloc"]
LEVELS: tuple[Level, ...] = ("node", "job", "alloc")
Kind = Literal["counter", "gauge", "histogram"]

OWNER_LABELS = ("role", "alloc_id", "task", "process")
# Upper bounds in nanoseconds. The kernel sorts durations into the same buckets.
DURATION_BOUNDS = tuple(
    1000 * microseconds
    for microseconds in (100, 250, 1000, 2500, 10_000, 25_000, 100_000, 250_000, 1_000_000, 2_500_000, 10**7)
)
# A restart loop: starts of one task within this time.
# Nomad's default policy for services allows just as many.
RESTART_LOOP_STARTS = 3
RESTART_LOOP_SECONDS = 600


class Metric(NamedTuple):
    """Values are integers; a metric in seconds is kept in nanoseconds."""

    name: str
    kind: Kind
    help: str
    labels: tuple[str, ...] = ()
    # Set where the metric is charged to owners, and so is also summed as job_<name> and node_<name>.
    owner_labels: tuple[str, ...] = ()
    # The coarsest `?level=` that serves it.
    level: Level = "node"


TABLE: list[Metric] = []


def _plain(name: str, kind: Kind, text: str, *labels: str, level: Level = "node") -> Metric:
    TABLE.append(Metric(name, kind, text, labels, level=level))
    return TABLE[-1]


def _owned(name: str, text: str, *labels: str, by: tuple[str, ...] = OWNER_LABELS) -> Metric:
    TABLE.append(Metric(name, "counter" if name.endswith("_total") else "gauge", text, labels, by, "alloc"))
    return TABLE[-1]


PROCESS_INFO = _plain(
    "process_info",
    "gauge",
    "The PID of each live agent, helper and task.",
    *OWNER_LABELS,
    "pid",
    level="alloc",
)
ALLOC_INFO = _plain(
    "alloc_info",
    "gauge",
    "The job of each allocation. Periodic and dispatched children carry their parent's id.",
    *("alloc_id", "namespace", "nomad_job", "task_group", "job_type"),
    level="alloc",
)
ALLOC_CONSUL_WATCH_INFO = _plain(
    "alloc_consul_watch_info",
    "gauge",
    "Live allocations for which the agent may watch Consul, and why: template or deployment.",
    *("alloc_id", "reason"),
    level="alloc",
)
NODE_INFO = _plain(
    "node_info", "gauge", "Each Nomad client on this host.", "node_id", "node_name", "nomad_version"
)
CLIENT_INFO = _plain(
    "client_info", "gauge", "The PID of each live Nomad client agent.", "node_id", "pid", level="alloc"
)
TASK_STARTS = _owned("task_starts_total", "Task starts, restarts included.")
TASK_LOOP_STARTS = _owned("task_loop_starts_total", "Starts of a task that is in a restart loop.")

CONSUL_REQUESTS = _owned(
    "consul_requests_total",
    "HTTP requests to Consul, counted when answered; code is none if the connection ended first.",
    *("method", "route", "code"),
)
CONSUL_REQUEST_BYTES = _owned("consul_request_bytes_total", "TCP payload sent to Consul.", "route")
CONSUL_RESPONSE_BYTES = _owned("consul_response_bytes_total", "TCP payload received from Consul.", "route")
CONSUL_CONNECTIONS = _owned("consul_connections", "Connections to Consul that are established now.")
CONSUL_CONNECTIONS_OPENED = _owned("consul_connections_opened_total", "Connections opened to Consul.")
CONSUL_DURATION = _plain(
    "consul_request_duration_seconds",
    "histogram",
    "Time to Consul's first response byte, without blocking queries.",
    *("role", "route"),
)

FSYNCS = _owned("fsyncs_total", "Calls of fsync and fdatasync.", "file")
FSYNC_SECONDS = _owned("fsync_seconds_total", "Time spent in fsync and fdatasync.", "file")
FSYNC_DURATION = _plain("fsync_duration_seconds", "histogram", "Duration of fsync and fdatasync.", "file")
STATEDB_COMMITS = _plain(
    "statedb_commits_total", "counter", "Commits to state.db; an empty one changed no key.", "kind"
)
STATEDB_REWRITES = _owned(
    "statedb_alloc_rewrites_total",
    "Commits that rewrote an allocation's bucket; cause is task if a task's state changed, else alloc.",
    "cause",
)
STATEDB_WRITTEN = _plain("statedb_written_bytes_total", "counter", "Bytes written to state.db.")
STATEDB_SIZE = _plain("statedb_size_bytes", "gauge", "Size of state.db.")
ALLOCATIONS = _plain(
    "allocations", "gauge", "Allocations that the client carries: live, terminal or collected.", "state"
)

PROC_SCANS = _owned("proc_scans_total", "Listings of the root of a procfs.")
PROC_OPENS = _owned("proc_opens_total", "Successful opens below /proc/<pid> of another process.")

CPU_SECONDS = _owned("cpu_seconds_total", "Time on a CPU, ended processes included.")
CPU_WAIT_SECONDS = _owned("cpu_wait_seconds_total", "Time runnable and waiting for a CPU.")
DISK_READ = _owned("disk_read_bytes_total", "Bytes read from storage.")
DISK_WRITTEN = _owned("disk_written_bytes_total", "Bytes written, or left in the page cache to be written.")
OOM_KILLS = _owned("oom_kills_total", "Processes ended by the OOM killer.")
MEMORY_RSS = _owned("memory_rss_bytes", "Resident memory, as ps shows it.")
MEMORY_ANON = _owned("memory_anon_bytes", "The private part of resident memory, which can be summed.")
MEMORY_SWAP = _owned("memory_swap_bytes", "Memory that is swapped out.")
CPU_RESERVED = _owned("task_cpu_reserved_hertz", "CPU reserved for live tasks.", by=("alloc_id", "task"))
MEMORY_RESERVED = _owned(
    "task_memory_reserved_bytes", "Memory reserved for live tasks.", by=("alloc_id", "task")
)
CORE_HERTZ = _plain("node_core_hertz", "gauge", "Nomad's total compute for one core.")
ORPHANS = _owned(
    "orphan_processes", "Processes alive a minute after their task ended or their allocation vanished."
)

NODE_UPDATE_EVALS = _plain(
    "node_update_evals_total",
    "counter",
    "Evaluations caused by this node's updates; allocs is terminal, live or system.",
    *("namespace", "nomad_job", "allocs"),
    level="job",
)
JOB_REVIVALS = _plain(
    "job_revivals_total",
    "counter",
    "Evaluations caused by this node's updates that turned a dead job pending.",
    *("namespace", "nomad_job"),
    level="job",
)

BUILD_INFO = _plain("build_info", "gauge", "The version of allocscope.", "version", "python_version")
PROBE_UP = _plain(
    "probe_up", "gauge", "1 if the probe works, 0 if it is enabled and does not.", "probe", "hook"
)
DROPPED = _plain("dropped_total", "counter", "Entries that did not fit a table, or were missed.", "table")
