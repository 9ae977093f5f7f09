"""`top` and `diagnose` for every node that a Prometheus scrapes."""
