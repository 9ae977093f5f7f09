# Written by `python -m dashboards`; change the Python sources, not this file.
groups:
- name: allocscope-findings
  rules:
  - alert: AllocscopeConsulPolling
    expr: sum without (role, method, route, code) (rate(allocscope_node_consul_requests_total{method="GET"}[5m])) >= 20
    for: 10m
    labels:
      severity: warning
      kind: consul-polling
      cause: reads
    annotations:
      summary: Consul answers {{ printf "%.1f" $value }} reads a second for callers on {{ $labels.instance }}.
      description: Find the callers and the routes on the node's dashboard.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_consul_requests_total{job=%q, instance=%q, method="GET"}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#consul-polling
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeConsulPolling
    expr: sum without (role, route) (rate(allocscope_node_consul_response_bytes_total[5m])) >= 500000
    for: 10m
    labels:
      severity: warning
      kind: consul-polling
      cause: bytes
    annotations:
      summary: Consul sends {{ humanize1024 $value }}B a second for callers on {{ $labels.instance }}.
      description: Find the callers and the routes on the node's dashboard.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_consul_response_bytes_total{job=%q, instance=%q}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#consul-polling
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeConsulPolling
    expr: sum without (role, method, route, code) (rate(allocscope_node_consul_requests_total{route=~"/v1/agent/services|/v1/agent/checks", role!~"agent|consul"}[5m])) >= 1
    for: 10m
    labels:
      severity: warning
      kind: consul-polling
      cause: list-reads
    annotations:
      summary: Consul lists its services or checks {{ printf "%.1f" $value }} times a second for callers on {{ $labels.instance }}.
      description: Find the callers and the routes on the node's dashboard.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_consul_requests_total{job=%q, instance=%q, route=~"/v1/agent/services|/v1/agent/checks", role!~"agent|consul"}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#consul-polling
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeConsulPolling
    expr: sum without (role, route) (rate(allocscope_node_consul_response_bytes_total{route=~"/v1/agent/services|/v1/agent/checks", role!~"agent|consul"}[5m])) >= 10000
    for: 10m
    labels:
      severity: warning
      kind: consul-polling
      cause: list-bytes
    annotations:
      summary: Consul sends {{ humanize1024 $value }}B of service and check lists a second for callers on {{ $labels.instance }}.
      description: Find the callers and the routes on the node's dashboard.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_consul_response_bytes_total{job=%q, instance=%q, route=~"/v1/agent/services|/v1/agent/checks", role!~"agent|consul"}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#consul-polling
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeConsulConnectionCap
    expr: sum without (role) (allocscope_node_consul_connections) >= 0.8 * 200
    for: 10m
    labels:
      severity: warning
      kind: consul-connection-cap
      cause: open
    annotations:
      summary: '{{ printf "%.0f" $value }} connections to Consul are open on {{ $labels.instance }}; its default cap is 200 for each source address.'
      description: Run `allocscope diagnose` there to count them by address.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (allocscope_job_consul_connections{job=%q, instance=%q}) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#consul-connection-cap
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeConsulConnectionCap
    expr: |-
      sum without (role, method, route, code) ((
        (round(increase(allocscope_node_consul_requests_total{code="429"}[10m])) and resets(allocscope_node_consul_requests_total{code="429"}[10m]) > 0)
        or (allocscope_node_consul_requests_total{code="429"} and on (job, instance) process_start_time_seconds > time() - 600)
        or (max_over_time(allocscope_node_consul_requests_total{code="429"}[10m]) unless allocscope_node_consul_requests_total{code="429"} offset 10m and on (job, instance) allocscope_build_info offset 10m)
        or (allocscope_node_consul_requests_total{code="429"} and count_over_time(allocscope_node_consul_requests_total{code="429"}[10m]) < on (job, instance) group_left () max by (job, instance) (count_over_time(allocscope_build_info[10m])) unless allocscope_node_consul_requests_total{code="429"} offset 10m)
        or (max_over_time(allocscope_node_consul_requests_total{code="429"}[10m]) - (allocscope_node_consul_requests_total{code="429"} offset 10m or min_over_time(allocscope_node_consul_requests_total{code="429"}[10m])))
      ) > 0) >= 1
    for: 0m
    labels:
      severity: critical
      kind: consul-connection-cap
      cause: refused
    annotations:
      summary: Consul refused {{ printf "%.0f" $value }} request(s) from {{ $labels.instance }} with status 429.
      description: Raise limits.http_max_conns_per_client, or reduce the watches.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (allocscope_job_consul_connections{job=%q, instance=%q}) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#consul-connection-cap
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeProcScans
    expr: sum without (role) (rate(allocscope_node_proc_scans_total{role="executor"}[5m])) >= 0.5
    for: 10m
    labels:
      severity: warning
      kind: proc-scans
      cause: executors
    annotations:
      summary: Executors on {{ $labels.instance }} list all of /proc {{ printf "%.1f" $value }} times a second.
      description: Run `allocscope explain` on a scanner's PID.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_proc_scans_total{job=%q, instance=%q, role="executor"}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#proc-scans
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeProcScans
    expr: sum without (role) (rate(allocscope_node_proc_scans_total[5m])) >= 5
    for: 10m
    labels:
      severity: warning
      kind: proc-scans
      cause: all
    annotations:
      summary: Processes on {{ $labels.instance }} list all of /proc {{ printf "%.1f" $value }} times a second.
      description: Run `allocscope explain` on a scanner's PID.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_proc_scans_total{job=%q, instance=%q}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#proc-scans
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeStatedbSyncs
    expr: sum without (role, file) (rate(allocscope_node_fsyncs_total{file="state.db"}[5m])) >= 2
    for: 10m
    labels:
      severity: warning
      kind: statedb-syncs
      cause: rate
    annotations:
      summary: Nomad on {{ $labels.instance }} syncs state.db {{ printf "%.1f" $value }} times a second.
      description: See which allocations are rewritten, and how many have ended.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_statedb_alloc_rewrites_total{job=%q, instance=%q}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#statedb-syncs
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeStatedbSyncs
    expr: sum without (role, file) (rate(allocscope_node_fsync_seconds_total{file="state.db"}[5m])) >= 0.2
    for: 10m
    labels:
      severity: warning
      kind: statedb-syncs
      cause: time
    annotations:
      summary: Nomad on {{ $labels.instance }} spends {{ humanizePercentage $value }} of its time in syncs of state.db.
      description: See which allocations are rewritten, and how many have ended.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_statedb_alloc_rewrites_total{job=%q, instance=%q}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#statedb-syncs
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeCpuOverReservation
    expr: |-
      (rate(allocscope_job_cpu_seconds_total{role="task"}[5m]) * on (job, instance) group_left () max by (job, instance) (allocscope_node_core_hertz)) / (avg_over_time(allocscope_job_task_cpu_reserved_hertz{role="task"}[5m]) > 0) >= 1.5
      and (rate(allocscope_job_cpu_seconds_total{role="task"}[5m]) * on (job, instance) group_left () max by (job, instance) (allocscope_node_core_hertz)) - (avg_over_time(allocscope_job_task_cpu_reserved_hertz{role="task"}[5m]) > 0) >= 200000000
    for: 15m
    labels:
      severity: warning
      kind: cpu-over-reservation
    annotations:
      summary: Group {{ $labels.task_group }} of job {{ $labels.namespace }}/{{ $labels.nomad_job }} uses {{ humanizePercentage $value }} of its CPU reservation on {{ $labels.instance }}.
      description: Raise resources.cpu, or find the busy code with `allocscope explain`.
      runbook_url: docs/runbook.md#cpu-over-reservation
      dashboard: /d/allocscope-job?var-namespace={{ urlquery $labels.namespace }}&var-nomad_job={{ urlquery $labels.nomad_job }}
  - alert: AllocscopeCpuUnderReservation
    expr: |-
      (rate(allocscope_job_cpu_seconds_total{role="task"}[5m]) * on (job, instance) group_left () max by (job, instance) (allocscope_node_core_hertz)) / (avg_over_time(allocscope_job_task_cpu_reserved_hertz{role="task"}[5m]) > 0) <= 0.1
      and (avg_over_time(allocscope_job_task_cpu_reserved_hertz{role="task"}[5m]) > 0) - (rate(allocscope_job_cpu_seconds_total{role="task"}[5m]) * on (job, instance) group_left () max by (job, instance) (allocscope_node_core_hertz)) >= 1000000000
    for: 6h
    labels:
      severity: info
      kind: cpu-under-reservation
    annotations:
      summary: Group {{ $labels.task_group }} of job {{ $labels.namespace }}/{{ $labels.nomad_job }} uses {{ humanizePercentage $value }} of its CPU reservation on {{ $labels.instance }}.
      description: Check its peaks with `allocscope report`, then lower resources.cpu.
      runbook_url: docs/runbook.md#cpu-under-reservation
      dashboard: /d/allocscope-job?var-namespace={{ urlquery $labels.namespace }}&var-nomad_job={{ urlquery $labels.nomad_job }}
  - alert: AllocscopeTerminalEvals
    expr: |-
      sum without (allocs) ((
        (round(increase(allocscope_node_update_evals_total{allocs="terminal"}[10m])) and resets(allocscope_node_update_evals_total{allocs="terminal"}[10m]) > 0)
        or (allocscope_node_update_evals_total{allocs="terminal"} and on (job, instance) process_start_time_seconds > time() - 600)
        or (max_over_time(allocscope_node_update_evals_total{allocs="terminal"}[10m]) unless allocscope_node_update_evals_total{allocs="terminal"} offset 10m and on (job, instance) allocscope_build_info offset 10m)
        or (allocscope_node_update_evals_total{allocs="terminal"} and count_over_time(allocscope_node_update_evals_total{allocs="terminal"}[10m]) < on (job, instance) group_left () max by (job, instance) (count_over_time(allocscope_build_info[10m])) unless allocscope_node_update_evals_total{allocs="terminal"} offset 10m)
        or (max_over_time(allocscope_node_update_evals_total{allocs="terminal"}[10m]) - (allocscope_node_update_evals_total{allocs="terminal"} offset 10m or min_over_time(allocscope_node_update_evals_total{allocs="terminal"}[10m])))
      ) > 0) >= 1
    for: 0m
    labels:
      severity: warning
      kind: terminal-evals
    annotations:
      summary: Updates of {{ $labels.instance }} caused {{ printf "%.0f" $value }} evaluation(s) of job {{ $labels.namespace }}/{{ $labels.nomad_job }}, whose allocations there had ended.
      description: Upgrade servers that are older than Nomad 1.11.3, or purge finished jobs.
      runbook_url: docs/runbook.md#terminal-evals
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeOrphans
    expr: |-
      (allocscope_job_orphan_processes >= 1)
      or ignoring (namespace, nomad_job, task_group)
      (allocscope_node_orphan_processes >= 1)
    for: 10m
    labels:
      severity: warning
      kind: orphans
    annotations:
      summary: '{{ printf "%.0f" $value }} process(es) of {{ if $labels.nomad_job }}job {{ $labels.namespace }}/{{ $labels.nomad_job }}{{ else }}role {{ $labels.role }}{{ end }} on {{ $labels.instance }} outlived their task.'
      description: Run `allocscope diagnose` there to see whose they are.
      runbook_url: docs/runbook.md#orphans
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeRestartLoop
    expr: |-
      sum without (role) ((
        (round(increase(allocscope_job_task_loop_starts_total[10m])) and resets(allocscope_job_task_loop_starts_total[10m]) > 0)
        or (allocscope_job_task_loop_starts_total and on (job, instance) process_start_time_seconds > time() - 600)
        or (max_over_time(allocscope_job_task_loop_starts_total[10m]) unless allocscope_job_task_loop_starts_total offset 10m and on (job, instance) allocscope_build_info offset 10m)
        or (allocscope_job_task_loop_starts_total and count_over_time(allocscope_job_task_loop_starts_total[10m]) < on (job, instance) group_left () max by (job, instance) (count_over_time(allocscope_build_info[10m])) unless allocscope_job_task_loop_starts_total offset 10m)
        or (max_over_time(allocscope_job_task_loop_starts_total[10m]) - (allocscope_job_task_loop_starts_total offset 10m or min_over_time(allocscope_job_task_loop_starts_total[10m])))
      ) > 0)
    for: 0m
    labels:
      severity: warning
      kind: restart-loop
    annotations:
      summary: A task in group {{ $labels.task_group }} of job {{ $labels.namespace }}/{{ $labels.nomad_job }} keeps restarting on {{ $labels.instance }}.
      description: Read the task's events with `nomad alloc status`.
      runbook_url: docs/runbook.md#restart-loop
      dashboard: /d/allocscope-job?var-namespace={{ urlquery $labels.namespace }}&var-nomad_job={{ urlquery $labels.nomad_job }}
  - alert: AllocscopeOom
    expr: |-
      (((
        (round(increase(allocscope_job_oom_kills_total[10m])) and resets(allocscope_job_oom_kills_total[10m]) > 0)
        or (allocscope_job_oom_kills_total and on (job, instance) process_start_time_seconds > time() - 600)
        or (max_over_time(allocscope_job_oom_kills_total[10m]) unless allocscope_job_oom_kills_total offset 10m and on (job, instance) allocscope_build_info offset 10m)
        or (allocscope_job_oom_kills_total and count_over_time(allocscope_job_oom_kills_total[10m]) < on (job, instance) group_left () max by (job, instance) (count_over_time(allocscope_build_info[10m])) unless allocscope_job_oom_kills_total offset 10m)
        or (max_over_time(allocscope_job_oom_kills_total[10m]) - (allocscope_job_oom_kills_total offset 10m or min_over_time(allocscope_job_oom_kills_total[10m])))
      ) > 0) >= 1)
      or ignoring (namespace, nomad_job, task_group)
      (((
        (round(increase(allocscope_node_oom_kills_total[10m])) and resets(allocscope_node_oom_kills_total[10m]) > 0)
        or (allocscope_node_oom_kills_total and on (job, instance) process_start_time_seconds > time() - 600)
        or (max_over_time(allocscope_node_oom_kills_total[10m]) unless allocscope_node_oom_kills_total offset 10m and on (job, instance) allocscope_build_info offset 10m)
        or (allocscope_node_oom_kills_total and count_over_time(allocscope_node_oom_kills_total[10m]) < on (job, instance) group_left () max by (job, instance) (count_over_time(allocscope_build_info[10m])) unless allocscope_node_oom_kills_total offset 10m)
        or (max_over_time(allocscope_node_oom_kills_total[10m]) - (allocscope_node_oom_kills_total offset 10m or min_over_time(allocscope_node_oom_kills_total[10m])))
      ) > 0) >= 1)
    for: 0m
    labels:
      severity: warning
      kind: oom
    annotations:
      summary: The OOM killer ended {{ printf "%.0f" $value }} process(es) of {{ if $labels.nomad_job }}job {{ $labels.namespace }}/{{ $labels.nomad_job }}{{ else }}role {{ $labels.role }}{{ end }} on {{ $labels.instance }}.
      description: Compare its memory with its limit, and the host's with what is reserved.
      runbook_url: docs/runbook.md#oom
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeNomadOverhead
    expr: |-
      sum without (role) (rate(allocscope_node_cpu_seconds_total{role=~"agent|executor|logmon|docker_logger|runtime"}[5m])) >= 0.5
      unless sum without (role) (rate(allocscope_node_cpu_seconds_total{role=~"agent|executor|logmon|docker_logger|runtime"}[5m])) < 0.5 * sum without (role) (rate(allocscope_node_cpu_seconds_total{role="task"}[5m]))
    for: 30m
    labels:
      severity: warning
      kind: nomad-overhead
      cause: cpu
    annotations:
      summary: Nomad's own processes on {{ $labels.instance }} use {{ printf "%.1f" $value }} cores, at least 50% of what the tasks use.
      description: See which role it is on the node's dashboard.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (rate(allocscope_job_cpu_seconds_total{job=%q, instance=%q, role=~"agent|executor|logmon|docker_logger|runtime"}[5m])) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#nomad-overhead
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeNomadOverhead
    expr: |-
      sum without (role) (allocscope_node_memory_anon_bytes{role=~"agent|executor|logmon|docker_logger|runtime"}) >= 2147483648
      unless sum without (role) (allocscope_node_memory_anon_bytes{role=~"agent|executor|logmon|docker_logger|runtime"}) < 0.5 * sum without (role) (allocscope_node_memory_anon_bytes{role="task"})
    for: 30m
    labels:
      severity: warning
      kind: nomad-overhead
      cause: memory
    annotations:
      summary: Nomad's own processes on {{ $labels.instance }} use {{ humanize1024 $value }}B of memory, at least 50% of what the tasks use.
      description: See which role it is on the node's dashboard.{{ with printf `sort_desc(topk(3, sum by (namespace, nomad_job) (allocscope_job_memory_anon_bytes{job=%q, instance=%q, role=~"agent|executor|logmon|docker_logger|runtime"}) > 0))` $labels.job $labels.instance | query }} Busiest jobs:{{ range $i, $job := . }}{{ if $i }},{{ end }} {{ $job.Labels.namespace }}/{{ $job.Labels.nomad_job }}{{ end }}.{{ end }}
      runbook_url: docs/runbook.md#nomad-overhead
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeAgentMemory
    expr: |-
      min_over_time(allocscope_node_memory_anon_bytes{role="agent"}[30m]) - (min_over_time(allocscope_node_memory_anon_bytes{role="agent"}[30m] offset 360m) > 0) >= 268435456
      and min_over_time(allocscope_node_memory_anon_bytes{role="agent"}[30m]) >= 1.5 * min_over_time(allocscope_node_memory_anon_bytes{role="agent"}[30m] offset 360m)
    for: 1h
    labels:
      severity: warning
      kind: agent-memory
    annotations:
      summary: The Nomad agent on {{ $labels.instance }} has grown by {{ humanize1024 $value }}B in {{ humanizeDuration 21600 }}.
      description: Compare its memory with the allocations that it carries.
      runbook_url: docs/runbook.md#agent-memory
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
- name: allocscope-health
  rules:
  - alert: AllocscopeProbeDown
    expr: min without (hook) (allocscope_probe_up) == 0
    for: 10m
    labels:
      severity: warning
      kind: probe-down
    annotations:
      summary: The {{ $labels.probe }} probe on {{ $labels.instance }} is down, so what it measures is unknown.
      description: Run `allocscope check` there, and read allocscope's log.
      runbook_url: docs/runbook.md#probe-down
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeCountsDropped
    expr: |-
      (
        (round(increase(allocscope_dropped_total{table!="hook_runs"}[10m])) and resets(allocscope_dropped_total{table!="hook_runs"}[10m]) > 0)
        or (allocscope_dropped_total{table!="hook_runs"} and on (job, instance) process_start_time_seconds > time() - 600)
        or (max_over_time(allocscope_dropped_total{table!="hook_runs"}[10m]) unless allocscope_dropped_total{table!="hook_runs"} offset 10m and on (job, instance) allocscope_build_info offset 10m)
        or (allocscope_dropped_total{table!="hook_runs"} and count_over_time(allocscope_dropped_total{table!="hook_runs"}[10m]) < on (job, instance) group_left () max by (job, instance) (count_over_time(allocscope_build_info[10m])) unless allocscope_dropped_total{table!="hook_runs"} offset 10m)
        or (max_over_time(allocscope_dropped_total{table!="hook_runs"}[10m]) - (allocscope_dropped_total{table!="hook_runs"} offset 10m or min_over_time(allocscope_dropped_total{table!="hook_runs"}[10m])))
      ) > 0
    for: 0m
    labels:
      severity: warning
      kind: counts-dropped
    annotations:
      summary: allocscope on {{ $labels.instance }} dropped {{ printf "%.0f" $value }} entries of its {{ $labels.table }} table.
      description: Figures by job and by allocation may be too low.
      runbook_url: docs/runbook.md#counts-dropped
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeDown
    expr: |-
      up{job=~".*allocscope.*"} == 0
      or (up == 0 and on (job, instance) last_over_time(allocscope_build_info[1d]))
    for: 5m
    labels:
      severity: warning
      kind: allocscope-down
      cause: unreachable
    annotations:
      summary: Prometheus cannot scrape allocscope on {{ $labels.instance }}.
      description: Check the service, and that --web.listen-address is one that Prometheus can reach.
      runbook_url: docs/runbook.md#allocscope-down
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeDown
    expr: absent(allocscope_build_info)
    for: 10m
    labels:
      severity: warning
      kind: allocscope-down
      cause: absent
    annotations:
      summary: Prometheus scrapes no allocscope at all, so no other allocscope alert can fire.
      description: Check the scrape configuration and its service discovery.
      runbook_url: docs/runbook.md#allocscope-down
