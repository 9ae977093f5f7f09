"""The metric table: every name, label and meaning that /metrics serves."""

from dataclasses import dataclass
from typing import Literal

PREFIX = "allocscope_"
Level = Literal["node", "job", "alloc"]
LEVELS: tuple[Level, ...] = ("node", "job", "alloc")
Unit = Literal["", "seconds", "bytes", "hertz"]
Kind = Literal["counter", "gauge", "histogram"]

OWNER_LABELS = ("role", "alloc_id", "task", "process")
TASK_LABELS = ("alloc_id", "task")
# Upper bounds in nanoseconds. The kernel sorts durations into the same buckets.
DURATION_BOUNDS = tuple(
    1000 * microseconds
    for microseconds in (100, 250, 1000, 2500, 10_000, 25_000, 100_000, 250_000, 1_000_000, 2_500_000, 10**7)
)
# A restart loop: starts of one task within this time.
# Nomad's default policy for services allows just as many.
RESTART_LOOP_STARTS = 3
RESTART_LOOP_SECONDS = 600


# Each exists once, so the many tables that have them as keys need not hash their members.
@dataclass(frozen=True, eq=False, slots=True)
class Metric:
    """Values are integers; a metric in seconds is kept in nanoseconds."""

    name: str
    kind: Kind
    help: str
    labels: tuple[str, ...] = ()
    unit: Unit = ""
    # The probe that measures it. Naming a new one here loads signals/<probe>.py, and gives it a flag.
    probe: str = ""
    # Set where the metric is charged to owners, and so is also summed as job_<name> and node_<name>.
    owner_labels: tuple[str, ...] = ()
    # The coarsest `?level=` that serves it.
    level: Level = "node"

    @property
    def scale(self) -> int:
        """How many of the integers that are kept make one of its unit."""
        return 10**9 if self.unit == "seconds" else 1

    def name_at(self, level: Level) -> str:
        """Without the prefix."""
        return f"{level}_{self.name}" if self.owner_labels and level != "alloc" else self.name


TABLE: list[Metric] = []


def _plain(
    name: str, kind: Kind, text: str, *labels: str, unit: Unit = "", probe: str = "", level: Level = "node"
) -> Metric:
    TABLE.append(Metric(name, kind, text, labels, unit, probe, level=level))
    return TABLE[-1]


