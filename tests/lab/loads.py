"""The loads that allocscope exists to find, as Nomad jobs, and tasks that run workload.py."""

import json
from pathlib import Path

from tests.lab import jobs, programs

WORKLOAD = Path(__file__).with_name("workload.py")
# Reads the source from the environment, which reaches into any chroot, for any user.
LOADER = "import os; exec(os.environ['WORKLOAD'])"
# One listing of /proc, in a shell. `ls` would fail whenever a process ends under it.
SHELL_SCAN = ": /proc/*"


def workload_command(action, **keywords):
    """An argv, and the environment that it needs."""
    argv = [str(programs.system("python3")), "-IS", "-c", LOADER, action, json.dumps(keywords)]
    return argv, {"WORKLOAD": WORKLOAD.read_text()}


def workload_task(name, action, keywords=None, driver="raw_exec", env=None, **task_options):
    argv, source = workload_command(action, **keywords or {})
    task = jobs.task(name, argv, driver, Env=source | (env or {}), **task_options)
    return jobs.with_host_programs(task) if driver == "exec" else task


def consul_polling(job_id="catalog-sync", count=3, period=5, driver="exec"):
    """Each task fetches all services and checks on a kept-alive connection, and prints its own counts."""
    task = workload_task("poller", "poll_consul", {"period": period}, driver, cpu=20, memory=64)
    return jobs.job(job_id, task, count=count)


def fill_consul(consul):
    """Makes /v1/agent/services about 100 KB."""
    consul.register_services(50, padding=1700)


def proc_scans(job_id="legacy-workers", count=8):
    """Idle tasks. On Nomad up to 1.6 with `no_cgroups`, each one's executor lists /proc every 5 s."""
    return jobs.service(job_id, count=count, memory=16)


def finished_batch(job_id="nightly-export", count=200):
    """Ended allocations: each snapshot rewrites them, and up to 1.11.1 each node update evaluates them."""
    return jobs.batch(job_id, count=count, memory=16)


def statedb_syncs(job_id="flaky-api", driver="exec"):
    return jobs.crash_loop(job_id, delay=1, driver=driver)


def cpu_over_reservation(job_id="transcoder", share=0.3, driver="exec"):
    """Uses `share` of a core, and reserves 100 MHz."""
    return jobs.job(job_id, workload_task("encode", "spin", {"share": share}, driver, cpu=100, memory=64))


def cpu_under_reservation(job_id="warehouse", driver="exec"):
    return jobs.service(job_id, driver=driver, cpu=2000, memory=16)


def out_of_memory(job_id="thumbnailer"):
    """A batch task that the OOM killer ends within moments; its allocation fails."""
    task = workload_task("resize", "hold_memory", {"megabytes": 256}, "exec", memory=32)
    return jobs.job(job_id, task, type="batch")


def near_memory_limit(job_id="session-cache"):
    """Holds about 120 of its 128 MB."""
    source = "import time; kept = b'x' * (116 << 20); time.sleep(86400)"
    task = jobs.task("cache", [programs.system("python3"), "-ISc", source], "exec", memory=128)
    return jobs.job(job_id, jobs.with_host_programs(task))


def on_one_core(job_id, cpu):
    """Spins on the first core. Of two such jobs, the one that reserves less `cpu` has to wait."""
    source = "import os\nos.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nwhile True: pass"
    task = jobs.task("main", [programs.system("python3"), "-ISc", source], "exec", cpu=cpu, memory=64)
    return jobs.job(job_id, jobs.with_host_programs(task))


def log_flood(job_id="debug-dump", seconds=20):
    """A batch task that logs about 10 MB a second for so long."""
    source = f"import os, time\nfor _ in range({10 * seconds}):\n os.write(1, b'x' * 10**6)\n time.sleep(0.1)"
    task = jobs.task("dump", [programs.system("python3"), "-ISc", source], "exec", cpu=100, memory=64)
    return jobs.job(job_id, jobs.with_host_programs(task), type="batch")
