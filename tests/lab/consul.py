"""A real Consul in a lab, on 127.0.0.1 and ::1."""

import json

from tests.lab import programs
from tests.lab.service import Service


class Consul(Service):
    """Starts at once, and unless `persistent` keeps no files. `config` adds to its JSON configuration."""

    def __init__(self, lab, port=8500, config=None, client_addr="127.0.0.1 ::1", persistent=False):
        self.url = f"http://127.0.0.1:{port}"
        settings = {
            "node_name": "lab",
            "bind_addr": "127.0.0.1",
            "client_addr": client_addr,
            "ports": {"http": port, "dns": -1, "grpc": -1},
            "disable_update_check": True,
            "connect": {"enabled": False},
            "log_level": "info",
            "performance": {"raft_multiplier": 1},
            **(config or {}),
        }
        path = lab.directory / f"consul-{port}.json"
        path.write_text(json.dumps(settings))
        mode = ["-server", "-bootstrap", f"-data-dir={path.with_suffix('')}"] if persistent else ["-dev"]
        super().__init__(lab, "consul", [programs.consul(), "agent", *mode, f"-config-file={path}"])
        lab.take_machine_lock()
        self.start()

    def get(self, path):
        return json.loads(self.lab.http(self.url + path))

    def put(self, path, body=None):
        return self.lab.http(self.url + path, body, method="PUT")

    def is_ready(self):
        return self.get("/v1/status/leader") and self.get("/v1/catalog/nodes")

    def register_services(self, count, padding=0):
        """Make /v1/agent/services and /v1/agent/checks large: each service adds `padding` bytes and some."""
        for number in range(count):
            service = {"Name": f"service-{number}", "Tags": ["x" * padding], "Check": {"TTL": "24h"}}
            self.put("/v1/agent/service/register", service)
