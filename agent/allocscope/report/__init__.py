"""CPU used against CPU reserved, from Prometheus and the Nomad API."""
