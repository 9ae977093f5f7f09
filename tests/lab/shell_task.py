"""A task that runs shell commands on request, under any driver, and checks against the kernel's files."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.lab import cgroups, jobs, programs, truth
from tests.lab.support import eventually, wait_for

MB = 1 << 20
LIMIT_MB = 128
SCRIPT = """
b=/bin/busybox; cd "$NOMAD_TASK_DIR"; $b mkfifo commands never
exec 3<>commands 4<>never; while read -r command <&3; do eval "$command"; echo >> done; done
"""
# Each prints the PIDs whose proportional sizes add up to the truth, and then waits.
SHARERS = {
    "forks": """
held = b"x" * (64 << 20)
print(os.getpid(), *[os.fork() or signal.pause() for _ in range(8)], flush=True)
""",
    "clone-vm": """
held, libc, stacks = b"x" * (64 << 20), ctypes.CDLL(None), ctypes.create_string_buffer(5 << 16)
for number in range(1, 5):
    top = ctypes.c_void_p(ctypes.addressof(stacks) + (number << 16))
    assert libc.clone(libc.pause, top, 0x100 | signal.SIGCHLD, None) > 0
print(os.getpid(), flush=True)
""",
    "sessions": """
pool, (done, tell) = mmap.mmap(-1, 48 << 20), os.pipe()
def session():
    for at in range(0, len(pool), 4096):
        pool[at] = 1
    private = b"x" * (4 << 20)
    os.write(tell, b".")
    signal.pause()
pids = [os.fork() or session() for _ in range(6)]
for _ in pids:
    os.read(done, 1)
print(os.getpid(), *pids, flush=True)
""",
}


class ShellTask:
    def __init__(self, cluster, agent, job):
        [alloc_id] = cluster.wait(job, "running")
        name = job["TaskGroups"][0]["Tasks"][0]["Name"]
        self.agent, self.job = agent, job
        self.labels = {"alloc_id": alloc_id, "task": name}
        self.owner = {"role": "task", **self.labels}
        self.local = cluster.alloc_dir / alloc_id / name / "local"
        self._commands = 0
        wait_for((self.local / "never").exists, "the shell to start")
        [self.pid] = wait_for(lambda: agent.scrape().pids(**self.owner), "the task's PID")

    def run(self, command):
        (self.local / "commands").write_text(f"{command}\n")
        self._commands += 1
        done = self.local / "done"
        wait_for(lambda: done.exists() and done.stat().st_size == self._commands, command)

    def cgroup(self, controller):
        wanted = "" if cgroups.is_unified() else controller
        lines = [line.split(":", 2) for line in Path(f"/proc/{self.pid}/cgroup").read_text().splitlines()]
        [path] = [path for _, names, path in lines if wanted in names.split(",")]
        return cgroups.ROOT / wanted / path.lstrip("/")

    def pids(self):
        return cgroups.pids([self.cgroup("memory")])

    def figures(self, controller, name):
        """A flat file of its cgroup, without the prefix that cgroup v1 gives to sums."""
        lines = (self.cgroup(controller) / name).read_text().splitlines()
        return {key.removeprefix("total_"): int(value) for key, value in map(str.split, lines)}

    def value(self, scrape, name, **labels):
        return scrape.value(name, **self.labels, **labels)


def start(cluster, agent, configs):
    """A ShellTask for each driver, with these settings of the driver's."""
    argv = ["/bin/busybox", "sh", "-c", SCRIPT]
    submitted = {
        driver: jobs.service(driver, argv, driver, cpu=100, memory=LIMIT_MB, config=config)
        for driver, config in configs.items()
    }
    for job in submitted.values():
        cluster.submit(job)
    return {driver: ShellTask(cluster, agent, job) for driver, job in submitted.items()}


def proportional_bytes(pids, field):
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(1024 * int(re.search(rf"^{field}: +(\d+)", text, re.MULTILINE)[1]) for text in texts)


