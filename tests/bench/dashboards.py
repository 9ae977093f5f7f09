"""How long each panel of the fleet dashboard takes, over an hour of 1,000 nodes in a real Prometheus."""

import hashlib
import os
import random
import re
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from allocscope.exporter.render import render_ledger, render_process
from allocscope.model import metrics
from allocscope.model.owner import Owner
from tests.lab import grafana, programs, synthetic
from tests.lab.made_up_fleet import Node
from tests.lab.prometheus import Prometheus
from tests.lab.sandbox import Lab

NODES, JOBS_PER_NODE, ALLOCATIONS_PER_NODE, JOBS = 1000, 20, 40, 400
INTERVAL, SECONDS = 15, 3600
# In one of Prometheus's two-hour blocks, with five minutes for the first rates.
START = 1_750_003_200
TIMES = range(START, START + SECONDS + 301, INTERVAL)
# Rates by job are read for the last five minutes only. Writing less of them keeps the import short.
RECENT_SCRAPES = 25
RUNS = 3
AGENT_ROUTES = (
    "/v1/agent/services",
    "/v1/agent/checks",
    "/v1/agent/self",
    "/v1/kv/:key",
    "/v1/status/leader",
)


def typical_node(number):
    """A node whose counters hold one second of load. Every tenth has all the troubles."""
    host, chance = Node(f"node-{number}"), random.Random(number)
    troubled = number % 10 == 0
    jobs = [f"job-{each}" for each in chance.sample(range(JOBS), JOBS_PER_NODE)]
    host.ledger.replace(metrics.ALLOCATIONS, {("live",): ALLOCATIONS_PER_NODE, ("terminal",): 10})
    host.sync(4 if troubled else 1)
    for route in AGENT_ROUTES:
        host.ask_consul(synthetic.AGENT, route, 1)
    host.ask_consul(synthetic.AGENT, "/v1/agent/check/update/:id", 1, method="PUT")
    host.gauges[metrics.CONSUL_CONNECTIONS][synthetic.AGENT] = chance.randrange(5, 60)
    owners = [synthetic.AGENT, Owner("consul"), *(Owner("host", process=f"daemon-{n}") for n in range(20))]
    for index in range(ALLOCATIONS_PER_NODE):
        job = jobs[index % JOBS_PER_NODE]
        allocation = host.run(job, mhz=random.Random(job).choice((100, 500, 2000)))
        owners += allocation.pids
        host.use_cpu(allocation.task, chance.random() * (1 if troubled else 0.25))
        host.charge(metrics.TASK_STARTS, allocation.task, 1)
        host.charge(metrics.STATEDB_REWRITES, allocation.agent, 1, "alloc")
        host.charge(metrics.DISK_WRITTEN, allocation.logmon, 4096)
        host.charge(metrics.DISK_READ, allocation.task, 4096)
        if troubled or index % 5 == 0:
            host.ask_consul(allocation.task, "/v1/agent/services", 1, 50_000)
        if troubled:
            host.charge(metrics.PROC_SCANS, allocation.executor, 1)
            host.charge(metrics.PROC_OPENS, allocation.executor, 300)
            host.ledger.count(metrics.NODE_UPDATE_EVALS, 1, "default", jobs[index % 5], "terminal")
    if troubled:
        host.charge(metrics.OOM_KILLS, allocation.task, 1)
        host.charge(metrics.TASK_LOOP_STARTS, allocation.task, 1)
        host.find("proc-scans", "executors", "warning", "executor", job)
    for owner in owners:
        host.use_cpu(owner, chance.random() / 200)
        host.charge(metrics.CPU_WAIT_SECONDS, owner, chance.randrange(1, 10**6))
    for file in ("state.db", "other"):
        host.ledger.histogram(metrics.FSYNC_DURATION, file)
    for role, route in [("agent", route) for route in AGENT_ROUTES] + [("task", AGENT_ROUTES[0])]:
        host.ledger.histogram(metrics.CONSUL_DURATION, role, route)
    host.advance()
    host.scrape()
    return host


def samples(host, level):
    text = b"".join([*render_ledger(host.ledger, level), render_process(host.started_at)]).decode()
    return re.findall(r"^(\w+)(?:\{(.*)\})? (\S+)$", text, re.MULTILINE)


