# Copy to /etc/grafana/provisioning/dashboards/allocscope.yaml, and grafana/*.json to the path below.
apiVersion: 1

providers:
  - name: allocscope
    folder: allocscope
    type: file
    allowUiUpdates: false
    options:
      path: /var/lib/grafana/dashboards/allocscope
