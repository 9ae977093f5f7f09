"""A Nomad client that suffers from many loads at once, watched by allocscope and Prometheus."""

import os

from tests.lab import loads, programs
from tests.lab.agent import Allocscope
from tests.lab.consul import Consul
from tests.lab.nomad import Cluster
from tests.lab.prometheus import Prometheus, scrape_config
from tests.lab.support import wait_for

CORE_MHZ = 2500


class Scenario:
    """Starts at once, and returns when every load runs and Prometheus has seen it.

    `jobs` and `allocs` give the job and the allocation ids behind each kind of finding. Nomad 1.3.14 can have
    them all at once. Only the jobs behind "proc-scans" and "terminal-evals" use raw_exec, since each raw_exec
    executor here scans /proc. `before` is called with the scenario before the loads start.
    """

    def __init__(
        self, lab, finished_allocations=200, progress=lambda step: None, before=lambda scenario: None
    ):
        self.lab = lab
        self.jobs = {
            "terminal-evals": loads.finished_batch(count=finished_allocations),
            "consul-polling": loads.consul_polling(),
            "proc-scans": loads.proc_scans(),
            "cpu-over-reservation": loads.cpu_over_reservation(),
            "cpu-under-reservation": loads.cpu_under_reservation(),
            "statedb-syncs": loads.statedb_syncs(),
            "memory-near-limit": loads.near_memory_limit(),
        }
        self.allocs = {}

        progress("Fetching Nomad, Consul and Prometheus, unless they are cached")
        programs.nomad(programs.OLDEST_NOMAD), programs.consul(), programs.prometheus()

        progress(f"Starting Consul and Nomad {programs.OLDEST_NOMAD}")
        self.consul = Consul(lab)
        loads.fill_consul(self.consul)
        compute = f"client {{ cpu_total_compute = {CORE_MHZ * os.cpu_count()} }}"
        self.cluster = Cluster(lab, programs.OLDEST_NOMAD, no_cgroups=True, client_config=compute)

        progress(f"Giving the client a past: {finished_allocations} finished batch allocations")
        self.allocs["terminal-evals"] = self.cluster.run(self.jobs["terminal-evals"], timeout=180)

        progress("Starting allocscope and Prometheus")
        self.agent = Allocscope(lab)
        self.prometheus = Prometheus(lab, [scrape_config(self.agent.address)])
        self.wait_for_series("up == 1")

        before(self)

        progress("Starting the noisy jobs")
        services = {kind: job for kind, job in self.jobs.items() if kind not in self.allocs}
        for job in services.values():
            self.cluster.submit(job)
        crash_loop = services.pop("statedb-syncs")
        for kind, job in services.items():
            self.allocs[kind] = self.cluster.wait(job)
        self.allocs["statedb-syncs"] = [each["ID"] for each in self.cluster.allocations(crash_loop)]
        self.cause_oom()
        self.toggle_eligibility()

        progress("Waiting until Prometheus has seen each load")
        for counter in ("consul_requests", "proc_scans", "task_starts", "cpu_seconds"):
            self.wait_for_series(f"rate(allocscope_job_{counter}_total[1m]) > 0")
        self.wait_for_series("allocscope_job_oom_kills_total > 0")
        self.wait_for_series('allocscope_node_update_evals_total{allocs="terminal"} > 0')

    def wait_for_series(self, expression):
        return wait_for(lambda: self.prometheus.query(expression), expression, interval=0.5)

    def toggle_eligibility(self, times=3):
        """Each time makes one needless evaluation of the finished batch job."""
        for _ in range(times):
            self.cluster.set_eligible(False)
            self.cluster.set_eligible(True)

    def starve(self):
        """This takes a whole core, so it is not among the loads that always run."""
        self.jobs["cpu-starved"] = loads.on_one_core("checkout", cpu=100)
        self.jobs["cpu-taker"] = loads.on_one_core("reindex", cpu=500)
        for kind in ("cpu-starved", "cpu-taker"):
            self.allocs[kind] = self.cluster.run(self.jobs[kind])

    def cause_oom(self):
        """One more OOM kill, in a new allocation of the same job."""
        earlier = self.allocs.setdefault("oom", [])
        job = self.jobs["oom"] = {**loads.out_of_memory(), "Meta": {"run": str(len(earlier))}}
        self.cluster.submit(job)

        def newly_failed():
            failed = {
                each["ID"] for each in self.cluster.allocations(job) if each["ClientStatus"] == "failed"
            }
            return failed - set(earlier)

        earlier += wait_for(newly_failed, "an OOM kill")
