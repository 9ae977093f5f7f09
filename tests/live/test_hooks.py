"""Without fentry no system-call tracepoint stays attached, unless something would be missed without it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.lab import hooks, jobs, truth
from tests.lab.agent import ALLOCSCOPE, Allocscope
from tests.lab.nomad import Cluster
from tests.lab.puppet import run_puppet, spawn_puppet
from tests.lab.support import SLOWDOWN, wait_for

OWN_PROCFS = ["unshare", "--mount-proc"]
UNABLE_TO_UNMOUNT = ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"]
# As systemd's SystemCallFilter has it: load the call's number, answer umount2 with EPERM, allow all others.
FORBID_UNMOUNTING = """
import ctypes, os, struct
number = {"x86_64": 166, "aarch64": 39}[os.uname().machine]
code = ctypes.create_string_buffer(
    struct.pack("HBBI" * 4, 32, 0, 0, 0, 21, 0, 1, number, 6, 0, 0, 0x50001, 6, 0, 0, 0x7FFF0000)
)
assert not ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code)))
"""
LIST_ON_REQUEST = "import os, sys\nfor _ in sys.stdin: print(len(os.listdir('/proc')), flush=True)"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}


@pytest.fixture(scope="module")
def agent(module_lab):
    return Allocscope(module_lab, "--hooks=events")


def locked_devices(pid):
    """Of each procfs on which the process holds a lock."""
    entries = [each for each in Path(f"/proc/{pid}/fd").iterdir() if os.path.isdir(each)]
    return {
        each.stat().st_dev
        for each in entries
        if "OFDLCK" in (each.parents[1] / "fdinfo" / each.name).read_text()
    }


def expect_hook(agent, probe, hook):
    agent.expect({hook: 1}, "probe_up", "hook", probe=probe)


def test_ordinary_host_needs_no_tracepoint(module_lab, agent):
    puppet = spawn_puppet(module_lab)
    hooks.wait_until_free(agent)
    puppet.list_directory(times=3)
    assert puppet.list_in_small_reads() > 1
    puppet.open_files(paths=["/proc"])
    seconds = puppet.sync(path="data", fsyncs=2, fdatasyncs=3)
    agent.expect(4, "proc_scans_total", **puppet.labels)
    scrape = agent.expect(5, "fsyncs_total", **puppet.labels)
    if not hooks.is_left_out(scrape, "fsync_seconds_total"):
        assert 0 < scrape.value("fsync_seconds_total", **puppet.labels) <= seconds
    assert hooks.is_left_out(scrape, "proc_opens_total")


def test_other_ways_to_sync_count_as_little_as_with_other_hooks(module_lab, agent):
    puppet = spawn_puppet(module_lab)
    dd = ["dd", "if=/dev/zero", "of=synced", "bs=4096", "count=5", "oflag=dsync", "conv=fsync"]
    assert puppet.execute(argv=dd)["status"] == 0
    agent.expect(1, "fsyncs_total", process="dd")


def start_service(lab, name, script, launcher=()):
    """With a procfs of its own, as when a unit sets ProtectProc. Returns that procfs's device too."""
    program = lab.directory / name
    program.symlink_to(sys.executable)
    service = lab.spawn([*OWN_PROCFS, *launcher, program, "-IS", "-c", script], **PIPES)
    wait_for(lambda: truth.status(service.pid)["Name"] == name, "the service")
    device = os.stat(f"/proc/{service.pid}/root/proc").st_dev
    assert device != os.stat("/proc").st_dev
    return service, device


@pytest.mark.parametrize(
    ("name", "launcher", "prelude"),
    [("powerless", UNABLE_TO_UNMOUNT, ""), ("filtered", (), FORBID_UNMOUNTING)],
    ids=["without-the-capability", "with-a-seccomp-filter"],
)
def test_private_procfs_counts_and_is_let_go(module_lab, agent, name, launcher, prelude):
    service, device = start_service(module_lab, name, prelude + LIST_ON_REQUEST, launcher)
    wait_for(lambda: device in locked_devices(agent.pid), "the lock")
    hooks.wait_until_free(agent)
    service.communicate(b"\n" * 7)
    scrape = agent.expect(7, "proc_scans_total", process=name)
    assert scrape.sum("proc_namespace_scans_total", process=name) == 0
    wait_for(lambda: device not in locked_devices(agent.pid), "the lock to be given up")


