"""The agent's inventory in the test's own process: no probes, and a clock that can be moved on."""

import time
from collections import deque
from contextlib import nullcontext

from allocscope.attribution.ledger import Ledger
from allocscope.attribution.registry import Registry
from allocscope.exporter.render import render_ledger
from allocscope.inventory.inventory import Inventory
from allocscope.inventory.timing import Timing
from tests.lab.agent import Scrape
from tests.lab.support import eventually, wait_for

# With a stand-in for the API, its pauses and waits pass this many times faster.
SPEED = 200
HURRIED = Timing(
    api_clock=lambda: time.monotonic() * SPEED,
    api_wait=lambda event, seconds: event.wait(seconds / SPEED),
    walk_seconds=0.05,
)


class Driver:
    """`network` is the lab's, where Nomad is real: the inventory's threads stay on it."""

    def __init__(self, pids, environ, *, network=nullcontext, timing=None, **options):
        self.pids, self.executor_clocks, self.measuring = pids, deque(), True
        self._network, self._skipped = network, 0
        self.ledger = Ledger(lambda: time.monotonic() + self._skipped)
        options = {"meta_keys": (), "core_mhz": None, "statedb": True, "evals": True, **options}
        self.registry = Registry(self.ledger)
        timing = (timing or Timing())._replace(wall_clock=lambda: time.time() + self._skipped)
        self.inventory = Inventory(self.registry, environ=environ, timing=timing, **options)
        self.update()

    @classmethod
    def of(cls, cluster, environ=None, **options):
        pids = list({cluster.client.pid, cluster.server.pid})
        driver = cls(pids, environ or cluster.environment(), network=cluster.lab.network, **options)
        cluster.lab.on_close(driver.inventory.close)
        return driver

    def update(self):
        with self._network():
            self.inventory.update(self.pids, self.executor_clocks, measuring=self.measuring)

    def skip(self, seconds):
        self._skipped += seconds

    def scrape(self):
        self.update()
        return Scrape(b"".join(render_ledger(self.ledger, "alloc")).decode())

    def until(self, condition, timeout=30):
        return wait_for(lambda: self.update() or condition(), timeout=timeout, interval=0.02)

    def expect(self, value, name, /, *keys, timeout=30, **labels):
        """Wait until `Scrape.sum`, or with `keys` `Scrape.by`, equals `value`. Returns that scrape."""

        def check():
            scrape = self.scrape()
            found = scrape.by(name, *keys, **labels) if keys else scrape.sum(name, **labels)
            assert found == value, f"{name}{labels} is {found}, not {value}"
            return scrape

        return eventually(check, timeout, interval=0.02)
