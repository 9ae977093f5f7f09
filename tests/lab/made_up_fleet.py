"""Made-up nodes that serve every metric the dashboards read, and their history for a Prometheus."""

import re
import uuid

from allocscope.model import metrics
from allocscope.model.owner import Owner
from tests.lab import synthetic
from tests.lab.prometheus import Prometheus
from tests.lab.synthetic import AGENT, SECOND

INTERVAL, SCRAPES = 15, 81
START = 1_750_000_200
END = START + INTERVAL * (SCRAPES - 1)
CORES = 8
PER_ALLOCATION = {metrics.PREFIX + metric.name for metric in metrics.TABLE if metric.level == "alloc"}
SAMPLE = re.compile(r"^(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)


class Node(synthetic.Host):
    """A healthy node. `advance` lets one scrape interval pass."""

    def __init__(self, name, clients=1):
        super().__init__("1.11.3")
        self.name, self.cores_of, self.findings = name, {AGENT: 0.1}, set()
        self.probes = dict.fromkeys(metrics.PROBES, 1)
        replace, disk = self.ledger.replace, ("alloc", "vda")
        replace(
            metrics.NODE_INFO,
            {(str(uuid.uuid5(uuid.NAMESPACE_DNS, f"{name}{n}")), name, "1.11.3"): 1 for n in range(clients)},
        )
        replace(metrics.PROBE_READ_SECONDS, {("usage",): 10**6})
        for metric, value in (
            (metrics.HOST_CORES, CORES),
            (metrics.HOST_MEMORY, 32 << 30),
            (metrics.HOST_MEMORY_AVAILABLE, 24 << 30),
        ):
            replace(metric, {(): value})
        replace(metrics.DISK_SIZE, {disk: 100 << 30})
        replace(metrics.DISK_AVAILABLE, {disk: 60 << 30})

    def run(self, job, cores=0.0, task="main", *, measured=True, **options):
        """An allocation whose task uses that many cores, and 48 MiB of its 128."""
        allocation = self.allocate(job, task, **options)
        self.gauges[metrics.TASK_MEASURED][allocation.task] = int(measured)
        if not measured:
            self.gauges[metrics.TASK_UNMEASURED][allocation.task] = 1
            del self.pids[allocation.task], self.gauges[metrics.MEMORY_ANON][allocation.task]
            return allocation
        self.cores_of |= {allocation.task: cores, allocation.executor: 0.001}
        for metric, mebibytes in (
            (metrics.MEMORY_UNRECLAIMABLE, 48),
            (metrics.MEMORY_PEAK, 64),
            (metrics.MEMORY_LIMIT, 128),
        ):
            self.gauges[metric][allocation.task] = mebibytes << 20
        return allocation

    def find(self, kind, cause, severity, role, job="", process=""):
        self.findings.add(
            (kind, cause, severity, role, "default" * bool(job), job, "group" * bool(job), process)
        )

    def advance(self):
        for owner, cores in self.cores_of.items():
            self.use_cpu(owner, cores * INTERVAL)
            self.charge(metrics.CPU_WAIT_SECONDS, owner, cores * INTERVAL * SECOND / 100)
        busy = round(sum(self.cores_of.values()) * INTERVAL * SECOND)
        self.ledger.count(metrics.HOST_CPU_SECONDS, busy, "busy")
        self.ledger.count(metrics.HOST_PRESSURE, busy // 100, "cpu", "some")
        self.ledger.count(metrics.DISK_BUSY, SECOND // 10, "alloc", "vda")
        self.ledger.replace(metrics.ALLOCATIONS, {("live",): len(self.gauges[metrics.CPU_RESERVED])})
        self.ledger.replace(metrics.FINDING, dict.fromkeys(self.findings, 1))
        self.clock += INTERVAL

    def samples(self, level="alloc"):
        """The name, the labels and the value of each series."""
        for name, labels, value in SAMPLE.findall(self.scrape().decode()):
            if level == "alloc" or name not in PER_ALLOCATION:
                # The made-up hosts number their allocations alike.
                yield (
                    name,
                    re.sub(
                        r'alloc_id="(?!")',
                        rf"\g<0>{uuid.uuid5(uuid.NAMESPACE_DNS, self.name).hex[:2]}",
                        labels,
                    ),
                    value,
                )


def scraped(node, instance, number, level="alloc", **target_labels):
    """One scrape as OpenMetrics lines, with the target's labels added as Prometheus adds them."""
    target = "".join(f'{name}="{value}",' for name, value in {"job": "allocscope", **target_labels}.items())
    for name, labels, value in [*node.samples(level), ("up", "", "1")]:
        for clashing in target_labels:
            labels = re.sub(rf'\b{clashing}="",?', "", labels).rstrip(",")
            labels = re.sub(rf"\b{clashing}=", f"exported_{clashing}=", labels)
        every = f'{target}instance="{instance}",{labels}'.rstrip(",")
        yield f"{name}{{{every}}} {value} {START + number * INTERVAL}\n"


def prometheus_with(lab, lines):
    path = lab.directory / f"history-{len(lab.services)}.txt"
    path.write_text("".join([*lines, "# EOF\n"]))
    return Prometheus(lab, backfill=path)


def healthy_fleet():
    nodes = [Node(f"client-{number}") for number in range(1, 4)]
    for index, node in enumerate(nodes):
        node.run("storefront", 0.3 + index / 10, mhz=1000)
        node.run("idle", mhz=100)
        node.cores_of[Owner("host", process="sshd")] = 0.002
    for number in range(SCRAPES):
        for node in nodes:
            node.advance()
            yield from scraped(node, f"{node.name}:14646", number)


ODD_NAME = "x&y=1#z+%20"


def troubled_fleet():
    """One node for each way of being wrong or unknown."""
    names = ("scanning", "starved", "blind", "gone", "podman", "clashing", "healthy")
    nodes = scanning, starved, blind, gone, podman, _, _ = [Node(name) for name in names]
    for node in nodes:
        node.run("storefront", 0.3, mhz=1000)
    scanners = [scanning.run("legacy-workers", 0.001) for _ in range(3)]
    scanning.find("proc-scans", "executors", "warning", "executor", "legacy-workers")
    scanning.find("terminal-evals", "", "info", "", "nightly-backup")
    starved.run("transcoder", 7)
    starved.run(ODD_NAME, 0.5)
    starved.find("cpu-starved", "over-reservation", "critical", "task", "transcoder")
    starved.find("cpu-over-reservation", "", "info", "task", ODD_NAME)
    starved.cores_of[Owner("host", process="backup")] = 0.1
    starved.find("disk-io", "writes", "warning", "host", process="backup")
    blind.probes["consul"] = 0
    blind.ledger.replace(metrics.FINDING_UNKNOWN, {("consul-polling",): 1})
    podman.run("containers", measured=False, mhz=2000)
    for number in range(SCRAPES):
        for allocation in scanners:
            scanning.charge(metrics.PROC_SCANS, allocation.executor, 3)
        if number % 20 == 10:
            scanning.ledger.count(metrics.NODE_UPDATE_EVALS, 1, "default", "nightly-backup", "terminal")
        for node in nodes:
            node.advance()
            if node is gone and number > 70:
                yield f'up{{job="allocscope",instance="gone:14646"}} 0 {START + number * INTERVAL}\n'
            else:
                labels = {"role": "client"} if node.name == "clashing" else {}
                yield from scraped(node, f"{node.name}:14646", number, **labels)
