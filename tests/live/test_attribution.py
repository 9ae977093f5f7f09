"""Each process is charged as what it is, however briefly it lives and whatever it claims to be."""

import json
import shutil
from itertools import product

import pytest

from tests.lab import jobs, loads, programs, truth
from tests.lab.host import Host
from tests.lab.puppet import Puppet, run_puppet
from tests.lab.support import wait_for

# Public, and the same in every Nomad; a plugin refuses to start without it.
PLUGIN_COOKIE = "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255"


@pytest.fixture(scope="module")
def host(module_lab):
    return Host(module_lab)


def start_stand_in(puppet, subcommand, argument, user=None):
    """Start the puppet as `nomad SUBCOMMAND ARGUMENT`: Python under that name, with a script of that name."""
    directory = puppet.lab.make_directory(puppet.socket_name)
    (directory / "nomad").symlink_to(programs.system("python3"))
    shutil.copy(loads.WORKLOAD, directory)
    (directory / subcommand).write_text(f"import workload; workload.serve({puppet.socket_name!r})")
    puppet.lab.spawn([directory / "nomad", subcommand, argument], cwd=directory, user=user)
    return puppet.wait()


def test_descendants_are_the_tasks_however_brief(host):
    for driver in ("raw_exec", "exec"):
        puppet = run_puppet(host.cluster, driver)
        puppet.shell(f"""
            for n in $(seq 20); do
                /bin/busybox env -i /bin/busybox sh -c '{loads.SHELL_SCAN}'
                /bin/busybox wget -q -O /dev/null http://127.0.0.1:8500/v1/status/leader
                /usr/bin/sync "$NOMAD_TASK_DIR"
            done
        """)
        for name in ("proc_scans_total", "consul_requests_total", "fsyncs_total"):
            host.agent.expect(20, name, **puppet.labels)


def test_tasks_of_one_allocation_are_told_apart_and_alloc_exec_is_the_tasks(host):
    puppets = {driver: Puppet(host.lab) for driver in ("raw_exec", "exec")}
    tasks = [puppet.task(driver, driver) for driver, puppet in puppets.items()]
    [alloc] = host.cluster.run(jobs.job("pair", *tasks))
    for times, (task, puppet) in enumerate(puppets.items(), start=2):
        puppet.wait().list_directory(times=times)
        scan = ["/bin/busybox", "sh", "-c", loads.SHELL_SCAN]
        host.lab.run([programs.nomad(), "alloc", "exec", "-task", task, alloc, *scan])
    host.agent.expect({"raw_exec": 3, "exec": 4}, "proc_scans_total", "task", role="task", alloc_id=alloc)


def test_restarted_task_keeps_its_series_and_gets_new_pids(host):
    puppet = run_puppet(host.cluster)
    puppet.list_directory(times=2)
    first_pid = puppet.pid
    host.cluster.post(f"/v1/client/allocation/{puppet.alloc_id}/restart", {})
    wait_for(lambda: puppet.ping() and puppet.pid != first_pid, "the restart")
    puppet.list_directory(times=3)
    truth.assert_processes_named(host.agent, host.cluster, puppet)
    host.agent.expect(5, "proc_scans_total", **puppet.labels)
    host.agent.expect(2, "task_starts_total", **puppet.labels)