def assert_memory_is_the_cgroups(task):
    """8 MB in a variable that four forks share, 6 MB of page cache, and half a megabyte in tmpfs."""
    task.run("held=$($b printf %8388608s x); for n in 1 2 3 4; do (read line <&4) & done")
    task.run("$b dd if=/dev/zero of=cached bs=1M count=6 conv=fsync")
    task.run("$b dd if=/dev/zero of=$NOMAD_SECRETS_DIR/shared bs=64k count=8")

    def check(scrape):
        stat, v2 = task.figures("memory", "memory.stat"), cgroups.is_unified()
        usage = int(
            (task.cgroup("memory") / ("memory.current" if v2 else "memory.usage_in_bytes")).read_text()
        )
        pinned = stat["kernel"] - stat["slab_reclaimable"] + stat["anon"] if v2 else stat["rss"]
        expected = {
            "working_set": usage - stat["inactive_file"],
            "unreclaimable": pinned + stat["shmem"],
            "cache": stat["file" if v2 else "cache"] - stat["shmem"],
            "shared": stat["shmem"],
        }
        served = {name: task.value(scrape, f"task_memory_{name}_bytes") for name in expected}
        assert served == pytest.approx(expected, abs=MB / 4)
        assert served["unreclaimable"] > 8 * MB and served["cache"] > 5 * MB and served["shared"] > MB / 4
        limit = int((task.cgroup("memory") / ("memory.max" if v2 else "memory.limit_in_bytes")).read_text())
        assert task.value(scrape, "task_memory_limit_bytes") == limit == LIMIT_MB * MB
        assert sum(int(truth.status(pid)["RssAnon"]) for pid in task.pids()) * 1024 > 40 * MB
        once = proportional_bytes(task.pids(), "Pss_Anon")
        assert scrape.value("memory_anon_bytes", **task.owner) == pytest.approx(once, abs=MB)

    task.agent.eventually(check)


def assert_processes_are_counted(task):
    task.run("exec 7<cached 8<cached; ($b sleep 0.5 & $b sleep 0.5 & exec $b sleep 86400) &")

    def check(scrape):
        pids = task.pids()
        expected = {
            "processes": len(pids),
            "threads": sum(int(truth.status(pid)["Threads"]) for pid in pids),
            "open_files": sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids),
            "zombie_processes": 2,
        }
        assert {name: scrape.sum(name, **task.owner) for name in expected} == expected

    task.agent.eventually(check)