def write_history(path, names):
    """Only the metrics in `names`, which keeps the import short."""
    chance = random.Random(0)
    # Uneven steps, since a steady counter would compress, and so read, unrealistically well.
    shape = [moment - START + chance.random() * INTERVAL / 2 for moment in TIMES]
    with path.open("w") as file:
        for number in range(NODES):
            for name, labels, text in [*samples(typical_node(number), "job"), ("up", "", "1")]:
                if name not in names:
                    continue
                series = (
                    f'{name}{{job="allocscope",instance="node-{number}:14646"{"," * bool(labels)}{labels}}} '
                )
                if name.endswith("_total"):
                    rate = float(text)
                    points = [
                        f"{rate * age:.6f} {moment}\n" for age, moment in zip(shape, TIMES, strict=True)
                    ]
                else:
                    points = [f"{text} {moment}\n" for moment in TIMES]
                if name.startswith("allocscope_job_") and not name.endswith(("kills_total", "starts_total")):
                    points = points[-RECENT_SCRAPES:]
                file.write(series + series.join(points))
        file.write("# EOF\n")


def cached_blocks():
    queries = " ".join(
        each["expr"] for panel in grafana.panels(grafana.load("fleet")) for each in panel["targets"]
    )
    names = set(re.findall(r"(\w+)\{", queries))
    key = hashlib.sha256(Path(__file__).read_bytes() + " ".join(sorted(names)).encode()).hexdigest()[:12]

    def fill(directory):
        for outdated in set(directory.parent.glob("*/")) - {directory}:
            shutil.rmtree(outdated)
        history = directory / "history.txt"
        try:
            write_history(history, names)
            importer = [programs.promtool(), "tsdb", "create-blocks-from", "--quiet", "openmetrics"]
            subprocess.run([*importer, history, directory / "data"], check=True)
        finally:
            history.unlink()

    # One level down, where it is not taken for a program and copied into the guests.
    (programs.CACHE / "fleet-backfill").mkdir(parents=True, exist_ok=True)
    return programs.cached(f"fleet-backfill/{key}", fill) / "data"


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def measure(prometheus, action):
    """The median time, Prometheus's mean CPU time, and the result."""
    times, cpu_before = [], cpu_seconds(prometheus.pid)
    for _ in range(RUNS):
        started = time.perf_counter()
        result = action()
        times.append(time.perf_counter() - started)
    return statistics.median(times), (cpu_seconds(prometheus.pid) - cpu_before) / RUNS, result


def main():
    os.nice(10)
    blocks = cached_blocks()
    with Lab() as lab:
        prometheus = Prometheus(lab)
        prometheus.stop()
        shutil.copytree(blocks, prometheus.data_dir, dirs_exist_ok=True)
        prometheus.start()

        def open_page():
            return grafana.Page(prometheus, "fleet", TIMES[-1], SECONDS, INTERVAL)

        def evaluate(name):
            return [prometheus.query(rule["expr"], time=TIMES[-1]) for rule in grafana.rules(name)]

        page = open_page()
        assert page.figure("Nodes") == NODES
        actions = {
            "All variables": lambda: open_page().options.values(),
            **{f"{each['title']} ({each['type']})": lambda each=each: page.run(each) for each in page.panels},
            "All alert rules": lambda: evaluate("alerts"),
            "All recording rules": lambda: evaluate("recording"),
        }
        print(f"{NODES} nodes, each with {ALLOCATIONS_PER_NODE} allocations of {JOBS_PER_NODE} jobs.\n")
        print("| Panel | Series returned | Time | Prometheus's CPU |\n|---|--:|--:|--:|")
        for name, action in actions.items():
            seconds, cpu, results = measure(prometheus, action)
            print(f"| {name} | {sum(map(len, results))} | {seconds:.2f} s | {cpu:.2f} s |", flush=True)

    print("\n| Level | Series of one such node |\n|---|--:|")
    for level in metrics.LEVELS:
        print(f"| {level} | {len(samples(typical_node(1), level))} |")


if __name__ == "__main__":
    main()
