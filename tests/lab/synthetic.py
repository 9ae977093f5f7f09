"""A made-up host for the views: loads are charged to the real ledger, and served by the real server."""

import uuid
from collections import defaultdict
from contextlib import contextmanager

from allocscope.attribution import served
from allocscope.attribution.ledger import Ledger
from allocscope.exporter.render import render_ledger, render_process
from allocscope.exporter.server import Server
from allocscope.model import metrics
from allocscope.model.owner import Job, Owner
from allocscope.model.sample import parse
from allocscope.model.window import Window

AGENT = Owner("agent")
AGENT_PID = 900
CORE_MHZ = 2500
SECOND = 10**9


class Allocation:
    def __init__(self, number, task):
        self.id = str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))
        self.task, self.executor, self.logmon = (
            Owner(role, self.id, task) for role in ("task", "executor", "logmon")
        )
        self.agent = Owner("agent", self.id)
        self.pids = {
            self.logmon: 1000 + 3 * number,
            self.executor: 1001 + 3 * number,
            self.task: 1002 + 3 * number,
        }


class Host:
    def __init__(self, version="1.3.14"):
        self.clock = 0.0
        self.ledger = Ledger(lambda: self.clock)
        self.started_at = 1_700_000_000
        self.probes = dict.fromkeys(metrics.PROBES, 1)
        self.pids = {AGENT: AGENT_PID}
        self.gauges = defaultdict(dict, {metrics.MEMORY_ANON: {AGENT: 80 << 20}})
        self._jobs = {}
        self.ledger.replace(metrics.BUILD_INFO, {("0", "3"): 1})
        self.ledger.replace(metrics.NODE_INFO, {("f00dcafe-0000", "node-1", version): 1})
        self.ledger.replace(metrics.CORE_HERTZ, {(): CORE_MHZ * 10**6})
        self.ledger.replace(metrics.HOST_CORES, {(): 4})
        self.ledger.replace(metrics.HOST_MEMORY, {(): 64 << 30})
        self.ledger.replace(metrics.HOST_MEMORY_AVAILABLE, {(): 48 << 30})
        self.ledger.replace(metrics.DISK_SIZE, {("alloc", "vda"): 200 << 30})
        self.ledger.replace(metrics.DISK_AVAILABLE, {("alloc", "vda"): 100 << 30})

    def allocate(self, job, task="main", *, mhz=100, namespace="default", running=True):
        allocation = Allocation(len(self._jobs), task)
        self._jobs[allocation.id] = Job(namespace, job, "group")
        if running:
            self.pids |= allocation.pids
            self.gauges[metrics.CPU_RESERVED][allocation.task] = mhz * 10**6
            self.gauges[metrics.TASK_MEASURED][allocation.task] = 1
            self.gauges[metrics.MEMORY_RESERVED][allocation.task] = 128 << 20
            for owner, mebibytes in ((allocation.task, 40), (allocation.executor, 6), (allocation.logmon, 5)):
                self.gauges[metrics.MEMORY_ANON][owner] = mebibytes << 20
                self.gauges[metrics.MEMORY_RSS][owner] = (mebibytes + 20) << 20
        return allocation

    def charge(self, metric, owner, amount, *labels):
        self.ledger.charge(metric, owner, round(amount), *labels)

    def use_cpu(self, owner, seconds):
        self.charge(metrics.CPU_SECONDS, owner, seconds * SECOND)

    def ask_consul(self, owner, route, requests, response_bytes=200, method="GET", code="200"):
        self.charge(metrics.CONSUL_REQUESTS, owner, requests, method, route, code)
        self.charge(metrics.CONSUL_REQUEST_BYTES, owner, requests * 100, route)
        self.charge(metrics.CONSUL_RESPONSE_BYTES, owner, requests * response_bytes, route)

    def sync(self, commits, seconds_each=0.001):
        self.charge(metrics.FSYNCS, AGENT, 2 * commits, "state.db")
        self.charge(metrics.FSYNC_SECONDS, AGENT, 2 * commits * seconds_each * SECOND, "state.db")
        self.ledger.count(metrics.STATEDB_COMMITS, commits, "data")
        self.ledger.count(metrics.STATEDB_WRITTEN, commits * 20_480)

    def scrape(self):
        ledger = self.ledger
        ledger.place(self._jobs)
        ledger.replace(metrics.ALLOC_INFO, {(id, *job, "service"): 1 for id, job in self._jobs.items()})
        ledger.replace(metrics.PROCESS_INFO, {(*owner, str(pid)): 1 for owner, pid in self.pids.items()})
        ledger.replace(metrics.PROBE_UP, {(probe, "test"): up for probe, up in self.probes.items()})
        for metric, values in self.gauges.items():
            ledger.gauge(metric, values)
        ledger.expire()
        served.declare_empty(ledger)
        return b"".join([*render_ledger(ledger, "alloc"), render_process(self.started_at)])

    def sample(self):
        return parse(self.scrape(), self.clock)

    @contextmanager
    def window(self, seconds=65):
        """What happens in the block falls inside the window."""
        window = Window(self.sample())
        yield window
        self.clock += seconds
        window.extend(self.sample())


@contextmanager
def serving(scrape, web_config=None):
    """The URL of an agent's web server, on a free port."""
    server = Server("127.0.0.1:0", web_config, lambda level: [scrape()], lambda: True)
    server.start()
    try:
        yield server.url
    finally:
        server.close()


class BusyHost(Host):
    """Every load at once. Each scrape finds that `seconds` more of them have passed."""

    def __init__(self, allocations, seconds=2):
        super().__init__()
        self._seconds = seconds
        self.allocations = [
            self.allocate(f"service-{number % 40}", mhz=2000 if number == 1 else 100)
            for number in range(allocations)
        ]
        self.ledger.replace(
            metrics.ALLOCATIONS, {("live",): allocations, ("terminal",): 50, ("collected",): 212}
        )

    def scrape(self):
        seconds = self._seconds
        self.sync(8 * seconds)
        self.use_cpu(AGENT, 0.1 * seconds)
        self.use_cpu(self.allocations[0].task, 0.9 * seconds)
        self.use_cpu(Owner("host", process="sshd"), 0.001 * seconds)
        self.ledger.count(metrics.NODE_UPDATE_EVALS, 1, "default", "nightly-backup", "terminal")
        for number, allocation in enumerate(self.allocations):
            for owner in allocation.pids:
                self.use_cpu(owner, seconds * (1 + number % 7) / 10_000)
                self.charge(metrics.CPU_WAIT_SECONDS, owner, 10_000 + number)
            self.charge(metrics.DISK_WRITTEN, allocation.logmon, 4096)
            self.charge(metrics.PROC_SCANS, allocation.executor, 1)
            self.charge(metrics.PROC_OPENS, allocation.executor, 3 * len(self.allocations))
            self.charge(metrics.STATEDB_REWRITES, allocation.agent, 1, "alloc")
            self.ask_consul(allocation.task, "/v1/agent/services", 1, 100_000)
            self.ask_consul(allocation.task, "/v1/agent/checks", 1, 2000)
        return super().scrape()
