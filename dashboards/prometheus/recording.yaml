# Written by `python -m dashboards`; change the Python sources, not this file.
groups:
- name: allocscope-nodes
  rules:
  - record: instance_role:allocscope_cpu_seconds:rate5m
    expr: sum without () (rate(allocscope_node_cpu_seconds_total[5m]))
  - record: instance_role:allocscope_consul_requests:rate5m
    expr: sum without (method, route, code) (rate(allocscope_node_consul_requests_total[5m]))
  - record: instance_role:allocscope_consul_response_bytes:rate5m
    expr: sum without (route) (rate(allocscope_node_consul_response_bytes_total[5m]))
  - record: instance_role:allocscope_proc_scans:rate5m
    expr: sum without () (rate(allocscope_node_proc_scans_total[5m]))
  - record: instance_role:allocscope_statedb_syncs:rate5m
    expr: sum without (file) (rate(allocscope_node_fsyncs_total{file="state.db"}[5m]))
  - record: instance:allocscope_overhead_cpu_per_task_cpu:ratio_rate5m
    expr: sum without (role) (rate(allocscope_node_cpu_seconds_total{role=~"agent|executor|logmon|docker_logger|runtime"}[5m])) / (sum without (role) (rate(allocscope_node_cpu_seconds_total{role="task"}[5m])) > 0)
- name: allocscope-task-groups
  rules:
  - record: task_group:allocscope_task_cpu_hertz:rate5m
    expr: sum by (namespace, nomad_job, task_group) ((rate(allocscope_job_cpu_seconds_total{role="task"}[5m]) * on (job, instance) group_left () max by (job, instance) (allocscope_node_core_hertz)) unless on (job, instance) (allocscope_node_info unless on (job, instance) topk by (node_id) (1, allocscope_node_info)))
  - record: task_group:allocscope_task_cpu_reserved_hertz:sum
    expr: sum by (namespace, nomad_job, task_group) ((allocscope_job_task_cpu_reserved_hertz) unless on (job, instance) (allocscope_node_info unless on (job, instance) topk by (node_id) (1, allocscope_node_info)))
  - record: task_group:allocscope_task_memory_anon_bytes:sum
    expr: sum by (namespace, nomad_job, task_group) ((allocscope_job_memory_anon_bytes{role="task"}) unless on (job, instance) (allocscope_node_info unless on (job, instance) topk by (node_id) (1, allocscope_node_info)))
  - record: task_group:allocscope_task_memory_reserved_bytes:sum
    expr: sum by (namespace, nomad_job, task_group) ((allocscope_job_task_memory_reserved_bytes) unless on (job, instance) (allocscope_node_info unless on (job, instance) topk by (node_id) (1, allocscope_node_info)))
  - record: task_group:allocscope_consul_response_bytes:rate5m
    expr: sum by (namespace, nomad_job, task_group) ((rate(allocscope_job_consul_response_bytes_total[5m])) unless on (job, instance) (allocscope_node_info unless on (job, instance) topk by (node_id) (1, allocscope_node_info)))
  - record: task_group:allocscope_proc_scans:rate5m
    expr: sum by (namespace, nomad_job, task_group) ((rate(allocscope_job_proc_scans_total[5m])) unless on (job, instance) (allocscope_node_info unless on (job, instance) topk by (node_id) (1, allocscope_node_info)))