def test_imitations_are_charged_as_themselves(host):
    victim = run_puppet(host.cluster, task="victim")
    claims = {
        "NOMAD_ALLOC_ID": victim.alloc_id,
        "NOMAD_TASK_NAME": "victim",
        "NOMAD_JOB_ID": victim.job["ID"],
    }
    impostor = run_puppet(host.cluster, env=claims, memory=512)
    log_file = host.cluster.alloc_dir / victim.alloc_id / "victim/executor.out"
    argument = json.dumps({"LogFile": str(log_file), "LogLevel": "off", "FSIsolation": False})
    victims_helpers = truth.assert_processes_named(host.agent, host.cluster, victim).pids(
        alloc_id=victim.alloc_id
    )

    # The real binary with a real executor's arguments, then a program called nomad that scans as it pretends.
    environment = {**claims, "NOMAD_PLUGIN_MAGIC_COOKIE": PLUGIN_COOKIE, "TMPDIR": str(host.lab.directory)}
    real = impostor.execute(argv=[programs.nomad(), "executor", argument], env=environment, wait=False)
    wait_for(lambda: real in truth.helper_pids(host.lab, "executor", victim.alloc_id), "the false executor")
    (host.lab.directory / "nomad").symlink_to(programs.system("python3"))
    roles = ("executor", "logmon", "agent")
    for role in roles:
        (host.lab.directory / role).write_text("import os; os.listdir('/proc')")
        impostor.shell(
            f"cd {host.lab.directory}; NOMAD_ALLOC_ID={victim.alloc_id} ./nomad {role} '{argument}'"
        )

    host.agent.expect(len(roles), "proc_scans_total", **impostor.labels)
    truth.assert_all_signals_counted(host.agent, impostor)

    def assert_unmasked(agent):
        scrape = truth.assert_processes_named(agent, host.cluster, impostor)
        assert scrape.pids(alloc_id=victim.alloc_id) == victims_helpers
        assert real not in scrape.pids()
        assert scrape.sum("proc_scans_total", alloc_id=victim.alloc_id) == 0
        rss = sum(int(truth.status(pid)["VmRSS"]) for pid in (impostor.pid, real)) * 1024
        assert scrape.value("memory_rss_bytes", **impostor.labels) == pytest.approx(rss, rel=0.2)

    assert_unmasked(host.agent)
    with host.another_agent() as late:
        assert_unmasked(late)


def test_another_users_process_cannot_pass_for_an_executor(host):
    victim = run_puppet(host.cluster)
    impostor = Puppet(host.lab)
    log_file = host.cluster.alloc_dir / victim.alloc_id / "main/executor.out"
    start_stand_in(impostor, "executor", json.dumps({"LogFile": str(log_file)}), user="nobody")
    impostor.list_directory(times=7)
    scrape = host.agent.expect(7, "proc_scans_total", role="host", process="nomad")
    assert scrape.sum("proc_scans_total", alloc_id=victim.alloc_id) == 0
    assert impostor.pid not in scrape.pids()


def test_another_users_process_cannot_pass_for_a_task_by_its_output(host):
    victim = run_puppet(host.cluster)
    # Like /tmp, this directory is root's and open to all.
    logs = host.lab.directory / "tmp" / victim.alloc_id / "alloc/logs"
    fifo = logs / ".main.stdout.fifo"
    script = f"""
        mkdir -p {logs}; mkfifo {fifo}; cp /bin/sleep {logs}/impostor
        exec {logs}/impostor 3600 1<> {fifo}
    """
    impostor = host.lab.spawn(["sh", "-ec", script], user="nobody")
    wait_for(lambda: truth.status(impostor.pid)["Name"] == "impostor", "the impostor")
    with host.another_agent() as late:
        assert late.scrape().sum("memory_rss_bytes", role="host", process="impostor") > 0


def test_every_form_of_an_executors_arguments(host):
    """Nomad before 1.3 is not packaged, so a stand-in has each old argv, and calls Consul as those did."""
    forms = {
        "before-0.5.3": lambda task_dir: f"{task_dir}/{task_dir.name}-executor.out",
        "from-0.5.3": lambda task_dir: json.dumps(
            {"LogFile": f"{task_dir}/executor.out", "LogLevel": "DEBUG"}
        ),
        "qemu": lambda task_dir: json.dumps({"LogFile": f"{task_dir}/{task_dir.name}-executor.out"}),
        "future": lambda task_dir: json.dumps({"New": {"LogFile": 1}, "LogFile": f"{task_dir}/executor.out"}),
    }
    executors = []
    for number, (task, argument) in enumerate(forms.items()):
        alloc_id = f"0000000{number}-aaaa-bbbb-cccc-dddddddddddd"
        task_dir = host.cluster.alloc_dir / alloc_id / task
        task_dir.mkdir(parents=True)
        executor = Puppet(host.lab)
        executor.labels = {"role": "executor", "alloc_id": alloc_id, "task": task}
        executors.append(start_stand_in(executor, "executor", argument(task_dir)))

    with host.another_agent() as late:
        for agent, executor in product([host.agent, late], executors):
            agent.expect({str(executor.pid): 1}, "process_info", "pid", **executor.labels)
            truth.assert_all_signals_counted(agent, executor)
