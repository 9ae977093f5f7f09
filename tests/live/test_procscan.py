"""Listings of /proc and opens below it equal the callers' own counts, and strace's for real executors."""

import subprocess

from tests.lab import hooks, jobs, programs, truth
from tests.lab.agent import Allocscope
from tests.lab.host import Host
from tests.lab.prometheus import Prometheus, scrape_config
from tests.lab.puppet import run_puppet
from tests.lab.support import wait_for

LISTING = r'^openat\(\w+<[^>]*>, "/proc/?", .* = \d+'
OPEN_BELOW_PID = r'^openat\(\w+<[^>]*>, "/proc/(\d+)/.* = \d+'


def tracing_agent(lab):
    """Without fentry, only this one counts opens."""
    return Allocscope(lab, "--hooks=tracepoint", port=lab.free_port())


def counts_opens(scrape):
    left_out = hooks.is_left_out(scrape, "proc_opens_total")
    assert not left_out or hooks.hook_of(scrape, "fsync") != "fentry"
    return not left_out


def assert_scans_and_opens_exact(agents, puppet, roots, nested=False):
    sleeper = puppet.execute(argv=["/bin/busybox", "sleep", "3600"], wait=False)
    opens = 0
    for root in roots:
        puppet.list_directory(path=root, times=4)
        assert puppet.list_in_small_reads(path=root) > 1
        puppet.list_directory(path=f"{root}/self/fd")
        puppet.list_directory(path=f"{root}/sys")
        others = [f"{root}/{sleeper}/{name}" for name in ("stat", "cmdline", f"task/{sleeper}/status")]
        others += [f"{root}/{sleeper}/{name}" for name in ("fd/", "fdinfo/0", "net/dev")]
        opens += puppet.open_files(paths=others * 2)
        own = [f"{root}/{name}" for name in ("self/stat", "thread-self/stat", "uptime", "sys/kernel/ostype")]
        own += [f"{root}/{sleeper}", f"{root}/{sleeper}/exe", f"{root}/net/dev"]
        assert puppet.open_files(paths=[*own, f"{root}/{sleeper}/no-such-file"]) == len(own)
    assert opens == 12 * len(roots)
    for agent in agents:
        scrape = agent.expect(5 * len(roots), "proc_scans_total", **puppet.labels)
        assert scrape.sum("proc_namespace_scans_total", **puppet.labels) == (5 if nested else 0)
        if counts_opens(scrape):
            agent.expect(opens, "proc_opens_total", **puppet.labels)
    assert counts_opens(agents[-1].scrape())


def test_tasks_scans_and_opens_through_any_mount(lab):
    host = Host(lab)
    agents = [host.agent, tracing_agent(lab)]
    assert_scans_and_opens_exact(agents, run_puppet(host.cluster, "exec"), ["/proc"], nested=True)
    second = lab.make_directory("second-proc")
    lab.run(["mount", "-t", "proc", "proc", second])
    assert_scans_and_opens_exact(agents, run_puppet(host.cluster, "raw_exec"), ["/proc", second])


def test_old_executor_without_cgroups_equals_strace_and_prometheus_names_it(lab):
    strace = truth.Strace(lab, programs.OLDEST_NOMAD, "openat")
    host = Host(lab, programs.OLDEST_NOMAD, no_cgroups=True, binary=strace.binary, drivers=["raw_exec"])
    traced = tracing_agent(lab)
    prometheus = Prometheus(lab, [scrape_config(host.agent.address)])
    executors = {}
    # Each executor scans at once and then every 5 s, so the older one stays ahead.
    for name, scans in ("older", 2), ("younger", 1):
        [alloc] = host.cluster.run(jobs.service(name))
        [pid] = truth.helper_pids(lab, "executor", alloc)
        executors[alloc] = pid
        wait_for(lambda p=pid, n=scans: len(strace.find(LISTING, truth.threads(p))) >= n, "scans")

    def check(scrape):
        for alloc, pid in executors.items():
            threads, owner = truth.threads(pid), {"role": "executor", "alloc_id": alloc, "task": "main"}
            assert scrape.sum("proc_scans_total", **owner) == len(strace.find(LISTING, threads))
            subjects = [int(subject) for subject in strace.find(OPEN_BELOW_PID, threads)]
            opens = sum(each not in threads for each in subjects)
            assert not counts_opens(scrape) or scrape.sum("proc_opens_total", **owner) == opens > 0
            assert scrape.sum("proc_scans_total", role="task", alloc_id=alloc) == 0

    assert counts_opens(traced.eventually(check))
    scrape = host.agent.eventually(check)
    lint = subprocess.run(
        [programs.promtool(), "check", "metrics"], input=scrape.text, text=True, capture_output=True
    )
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")

    question = """topk(1, allocscope_proc_scans_total{role="executor"}
        * on (instance, role, alloc_id, task) group_left (pid) allocscope_process_info{role="executor"})"""
    [(labels, _)] = wait_for(lambda: prometheus.query(question), "Prometheus's answer")
    assert int(labels["pid"]) == next(iter(executors.values()))


def test_pgrep_of_a_rootless_executor_is_the_executors(lab):
    strace = truth.Strace(lab, programs.NEWEST_NOMAD, "openat")
    telemetry = "telemetry { publish_allocation_metrics = true }"
    host = Host(lab, user="nobody", binary=strace.binary, client_config=telemetry)
    [alloc] = host.cluster.run(jobs.service("idle"))

    def listings_by_descendants():
        return len(strace.find(LISTING)) - len(strace.find(LISTING, truth.threads(host.cluster.client.pid)))

    wait_for(listings_by_descendants, "a pgrep")

    def check(scrape):
        assert scrape.by("proc_scans_total", "role", alloc_id=alloc) == {
            "executor": listings_by_descendants()
        }

    host.agent.eventually(check)
