"""The estimate of requests under TLS, against Consul's log of requests."""

import os

import pytest

from tests.lab import jobs, programs, router
from tests.lab.agent import Allocscope
from tests.lab.consul import Router, SecureConsul
from tests.lab.nomad import Cluster
from tests.lab.puppet import spawn_puppet
from tests.lab.support import wait_for

ESTIMATE = "consul_tls_exchanges_estimated_total"
CALLS = """
import http.client, ssl, sys
context = ssl._create_unverified_context()
context.maximum_version = ssl.TLSVersion[sys.argv[1]]
for requests in (1, 1, 1, 17):
    consul = http.client.HTTPSConnection("127.0.0.1", 8501, context=context)
    for number in range(requests):
        consul.request(*[("GET", "/v1/kv/big"), ("PUT", "/v1/kv/big", "v" * 99_000)][number % 2])
        consul.getresponse().read()
"""


def test_http1_is_counted_by_its_turns(lab):
    SecureConsul(lab)
    agent = Allocscope(lab)
    for version in "TLSv1_2", "TLSv1_3":
        puppet = spawn_puppet(lab)
        done = puppet.execute(argv=[str(lab.directory / puppet.labels["process"]), "-c", CALLS, version])
        assert done["status"] == 0, done
        scrape = agent.expect(20, ESTIMATE, **puppet.labels)
        assert not scrape.select("consul_requests_total", **puppet.labels)


def checked_service():
    """Nomad polls Consul for each allocation's health at once, and reports each run of a check."""
    check = {"Name": "well", "Type": "script", "Command": "/bin/true", "Interval": 10**9, "Timeout": 10**10}
    job = jobs.service("checked", count=4, Services=[{"Name": "checked", "Checks": [check]}])
    job["TaskGroups"][0]["Update"] = {"MaxParallel": 4, "MinHealthyTime": 200 * 10**9}
    return job


def templated():
    text = "".join(f'{{{{ keyOrDefault "key-{number}" "" }}}}' for number in range(5))
    template = {"EmbeddedTmpl": text, "DestPath": "local/keys", "ChangeMode": "noop"}
    return jobs.service("templated", Templates=[template])


# Nomad 1.7 and later register no service with the packaged Consul.
@pytest.mark.parametrize(
    ("version", "job"),
    [("1.3.14", checked_service), pytest.param(programs.NEWEST_NOMAD, templated, marks=pytest.mark.slow)],
)
def test_nomads_own_calls_are_estimated_within_a_fifth(lab, version, job):
    consul, agent = SecureConsul(lab), Allocscope(lab)
    options = {"client_config": consul.nomad_config, "no_cgroups": version == "1.3.14"}
    Cluster(lab, version, "combined", drivers=("raw_exec",), **options).run(job())

    def busy():
        consul.put("/v1/kv/key-1", os.urandom(8).hex())
        return len(consul.served_over_tls()) >= 80

    wait_for(busy, "calls by Nomad")
    with consul.paused():
        served, estimate = len(consul.served_over_tls()), agent.scrape().sum(ESTIMATE, role="agent")
    assert estimate == pytest.approx(served, rel=0.2)


@pytest.mark.slow
def test_another_host_counts_once_nomad_calls_it(lab):
    SecureConsul(lab, client_addr="0.0.0.0")
    Router(lab, 8501, 8501, as_another_host=True)
    config = f'consul {{ address = "{router.FRONT}:8501"  ssl = true  verify_ssl = false }}'
    # In this order the first connection is an older one, and the task's calls follow it.
    Cluster(lab, layout="combined", drivers=("raw_exec",), client_config=config)
    agent, puppet = Allocscope(lab), spawn_puppet(lab)
    script = CALLS.replace("127.0.0.1", router.FRONT)
    puppet.execute(argv=[str(lab.directory / puppet.labels["process"]), "-c", script, "TLSv1_3"])
    agent.expect(20, ESTIMATE, **puppet.labels)
