"""explain as users run it, with the distribution's BCC."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from allocscope.commands.stacks.symbols import SYSTEM_PYTHON
from tests.lab import jobs, programs
from tests.lab.consul import SecureConsul
from tests.lab.nomad import Cluster
from tests.lab.support import Unavailable, wait_for

FORKS = """
import os, time
while True:
    if not os.fork():
        os.listdir("/proc")
        os._exit(0)
    os.wait()
    time.sleep(0.05)
"""


@pytest.fixture(scope="module", autouse=True)
def bcc():
    if subprocess.run([SYSTEM_PYTHON, "-I", "-c", "import bcc"], capture_output=True).returncode:
        raise Unavailable("explain needs python3-bpfcc")


def explain(lab, *arguments):
    return lab.run(["allocscope", "explain", *map(str, arguments)], check=False)


def stacks_of(result, event):
    assert result.returncode == 0, result.stderr
    return [stack for stack in json.loads(result.stdout)["stacks"] if stack["event"] == event]


def test_names_frames_of_short_lived_forks_from_a_library_that_only_their_chroot_has(lab):
    cluster = Cluster(lab)
    script = (
        'cp /lib/*-linux-gnu/libc.so.6 /local; LD_LIBRARY_PATH=/local exec /usr/bin/python3 -IS -c "$FORKS"'
    )
    task = jobs.with_host_programs(jobs.task("forks", script, "exec", Env={"FORKS": FORKS}))
    [alloc_id] = cluster.run(jobs.job("jailed", task))
    scans = stacks_of(explain(lab, alloc_id[:8].upper(), "--seconds=2", "--json"), "proc-scans")
    assert {(stack["role"], stack["alloc_id"], stack["task"]) for stack in scans} == {
        ("task", alloc_id, "forks")
    }
    assert {stack["frames"][-1] for stack in scans} == {"getdents64"}


@pytest.mark.parametrize("version", [programs.NEWEST_NOMAD, pytest.param("1.3.14", marks=pytest.mark.slow)])
def test_names_the_routes_and_callers_of_nomads_calls_under_tls(lab, version):
    consul = SecureConsul(lab)
    cluster = Cluster(lab, version, "combined", drivers=("raw_exec",), client_config=consul.nomad_config)
    template = {
        "EmbeddedTmpl": '{{ keyOrDefault "secret-key" "" }}',
        "DestPath": "local/key",
        "ChangeMode": "noop",
    }
    cluster.run(jobs.service("watcher", Templates=[template]))
    output = lab.directory / "stacks.folded"
    argv = [
        "allocscope",
        "explain",
        cluster.client.pid,
        "--seconds=600",
        "--min-percent=0",
        f"--output={output}",
    ]
    with lab.spawn(argv, stdout=subprocess.PIPE, text=True) as watcher:
        wait_for(
            lambda: "[uprobes]" in Path(f"/proc/{cluster.client.pid}/maps").read_text() or change(consul)
        )
        for _ in range(3):
            change(consul)
        cluster.client.kill()
        text = watcher.stdout.read()
    section = text.partition("Calls to Consul:")[2].partition("\n\n")[0]
    assert re.search(r"(?s)GET /v1/kv/:key.*KVGetQuery\)\.Fetch.*getInternal.*doRequest", section)
    assert "secret-key" not in text + output.read_text()


def change(consul):
    """Makes the template's query return, and waits until it has."""
    served = len(consul.served_over_tls())
    wait_for(
        lambda: consul.put("/v1/kv/secret-key", os.urandom(8).hex()) and consul.served_over_tls()[served:]
    )


def test_a_process_that_ends_during_the_watch_and_one_that_has_ended(lab):
    lab.take_machine_lock()
    process = lab.spawn(["cat"], stdin=subprocess.PIPE)
    output = lab.directory / "stacks.folded"
    with lab.spawn(
        ["allocscope", "explain", str(process.pid), "--seconds=600", f"--output={output}"],
        stdout=subprocess.PIPE,
        text=True,
    ) as watcher:
        wait_for(output.exists, "explain to begin")
        process.communicate()
        assert "The process ended during the watch." in watcher.stdout.read()
    output.write_text("kept")
    result = explain(lab, process.pid, "--output", output)
    assert (result.returncode, output.read_text()) == (2, "kept")
    assert result.stderr.startswith(f"allocscope: no process has PID {process.pid};")


def test_names_the_pid_collector_in_a_scanning_executor(demo):
    [pid] = demo.agent.scrape().pids(role="executor", alloc_id=demo.allocs["proc-scans"][0])
    output = demo.lab.directory / "executor.folded"
    text = explain(demo.lab, pid, "--seconds=6", "--output", output).stdout
    assert f"PID {pid} (executor of {demo.jobs['proc-scans']['ID']}/main" in text
    assert "executor.(*pidCollector).collectPids" in text.partition("/proc scans:")[2].partition("On CPU")[0]
    assert max(map(len, text.splitlines())) <= 80
    folded = output.read_text().splitlines()
    assert all(re.fullmatch(r"[a-z-]+(;[^;]+)+ \d+", line) for line in folded)
    assert any(
        re.match(r"proc-scans;.*nomad/drivers/shared/executor\..*collectPids;", line) for line in folded
    )


def test_names_the_agents_callers_that_commit_to_state_db(demo):
    result = explain(demo.lab, demo.cluster.client.pid, "--seconds=5", "--json")
    commits = [";".join(stack["frames"]) for stack in stacks_of(result, "statedb-syncs")]
    assert all("bbolt.(*Tx).Commit" in frames for frames in commits)
    assert any(
        re.search(r"\(\*TaskRunner\)\..*\(\*BoltStateDB\)\.PutTaskState", frames) for frames in commits
    )
    # The executors are the agent's children, but not the agent.
    assert {stack["role"] for stack in json.loads(result.stdout)["stacks"]} == {"agent"}


def test_follows_a_job_through_its_restarts(demo):
    [alloc_id], job = demo.allocs["statedb-syncs"], demo.jobs["statedb-syncs"]["ID"]
    stacks = stacks_of(explain(demo.lab, job, "--seconds=6", "--json"), "on-cpu")
    assert {stack["alloc_id"] for stack in stacks} == {alloc_id}
    assert "executor" in {stack["role"] for stack in stacks}
