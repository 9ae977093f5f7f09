"""CPU, memory, disk and OOM kills against getrusage, /proc and Nomad's own figures; sums by job and node."""

import os
import signal
import statistics
import time
from pathlib import Path

import pytest

from tests.lab import jobs, loads, truth
from tests.lab.host import Host
from tests.lab.puppet import run_puppet
from tests.lab.support import SLOWDOWN, eventually, wait_for


@pytest.fixture(scope="module")
def host(module_lab):
    return Host(module_lab, client_config="telemetry { publish_allocation_metrics = true }")


@pytest.fixture(params=["raw_exec", "exec"])
def puppet(host, request):
    puppet = run_puppet(host.cluster, request.param, memory=256)
    truth.assert_processes_named(host.agent, host.cluster, puppet)
    return puppet


@pytest.fixture
def spinner(host, request):
    """The labels of a steady task with one thread, under the driver that the test names."""
    job = loads.cpu_over_reservation(f"steady-{request.param}", share=0.5, driver=request.param)
    [alloc] = host.cluster.run(job)
    yield {"role": "task", "alloc_id": alloc}
    host.cluster.stop_job(job)


# This comes first: it holds only until an owner expires, five minutes after its end.
def test_node_sums_equal_their_owners(host, puppet):
    truth.assert_all_signals_counted(host.agent, puppet)
    scrape = host.agent.scrape()
    for name in (
        "consul_requests_total",
        "fsyncs_total",
        "proc_scans_total",
        "cpu_seconds_total",
        "memory_rss_bytes",
    ):
        assert scrape.by(f"node_{name}", "role") == pytest.approx(scrape.by(name, "role"))


def test_cpu_of_short_lived_children_is_within_two_percent_of_getrusage(host, puppet):
    charged, used = host.agent.scrape().sum("cpu_seconds_total", **puppet.labels), puppet.usage()["cpu"]
    puppet.burn(seconds=0.1)
    puppet.fork_children(count=50, seconds=0.01)
    puppet.shell("for n in $(seq 200); do /bin/busybox true; done")
    used = puppet.usage()["cpu"] - used

    def check(scrape):
        assert scrape.sum("cpu_seconds_total", **puppet.labels) - charged == pytest.approx(used, rel=0.02)

    host.agent.eventually(check)


@pytest.mark.parametrize("spinner", ["raw_exec"], indirect=True)
def test_cpu_and_wait_lie_between_two_readings_of_schedstat(host, spinner):
    [pid] = wait_for(lambda: host.agent.scrape().pids(**spinner), "the task's PID")

    def schedstat():
        return [int(field) / 1e9 for field in Path(f"/proc/{pid}/schedstat").read_text().split()[:2]]

    before = wait_for(lambda: schedstat()[0] > 0.5 and schedstat(), "half a second of CPU")

    def check(scrape):
        charged = [scrape.sum(name, **spinner) for name in ("cpu_seconds_total", "cpu_wait_seconds_total")]
        for low, value, high in zip(before, charged, schedstat(), strict=True):
            assert 0 < low <= value <= high

    host.agent.eventually(check)


def test_all_owners_together_are_within_three_percent_of_the_machines_busy_time(host):
    def read():
        """The kernel times idleness. Its busy columns only count ticks, which a starved guest misses."""
        scrape = host.agent.scrape()
        idle, iowait, _irq, _softirq, steal = map(int, Path("/proc/stat").read_text().split()[4:9])
        busy = time.monotonic() * os.cpu_count() - (idle + iowait + steal) / os.sysconf("SC_CLK_TCK")
        return busy, scrape.sum("node_cpu_seconds_total")

    puppet = run_puppet(host.cluster)
    busy_before, charged_before = read()

    def check_a_longer_window():
        """The two readings are not simultaneous, which matters less as the window grows."""
        puppet.fork_children(count=int(100 * SLOWDOWN**0.5), seconds=0.05, at_once=2)
        busy, charged = read()
        assert charged - charged_before == pytest.approx(busy - busy_before, rel=0.03)

    eventually(check_a_longer_window, timeout=30)


# On cgroup v1 Nomad reports 0 MHz for a raw_exec task.
@pytest.mark.parametrize("spinner", ["exec"], indirect=True)
def test_megahertz_are_within_five_percent_of_nomads(host, spinner):
    path = f"/v1/client/allocation/{spinner['alloc_id']}/stats"
    megahertz = {}

    def nomad_has_reported(times):
        stats = host.cluster.client.request(path)
        if figure := stats["ResourceUsage"]["CpuStats"]["TotalTicks"]:
            megahertz[stats["Timestamp"]] = figure
        return len(megahertz) >= times

    def read_after(reports):
        wait_for(lambda: nomad_has_reported(reports), "Nomad's figures")
        return time.monotonic(), host.agent.scrape()

    def check_a_longer_window():
        end, last = read_after(len(megahertz) + int(5 * SLOWDOWN**0.5))
        seconds = last.sum("cpu_seconds_total", **spinner) - first.sum("cpu_seconds_total", **spinner)
        ours = seconds / (end - start) * last.value("node_core_hertz")
        assert ours == pytest.approx(statistics.mean(list(megahertz.values())[2:]) * 1e6, rel=0.05)

    start, first = read_after(2)
    eventually(check_a_longer_window, timeout=30)