def _owned(
    name: str,
    kind: Kind,
    text: str,
    *labels: str,
    unit: Unit = "",
    probe: str = "",
    by: tuple[str, ...] = OWNER_LABELS,
) -> Metric:
    TABLE.append(Metric(name, kind, text, labels, unit, probe, by, "alloc"))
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
    "Live allocations for which the agent asks Consul: for a template, or for health in a deployment or"
    " outside one (migrate).",
    *("alloc_id", "reason"),
    level="alloc",
)
NODE_INFO = _plain(
    "node_info", "gauge", "Each Nomad client on this host.", "node_id", "node_name", "nomad_version"
)
CLIENT_INFO = _plain(
    "client_info", "gauge", "The PID of each live Nomad client agent.", "node_id", "pid", level="alloc"
)
CLIENT_START_TIME = _plain(
    "client_start_time_seconds", "gauge", "When each live client agent started.", "node_id", unit="seconds"
)
CLIENT_RESTARTS = _plain(
    "client_restarts_total", "counter", "Times that a new agent process took over a client.", "node_id"
)
SERVERS = _plain("servers", "gauge", "The live Nomad servers of this region, by version.", "nomad_version")
TASK_DRIVER_INFO = _plain(
    "task_driver_info",
    "gauge",
    "The driver of each task, for every task group in alloc_info.",
    *("namespace", "nomad_job", "task_group", "task", "driver"),
    level="job",
)
TASK_MEASURED = _owned(
    "task_measured",
    "gauge",
    "1 for a running task whose processes are tied to it and measured, 0 for any other running task.",
    by=TASK_LABELS,
)
TASK_UNMEASURED = _owned(
    "task_unmeasured", "gauge", "1 for a running task whose use is not measured.", by=TASK_LABELS
)
TASK_NEVER_STARTED = _owned(
    "task_never_started", "gauge", "1 for a task that failed to start and has never run.", by=TASK_LABELS
)
TASK_RESTARTS = _owned(
    "task_restarts_total",
    "counter",
    "Restarts that Nomad recorded; cause is exit, failed_start, executor_lost, check, template, operator"
    " or other.",
    "cause",
)
TEMPLATE_CONSUL_CALLS = _owned(
    "task_template_consul_calls",
    "gauge",
    "Distinct Consul calls in the templates of a live allocation's task. Each holds a connection.",
    by=TASK_LABELS,
)
LINGERING_CONSUL_CALLS = _owned(
    "task_lingering_consul_calls",
    "gauge",
    "The same for five minutes after the allocation ended, while those connections may stay open.",
    by=TASK_LABELS,
)
TEMPLATE_RENDERS = _owned(
    "template_renders_total", "counter", "Templates that the agent rendered for a task.", probe="agentwork"
)
ARTIFACT_DOWNLOADS = _owned(
    "artifact_downloads_total", "counter", "Downloads that the agent began for a task.", probe="agentwork"
)
CHROOT_BUILDS = _owned("chroot_builds_total", "counter", "Chroots that the agent built for a task.")
CHROOT_SECONDS = _owned(
    "chroot_build_seconds_total", "counter", "Time that the agent took to build them.", unit="seconds"
)
TASK_STARTS = _owned("task_starts_total", "counter", "Task starts, restarts included.")
TASK_LOOP_STARTS = _owned("task_loop_starts_total", "counter", "Starts of a task that is in a restart loop.")
TASK_EXECS = _owned(
    "task_execs_total",
    "counter",
    "Commands run in a task beside its main process: script checks, change_script and alloc exec.",
    by=TASK_LABELS,
)
TASK_EXEC_CPU_SECONDS = _owned(
    "task_exec_cpu_seconds_total",
    "counter",
    "The part of a task's CPU time that those commands and their descendants used.",
    unit="seconds",
    probe="usage",
    by=TASK_LABELS,
)

CONSUL_REQUESTS = _owned(
    "consul_requests_total",
    "counter",
    "HTTP requests to Consul, counted when answered; code is none if the connection ended first.",
    *("method", "route", "code"),
    probe="consul",
)
CONSUL_REQUEST_BYTES = _owned(
    "consul_request_bytes_total",
    "counter",
    "TCP payload sent to Consul.",
    "route",
    unit="bytes",
    probe="consul",
)
CONSUL_RESPONSE_BYTES = _owned(
    "consul_response_bytes_total",
    "counter",
    "TCP payload received from Consul.",
    "route",
    unit="bytes",
    probe="consul",
)
CONSUL_CONNECTIONS = _owned(
    "consul_connections", "gauge", "Connections to Consul that are established now.", probe="consul"
)
CONSUL_CONNECTIONS_OPENED = _owned(
    "consul_connections_opened_total", "counter", "Connections opened to Consul.", probe="consul"
)
CONSUL_TLS_EXCHANGES = _owned(
    "consul_tls_exchanges_estimated_total",
    "counter",
    "An estimate of the requests to Consul under TLS, from the sizes and turns of its records.",
    probe="consul",
)
CONSUL_TLS_REGISTRATIONS = _owned(
    "consul_tls_registrations_total",
    "counter",
    "Services that the agent registered for an allocation under TLS, from Consul's files on this host.",
    probe="consul",
)
CONSUL_HELD = _owned(
    "consul_held_connections",
    "gauge",
    "Sockets that Consul holds, by who opened them; state is open or abandoned, and source is busiest for"
    " the address that holds the most, else other.",
    *("state", "source"),
    probe="consul",
)
CONSUL_REFUSED = _owned(
    "consul_refused_connections_total",
    "counter",
    "Connections that Consul turned away unread, as it does past its cap for one address.",
    probe="consul",
)
CONSUL_ADDRESS_CONNECTIONS = _plain(
    "consul_address_connections",
    "gauge",
    "Sockets that Consul holds for each of the busiest source addresses, which is what its cap counts.",
    "address",
    probe="consul",
)
CONSUL_CONNECTION_LIMIT = _plain(
    "consul_connection_limit",
    "gauge",
    "How many connections the Consul on this host allows from one address; 0 if it has no cap.",
    probe="consul",
)
CONSUL_DURATION = _plain(
    "consul_request_duration_seconds",
    "histogram",
    "Time to Consul's first response byte, without blocking queries.",
    *("role", "route"),
    unit="seconds",
    probe="consul",
)

