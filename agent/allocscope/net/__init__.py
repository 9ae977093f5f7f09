"""The one HTTP and TLS client, for Nomad, Prometheus and the agent."""
