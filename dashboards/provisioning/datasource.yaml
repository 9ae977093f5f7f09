# Only for a Grafana that has no Prometheus data source yet.
# Copy to /etc/grafana/provisioning/datasources/allocscope.yaml.
apiVersion: 1

datasources:
  - name: Prometheus (allocscope)
    uid: allocscope-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      httpMethod: POST
      # Must equal the scrape interval, or graphs of rates have gaps.
      timeInterval: 15s
