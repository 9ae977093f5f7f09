"""The shipped unit: what it may do, which hooks it gets, its watchdog and its credential."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.lab import hooks, jobs, truth
from tests.lab.nomad import Cluster
from tests.lab.support import wait_for
from tests.vm.inside.machine import Machine, sh
from tests.vm.inside.unit import PROBES, SHIPPED, Unit

CAPABILITIES = {"DAC_READ_SEARCH": 2, "NET_ADMIN": 12, "SYS_PTRACE": 19, "PERFMON": 38, "BPF": 39}


@pytest.fixture
def machine():
    with Machine() as machine:
        yield machine


def links():
    return json.loads(sh("bpftool", "--json", "link"))


def test_runs_confined_on_fentry_and_leaves_nothing(machine):
    before = links()
    agent = Unit(machine)
    scrape = agent.scrape()
    assert scrape.by("probe_up", "probe") == dict.fromkeys(PROBES, 1)
    assert scrape.by("probe_up", "probe", hook="fentry").keys() >= {"fsync", "procscan"}
    assert {"trace_fentry", "trace_fexit"} <= {link.get("attach_type") for link in links()}
    assert not hooks.system_call_tracepoints(agent.pid)

    status = truth.status(agent.pid)
    assert "0" not in (status["Uid"], status["Gid"])
    assert (
        int(status["CapEff"], 16)
        == int(status["CapBnd"], 16)
        == sum(1 << bit for bit in CAPABILITIES.values())
    )
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    rating = sh("systemd-analyze", "security", "allocscope.service").splitlines()[-1]
    assert float(re.search(r": (\d+\.\d)", rating)[1]) <= 2.5, rating

    index = wait_for(lambda: json.loads(machine.http(f"{agent.url}/history"))["segments"], "history")
    segment = Path("/var/lib/allocscope", index[-1])
    assert [path.stat().st_mode & 0o777 for path in (segment.parent, segment)] == [0o700, 0o600]
    assert "history is not being written" not in agent.log()

    agent.stop()
    assert (agent.process.show("Result"), agent.process.poll()) == ("success", 0)
    wait_for(lambda: links() == before, "the kernel to free every link")


def test_cannot_open_dockers_sockets(machine):
    """So all that it knows of containers comes from elsewhere. Connecting takes the right to write."""
    status = truth.status(Unit(machine).pid)
    sh("systemctl", "start", "docker.socket", "containerd")
    assert not int(status["CapPrm"], 16) & 1 << 1  # CAP_DAC_OVERRIDE
    for path in ("/run/docker.sock", "/run/containerd/containerd.sock"):
        socket = os.stat(path)
        assert not socket.st_mode & 0o002
        assert str(socket.st_uid) != status["Uid"]
        assert str(socket.st_gid) not in (status["Gid"], status.get("Groups"))


@pytest.mark.slow
def test_tracepoints_are_attached_when_asked_for(machine):
    """Also shows that the test above would notice them."""
    agent = Unit(machine, ALLOCSCOPE_HOOKS="tracepoint")
    assert {"sys_enter", "sys_exit"} == hooks.system_call_tracepoints(agent.pid)
    assert not {"trace_fentry", "trace_fexit"} & {link.get("attach_type") for link in links()}


@pytest.mark.slow
def test_watchdog_is_fed_and_replaces_a_hung_agent(machine):
    agent = Unit(machine)
    unit = agent.process
    fed = unit.show("WatchdogTimestampMonotonic")
    wait_for(lambda: unit.show("WatchdogTimestampMonotonic") != fed, "the watchdog to be fed", 10, interval=1)
    assert int(unit.show("MainPID")) == agent.pid
    unit.send_signal(signal.SIGSTOP)
    wait_for(lambda: unit.show("NRestarts") == "1", "the watchdog to fire", 30, interval=1)
    wait_for(agent.is_ready, "the new agent")
    assert "Watchdog timeout" in agent.log()
    assert agent.scrape().by("probe_up", "probe") == dict.fromkeys(PROBES, 1)


@pytest.mark.slow
def test_token_comes_from_the_credential(machine):
    # From 1.11.2 on, a finished job is not evaluated.
    cluster = Cluster(machine, "1.4.9", acl=True, drivers=("raw_exec",))
    cluster.run(jobs.batch("finished"))
    token = cluster.create_token((SHIPPED / "allocscope.policy.hcl").read_text())
    agent = Unit(machine)
    agent.expect(1, "unmeasured_info", metric="node_update_evals_total")
    agent.token = token
    agent.restart()
    agent.expect(1, "probe_up", probe="evals")
    # The core clock comes from the API here, so the agent has been let in.
    agent.wait_for(lambda: agent.scrape().select("node_core_hertz"), "the node to be read")
    for _ in range(2):
        cluster.set_eligible(False)
        cluster.set_eligible(True)
    caused = [
        each for each in cluster.get("/v1/job/finished/evaluations") if each["TriggeredBy"] == "node-update"
    ]
    assert len(caused) == 2
    scrape = agent.expect(2, "node_update_evals_total", nomad_job="finished", allocs="terminal")
    environment = Path(f"/proc/{agent.pid}/environ").read_text()
    assert token not in scrape.text + agent.log() + environment + sh("systemctl", "show", "allocscope")


@pytest.mark.slow
def test_stepping_the_clock_expires_nothing(machine):
    agent = Unit(machine)
    cluster = Cluster(machine, drivers=("raw_exec",))
    [ended] = cluster.run(jobs.batch("ended", "/bin/busybox ls /proc"))
    agent.expect(1, "proc_scans_total", role="task", alloc_id=ended)
    offset = time.time() - time.monotonic()
    for step in (86400, -86400, 0):
        time.clock_settime(time.CLOCK_REALTIME, time.monotonic() + offset + step)
        time.sleep(5)  # Long enough for the agent's sweeps, which would do the damage.
        scrape = agent.scrape()
        assert scrape.sum("proc_scans_total", role="task", alloc_id=ended) == 1
        assert scrape.sum("job_proc_scans_total", role="task", nomad_job="ended") == 1
    assert agent.process.show("NRestarts") == "0"
