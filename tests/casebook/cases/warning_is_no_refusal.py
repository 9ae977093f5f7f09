"""Consul answers 429 for a service whose check is in the state `warning`. That is no refusal."""

import pytest

from tests.lab.sandbox import HttpError

SCENE = "tasks"


def stage(scene):
    scene.consul.put(
        "/v1/agent/service/register", {"Name": "ailing", "Check": {"TTL": "1h", "Status": "warning"}}
    )


def during(scene):
    with pytest.raises(HttpError, match="429"):
        scene.consul.get("/v1/agent/health/service/name/ailing")


def expect(answer):
    assert "consul-connection-cap" in answer.document["healthy"]
