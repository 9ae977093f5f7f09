# A Prometheus configuration for a fixed list of Nomad clients.
# allocscope listens on loopback until it is given --web.listen-address.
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
    static_configs:
      - targets:
          - client-1.example:14646
          - client-2.example:14646
