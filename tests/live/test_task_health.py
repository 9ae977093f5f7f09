"""Memory, throttling, processes, disks and the host, against the kernel's files and what the tasks did."""

import os
import uuid
from pathlib import Path

import pytest

from tests.lab import jobs, programs, shell_task
from tests.lab.agent import Allocscope
from tests.lab.nomad import Cluster
from tests.lab.shell_task import MB
from tests.lab.support import wait_for

DRIVERS = ("raw_exec", "exec")


class Site:
    def __init__(self, lab):
        self.lab = lab
        self.agent = Allocscope(lab)
        self.cluster = Cluster(lab)
        self.tasks = shell_task.start(self.cluster, self.agent, dict.fromkeys(DRIVERS))


@pytest.fixture(scope="module")
def site(module_lab):
    return Site(module_lab)


@pytest.fixture(params=DRIVERS)
def task(site, request):
    return site.tasks[request.param]


@pytest.mark.parametrize("check", shell_task.CHECKS)
def test_against_the_kernel(task, check):
    check(task)


def test_a_peak_below_the_cgroups_record(site):
    """Page cache sets the record. Nobody scrapes while the memory is held."""
    task = site.tasks["exec"]
    task.run("$b dd if=/dev/zero of=filler bs=1M count=140 conv=fsync")
    before = task.value(task.agent.scrape(), "task_memory_peak_bytes")
    task.run("$b dd if=/dev/zero bs=90M count=1 | ($b head -c 1; $b sleep 3)")
    after = task.value(task.agent.scrape(), "task_memory_peak_bytes")
    assert after - before == pytest.approx((90 - 64) * MB, abs=3 * MB)


def test_a_nested_cgroup_counts_for_its_task_even_as_it_vanishes(site):
    task = site.tasks["raw_exec"]
    outer, before = task.cgroup("memory"), task.value(task.agent.scrape(), "task_memory_cache_bytes")
    inner = outer / "init.scope"
    inner.mkdir()
    (inner / "cgroup.procs").write_text(str(task.pid))
    task.run("$b dd if=/dev/zero of=nested bs=1M count=4 conv=fsync")
    late = Allocscope(site.lab, port=site.lab.free_port())

    def check(scrape):
        assert task.value(scrape, "task_memory_cache_bytes") == pytest.approx(before + 4 * MB, abs=MB)
        assert task.value(scrape, "task_memory_limit_bytes") == shell_task.LIMIT_MB * MB

    for agent in (site.agent, late):
        agent.eventually(check)
    (outer / "cgroup.procs").write_text(str(task.pid))
    inner.rmdir()
    scrape = late.eventually(check)
    assert task.value(scrape, "task_memory_peak_bytes") < 32 * MB, "a record from before its start"
    assert scrape.by("probe_up", "probe")["cgroups"] == 1
    late.stop()


@pytest.mark.parametrize("name", shell_task.SHARERS)
def test_shared_pages_count_once_without_a_cgroup(site, name):
    pids = shell_task.spawn_python(site.lab, name, shell_task.SHARERS[name])
    shell_task.assert_shared_pages_count_once(site.agent, pids, process=name)


@pytest.mark.parametrize("name", shell_task.SHARERS)
def test_shared_pages_count_once_in_a_task(site, name):
    argv = [programs.system("python3"), *shell_task.python_arguments(shell_task.SHARERS[name])]
    [alloc_id] = site.cluster.run(jobs.service(name, argv))
    pids = wait_for(lambda: site.cluster.output(alloc_id).split(), "its processes")
    shell_task.assert_shared_pages_count_once(site.agent, pids, role="task", alloc_id=alloc_id)


def test_many_threads_and_files_and_their_limit(site):
    source = """
resource.setrlimit(resource.RLIMIT_NOFILE, (20_000, 20_000))
for number in range(10, 20_000, 7):
    os.dup2(0, number)
for _ in range(20):
    threading.Thread(target=signal.pause).start()
print(os.getpid(), flush=True)
"""
    [pid] = shell_task.spawn_python(site.lab, "hoarder", source)
    scrape = site.agent.expect(len(os.listdir(f"/proc/{pid}/fd")), "open_files", process="hoarder")
    assert scrape.value("threads", process="hoarder") == 21
    assert scrape.value("open_files_limit", process="hoarder") == 20_000
    assert not scrape.select("open_files_limit", role="task")


def test_a_task_in_a_shared_cgroup_has_no_figure_from_it(site):
    """A shell poses as an executor that gives its task no cgroup."""
    alloc_id = str(uuid.uuid4())
    (site.lab.directory / "executor").write_text("sleep 86400 & wait")
    site.lab.spawn(["sh", "executor", f"{site.cluster.alloc_dir}/{alloc_id}/main/executor.out"])
    scrape = site.agent.expect(1, "processes", role="task", alloc_id=alloc_id)
    assert scrape.select("memory_anon_bytes", role="task", alloc_id=alloc_id)
    assert not [
        name for name in scrape.samples if "task_memory" in name and scrape.select(name, alloc_id=alloc_id)
    ]


def test_the_host_and_its_disk_lie_between_two_readings_of_the_kernel(site):
    [device] = site.agent.scrape().by("disk_size_bytes", "device")

    def kernel():
        [disk] = [
            line.split() for line in Path("/proc/diskstats").read_text().splitlines() if f" {device} " in line
        ]
        user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
        stalled = Path("/proc/pressure/cpu").read_text().split()[4].removeprefix("total=")
        return int(disk[12]) / 1e3, (user + nice + system + irq + softirq) / 100, int(stalled) / 1e6

    def read():
        low, scrape = kernel(), site.agent.scrape()
        served = (
            scrape.value("disk_busy_seconds_total", directory="alloc"),
            scrape.value("host_cpu_seconds_total", mode="busy"),
            scrape.value("host_pressure_seconds_total", resource="cpu", extent="some"),
        )
        return zip(low, served, kernel(), strict=True)

    first = read()
    site.tasks["raw_exec"].run("$b dd if=/dev/urandom of=busy bs=1M count=32 conv=fsync")
    for (low, served, high), (low_then, served_then, high_then) in zip(read(), first, strict=True):
        assert low - high_then - 1e-6 <= served - served_then <= high - low_then + 1e-6
    scrape = site.agent.scrape()
    assert scrape.value("host_cores") == os.cpu_count()
    assert scrape.value("host_memory_bytes") == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 0 < scrape.value("host_memory_available_bytes") < scrape.value("host_memory_bytes")


def test_a_brief_task_has_a_peak_though_nobody_scraped(site):
    script = "/bin/busybox dd if=/dev/zero bs=40M count=1 | (/bin/busybox head -c 1; /bin/busybox sleep 3)"
    [alloc_id] = site.cluster.run(jobs.batch("brief", script))
    peak = wait_for(lambda: site.agent.scrape().sum("task_memory_peak_bytes", alloc_id=alloc_id), timeout=5)
    assert peak == pytest.approx(41 * MB, abs=2 * MB)


def test_an_ended_task_gives_no_zeros(site, task):
    shell_task.assert_an_ended_task_leaves_only_its_peak(task, site.cluster)