def test_sandbox_whose_launcher_stays_root_needs_no_tracepoint(module_lab, agent):
    """As the exec2 driver starts a task."""
    command = [*OWN_PROCFS, "--pid", "--fork", *UNABLE_TO_UNMOUNT, "sh", "-c", "echo; read _"]
    sandbox = module_lab.spawn(command, **PIPES)
    sandbox.stdout.readline()
    device = os.stat(f"/proc/{sandbox.pid}/root/proc").st_dev
    wait_for(lambda: device in locked_devices(agent.pid), "the lock")
    hooks.wait_until_free(agent)
    sandbox.communicate()


def test_service_that_may_unmount_its_procfs_can_and_is_counted(module_lab, agent):
    unmount = "\nos.execvp('umount', ['umount', '/proc'])"
    service, device = start_service(module_lab, "mighty", LIST_ON_REQUEST + unmount)
    expect_hook(agent, "procscan", "tracepoint")
    assert device not in locked_devices(agent.pid)
    service.communicate(b"\n" * 3)
    assert service.returncode == 0
    agent.expect(3, "proc_scans_total", process="mighty")
    expect_hook(agent, "procscan", "events")


def test_lock_goes_when_root_enters_a_service(module_lab, agent):
    service, device = start_service(module_lab, "entered", LIST_ON_REQUEST, UNABLE_TO_UNMOUNT)
    wait_for(lambda: device in locked_devices(agent.pid), "the lock")
    hooks.wait_until_free(agent)
    enter = ["nsenter", "--mount", f"--target={service.pid}"]
    shell = module_lab.spawn([*enter, "sh", "-c", "read _; umount /proc"], **PIPES)
    wait_for(lambda: device not in locked_devices(agent.pid), "the lock to be given up")
    shell.communicate(b"\n")
    assert shell.returncode == 0
    service.communicate()


@pytest.mark.parametrize("is_stopped", [False, True], ids=["racing", "while-the-agent-is-held-up"])
def test_first_scan_of_a_sandbox_is_counted_or_reported_as_dropped(module_lab, agent, is_stopped):
    """No runtime is as quick as `unshare`."""

    def totals(scrape):
        return scrape.sum("node_proc_namespace_scans_total"), scrape.sum("dropped_total", table="scans")

    hooks.wait_until_free(agent)
    counted, dropped = totals(agent.scrape())
    with agent.paused() if is_stopped else nullcontext():
        for _ in range(5):
            module_lab.run([*OWN_PROCFS, "--pid", "--fork", "/bin/busybox", "ls", "/proc"])

    def check(scrape):
        now_counted, now_dropped = totals(scrape)
        assert now_counted - counted <= 5 <= now_counted - counted + now_dropped - dropped
        assert not is_stopped or now_dropped - dropped == 5

    agent.eventually(check)


def test_procfs_in_a_chroot_counts_and_can_be_unmounted(module_lab, agent):
    root = module_lab.make_directory("chroot/proc").parent
    module_lab.run(["cp", "/bin/busybox", root / "busybox-jailed"])
    module_lab.run(["mount", "-t", "proc", "proc", root / "proc"])
    prisoner = module_lab.spawn(["chroot", root, "/busybox-jailed", "sleep", "600"])
    expect_hook(agent, "procscan", "tracepoint")
    module_lab.run(["chroot", root, "/busybox-jailed", "ls", "/proc"])
    agent.expect(1, "proc_scans_total", process="busybox-jailed")
    checks = json.loads(module_lab.run([ALLOCSCOPE, "check", "--json", "--hooks=events"]).stdout)["checks"]
    [detail] = [each["detail"] for each in checks if each["name"] == "procscan probe"]
    assert detail.startswith("attaches with tracepoint, because the procfs at ")
    module_lab.run(["umount", root / "proc"])
    prisoner.kill()
    expect_hook(agent, "procscan", "events")
    hooks.wait_until_free(agent)


