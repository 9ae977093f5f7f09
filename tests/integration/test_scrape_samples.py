"""The sample configurations, each in a real Prometheus."""

import sys

import pytest
import yaml

from tests.lab import grafana, programs
from tests.lab.consul import Consul
from tests.lab.prometheus import Prometheus
from tests.lab.service import Service
from tests.lab.support import eventually

SAMPLES = grafana.DIRECTORY / "prometheus"
# Prometheus 3 refuses a page that is not declared as text.
SERVE_FILES = """
from http.server import HTTPServer, SimpleHTTPRequestHandler
SimpleHTTPRequestHandler.extensions_map[""] = "text/plain"
HTTPServer(("127.0.0.1", 14646), SimpleHTTPRequestHandler).serve_forever()
"""


@pytest.fixture
def exporter(lab):
    """A file served as /metrics on allocscope's port."""
    (lab.directory / "metrics").write_text('allocscope_build_info{version="1"} 1\n')
    return Service(lab, "exporter", [sys.executable, "-c", SERVE_FILES]).start()


def check_sample(lab, exporter, sample, labels):
    rule_files = [SAMPLES / name for name in sample["rule_files"]]
    prometheus = Prometheus(lab, sample["scrape_configs"], rule_files=rule_files)

    def scraped():
        assert prometheus.query("sum without (version) (allocscope_build_info)") == [(labels, 1)]

    eventually(scraped, timeout=60)
    assert "GET /metrics?level=alloc " in exporter.log()
    loaded = [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert len(loaded) == len(grafana.rules("alerts") + grafana.rules("recording"))


def test_static_targets(lab, exporter):
    sample = yaml.safe_load((SAMPLES / "scrape-static.yaml").read_text())
    sample["scrape_configs"][0]["static_configs"][0]["targets"] = ["127.0.0.1:14646"]
    check_sample(lab, exporter, sample, {"job": "allocscope", "instance": "127.0.0.1:14646"})


def test_consul_discovery(lab, exporter, monkeypatch):
    # Debian builds Prometheus without Consul discovery.
    monkeypatch.setattr(programs, "prometheus", lambda: programs.from_conda("prometheus", "2.34.0"))
    programs.prometheus()
    consul = Consul(lab)
    for name in ("allocscope", "another"):
        consul.put("/v1/agent/service/register", {"Name": name, "Port": 14646})
    sample = yaml.safe_load((SAMPLES / "scrape-consul.yaml").read_text())
    check_sample(lab, exporter, sample, {"job": "allocscope", "instance": "lab:14646", "datacenter": "dc1"})