FSYNCS = _owned("fsyncs_total", "counter", "Calls of fsync and fdatasync.", "file", probe="fsync")
FSYNC_SECONDS = _owned(
    "fsync_seconds_total",
    "counter",
    "Time spent in fsync and fdatasync.",
    "file",
    unit="seconds",
    probe="fsync",
)
FSYNC_DURATION = _plain(
    "fsync_duration_seconds",
    "histogram",
    "Duration of fsync and fdatasync.",
    "file",
    unit="seconds",
    probe="fsync",
)
STATEDB_COMMITS = _plain(
    "statedb_commits_total",
    "counter",
    "Commits to state.db; an empty one changed no key.",
    "kind",
    probe="fsync",
)
STATEDB_REWRITES = _owned(
    "statedb_alloc_rewrites_total",
    "counter",
    "Commits that rewrote an allocation's bucket; cause is task if a task's state changed, else alloc.",
    "cause",
    probe="statedb",
)
STATEDB_WRITTEN = _plain(
    "statedb_written_bytes_total", "counter", "Bytes written to state.db.", unit="bytes", probe="fsync"
)
STATEDB_SIZE = _plain("statedb_size_bytes", "gauge", "Size of state.db.", unit="bytes", probe="statedb")
ALLOCATIONS = _plain(
    "allocations", "gauge", "Allocations that the client carries: live, terminal or collected.", "state"
)
ENDED_ALLOCATIONS = _plain(
    "ended_allocations",
    "gauge",
    "The terminal and the collected allocations that the client carries, by job.",
    *("namespace", "nomad_job", "state"),
    level="job",
)

PROC_SCANS = _owned("proc_scans_total", "counter", "Listings of the root of a procfs.", probe="procscan")
PROC_NAMESPACE_SCANS = _owned(
    "proc_namespace_scans_total",
    "counter",
    "The listings that showed only a PID namespace below the host's, such as a container's own.",
    probe="procscan",
)
PROC_OPENS = _owned(
    "proc_opens_total", "counter", "Opens of files below /proc/<pid> of another process.", probe="procscan"
)

CPU_SECONDS = _owned(
    "cpu_seconds_total", "counter", "Time on a CPU, ended processes included.", unit="seconds", probe="usage"
)
CPU_WAIT_SECONDS = _owned(
    "cpu_wait_seconds_total", "counter", "Time runnable and waiting for a CPU.", unit="seconds", probe="usage"
)
DISK_READ = _owned(
    "disk_read_bytes_total", "counter", "Bytes read from storage.", unit="bytes", probe="usage"
)
DISK_WRITTEN = _owned(
    "disk_written_bytes_total",
    "counter",
    "Bytes written, or left in the page cache to be written.",
    unit="bytes",
    probe="usage",
)
LOG_BLOCKED_SECONDS = _owned(
    "task_log_blocked_seconds_total",
    "counter",
    "Time between readings in which a task's log FIFO was full and nothing was read from it.",
    unit="seconds",
    probe="usage",
    by=TASK_LABELS,
)
OOM_KILLS = _owned("oom_kills_total", "counter", "Processes ended by the OOM killer.", probe="usage")
MEMORY_RSS = _owned(
    "memory_rss_bytes", "gauge", "Resident memory, as ps shows it.", unit="bytes", probe="usage"
)
MEMORY_ANON = _owned(
    "memory_anon_bytes",
    "gauge",
    "Resident anonymous memory. A page that several processes share counts once.",
    unit="bytes",
    probe="usage",
)
MEMORY_SHARED = _owned(
    "memory_shared_bytes",
    "gauge",
    "Resident shared memory and mapped tmpfs files. Each page counts once.",
    unit="bytes",
    probe="usage",
)
MEMORY_SWAP = _owned("memory_swap_bytes", "gauge", "Memory that is swapped out.", unit="bytes", probe="usage")
MAJOR_FAULTS = _owned(
    "memory_major_faults_total", "counter", "Page faults that had to wait for storage.", probe="usage"
)
PROCESSES = _owned("processes", "gauge", "Live processes.", probe="usage")
THREADS = _owned("threads", "gauge", "Threads of live processes.", probe="usage")
ZOMBIES = _owned(
    "zombie_processes", "gauge", "Processes that have ended and that no parent has waited for.", probe="usage"
)
OPEN_FILES = _owned("open_files", "gauge", "Open file descriptors, sockets included.", probe="usage")
OPEN_FILES_LIMIT = _owned(
    "open_files_limit",
    "gauge",
    "The limit of the process that is nearest to it, once a tenth of that is in use.",
    probe="usage",
)


