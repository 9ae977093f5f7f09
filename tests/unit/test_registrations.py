"""Registrations under TLS, from a directory like Consul's."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.attribution.ledger import Ledger
from allocscope.model import metrics
from allocscope.model.owner import Owner
from allocscope.nomad.consul_checks import parse_service
from allocscope.nomad.processes import ProcFs
from allocscope.signals.registrations import Registrations
from tests.lab.support import eventually

ALLOC, PID = "0a1b2c3d-0000-4000-8000-000000000001", 7


def record(service_id):
    return json.dumps({"Token": "secret", "Service": {"ID": service_id}}).encode()


@pytest.fixture
def services(tmp_path):
    (tmp_path / f"{PID}/fd").mkdir(parents=True)
    (tmp_path / f"{PID}/fd/9").symlink_to("/data/serf/local.snapshot")
    (directory := tmp_path / f"{PID}/root/data/services").mkdir(parents=True)
    return directory


def test_each_new_file_of_an_allocations_service_counts_once(tmp_path, services):
    ledger, ours = Ledger(), record(f"_nomad-task-{ALLOC}-web-http")
    registrations = Registrations(ledger, ProcFs(str(tmp_path)))
    (services / "0ld").write_bytes(ours)
    ledger.charge(metrics.CONSUL_TLS_EXCHANGES, Owner("agent"), 1)

    def counted():
        registrations.look([PID])
        return sum(ledger.by_owner(metrics.CONSUL_TLS_REGISTRATIONS).values())

    def register(expected):
        """A file's time is only as fine as the kernel's tick."""
        (services / "abc-123.tmp").write_bytes(ours)
        (services / "abc-123.tmp").rename(services / "abc")
        (services / "abc-456.tmp").write_bytes(ours)
        (services / "def").write_bytes(record("postgres"))
        assert counted() == expected

    assert counted() == 0 and not registrations.unmeasured()
    for expected in (1, 2):
        eventually(lambda expected=expected: register(expected), interval=0.02)
        assert counted() == expected


@pytest.mark.parametrize(("role", "unmeasured"), [("agent", True), ("task", False)])
def test_without_files_it_is_unmeasured_only_if_the_agent_uses_tls(tmp_path, role, unmeasured):
    ledger = Ledger()
    ledger.charge(metrics.CONSUL_TLS_EXCHANGES, Owner(role), 1)
    registrations = Registrations(ledger, ProcFs(str(tmp_path)))
    registrations.look([PID])
    assert bool(registrations.unmeasured()) == unmeasured


@given(st.binary() | st.text().map(record) | st.just(b'{"Service":' * 5000))
def test_anything_else_names_no_allocation(content):
    assert parse_service(content) is None