def assert_major_faults_are_those_of_proc(task):
    """The shell runs a copy of busybox that is not in the page cache."""

    def of_children():
        return int(Path(f"/proc/{task.pid}/stat").read_text().rpartition(")")[2].split()[10])

    task.run("$b cp $b busybox; $b sync busybox")
    with (task.local / "busybox").open() as copy:
        os.posix_fadvise(copy.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    served, before = task.agent.scrape().sum("memory_major_faults_total", **task.owner), of_children()
    task.run("./busybox true")
    assert of_children() > before
    task.agent.expect(served + of_children() - before, "memory_major_faults_total", **task.owner)


def assert_a_spike_between_readings_is_kept(task):
    level = task.value(task.agent.scrape(), "task_memory_unreclaimable_bytes")
    # A reading during the spike takes pages that are charged, but not yet in memory.stat, for reclaimable.
    with task.agent.paused():
        task.run("$b dd if=/dev/zero of=/dev/null bs=64M count=1")

    def check(scrape):
        assert task.value(scrape, "task_memory_unreclaimable_bytes") == pytest.approx(level, abs=2 * MB)
        assert task.value(scrape, "task_memory_peak_bytes") == pytest.approx(level + 64 * MB, abs=2 * MB)

    task.agent.eventually(check)


def assert_throttling_is_the_cgroups(task):
    """The quota is set by hand, as `cpu_hard_limit` would."""
    assert not task.agent.scrape().select("task_cpu_periods_total", **task.labels)
    quota = task.cgroup("cpu") / ("cpu.max" if cgroups.is_unified() else "cpu.cfs_quota_us")
    quota.write_text("2000")
    task.run("(while :; do :; done) & spinner=$!")
    wait_for(lambda: task.figures("cpu", "cpu.stat")["nr_throttled"] >= 5, "throttling")
    task.run("kill $spinner; wait $spinner")

    def check(scrape):
        stat = task.figures("cpu", "cpu.stat")
        seconds = stat["throttled_usec"] / 1e6 if cgroups.is_unified() else stat["throttled_time"] / 1e9
        expected = {
            "periods": stat["nr_periods"],
            "throttled_periods": stat["nr_throttled"],
            "throttled_seconds": seconds,
        }
        served = {name: task.value(scrape, f"task_cpu_{name}_total") for name in expected}
        assert served == pytest.approx(expected, abs=1e-5)

    task.agent.eventually(check)
    quota.write_text("max" if cgroups.is_unified() else "-1")


def assert_pressure_is_the_cgroups(task):
    if not (cgroups.is_unified() and Path("/proc/pressure").exists()):
        scrape = task.agent.scrape()
        assert not scrape.select("task_pressure_seconds_total")
        [reason] = scrape.by("unmeasured_info", "reason", metric="task_pressure_seconds_total")
        assert ("PSI" if cgroups.is_unified() else "v2") in reason
        return

    def check(scrape):
        served = scrape.by("task_pressure_seconds_total", "resource", "extent", **task.labels)
        expected = {
            (resource, extent): int(total) / 1e6
            for resource in ("cpu", "memory", "io")
            for extent, total in re.findall(
                r"(some|full) .* total=(\d+)", (task.cgroup("") / f"{resource}.pressure").read_text()
            )
        }
        assert expected["cpu", "full"] > 0.1
        assert dict.fromkeys(expected, 0) | served == pytest.approx(expected, rel=0.02, abs=0.01)

    task.agent.eventually(check)


def assert_only_growth_fills_the_disk(task):
    before = task.agent.scrape()
    task.run("$b dd if=/dev/zero of=grown bs=1M count=8 conv=fsync")
    task.run("$b dd if=/dev/zero of=grown bs=1000 count=8000 conv=fsync,notrunc")
    task.run("for n in $($b seq 10); do echo > small-$n; done")

    def rise(scrape, name, **labels):
        return scrape.sum(name, **labels) - before.sum(name, **labels)

    def check(scrape):
        assert rise(scrape, "disk_appended_bytes_total", **task.owner) == 8 * MB + 10 * 4096
        assert rise(scrape, "disk_written_bytes_total", **task.owner) > 15 * MB
        room = shutil.disk_usage(task.local)
        for directory in ("alloc", "state"):
            assert scrape.value("disk_size_bytes", directory=directory) == room.total
            assert scrape.value("disk_available_bytes", directory=directory) == pytest.approx(
                room.free, abs=MB
            )

    assert str(task.local.parents[3]) not in task.agent.eventually(check).text


# In this order, on one task.
CHECKS = (
    assert_memory_is_the_cgroups,
    assert_processes_are_counted,
    assert_major_faults_are_those_of_proc,
    assert_a_spike_between_readings_is_kept,
    assert_throttling_is_the_cgroups,
    assert_pressure_is_the_cgroups,
    assert_only_growth_fills_the_disk,
)


def python_arguments(source):
    # A new command name gets series of its own once it has used some CPU.
    start = (
        "import ctypes, mmap, os, resource, signal, threading, time\nwhile time.thread_time() < 0.06: pass"
    )
    return ["-ISc", f"{start}\n{source}\nsignal.pause()"]


def spawn_python(lab, name, source):
    """A host process with this command name. Returns the numbers that it prints."""
    program = lab.directory / name
    program.symlink_to(programs.system("python3"))
    with lab.spawn([program, *python_arguments(source)], stdout=subprocess.PIPE).stdout as output:
        return [int(word) for word in output.readline().split()]


def assert_shared_pages_count_once(agent, pids, **owner):
    def check(scrape):
        for metric, field in ("memory_anon_bytes", "Pss_Anon"), ("memory_shared_bytes", "Pss_Shmem"):
            once = proportional_bytes(pids, field)
            assert scrape.sum(metric, **owner) == pytest.approx(once, abs=3 * MB)

    assert agent.eventually(check).sum("memory_anon_bytes", **owner) > 24 * MB


def assert_an_ended_task_leaves_only_its_peak(task, cluster):
    cluster.stop_job(task.job)

    def check():
        scrape = task.agent.scrape()
        for name in ("task_memory_unreclaimable_bytes", "task_memory_limit_bytes"):
            assert not scrape.select(name, **task.labels)
            assert not scrape.select(f"job_{name}", nomad_job=task.job["ID"])
        for name in ("memory_anon_bytes", "memory_rss_bytes", "processes"):
            assert not scrape.select(name, **task.owner)
            assert not scrape.select(f"job_{name}", nomad_job=task.job["ID"], role="task")
        assert task.value(scrape, "task_memory_peak_bytes") > 0

    eventually(check, timeout=30)
    assert "Traceback" not in task.agent.log() and " is down" not in task.agent.log()
