"""The kernel's side of explain, which needs no BCC: what is recorded, and for whom."""

import os
import sys
from collections import Counter

import pytest

from allocscope.collector import following
from allocscope.commands.stacks.recorder import StackRecorder
from allocscope.commands.stacks.subject import Subject
from allocscope.settings import Settings
from tests.lab.consul import Consul
from tests.lab.puppet import spawn_puppet
from tests.lab.support import SLOWDOWN


class Addresses:
    """Stands in for BCC, and names each frame by its address."""

    def catch(self, image, pid):
        return True

    def name(self, image, addresses):
        return list(map(hex, addresses))


@pytest.fixture
def recorder_of(lab):
    lab.take_machine_lock()
    with following(Settings(collectors=frozenset({"consul"}))) as collector:
        yield lambda pid: StackRecorder(collector, Subject("", pid=pid), Addresses())


def totals(profile):
    events = Counter()
    for stack, times in profile.stacks.items():
        events[stack.event] += times
    return events


def test_records_a_process_and_its_descendants_exactly(lab, recorder_of):
    puppet, bystander = spawn_puppet(lab), spawn_puppet(lab)
    recorder = recorder_of(puppet.pid)
    for each in (puppet, bystander):
        each.list_directory(times=3)
        each.list_directory(path="/proc/self", times=2)
        each.sync(path="state.db", fsyncs=2, fdatasyncs=5)
        each.fork_children(count=4, scans=1, seconds=0.05)
    profile = recorder.record(0.1)
    events = totals(profile)
    assert (events["proc-scans"], events["syncs"], events["statedb-syncs"]) == (7, 7, 0)
    assert {stack.command for stack in profile.stacks} == {puppet.labels["process"]}

    # The innermost frame of a sync is the call in libc.
    with open(f"/proc/{puppet.pid}/maps") as maps:
        libc = [
            range(*(int(end, 16) for end in line.split()[0].split("-")))
            for line in maps
            if "/libc.so" in line
        ]
    innermost = {int(stack.frames[-1], 16) for stack in profile.stacks if stack.event == "syncs"}
    assert innermost and all(any(address in mapping for mapping in libc) for address in innermost)
    assert any(frame.endswith("_[k]") for stack in profile.stacks for frame in stack.frames)


def test_records_each_call_to_consul_once(lab, recorder_of):
    Consul(lab)
    puppet, bystander = spawn_puppet(lab), spawn_puppet(lab)
    recorder = recorder_of(puppet.pid)
    for each in (puppet, bystander):
        each.connect()
        each.request(path="/v1/status/leader", times=3)
        each.request(path="/v1/kv/large", method="PUT", body="v" * 200_000, times=2)
    assert totals(recorder.record(0.1))["consul-calls"] == 5


def test_a_flood_is_counted_though_not_recorded(lab, recorder_of):
    calls = 30_000
    source = (
        f"import os; os.read(0, 1); file = os.memfd_create('x'); [os.fsync(file) for _ in range({calls})]"
    )
    read_end, write_end = os.pipe()
    flood = lab.spawn([sys.executable, "-c", source], stdin=read_end)
    recorder = recorder_of(flood.pid)
    os.close(read_end), os.close(write_end)
    flood.wait(60 * SLOWDOWN)
    profile = recorder.record(0.1)
    assert profile.without_stack["syncs"] > 0
    assert totals(profile)["syncs"] + profile.without_stack["syncs"] == calls
