"""No child misses its owner, and host command names that come and go make no series."""

import os
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.lab.agent import Allocscope
from tests.lab.stand_ins import puppet_as_nomad
from tests.lab.support import SLOWDOWN

# Runs the agent as if the kernel skipped the probe at every fork.
WITHOUT_FORKS = """
from allocscope import cli
from allocscope.kernel.bpf import BpfObject
attach = BpfObject.attach
BpfObject.attach = lambda probe, *programs: attach(probe, *(each for each in programs if each != "inherit"))
raise SystemExit(cli.main())
"""
# Walks all tasks without a pause, so that walks meet new children. Prints what was lost.
WALKER = """
import select, sys
from allocscope import collector
with collector.following() as running:
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        running.signals["usage"].walk()
    print({table for table, count in running.loader.losses().items() if count})
"""


def start_executor(lab):
    alloc_id = str(uuid.uuid4())
    executor = puppet_as_nomad(lab, "executor", f"{lab.make_directory('alloc')}/{alloc_id}/main/executor.out")
    return executor, {"role": "task", "alloc_id": alloc_id, "task": "main"}


def test_a_child_whose_fork_was_missed_inherits_later(lab):
    script = lab.make_script("blind", f"exec {sys.executable} -c '{WITHOUT_FORKS}' \"$@\"")
    agent = Allocscope(lab, program=script)
    executor, task = start_executor(lab)
    executor.fork_children(count=20, scans=1)
    agent.expect(20, "proc_scans_total", **task)


def test_a_walk_that_meets_a_new_child_loses_nothing(lab):
    lab.take_machine_lock()
    walker = lab.spawn([sys.executable, "-c", WALKER], stdin=-1, stdout=-1, text=True)
    walker.stdout.readline()
    executor, _ = start_executor(lab)
    executor.fork_children(count=int(100 / SLOWDOWN) * 20, at_once=20)
    assert walker.communicate("\n")[0].strip() == "set()"


def test_brief_command_names_make_no_series_unless_they_add_up(lab):
    agent = Allocscope(lab)
    names = [f"brief-{number}" for number in range(int(600 / SLOWDOWN))]
    for name in [*names, "frequent"]:
        os.symlink("/bin/true", lab.directory / name)
    with ThreadPoolExecutor() as pool:
        runs = pool.submit(lab.run, ["sh", "-ec", "\n".join(f"./{name}" for name in names)])
        while not runs.done():
            agent.scrape()
    runs.result()
    lab.run(["sh", "-ec", f"for n in $(seq {int(600 / SLOWDOWN)}); do ./frequent; done"])
    scrape = agent.scrape()
    used = scrape.by("cpu_seconds_total", "process", role="host")
    assert {"frequent", "other"} <= used.keys()
    assert used.keys().isdisjoint(names)
    assert sum(used.values()) > 0.99 * scrape.sum("node_cpu_seconds_total", role="host")
    assert not scrape.dropped()
