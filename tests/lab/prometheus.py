"""A real Prometheus in a lab. It takes no machine lock."""

import json
import subprocess
from urllib.parse import urlencode

from tests.lab import programs
from tests.lab.service import Service


def scrape_config(*targets, job="allocscope", **fields):
    return {"job_name": job, "static_configs": [{"targets": list(targets)}], **fields}


class Prometheus(Service):
    """Starts at once. `backfill` is an OpenMetrics file with timestamps; `config` adds top-level settings."""

    def __init__(
        self, lab, scrape_configs=(), *, interval="1s", rule_files=(), backfill=None, config=None, flags=()
    ):
        address = f"127.0.0.1:{lab.free_port()}"
        self.url = f"http://{address}"
        directory = lab.make_directory(f"prometheus-{len(lab.services)}")
        self.data_dir = directory / "data"
        settings = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "scrape_configs": list(scrape_configs),
            "rule_files": [str(path) for path in rule_files],
            **(config or {}),
        }
        (directory / "prometheus.yml").write_text(json.dumps(settings))
        if backfill:
            importer = [programs.promtool(), "tsdb", "create-blocks-from", "--max-block-duration=2160h"]
            subprocess.run([*importer, "--quiet", "openmetrics", backfill, self.data_dir], check=True)
        argv = [
            programs.prometheus(),
            f"--config.file={directory}/prometheus.yml",
            f"--storage.tsdb.path={self.data_dir}",
            "--storage.tsdb.retention.time=10y",
            f"--web.listen-address={address}",
            *flags,
        ]
        super().__init__(lab, "prometheus", argv)
        self.start()

    def is_ready(self):
        return self.lab.http(f"{self.url}/-/ready")

    def api(self, path, **parameters):
        """The `data` of a reply from /api/v1/`path`."""
        return json.loads(self.lab.http(f"{self.url}/api/v1/{path}?{urlencode(parameters)}"))["data"]

    def query(self, expression, **parameters):
        """An instant vector, as (labels, value) pairs."""
        result = self.api("query", query=expression, **parameters)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def query_range(self, expression, start, end, step):
        """A matrix, as the API gives it."""
        return self.api("query_range", query=expression, start=start, end=end, step=step)["result"]
