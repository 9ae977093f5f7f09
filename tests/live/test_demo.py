"""The demo's loads are what it says they are, and it runs from start to end."""

import json
import re
from argparse import Namespace

import pytest

from tests.lab import demo as demo_command


def test_pollers_counts_equal_their_own(demo):
    def check(scrape):
        for alloc in demo.allocs["consul-polling"]:
            rounds = [json.loads(line) for line in demo.cluster.output(alloc, "poller").splitlines()]
            owner = {"role": "task", "alloc_id": alloc, "route": "/v1/agent/services"}
            assert scrape.sum("consul_requests_total", **owner) == len(rounds) > 0
            received = sum(services["received"] for services, _checks in rounds)
            assert scrape.sum("consul_response_bytes_total", **owner) == received > 100_000 * len(rounds)

    demo.agent.eventually(check)


@pytest.mark.slow
def test_command_finds_every_load(capfd):
    assert demo_command.run(Namespace(seconds=15, finished=20, shell=False)) == 0
    _, findings, table, past = capfd.readouterr().out.split("$ allocscope ")
    for kind in demo_command.STORIES:
        assert re.search(rf"[A-Z]+ {kind}$", findings, re.MULTILINE)
    assert "transcoder" in table
    assert "debug-dump floods its logs" in past and "floods its logs" not in findings
