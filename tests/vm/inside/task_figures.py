"""The lab's checks of a ShellTask, and two more: TCP bytes and `alloc exec`."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab import cgroups, programs, shell_task, truth
from tests.lab.support import SLOWDOWN, wait_for

SENT_BYTES = 30_000
# Notes the shell's CPU time in nanoseconds, before and after. It goes to a file, because with Docker
# `alloc exec` can return while the command still runs.
SPIN = """
read before rest < /proc/$$/schedstat; n=0; while [ $n -lt 30000 ]; do n=$((n+1)); done
read after rest < /proc/$$/schedstat; echo $before $after > "$NOMAD_TASK_DIR/spun"
"""


def assert_tcp_bytes_are_the_peers(task):
    def answer_twice(listener):
        with listener.accept()[0] as caller, caller.makefile("rb") as stream:
            caller.sendall(2 * (request := stream.read()))
        return len(request)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(30 * SLOWDOWN)
        heard = pool.submit(answer_twice, listener)
        task.run(f"$b head -c {SENT_BYTES} $b | $b nc 127.0.0.1 {listener.getsockname()[1]} > reply")
    assert (heard.result(), (task.local / "reply").stat().st_size) == (SENT_BYTES, 2 * SENT_BYTES)
    task.agent.expect(SENT_BYTES, "tcp_sent_bytes_total", **task.owner)
    task.agent.expect(2 * SENT_BYTES, "tcp_received_bytes_total", **task.owner)


def _seconds_around(task):
    """The CPU of the task's cgroup, or of its executor's ended children, which may start outside that."""
    if task.job["TaskGroups"][0]["Tasks"][0]["Driver"] in ("raw_exec", "exec"):
        stat = Path(f"/proc/{truth.status(task.pid)['PPid']}/stat").read_text()
        return sum(map(int, stat.rpartition(")")[2].split()[13:15])) / os.sysconf("SC_CLK_TCK")
    if cgroups.is_unified():
        return task.figures("cpu", "cpu.stat")["usage_usec"] / 1e6
    return int((task.cgroup("cpuacct") / "cpuacct.usage").read_text()) / 1e9


def assert_alloc_exec_is_beside_the_task(task):
    """Its CPU is at least what it spun, and at most what the kernel saw around it."""
    assert not task.agent.scrape().select("task_execs_total", **task.labels)
    used = _seconds_around(task)
    command = ["alloc", "exec", "-i=false", task.labels["alloc_id"], "/bin/busybox", "sh", "-c", SPIN]
    task.agent.lab.run([programs.nomad(), *command])
    spun = task.local / "spun"
    before, after = map(int, wait_for(lambda: spun.exists() and spun.read_text().split(), "the spin to end"))

    def check(scrape):
        assert scrape.sum("task_execs_total", **task.labels) == 1
        served = task.value(scrape, "task_exec_cpu_seconds_total")
        assert (after - before) / 1e9 <= served <= 1.05 * (_seconds_around(task) - used) + 0.02

    task.agent.eventually(check)


CHECKS = (*shell_task.CHECKS, assert_tcp_bytes_are_the_peers, assert_alloc_exec_is_beside_the_task)
