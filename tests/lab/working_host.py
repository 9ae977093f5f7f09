"""A made-up host whose every task works, with the noise that makes its history hard to compress."""

import random

from allocscope.model import metrics
from allocscope.model.owner import Owner
from tests.lab.synthetic import AGENT, SECOND, Host

PAGE = 4096
CGROUP_MEMORY = (metrics.MEMORY_UNRECLAIMABLE, metrics.MEMORY_WORKING_SET, metrics.MEMORY_CACHE)
COUNTS = (metrics.PROCESSES, metrics.THREADS, metrics.OPEN_FILES)


class WorkingHost(Host):
    """Each task uses 2% to 50% of a core, talks, logs and changes its memory, by other amounts every time."""

    def __init__(self, allocations, jobs=40, seed=0):
        super().__init__("1.11.3")
        self.chance = chance = random.Random(seed)
        self.ledger.replace(metrics.HOST_CORES, {(): 8 + allocations})
        self.ledger.replace(metrics.ALLOCATIONS, {("live",): allocations})
        self.paces = {}
        for number in range(allocations):
            pace = chance.uniform(0.02, 0.5)
            allocation = self.allocate(
                f"service-{(seed + number) % jobs + seed % 20 * jobs}", mhz=round(3000 * pace)
            )
            self.paces[allocation] = pace
            self.gauges[metrics.MEMORY_LIMIT][allocation.task] = 4 << 30
            for metric in (metrics.MEMORY_ANON, metrics.MEMORY_RSS, metrics.MEMORY_PEAK, *CGROUP_MEMORY):
                self.gauges[metric][allocation.task] = PAGE * chance.randrange(50_000, 200_000)
            for metric in COUNTS:
                self.gauges[metric] |= {owner: chance.randrange(1, 40) for owner in allocation.pids}

    def work(self, seconds=10):
        chance = self.chance

        def about(amount):
            return amount * seconds * chance.uniform(0.7, 1.3)

        self.sync(round(about(0.2)))
        for owner in (AGENT, *(Owner("host", process=f"daemon-{number}") for number in range(20))):
            self.use_cpu(owner, about(0.005))
        for allocation, pace in self.paces.items():
            task = allocation.task
            for owner, cores in ((task, pace), (allocation.executor, 0.001), (allocation.logmon, 0.0005)):
                self.use_cpu(owner, about(cores))
                self.charge(metrics.CPU_WAIT_SECONDS, owner, about(cores / 20) * SECOND)
            for resource, share in (("cpu", pace / 25), ("io", pace / 500)):
                stalled = about(share) * SECOND
                self.charge(metrics.PRESSURE, task, stalled, resource, "some")
                self.charge(metrics.PRESSURE, task, stalled * 0.8, resource, "full")
            for metric in (metrics.TCP_SENT, metrics.TCP_RECEIVED):
                self.charge(metric, task, about(pace * 10**6))
            logged = round(about(pace * 4))
            self.charge(metrics.DISK_WRITTEN, allocation.logmon, PAGE * logged)
            grown = PAGE * round(chance.gauss(0, 300 * pace))
            for metric in (metrics.MEMORY_ANON, metrics.MEMORY_RSS):
                self.gauges[metric][task] += grown
            for metric in CGROUP_MEMORY[:2]:
                self.gauges[metric][task] += grown + PAGE * chance.randrange(-8, 9)
            self.gauges[metrics.MEMORY_CACHE][task] += PAGE * chance.randrange(-20, 21)
            self.gauges[metrics.OPEN_FILES][task] = 30 + chance.randrange(8)
