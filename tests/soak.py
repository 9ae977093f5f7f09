"""Thousands of short batch allocations: the totals stay exact, and series, maps and memory do not grow.

The client collects its garbage as by default, so most allocations are gone from state.db within seconds.
Afterwards the servers collect theirs, as they would within hours.
"""

import argparse
import time

from allocscope.findings.watch import INTERVAL_SECONDS
from allocscope.model.metrics import RESTART_LOOP_SECONDS
from tests.bench.measure import map_megabytes, print_table, rss_megabytes
from tests.lab import jobs, loads
from tests.lab.agent import Allocscope
from tests.lab.nomad import Cluster
from tests.lab.sandbox import Lab
from tests.lab.support import wait_for

WAVE = 25
SCRAPE_SECONDS = 15
SCRIPT = f"{loads.SHELL_SCAN}; {loads.SHELL_SCAN}; sync local"
# What each allocation does, by role.
EXPECTED = {
    ("task_starts_total", "task"): 1,
    ("proc_scans_total", "task"): 2,
    ("fsyncs_total", "task"): 1,
}


def series_of_allocations(scrape):
    return sum(bool(sample.labels.get("alloc_id")) for each in scrape.samples.values() for sample in each)


class Watch:
    """Scrapes as Prometheus would, and keeps a row for every second minute."""

    def __init__(self, agent):
        self.agent, self.started = agent, time.monotonic()
        self.scrapes, self.rows = 0, []

    def note(self, moment, scrape):
        series = sum(map(len, scrape.samples.values()))
        per_allocation = series_of_allocations(scrape)
        memory = (f"{read(self.agent.pid):.1f} MB" for read in (rss_megabytes, map_megabytes))
        self.rows.append([moment, int(scrape.sum("node_task_starts_total")), series, per_allocation, *memory])

    def tick(self):
        if time.monotonic() >= self.started + self.scrapes * SCRAPE_SECONDS:
            self.latest = self.agent.scrape()
            if self.scrapes % 8 == 0:
                self.note(f"{self.scrapes * SCRAPE_SECONDS // 60} min", self.latest)
            self.scrapes += 1

    def sleep_until(self, moment):
        while time.monotonic() < moment:
            self.tick()
            time.sleep(0.5)

    def all_have_expired(self):
        self.sleep_until(time.monotonic() + SCRAPE_SECONDS)
        return not self.latest.sum("allocations") and not series_of_allocations(self.latest)


def run_wave(cluster, watch):
    child = {"ID": cluster.post("/v1/job/churn/dispatch", {"JobID": "churn"})["DispatchedJobID"]}

    def complete():
        watch.tick()
        return [each["ClientStatus"] for each in cluster.allocations(child)] == ["complete"] * WAVE

    wait_for(complete, "a wave to finish", timeout=300, interval=0.3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocations", type=int, default=3000)
    parser.add_argument("--minutes", type=float, default=20, help="spread them over this time")
    parser.add_argument("--no-expiry", action="store_true", help="do not wait for the series to expire")
    args = parser.parse_args()
    waves = args.allocations // WAVE
    with Lab() as lab:
        cluster = Cluster(lab, client_config="client { gc_max_allocs = 50 }")
        watch = Watch(Allocscope(lab))
        cluster.submit(jobs.batch("churn", SCRIPT, count=WAVE, memory=16) | {"ParameterizedJob": {}})
        for wave in range(waves):
            watch.sleep_until(watch.started + 60 * args.minutes * wave / waves)
            run_wave(cluster, watch)
        watch.note("last one ended", watch.agent.scrape())
        # A task's start is remembered for longer than its series, to tell a restart loop.
        starts_expire_at = time.monotonic() + RESTART_LOOP_SECONDS
        cluster.client.request("/v1/client/gc")
        cluster.server.request("/v1/system/gc", method="PUT")
        watch.agent.expect(0, "allocations", state="live")
        watch.note("collected", scrape := watch.agent.expect(0, "allocations", state="terminal"))
        if not args.no_expiry:
            # The agent reads a long list of allocations again only after a long pause.
            wait_for(watch.all_have_expired, "the allocations to expire", timeout=20 * 60, interval=0)
            watch.sleep_until(max(time.monotonic(), starts_expire_at) + INTERVAL_SECONDS + SCRAPE_SECONDS)
            watch.note("expired", scrape := watch.agent.scrape())
    print_table(["Time", "Allocations", "Series", "Of them per allocation", "RSS", "Maps"], *watch.rows)
    totals = [
        [name, role, scrape.sum(f"job_{name}", nomad_job="churn", role=role), each * waves * WAVE]
        for (name, role), each in EXPECTED.items()
    ]
    for role in ("task", "executor", "logmon"):
        sums = (scrape.sum(f"{level}_cpu_seconds_total", role=role) for level in ("job", "node"))
        totals.append(["cpu_seconds_total, beside the node's", role, *sums])
    print_table(["Job total", "Role", "Counted", "Truth"], *totals)
    print(
        "Dropped:", {table: n for table, n in scrape.by("dropped_total", "table").items() if n} or "nothing"
    )
    assert all(counted == truth for _, _, counted, truth in totals), "a job total is not exact"


if __name__ == "__main__":
    main()
