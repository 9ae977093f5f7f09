"""Real Nomad, Consul, Prometheus and allocscope in a sandbox, for tests, benchmarks and the demo."""
