"""When a load becomes a finding. `diagnose` and the alert rules both read these.

Rates are averages over a whole node, so that many quiet callers count like one loud one.
"""

# One period of Nomad's state snapshot, which is fixed at 60 s, and time for its commits to end.
WINDOW_SECONDS = 65

# Nomad's own processes, as opposed to the tasks that they run.
OVERHEAD_ROLES = ("agent", "executor", "logmon", "docker_logger", "runtime")

# consul-polling: any one of the four limits.
# GET requests of all callers. A settled agent makes about 1 a second, and an allocation in a deployment 4.
CONSUL_READS_PER_SECOND = 20
# Responses to all callers, whatever the route, so TLS counts too.
CONSUL_RESPONSE_BYTES_PER_SECOND = 500_000
# These return everything on the node, so their cost is callers times services. Only the roles `agent` and
# `consul` have a reason to repeat them, and the next two limits count all other roles.
CONSUL_LIST_ROUTES = ("/v1/agent/services", "/v1/agent/checks")
# Three callers that fetch both lists every 5 s, as executors did before Nomad 0.6.
CONSUL_LIST_REQUESTS_PER_SECOND = 1
# One such caller, once the lists reach 50 KB.
CONSUL_LIST_BYTES_PER_SECOND = 10_000

# consul-connection-cap: this share of the cap is open, or Consul has answered 429.
# The default of Consul's limits.http_max_conns_per_client, which counts by source address.
CONSUL_CONNECTION_CAP = 200
CONSUL_CONNECTION_CAP_SHARE = 0.8
CONSUL_REFUSALS = 1

# proc-scans: either limit.
# An executor with a cgroup never scans; one without scans every 5 s. This is three of those.
EXECUTOR_SCANS_PER_SECOND = 0.5
# All roles. `top`, `ps` and monitoring agents together stay near 1.
PROC_SCANS_PER_SECOND = 5

# statedb-syncs: either limit.
# A commit is two syncs. A settled client commits a few times a minute; a new allocation, 12 to 20 times.
STATEDB_SYNCS_PER_SECOND = 2
# The share of the time that the agent waits for those syncs. Every other state change queues behind them.
STATEDB_SYNC_TIME_SHARE = 0.2

# cpu-over-reservation: both limits. The second spares small tasks, whose ratio swings widely.
CPU_OVER_RATIO = 1.5
CPU_OVER_EXCESS_HERTZ = 200_000_000

# cpu-under-reservation: both limits. The second is ten times Nomad's default reservation.
CPU_UNDER_RATIO = 0.1
CPU_UNDER_UNUSED_HERTZ = 1_000_000_000

# terminal-evals, orphans, oom: a healthy node has none, so the first one counts.
TERMINAL_EVALS = 1
ORPHAN_PROCESSES = 1
OOM_KILLS = 1

# nomad-overhead: OVERHEAD_ROLES use this share of what the tasks use, of CPU or of private memory,
OVERHEAD_SHARE_OF_TASKS = 0.5
# and enough of it to matter. On a nearly empty node the agent alone outweighs the tasks.
OVERHEAD_CORES = 0.5
OVERHEAD_MEMORY_BYTES = 2 * 2**30

# agent-memory (an alert only): the Nomad agent's private memory has grown by both within this time.
# Go's collector lets a steady heap swing by up to a factor of two, so compare the lowest values.
AGENT_MEMORY_GROWTH_RATIO = 1.5
AGENT_MEMORY_GROWTH_BYTES = 256 * 2**20
AGENT_MEMORY_GROWTH_SECONDS = 6 * 3600

# The rest is for `diagnose`, which sees single tasks and can watch for only a few seconds.
# A rate needs this many events: one `curl` or `ps` in a short window is not polling.
REPEATS = 4
# A rate this many times its limit is critical.
CRITICAL_FACTOR = 10
# A deployment is no finding: the syncs of this many new allocations are left out, at this many each.
ROUTINE_ALLOCATIONS = 20
STATEDB_SYNCS_PER_ALLOCATION = 60
# From Nomad 1.0 a snapshot takes few syncs, but still rewrites ended allocations. By default a client keeps
# at most 50; this many are worth a mention.
ENDED_ALLOCATIONS = 100
# Nomad's default. Nobody chose it, so leaving it unused is no finding, however many tasks do.
DEFAULT_CPU_RESERVATION_HERTZ = 100_000_000