def _of_cgroup(name: str, kind: Kind, text: str, *labels: str, unit: Unit = "") -> Metric:
    return _owned(name, kind, text, *labels, unit=unit, probe="cgroups", by=TASK_LABELS)


MEMORY_WORKING_SET = _of_cgroup(
    "task_memory_working_set_bytes", "gauge", "The cgroup's charge less inactive file pages.", unit="bytes"
)
MEMORY_UNRECLAIMABLE = _of_cgroup(
    "task_memory_unreclaimable_bytes",
    "gauge",
    "What the kernel cannot drop to stay under the limit: anonymous, shared, tmpfs and pinned memory.",
    unit="bytes",
)
TASK_MEMORY_SHARED = _of_cgroup(
    "task_memory_shared_bytes",
    "gauge",
    "The shared memory and tmpfs files in unreclaimable memory.",
    unit="bytes",
)
MEMORY_PEAK = _of_cgroup(
    "task_memory_peak_bytes",
    "gauge",
    "The highest unreclaimable memory of the last two to four minutes. It outlasts its task by as long.",
    unit="bytes",
)
MEMORY_CACHE = _of_cgroup(
    "task_memory_cache_bytes", "gauge", "Page cache that the kernel can drop.", unit="bytes"
)
MEMORY_LIMIT = _of_cgroup(
    "task_memory_limit_bytes", "gauge", "The hard limit in force, where there is one.", unit="bytes"
)
CPU_PERIODS = _of_cgroup(
    "task_cpu_periods_total", "counter", "Periods of a CPU quota in which the task ran, where one is set."
)
CPU_THROTTLED_PERIODS = _of_cgroup(
    "task_cpu_throttled_periods_total", "counter", "Periods in which the task used up its CPU quota."
)
CPU_THROTTLED_SECONDS = _of_cgroup(
    "task_cpu_throttled_seconds_total",
    "counter",
    "Time for which the CPU quota held the task back, summed over cores.",
    unit="seconds",
)
PRESSURE = _of_cgroup(
    "task_pressure_seconds_total",
    "counter",
    "Time in which some or all (full) of the task's threads were stalled on cpu, memory or io.",
    *("resource", "extent"),
    unit="seconds",
)

HOST_CORES = _plain("host_cores", "gauge", "The host's online CPUs.", probe="host")
HOST_THREAD_LIMIT = _plain(
    "host_thread_limit", "gauge", "How many threads the kernel allows on the host.", probe="host"
)
HOST_CPU_SECONDS = _plain(
    "host_cpu_seconds_total",
    "counter",
    "Time of all the host's CPUs; mode is busy, idle, iowait or steal.",
    "mode",
    unit="seconds",
    probe="host",
)
HOST_MEMORY = _plain("host_memory_bytes", "gauge", "The host's memory.", unit="bytes", probe="host")
HOST_MEMORY_AVAILABLE = _plain(
    "host_memory_available_bytes",
    "gauge",
    "Memory that can be had without swapping.",
    unit="bytes",
    probe="host",
)
HOST_PRESSURE = _plain(
    "host_pressure_seconds_total",
    "counter",
    "Time in which some or all (full) of the host's threads were stalled on cpu, memory or io.",
    *("resource", "extent"),
    unit="seconds",
    probe="host",
)
NO_PRESSURE = "this kernel does not track pressure (PSI)"


def _of_disk(name: str, kind: Kind, text: str, unit: Unit = "") -> Metric:
    return _plain(name, kind, text, "directory", "device", unit=unit, probe="disks")


