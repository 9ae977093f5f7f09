# A Prometheus configuration that finds allocscope as the Consul service `allocscope`.
global:
  scrape_interval: 15s

rule_files:
  - alerts.yaml
  - recording.yaml

scrape_configs:
  - job_name: allocscope
    # Keeps allocscope's labels, such as `role` and `namespace`, if a target has labels of the same names.
    honor_labels: true
    params:
      # `job` leaves out every series per allocation; the fleet dashboard and the alerts need none of them.
      level: [alloc]
    consul_sd_configs:
      - server: 127.0.0.1:8500
        services: [allocscope]
    relabel_configs:
      # Dashboards and alerts call a node by its `instance`. The port keeps two services on a host apart.
      - source_labels: [__meta_consul_node, __meta_consul_service_port]
        separator: ":"
        target_label: instance
      - source_labels: [__meta_consul_dc]
        target_label: datacenter