def test_memory_equals_proc_status(host, puppet):
    puppet.hold_memory(megabytes=100)

    def check(scrape):
        for role in ("task", "executor", "logmon"):
            owner = {"role": role, "alloc_id": puppet.alloc_id}
            [pid] = scrape.pids(**owner)
            status = truth.status(pid)
            for name, field in ("rss", "VmRSS"), ("anon", "RssAnon"), ("swap", "VmSwap"):
                # The kernel itself keeps these per CPU, and adds them up only now and then.
                expected = pytest.approx(int(status[field]) * 1024, abs=os.cpu_count() << 19)
                assert scrape.sum(f"memory_{name}_bytes", **owner) == expected

    assert host.agent.eventually(check).sum("memory_anon_bytes", **puppet.labels) > 100 << 20


def test_disk_bytes_equal_getrusage(host, puppet):
    scrape, before = host.agent.scrape(), puppet.usage()
    puppet.write_and_read_back(path="large", megabytes=8)
    puppet.shell('/bin/busybox dd if=/dev/zero of="$NOMAD_TASK_DIR/by-child" bs=1M count=4 conv=fsync')
    after = puppet.usage()
    for direction, least in ("read", 8 << 20), ("written", 12 << 20):
        name, moved = f"disk_{direction}_bytes_total", after[direction] - before[direction]
        assert moved >= least
        host.agent.expect(scrape.sum(name, **puppet.labels) + moved, name, **puppet.labels)


def test_oom_kill_counts_and_another_kill_does_not(host):
    killed = run_puppet(host.cluster, "exec")
    os.kill(killed.pid, signal.SIGKILL)
    host.cluster.wait(killed.job, "failed")
    job = loads.out_of_memory()
    [alloc] = host.cluster.run(job, "failed")
    host.agent.expect(
        {("task", alloc, "resize"): 1}, "oom_kills_total", "role", "alloc_id", "task", role="task"
    )
    host.agent.expect({job["ID"]: 1}, "job_oom_kills_total", "nomad_job")


def test_restarts_count_as_starts(host):
    policy = {"Attempts": 2, "Delay": 10**8, "Interval": 10**13, "Mode": "fail"}
    [alloc] = host.cluster.run(
        jobs.job("thrice", jobs.task("main", "exit 1"), group={"RestartPolicy": policy}), "failed"
    )
    host.agent.expect(3, "task_starts_total", role="task", alloc_id=alloc)


@pytest.mark.parametrize("driver", ["raw_exec", "exec"])
def test_job_totals_hold_tasks_that_ended_between_two_scrapes(host, driver):
    script = f"{loads.SHELL_SCAN}; " * 3 + "/bin/busybox wget -q -O - http://127.0.0.1:8500/v1/status/leader"
    job = jobs.batch(f"brief-{driver}", script, driver, count=6, memory=64)
    allocs = host.cluster.run(job)
    labels = {"namespace": "default", "nomad_job": job["ID"], "task_group": "group", "role": "task"}
    for name, each in ("task_starts_total", 1), ("proc_scans_total", 3), ("consul_requests_total", 1):
        host.agent.expect(each * len(allocs), f"job_{name}", **labels)

    def check(scrape):
        for role in ("task", "executor", "logmon"):
            by_alloc = [scrape.value("cpu_seconds_total", role=role, alloc_id=alloc) for alloc in allocs]
            by_job = scrape.value("job_cpu_seconds_total", **labels | {"role": role})
            assert by_job == pytest.approx(sum(by_alloc))

    host.agent.eventually(check)


def test_levels_leave_out_allocations_and_then_jobs(host):
    puppet = run_puppet(host.cluster)
    puppet.list_directory(times=2)
    host.agent.expect(2, "job_proc_scans_total", nomad_job=puppet.job["ID"])
    by_alloc, by_job, by_node = (host.agent.scrape(level) for level in ("alloc", "job", "node"))
    assert puppet.alloc_id in by_alloc.text
    assert (
        "alloc_id=" not in by_job.text and by_job.sum("job_proc_scans_total", nomad_job=puppet.job["ID"]) == 2
    )
    assert "alloc_id=" not in by_node.text
    # A finding names its culprit at every level.
    assert {name for name in by_node.samples if "nomad_job" in by_node.select(name)[0].labels} <= {"finding"}
    assert (
        len({scrape.value("node_proc_scans_total", role="task") for scrape in (by_alloc, by_job, by_node)})
        == 1
    )