DISK_SIZE = _of_disk(
    "disk_size_bytes", "gauge", "Size of the filesystem under Nomad's alloc or state directory.", "bytes"
)
DISK_AVAILABLE = _of_disk("disk_available_bytes", "gauge", "Room on it for users other than root.", "bytes")
DISK_INODES = _of_disk("disk_inodes", "gauge", "Files that it can hold, where their number is limited.")
DISK_AVAILABLE_INODES = _of_disk("disk_available_inodes", "gauge", "Files that can still be made on it.")
DISK_APPENDED = _owned(
    "disk_appended_bytes_total",
    "counter",
    "Bytes by which files grew on the filesystem of Nomad's allocations. Deleting takes nothing off.",
    unit="bytes",
    probe="disks",
)
DISK_BUSY = _of_disk(
    "disk_busy_seconds_total", "counter", "Time in which its device had a request in flight.", "seconds"
)
DISK_QUEUED = _of_disk(
    "disk_queued_seconds_total", "counter", "Time that its device's requests took, summed.", "seconds"
)

CPU_RESERVED = _owned(
    "task_cpu_reserved_hertz", "gauge", "CPU reserved for live tasks.", unit="hertz", by=TASK_LABELS
)
MEMORY_RESERVED = _owned(
    "task_memory_reserved_bytes", "gauge", "Memory reserved for live tasks.", unit="bytes", by=TASK_LABELS
)
MEMORY_MAX = _owned(
    "task_memory_max_bytes",
    "gauge",
    "The memory_max of live tasks for which Nomad honours one.",
    unit="bytes",
    by=TASK_LABELS,
)
DISK_RESERVED = _plain(
    "alloc_disk_reserved_bytes",
    "gauge",
    "The ephemeral_disk of each live allocation.",
    "alloc_id",
    unit="bytes",
    level="alloc",
)
CORE_HERTZ = _plain(
    "node_core_hertz", "gauge", "Nomad's total compute for one core, if all clients here agree.", unit="hertz"
)
CLIENT_CORE_HERTZ = _plain(
    "client_core_hertz", "gauge", "Each client's total compute for one core.", "node_id", unit="hertz"
)
ALLOC_CORE_HERTZ = _plain(
    "alloc_core_hertz",
    "gauge",
    "The client_core_hertz of each allocation's client, only while node_core_hertz is absent.",
    "alloc_id",
    unit="hertz",
    level="alloc",
)
ORPHANS = _owned(
    "orphan_processes",
    "gauge",
    "Processes alive a minute after their task ended or their allocation vanished.",
)
ORPHAN_INFO = _plain(
    "orphan_info",
    "gauge",
    "Why an owner has orphans: never_started, executor_died, left_cgroup, no_cgroup or abandoned.",
    *OWNER_LABELS,
    "cause",
    level="alloc",
)
ORPHAN_PROCESS_INFO = _plain(
    "orphan_process_info",
    "gauge",
    "The PID of each owner's oldest orphan.",
    *OWNER_LABELS,
    "pid",
    level="alloc",
)
UNNAMED = _plain(
    "unnamed_processes",
    "gauge",
    "Live helpers and tasks of Nomad's whose allocation could not be established, and why.",
    *("role", "reason"),
)

TCP_SENT = _owned("tcp_sent_bytes_total", "counter", "TCP payload sent.", unit="bytes", probe="tcp")
TCP_RECEIVED = _owned(
    "tcp_received_bytes_total", "counter", "TCP payload received.", unit="bytes", probe="tcp"
)
API_REQUEST_BYTES = _owned(
    "agent_api_request_bytes_total",
    "counter",
    "TCP payload sent to a Nomad agent's HTTP API, by caller.",
    "port",
    unit="bytes",
    probe="tcp",
)
API_RESPONSE_BYTES = _owned(
    "agent_api_response_bytes_total",
    "counter",
    "TCP payload received from a Nomad agent's HTTP API, by caller.",
    "port",
    unit="bytes",
    probe="tcp",
)
API_CONNECTIONS_OPENED = _owned(
    "agent_api_connections_opened_total",
    "counter",
    "Connections opened to a Nomad agent's HTTP API, by caller.",
    "port",
    probe="tcp",
)