def test_no_scan_is_lost_or_doubled_while_the_tracepoint_comes_and_goes(module_lab, agent):
    puppet, scans = spawn_puppet(module_lab), 0
    point = module_lab.make_directory("comes-and-goes")

    def scan_until(is_traced):
        nonlocal scans
        puppet.list_directory(times=200)
        scans += 200
        return bool(hooks.system_call_tracepoints(agent.pid)) == is_traced

    wait_for(lambda: scan_until(False), "the tracepoint to go", interval=0)
    for command, is_traced in (["mount", "-t", "proc", "proc"], True), (["umount"], False):
        change = module_lab.spawn([*command, point])
        wait_for(lambda wanted=is_traced: scan_until(wanted), "the hook to change", interval=0)
        assert change.wait() == 0
    agent.expect(scans, "proc_scans_total", **puppet.labels)


@pytest.mark.slow
def test_program_that_rewinds_proc_is_traced(module_lab):
    program = module_lab.directory / "rewinder"
    program.symlink_to(sys.executable)
    script = (
        "import os, sys\nroot = os.open('/proc', 0); print(flush=True)\nfor _ in sys.stdin: os.listdir(root)"
    )
    rewinder = module_lab.spawn([program, "-IS", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    rewinder.stdout.readline()
    with Allocscope(module_lab, "--hooks=events", port=module_lab.free_port()) as late:
        expect_hook(late, "procscan", "tracepoint")
        rewinder.communicate(b"\n" * 3)
        late.expect(3, "proc_scans_total", process="rewinder")


@pytest.mark.slow
def test_a_thousand_namespaces_need_no_tracepoint(module_lab, agent):
    count = 1100 // int(SLOWDOWN) ** 2
    sleeper = " ".join([*OWN_PROCFS, *UNABLE_TO_UNMOUNT, "/bin/busybox sleep 600"])
    script = f"for n in $(seq {count}); do {sleeper} & done; wait"
    starter = module_lab.spawn(["sh", "-c", script])
    wait_for(lambda: len(locked_devices(agent.pid)) > count, "the locks", interval=1)
    hooks.wait_until_free(agent)
    assert not [name for name, up in agent.scrape().by("probe_up", "probe").items() if not up]
    os.killpg(starter.pid, signal.SIGKILL)
    wait_for(lambda: len(locked_devices(agent.pid)) < count, "the locks to be given up", interval=1)


def test_tasks_first_scan_counts_and_so_do_commits_on_tmpfs(module_lab, agent):
    """tmpfs stands for any file system without events, such as ZFS. This comes last: the fallback stays."""
    cluster = Cluster(module_lab)
    hooks.wait_until_free(agent)
    task = jobs.task("main", ["/bin/busybox", "ls", "/proc"], "exec")
    [brief] = cluster.run(jobs.job("brief", task, type="batch"))
    agent.expect(1, "proc_namespace_scans_total", role="task", alloc_id=brief)
    puppet = run_puppet(cluster, "exec")
    hooks.wait_until_free(agent)
    puppet.list_directory(times=2)
    agent.expect(2, "proc_namespace_scans_total", **puppet.labels)

    cluster.client.stop()
    directory = cluster.state_db.parent
    move = f"cp -a {directory} saved; mount -t tmpfs none {directory}; cp -a saved/. {directory}"
    module_lab.run(["sh", "-ec", move])
    cluster.client.start()
    expect_hook(agent, "fsync", "tracepoint")
    state_db = module_lab.inside(cluster.state_db)
    truth.wait_until_idle(state_db)
    unseen = truth.commits(state_db) - (seen := agent.scrape().sum("statedb_commits_total"))
    cluster.run(jobs.batch("commits"))

    def check(scrape):
        assert scrape.sum("statedb_commits_total") == truth.commits(state_db) - unseen > seen
        assert scrape.value("statedb_written_bytes_total") > 0

    agent.eventually(check)
