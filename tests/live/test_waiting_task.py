"""A task's logmon starts before the task does, and cannot open its FIFO until then."""

import pytest

from tests.lab import jobs, truth
from tests.lab.host import Host
from tests.lab.support import wait_for


def test_logmon_is_named_while_its_task_waits(lab):
    host = Host(lab)
    template = {"EmbeddedTmpl": '{{ key "missing" }}', "DestPath": "local/rendered"}
    [alloc_id] = host.cluster.run(jobs.service("waiting", Templates=[template]), "pending")
    [pid] = wait_for(lambda: truth.helper_pids(lab, "logmon", alloc_id), "the logmon")
    owner = {"role": "logmon", "alloc_id": alloc_id, "task": "main"}

    def check(scrape):
        assert scrape.pids(**owner) == {pid}
        assert scrape.sum("memory_anon_bytes", **owner) > 0
        # It is the only logmon, so none of the role's CPU may be left without an owner.
        assert scrape.sum("cpu_seconds_total", **owner) == pytest.approx(
            scrape.sum("node_cpu_seconds_total", role="logmon")
        )

    host.agent.eventually(check)
    host.another_agent().eventually(check)