NODE_UPDATE_EVALS = _plain(
    "node_update_evals_total",
    "counter",
    "Evaluations caused by this node's updates; allocs is terminal, live or system.",
    *("namespace", "nomad_job", "allocs"),
    probe="evals",
    level="job",
)
JOB_REVIVALS = _plain(
    "job_revivals_total",
    "counter",
    "Evaluations caused by this node's updates that turned a dead job pending.",
    *("namespace", "nomad_job"),
    probe="evals",
    level="job",
)

FINDING = _plain(
    "finding",
    "gauge",
    "1 while a finding holds, for each of its leading culprits. One about an event holds for five minutes.",
    *("kind", "cause", "severity", "role", "namespace", "nomad_job", "task_group", "process"),
)
FINDING_UNKNOWN = _plain("finding_unknown", "gauge", "1 while a kind of finding cannot be judged.", "kind")
FINDING_LIMIT_INFO = _plain(
    "finding_limit_info", "gauge", "Each limit that --finding.limit changes.", "kind", "limit", "value"
)
FINDING_SILENCE_INFO = _plain(
    "finding_silence_info",
    "gauge",
    "Each kind that --finding.silence silences, for one job or for all.",
    *("kind", "namespace", "nomad_job"),
)
AGENT_MEMORY_FLOOR = _plain(
    "agent_memory_floor_bytes",
    "gauge",
    "The Nomad agent's lowest anonymous memory in half an hour: the latest, and one up to six hours earlier.",
    "period",
    unit="bytes",
)
AGENT_MEMORY_FLOOR_AGE = _plain(
    "agent_memory_floor_age_seconds", "gauge", "The time between those two half hours.", unit="seconds"
)
KERNEL_INFO = _plain("kernel_info", "gauge", "The release of the running kernel.", "release")

BUILD_INFO = _plain("build_info", "gauge", "The version of allocscope.", "version", "python_version")
PROBE_UP = _plain(
    "probe_up", "gauge", "1 if the probe works, 0 if it is enabled and does not.", "probe", "hook"
)
DROPPED = _plain("dropped_total", "counter", "Entries that did not fit a table, or were missed.", "table")
PROBE_READ_SECONDS = _plain(
    "probe_read_seconds",
    "gauge",
    "How long each probe took in the last reading, with its upkeep since the one before.",
    "probe",
    unit="seconds",
)
UNMEASURED_INFO = _plain(
    "unmeasured_info",
    "gauge",
    "Metrics of a working probe that this host cannot give, and why.",
    "metric",
    "reason",
)
EMPTY_INFO = _plain(
    "empty_info",
    "gauge",
    "Metrics that are measured and have no series, among those that the fleet's commands read.",
    "metric",
)
HISTORY_SIZE = _plain("history_size_bytes", "gauge", "The room that history takes on disk.", unit="bytes")
HISTORY_LOST = _plain(
    "history_lost_readings_total",
    "counter",
    "Readings that were not stored; cause is disk_full, slow_disk, in_use, too_small or error.",
    "cause",
)

# In Prometheus, a metric with no series looks like one that is dropped, unless EMPTY_INFO names it.
DECLARED_IF_EMPTY = (
    *(CPU_SECONDS, CPU_WAIT_SECONDS, CPU_PERIODS, CPU_THROTTLED_PERIODS, CPU_RESERVED, TASK_UNMEASURED),
    *(MEMORY_ANON, MEMORY_RSS, MEMORY_SHARED, MEMORY_UNRECLAIMABLE, MEMORY_LIMIT, MAJOR_FAULTS),
    *(PROCESSES, THREADS, ZOMBIES, OPEN_FILES, DISK_READ, DISK_WRITTEN, TCP_SENT, TCP_RECEIVED),
    *(CONSUL_REQUESTS, CONSUL_TLS_EXCHANGES, CONSUL_REQUEST_BYTES, CONSUL_RESPONSE_BYTES, CONSUL_CONNECTIONS),
    *(FSYNCS, PROC_SCANS, FINDING, FINDING_UNKNOWN),
)
PROBES = tuple(dict.fromkeys(metric.probe for metric in TABLE if metric.probe))
