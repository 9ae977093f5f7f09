# Written by `python -m dashboards`; change the Python sources, not this file.
groups:
- name: allocscope-findings
  rules:
  - alert: AllocscopeAgentDown
    expr: max_over_time(allocscope_finding{kind="agent-down"}[5m]) or max_over_time(allocscope_finding{exported_kind="agent-down"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: agent-down
      cause: stopped
    annotations:
      summary: 'Tasks run without their Nomad agent on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#agent-down
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeAgentMemory
    expr: max_over_time(allocscope_finding{kind="agent-memory"}[5m]) or max_over_time(allocscope_finding{exported_kind="agent-memory"}[5m])
    for: 1h
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: agent-memory
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'The Nomad agent''s memory grows on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#agent-memory
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeConsulConnectionCap
    expr: max_over_time(allocscope_finding{kind="consul-connection-cap", cause=~"open"}[5m]) or max_over_time(allocscope_finding{kind="consul-connection-cap", exported_cause=~"open"}[5m]) or max_over_time(allocscope_finding{exported_kind="consul-connection-cap", cause=~"open"}[5m]) or max_over_time(allocscope_finding{exported_kind="consul-connection-cap", exported_cause=~"open"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: consul-connection-cap
      cause: open
    annotations:
      summary: 'Consul''s connections are running out on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#consul-connection-cap
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeConsulConnectionCap
    expr: max_over_time(allocscope_finding{kind="consul-connection-cap", cause=~"refused"}[5m]) or max_over_time(allocscope_finding{kind="consul-connection-cap", exported_cause=~"refused"}[5m]) or max_over_time(allocscope_finding{exported_kind="consul-connection-cap", cause=~"refused"}[5m]) or max_over_time(allocscope_finding{exported_kind="consul-connection-cap", exported_cause=~"refused"}[5m])
    for: 0m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: consul-connection-cap
      cause: refused
    annotations:
      summary: 'Consul''s connections are running out on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#consul-connection-cap
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeConsulPolling
    expr: max_over_time(allocscope_finding{kind="consul-polling"}[5m]) or max_over_time(allocscope_finding{exported_kind="consul-polling"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: consul-polling
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'Consul is polled heavily on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#consul-polling
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeCpuOverReservation
    expr: max_over_time(allocscope_finding{kind="cpu-over-reservation"}[5m]) or max_over_time(allocscope_finding{exported_kind="cpu-over-reservation"}[5m])
    for: 15m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: cpu-over-reservation
      cause: use
    annotations:
      summary: 'A task uses more CPU than it reserves on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#cpu-over-reservation
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeCpuStarved
    expr: max_over_time(allocscope_finding{kind="cpu-starved"}[5m]) or max_over_time(allocscope_finding{exported_kind="cpu-starved"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: cpu-starved
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'A task waits for a CPU on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#cpu-starved
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeCpuThrottled
    expr: max_over_time(allocscope_finding{kind="cpu-throttled"}[5m]) or max_over_time(allocscope_finding{exported_kind="cpu-throttled"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: cpu-throttled
      cause: quota
    annotations:
      summary: 'A task is held back by its CPU quota on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#cpu-throttled
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeCpuUnderReservation
    expr: max_over_time(allocscope_finding{kind="cpu-under-reservation"}[5m]) or max_over_time(allocscope_finding{exported_kind="cpu-under-reservation"}[5m])
    for: 6h
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: cpu-under-reservation
      cause: idle
    annotations:
      summary: 'A task reserves CPU that it does not use on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#cpu-under-reservation
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeDiskFilling
    expr: max_over_time(allocscope_finding{kind="disk-filling"}[5m]) or max_over_time(allocscope_finding{exported_kind="disk-filling"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: disk-filling
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'The disk is filling up on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#disk-filling
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeDiskIo
    expr: max_over_time(allocscope_finding{kind="disk-io"}[5m]) or max_over_time(allocscope_finding{exported_kind="disk-io"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: disk-io
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'The disk is saturated on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#disk-io
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeHostSaturated
    expr: max_over_time(allocscope_finding{kind="host-saturated"}[5m]) or max_over_time(allocscope_finding{exported_kind="host-saturated"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: host-saturated
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'The host is full on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#host-saturated
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeLogBlocked
    expr: max_over_time(allocscope_finding{kind="log-blocked"}[5m]) or max_over_time(allocscope_finding{exported_kind="log-blocked"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: log-blocked
      cause: unread
    annotations:
      summary: 'A task is blocked on its logs on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#log-blocked
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeLogFlood
    expr: max_over_time(allocscope_finding{kind="log-flood"}[5m]) or max_over_time(allocscope_finding{exported_kind="log-flood"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: log-flood
      cause: output
    annotations:
      summary: 'A task floods its logs on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#log-flood
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeMemoryNearLimit
    expr: max_over_time(allocscope_finding{kind="memory-near-limit"}[5m]) or max_over_time(allocscope_finding{exported_kind="memory-near-limit"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: memory-near-limit
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'A task is close to its memory limit on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#memory-near-limit
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeMemoryThrashing
    expr: max_over_time(allocscope_finding{kind="memory-thrashing"}[5m]) or max_over_time(allocscope_finding{exported_kind="memory-thrashing"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: memory-thrashing
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'A task thrashes for memory on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#memory-thrashing
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeNomadOverhead
    expr: max_over_time(allocscope_finding{kind="nomad-overhead"}[5m]) or max_over_time(allocscope_finding{exported_kind="nomad-overhead"}[5m])
    for: 30m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: nomad-overhead
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'Nomad''s own processes cost much on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#nomad-overhead
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeOom
    expr: max_over_time(allocscope_finding{kind="oom"}[5m]) or max_over_time(allocscope_finding{exported_kind="oom"}[5m])
    for: 0m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: oom
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'A process was killed for lack of memory on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#oom
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeOrphans
    expr: max_over_time(allocscope_finding{kind="orphans"}[5m]) or max_over_time(allocscope_finding{exported_kind="orphans"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: orphans
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'Processes outlive their task on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#orphans
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeProcScans
    expr: max_over_time(allocscope_finding{kind="proc-scans"}[5m]) or max_over_time(allocscope_finding{exported_kind="proc-scans"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: proc-scans
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: '/proc is scanned again and again on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#proc-scans
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeProcessLeak
    expr: max_over_time(allocscope_finding{kind="process-leak"}[5m]) or max_over_time(allocscope_finding{exported_kind="process-leak"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: process-leak
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'Processes, threads or open files pile up on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#process-leak
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeRestartLoop
    expr: max_over_time(allocscope_finding{kind="restart-loop"}[5m]) or max_over_time(allocscope_finding{exported_kind="restart-loop"}[5m])
    for: 0m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: restart-loop
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'A task keeps restarting on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#restart-loop
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeScriptChecks
    expr: max_over_time(allocscope_finding{kind="script-checks"}[5m]) or max_over_time(allocscope_finding{exported_kind="script-checks"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: script-checks
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'Script checks are costly on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#script-checks
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeServiceFlapping
    expr: max_over_time(allocscope_finding{kind="service-flapping"}[5m]) or max_over_time(allocscope_finding{exported_kind="service-flapping"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: service-flapping
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'A service comes and goes in Consul on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#service-flapping
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeStatedbSyncs
    expr: max_over_time(allocscope_finding{kind="statedb-syncs"}[5m]) or max_over_time(allocscope_finding{exported_kind="statedb-syncs"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: statedb-syncs
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'Nomad keeps syncing state.db on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#statedb-syncs
      dashboard: /d/allocscope-node?var-node={{ urlquery $labels.instance }}
  - alert: AllocscopeTemplateRenders
    expr: max_over_time(allocscope_finding{kind="template-renders"}[5m]) or max_over_time(allocscope_finding{exported_kind="template-renders"}[5m])
    for: 10m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: template-renders
      cause: '{{ (or $labels.exported_cause $labels.cause) }}'
    annotations:
      summary: 'Templates are rendered again and again on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#template-renders
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
  - alert: AllocscopeTerminalEvals
    expr: max_over_time(allocscope_finding{kind="terminal-evals"}[5m]) or max_over_time(allocscope_finding{exported_kind="terminal-evals"}[5m])
    for: 0m
    labels:
      severity: '{{ (or $labels.exported_severity $labels.severity) }}'
      kind: terminal-evals
      cause: node-update
    annotations:
      summary: 'Ended jobs are evaluated again on {{ $labels.instance }}: {{ if (or $labels.exported_nomad_job $labels.nomad_job) }}job {{ (or $labels.exported_namespace $labels.namespace) }}/{{ (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else if eq (or $labels.exported_role $labels.role) "host" }}process {{ (or $labels.exported_process $labels.process) }}{{ else if match "^(host|agent|executor|task|logmon|docker_logger|runtime|consul)$" (or $labels.exported_role $labels.role) }}role {{ (or $labels.exported_role $labels.role) }}{{ else }}no single culprit{{ end }}.'
      description: Run `allocscope diagnose --since 15m` there for the allocation, the PID and the remedy.
      runbook_url: docs/runbook.md#terminal-evals
      dashboard: '{{ if (or $labels.exported_nomad_job $labels.nomad_job) }}/d/allocscope-job?var-namespace={{ urlquery (or $labels.exported_namespace $labels.namespace) }}&var-nomad_job={{ urlquery (or $labels.exported_nomad_job $labels.nomad_job) }}{{ else }}/d/allocscope-node?var-node={{ urlquery $labels.instance }}{{ end }}'
- name: allocscope-health
  rules:
  - alert: AllocscopeProbeDown
    expr: min without (hook) (allocscope_probe_up) == 0
    for: 10m
    labels:
      severity: warning
      kind: probe-down
    annotations:
      summary: The {{ (or $labels.exported_probe $labels.probe) }} probe on {{ $labels.instance }} is down, so what it measures is unknown.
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
      summary: allocscope on {{ $labels.instance }} dropped {{ printf "%.0f" $value }} entries of its {{ (or $labels.exported_table $labels.table) }} table.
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
