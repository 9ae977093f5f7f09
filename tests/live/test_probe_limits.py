"""The probes under floods, with full tables, and with callers of another word size."""

import os
import platform
import subprocess
import sys

import pytest

from tests.lab import flood, hooks, i386, jobs
from tests.lab.agent import Allocscope
from tests.lab.consul import StandIn
from tests.lab.nomad import Cluster
from tests.lab.puppet import run_puppet
from tests.lab.support import SLOWDOWN, Unavailable

# Runs the agent with one row in each table of sums.
SHRUNKEN = """
from allocscope import cli
from allocscope.kernel.bpf import BpfObject
load = BpfObject.load
BpfObject.load = lambda probe: ("rows" in probe.maps and probe.resize("rows", 1), load(probe))
raise SystemExit(cli.main())
"""


@pytest.mark.parametrize("hook", ["auto", pytest.param("tracepoint", marks=pytest.mark.slow)])
def test_two_floods_of_each_probe_lose_nothing_while_scraped(lab, hook):
    StandIn(lab)
    agent = Allocscope(lab, f"--hooks={hook}")
    for action, counter in flood.COUNTERS.items():
        if hooks.is_left_out(agent.scrape(), counter):
            continue
        count = int({"scan": 2000, "fsync": 20_000}.get(action, 100_000) / SLOWDOWN)
        seen = [each.sum(counter, process="flood") for each in flood.on_two_cores(lab, agent, action, count)]
        assert seen == sorted(seen)
        scrape = agent.expect(2 * count, counter, process="flood")
    assert scrape.sum("consul_request_bytes_total", process="flood") == scrape.sum(
        "consul_requests_total", process="flood"
    ) * len(flood.REQUEST)
    assert not scrape.dropped()


@pytest.mark.parametrize("older", [False, True], ids=["new", "older-than-allocscope"])
def test_ten_thousand_connections(lab, older):
    StandIn(lab)
    agent = None if older else Allocscope(lab)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    lab.take_machine_lock()
    holders = []
    for _ in range(2):
        holders.append(lab.spawn(flood.command("many", "hold", 5000), **pipes))
        assert holders[-1].stdout.readline() == b"connected\n"
    agent = agent or Allocscope(lab)
    scrape = agent.expect(10_000, "consul_connections", process="many")
    assert scrape.sum("consul_requests_total", process="many") == (0 if older else 10_000)
    for holder in holders:
        holder.communicate()
    scrape = agent.expect(0, "consul_connections", process="many")
    assert scrape.sum("consul_connections_opened_total", process="many") == (0 if older else 10_000)


@pytest.mark.parametrize("hook", ["auto", "tracepoint"])
def test_32_bit_process(lab, hook):
    if platform.machine() != "x86_64":
        raise Unavailable("the 32-bit program is for x86")
    agent = Allocscope(lab, f"--hooks={hook}")
    program = lab.directory / "thirty-two"
    program.write_bytes(i386.program())
    program.chmod(0o755)
    lab.run([program])
    scrape = agent.scrape()
    names = ("proc_scans_total", "proc_opens_total", "fsyncs_total")
    opens = 0 if hooks.is_left_out(scrape, "proc_opens_total") else 2
    assert [scrape.sum(name, process="thirty-two") for name in names] == [2, opens, 3]


def test_what_does_not_fit_a_table_still_counts_by_role(lab):
    StandIn(lab)
    cluster = Cluster(lab)
    small = lab.make_script("small", f"exec {sys.executable} -c '{SHRUNKEN}' \"$@\"")
    agent = Allocscope(lab, "--hooks=tracepoint", program=small)
    for action in flood.COUNTERS:
        lab.run(flood.command("filler", action, 1))
    script = " && ".join(" ".join(flood.command("late", action, 50)) for action in flood.COUNTERS)
    cluster.run(jobs.batch("late", ["/bin/sh", "-c", script], memory=128))
    for counter in flood.COUNTERS.values():
        scrape = agent.expect(50, f"node_{counter}", role="task")
        assert scrape.select(counter, role="task") == []
    assert scrape.sum("node_cpu_seconds_total", role="task") > 0
    assert scrape.dropped().keys() >= {"consul", "fsync", "procscan", "usage"}


def test_host_processes_past_the_bound_on_names_are_other(lab):
    agent = Allocscope(lab)
    rename = "open('/proc/self/comm', 'w').write(f'name-{n}')"
    script = f"import os\nfor n in range(600): {rename}; os.listdir('/proc')"
    lab.run([sys.executable, "-IS", "-c", script])
    scrape = agent.scrape()
    scans = scrape.by("proc_scans_total", "process", role="host")
    named = sum(count for name, count in scans.items() if name.startswith("name-"))
    assert 300 < named < 512
    assert named + scans["other"] >= 600
    assert "host_names" in scrape.dropped()


def test_task_whose_announcement_was_lost_is_named_later(lab):
    cluster, agent = Cluster(lab), Allocscope(lab)
    with agent.paused():
        # Each of these announces its 4 KB of arguments, until the ring buffer is full.
        lab.run(["sh", "-c", f"for n in $(seq 80); do /bin/true executor {'x' * 4000}; done"])
        lab.run(["sh", "-c", "for n in $(seq 120); do /bin/true agent; done"])
        puppet = run_puppet(cluster)
    agent.expect(1, "process_info", pid=str(puppet.pid), **puppet.labels)
    puppet.list_directory(times=3)
    scrape = agent.expect(3, "proc_scans_total", **puppet.labels)
    assert scrape.by("process_info", "role", alloc_id=puppet.alloc_id) == {
        "executor": 1,
        "logmon": 1,
        "task": 1,
    }
    assert "births" in scrape.dropped()


def test_programs_that_only_say_agent_or_executor_stay_host_processes(lab):
    agent = Allocscope(lab)
    for word in ("agent", "executor", "logmon"):
        (lab.directory / word).write_text("import os; os.listdir('/proc')")
        os.symlink(sys.executable, lab.directory / f"says-{word}")
        lab.run([lab.directory / f"says-{word}", word])
        scrape = agent.expect(1, "proc_scans_total", role="host", process=f"says-{word}")
    assert scrape.select("process_info") == []
