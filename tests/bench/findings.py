"""What judging costs inside the agent, and how soon `diagnose` answers, on made-up hosts."""

import argparse
import statistics
import subprocess
import time

from allocscope.findings.tuning import Tuning
from allocscope.findings.watch import INTERVAL_SECONDS, Watch
from allocscope.model import metrics
from tests.lab.agent import ALLOCSCOPE
from tests.lab.recording import Recording
from tests.lab.synthetic import SECOND, BusyHost, Host

RUNS = 7


class QuietHost(Host):
    def __init__(self, allocations):
        super().__init__("1.11.3")
        self.allocations = [self.allocate(f"service-{number % 40}") for number in range(allocations)]

    def scrape(self):
        for owner in self.pids:
            self.use_cpu(owner, 0.002)
            self.charge(metrics.CPU_WAIT_SECONDS, owner, SECOND / 1000)
        return super().scrape()


def with_cgroups(host):
    for allocation in host.allocations:
        host.gauges[metrics.MEMORY_LIMIT][allocation.task] = 128 << 20
        host.gauges[metrics.MEMORY_UNRECLAIMABLE][allocation.task] = 70 << 20
        for owner in allocation.pids:
            for metric, value in ((metrics.PROCESSES, 1), (metrics.THREADS, 9), (metrics.OPEN_FILES, 20)):
                host.gauges[metric][owner] = value
    return host


def median_seconds(clock, work):
    def once():
        started = clock()
        work()
        return clock() - started

    return statistics.median(once() for _ in range(RUNS))


def measure(name, host):
    with Recording(with_cgroups(host), None).run(9) as recording:
        watch = Watch(Tuning.from_flags((), ()), "", host.clock)
        judging = median_seconds(
            time.process_time, lambda: watch.judge(recording.recorder.window, host.clock)
        )
        verdict = watch.judge(recording.recorder.window, host.clock)
        # A made-up host is slow to render, which a real agent does not do for this.
        host.scrape = lambda: b""
        with recording.serving() as url:

            def diagnose():
                result = subprocess.run([ALLOCSCOPE, "diagnose", f"--agent={url}"], capture_output=True)
                assert result.returncode in (0, 1), result.stderr

            answering = median_seconds(time.perf_counter, diagnose)
    print(
        f"| {name} | {len(verdict.findings)} | {1000 * judging:.1f} ms |"
        f" {judging / INTERVAL_SECONDS:.3%} | {answering:.2f} s |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocations", type=int, nargs="+", default=[10, 500])
    print(
        "| Host | Findings | CPU for one verdict | Of a core | `diagnose`, start to exit"
        " |\n|---|---|---|---|---|"
    )
    for allocations in parser.parse_args().allocations:
        measure(f"{allocations} allocations, quiet", QuietHost(allocations))
        measure(f"{allocations} allocations, all with troubles", BusyHost(allocations, seconds=10))


if __name__ == "__main__":
    main()
