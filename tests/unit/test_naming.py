"""Loggers, host command names and the causes of orphans, on a clock that the test turns."""

import pytest

from allocscope.attribution import ids
from allocscope.attribution.host_names import MAX_NAMES, OTHER, HostNames
from allocscope.attribution.ledger import Ledger
from allocscope.attribution.loggers import Loggers
from allocscope.attribution.orphans import Launch, causes
from allocscope.attribution.registry import Registry
from allocscope.attribution.unnamed import Unnamed
from allocscope.kernel.layouts.owners import MAIN, Process
from allocscope.model.metrics import CPU_SECONDS, DROPPED
from allocscope.model.owner import Owner
from allocscope.nomad.processes import ProcFs

ALLOC = "0f5c2d1e-aaaa-bbbb-cccc-0123456789ab"
TASK = Owner("task", ALLOC, "web")


class World:
    def __init__(self, proc):
        self.now, self.proc = 0.0, proc
        self.ledger = Ledger(lambda: self.now)
        self.registry = Registry(self.ledger)
        procfs = ProcFs(str(proc))
        self.loggers = Loggers(procfs, self.registry, Unnamed(self.ledger, procfs))

    def start_logger(self, role, pid, alive=True):
        if alive:
            (self.proc / f"{pid}/fd").mkdir(parents=True)
            (self.proc / f"{pid}/exe").symlink_to("/nomad")
        self.loggers.watch(owner_id := self.registry.mint(role), pid, self.now)
        return owner_id

    def wait(self, seconds):
        """Returns how often the loggers were looked at."""
        end, looks = self.now + seconds, 0
        while (pause := self.loggers.next_look() - self.now) < end - self.now:
            self.now += pause + 1e-6
            self.loggers.look()
            looks += 1
        self.now = end
        return looks

    def dropped(self):
        return sum(self.ledger.plain[DROPPED].values())


@pytest.fixture
def world(tmp_path):
    return World(tmp_path)


def test_a_logmon_is_named_as_its_task_starts(world):
    logmon = world.start_logger("logmon", 7)
    (world.proc / "7/fd/9").symlink_to(f"/data/{ALLOC}/alloc/logs/web.stdout.0")
    world.loggers.task_started(TASK)
    assert world.registry.owner(logmon) == TASK._replace(role="logmon")
    assert world.wait(60) == 0


def test_a_logger_without_a_log_costs_few_looks_and_is_counted_once(world):
    world.start_logger("logmon", 7)
    assert world.wait(20) < 35
    assert world.dropped() == 0
    world.wait(600)
    assert world.dropped() == 1


@pytest.mark.parametrize("containers", [0, 1, 2])
def test_a_docker_logger_that_ended_unseen_is_that_of_the_only_container_without_one(world, containers):
    for task in ["web", "db"][:containers]:
        world.loggers.task_started(TASK._replace(task=task), with_docker_logger=True)
    logger = world.start_logger("docker_logger", 7, alive=False)
    world.wait(1)
    expected = (TASK._replace(role="docker_logger"), 0) if containers == 1 else (None, 1)
    assert (world.registry.owner(logger), world.dropped()) == expected


class KernelTable(dict):
    key_size = 16

    def put(self, key, value):
        return len(self) < MAX_NAMES and self.setdefault(key, value)

    def delete(self, key):
        self.pop(key, None)


def test_no_page_has_more_host_names_than_the_bound_and_old_ones_make_room(world):
    names, named = HostNames(KernelTable(), world.registry), 0
    for number in range(8000):
        world.now = number / 10
        owner = names.owner(f"name-{number}")
        named += owner != OTHER
        world.ledger.charge(CPU_SECONDS, owner, 1)
        if number % 100 == 0:
            names.forget(world.registry.retire([]))
            world.ledger.expire()
        assert len(world.ledger.owned[CPU_SECONDS].owner) <= MAX_NAMES + 1
    assert named > 2 * MAX_NAMES


AGENTS, TASKS, ELSEWHERE = 1, 2, 3


@pytest.mark.parametrize(
    ("launch", "executor_lives", "of_task", "expected"),
    [
        (Launch(False, AGENTS, 0), True, [], {"executor": "never_started"}),
        (Launch(True, AGENTS, TASKS), True, [(TASKS, MAIN)], {"executor": "abandoned", "task": "abandoned"}),
        (Launch(True, AGENTS, TASKS), False, [(TASKS, MAIN), (ELSEWHERE, 0)], {"task": "executor_died"}),
        (Launch(True, AGENTS, TASKS), False, [(ELSEWHERE, 0)], {"task": "left_cgroup"}),
        (Launch(True, AGENTS, AGENTS), False, [(AGENTS, 0)], {"task": "no_cgroup"}),
        (Launch(True, AGENTS, TASKS), False, [(TASKS, 0)], {}),
        (Launch(True, AGENTS, 0), True, [(ELSEWHERE, 0)], {}),
        (None, False, [(ELSEWHERE, 0)], {}),
    ],
)
def test_causes_of_orphans(launch, executor_lives, of_task, expected):
    executor, logmon = ids.make_id(5, "executor"), ids.make_id(4, "logmon")
    processes = [Process(0, 9, 1, 0, ids.task_of(executor), "app", *each) for each in of_task]
    processes += [Process(0, 8, 1, 0, each, "nomad") for each in [logmon, *[executor] * executor_lives]]
    orphans = {each.owner_id: TASK._replace(role=ids.role_of(each.owner_id)) for each in processes}
    found = {owner.role: cause for owner, cause in causes(orphans, processes, lambda _: launch)}
    assert found.pop("logmon", None) == next(iter(expected.values()), None)
    assert found == expected
