"""An incident that has ended, looked at afterwards: through the agent, from its files, and in a snapshot."""

import json
import signal
import time

import pytest

from tests.lab import jobs
from tests.lab.agent import ALLOCSCOPE
from tests.lab.host import Host
from tests.lab.support import eventually

POLLER = "while :; do wget -qO /dev/null http://127.0.0.1:8500/v1/agent/services; usleep 20000; done"


@pytest.mark.slow
def test_a_poller_that_has_gone_is_still_named(lab):
    host = Host(lab)
    job = jobs.service("poller", POLLER)
    (alloc_id,) = host.cluster.run(job)
    (pid,) = host.agent.expect(1, "process_info", role="task", alloc_id=alloc_id).pids(role="task")

    def polling(*flags, user=None):
        done = lab.run([ALLOCSCOPE, "diagnose", "--json", *flags], check=False, user=user)
        assert done.returncode == 1, done
        (finding,) = (
            each for each in json.loads(done.stdout)["findings"] if each["kind"] == "consul-polling"
        )
        return finding

    # Nobody scrapes, so it takes a reading of the agent's own.
    eventually(
        lambda: polling("--history.dir", lab.directory / "history", "--at", "now"), timeout=40, interval=2
    )
    at = "--at", str(time.time())
    host.cluster.stop_job(job)

    through_the_agent = polling(*at, user="nobody")
    culprit = through_the_agent["culprits"][0]
    assert (culprit["nomad_job"], culprit["alloc_id"], culprit["pid"]) == ("poller", alloc_id, pid)
    top = json.loads(lab.run([ALLOCSCOPE, "top", "--json", "--sort", "requests", *at], user="nobody").stdout)
    assert top["rows"][0]["pid"] == pid

    lab.run([ALLOCSCOPE, "snapshot", *at, "--anonymize", "--output", "incident"])
    header = json.loads((lab.directory / "incident").read_bytes().split(b"\n")[1])
    assert "ok" in {each["status"] for each in header["about"]["check"]}
    anonymous = polling("--from", "incident")
    assert (anonymous["summary"], anonymous["culprits"][0]["nomad_job"]) == (
        through_the_agent["summary"],
        "job-1",
    )

    host.agent.stop(signal.SIGKILL)
    assert polling(*at) == through_the_agent
    refused = lab.run([ALLOCSCOPE, "diagnose", *at], check=False, user="nobody")
    assert (refused.returncode, "use sudo" in refused.stderr) == (2, True)
