"""A service keeps being removed, and all calls to Consul are made over TLS."""

from allocscope.model import metrics
from tests.casebook.cases.service_flaps import keep_removing

SCENE = "old-host"


def stage(scene):
    keep_removing(scene, "https://127.0.0.1:8501", seconds=7)


def awaits(window):
    """Two of Nomad's comparisons with Consul."""
    return window.increase(metrics.CONSUL_TLS_REGISTRATIONS).total() >= 2


def expect(answer):
    answer.finds("service-flapping", "flapping", cause="TLS hides why. Possibly", cause_label="hidden")
    assert answer.named("service-flapping") == ["flapping"]
