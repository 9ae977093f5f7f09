"""Naming processes that are older than allocscope, from a made-up /proc."""

import json
import os

import pytest

from allocscope.attribution import ids
from allocscope.attribution.adoption import Adoption
from allocscope.attribution.ledger import Ledger
from allocscope.attribution.registry import Registry
from allocscope.attribution.unnamed import Unnamed
from allocscope.attribution.vetting import Vetting
from allocscope.kernel.layouts.owners import BESIDE, MAIN, Cgroup, Memberships, Process
from allocscope.model.metrics import UNNAMED
from allocscope.model.owner import Owner
from allocscope.nomad.processes import ProcFs

MINE, VICTIM = "0f5c2d1e-aaaa-bbbb-cccc-0123456789ab", "ffffffff-aaaa-bbbb-cccc-0123456789ab"
RANDOM = "12345678-aaaa-bbbb-cccc-0123456789ab"
USER = os.getuid() + 1
TASK, EXECUTOR = Owner("task", MINE, "web"), Owner("executor", MINE, "web")


class Host:
    def __init__(self, directory):
        self.proc, self.alloc_dir = directory / "proc", directory / "allocs"
        self.alloc_dir.mkdir()
        self.processes, self.memberships, self.driver_connections = [], Memberships({}, {}), []
        self.start("/sbin/init", parent=0)

    def start(self, program, *arguments, parent=1, cgroup="/", session=None, files=(), uid=0):
        pid = len(self.processes) + 1
        entry = self.proc / str(pid)
        (entry / "fd").mkdir(parents=True)
        (entry / "cmdline").write_text("".join(f"{word}\0" for word in (program, *arguments)))
        (entry / "cgroup").write_text(f"4:freezer:{cgroup}\n0::/\n")
        (entry / "stat").write_text(f"{pid} (a) b) S {parent} {session or pid} {session or pid} 0")
        links = {"exe": program, "root": "/", **{f"fd/{fd}": path for fd, path in enumerate(files, 1)}}
        for name, target in links.items():
            (entry / name).symlink_to(target)
        # The kernel offers more names than are a task's or a container's.
        if cgroup != "/":
            named = Cgroup(hash(cgroup), uid if "user" in cgroup else 0, *cgroup.split("/")[-2:])
            self.memberships.outermost[pid] = named
            if "nomad" in named.parent:
                self.memberships.of_task[pid] = named
        self.processes.append(Process(pid, pid, parent, uid, 0, os.path.basename(program)[:15]))
        return pid

    def executor(self, alloc=MINE, program="/gone/nomad", **options):
        argument = json.dumps({"LogFile": f"{self.alloc_dir}/{alloc}/web/executor.out"})
        return self.start(program, "executor", argument, **options)

    def podman_container(self, uid, name=f"web-{MINE}", mount=f"{MINE}/web/local"):
        """Its conmon and its first process."""
        container_id = f"{len(self.processes):064x}"
        bundle = self.proc.parent / container_id
        bundle.mkdir()
        (bundle / "config.json").write_text(json.dumps({"mounts": [{"source": f"{self.alloc_dir}/{mount}"}]}))
        options = ("--api-version", "1", "-c", container_id, "-b", bundle, "-n", name)
        conmon = self.start("/usr/bin/conmon", *options, uid=uid)
        return conmon, self.start("/app", parent=conmon, cgroup=f"/any.slice/libpod-{container_id}.scope")

    def fifo(self):
        path = self.alloc_dir / MINE / "alloc/logs/.web.stdout.fifo"
        path.parent.mkdir(parents=True)
        os.mkfifo(path)
        return path

    def owners(self, *pids):
        """Also notes the `flags` of each PID, and the series of those that are `unnamed`."""
        registry = Registry(Ledger())

        def admit(owner_id, owner, pid, start):
            registry.name(owner_id, owner, pid)
            if owner.role == "executor":
                registry.name(ids.task_of(owner_id), owner._replace(role="task"))

        procfs = ProcFs(str(self.proc))
        unnamed = Unnamed(registry.ledger, procfs)
        vetting = Vetting(procfs, unnamed, lambda: self.driver_connections)
        changed = Adoption(vetting, registry, admit, self.memberships).assign(self.processes, lambda _: True)
        unnamed.publish()
        self.unnamed = registry.ledger.plain[UNNAMED]
        self.flags = {process.pid: process.flags for process in changed}
        owners = {process.pid: registry.owner(process.owner_id) for process in changed}
        return [owners.get(pid) for pid in pids]


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.mark.parametrize("restarted", [False, True])
def test_helpers_and_tasks_with_or_without_their_agent_as_parent(host, restarted):
    agent = host.start("/gone/nomad (deleted)", "agent")
    parent = 1 if restarted else agent
    logmon = host.start("/gone/nomad", "logmon", parent=parent, files=["pipe:[1]", "pipe:[2]", host.fifo()])
    executor = host.executor(parent=parent)
    task = host.start("/bin/sh", parent=executor)
    pids = [host.start("/plugin", parent=agent), logmon, executor, task, host.start("/bin/curl", parent=task)]
    assert host.owners(*pids) == [Owner("agent"), Owner("logmon", MINE, "web"), EXECUTOR, TASK, TASK]


def test_only_the_pgrep_in_the_executors_own_group_is_the_executors(host):
    executor = host.executor()
    own = host.start("/bin/pgrep", "-P", "1", parent=executor, session=executor)
    assert host.owners(own, host.start("/bin/pgrep", "-P", "1", parent=executor)) == [EXECUTOR, TASK]


@pytest.mark.parametrize("trace", ["parent", "session", "named-cgroup", "random-cgroup", "log"])
def test_a_task_that_poses_as_another_allocations_executor_is_itself(host, trace):
    host.start("/gone/nomad", "agent")
    executor = host.executor(cgroup=f"/nomad/{RANDOM}")
    task = host.start("/bin/sh", parent=executor, cgroup=f"/nomad/{RANDOM}", session=executor)
    options = {
        "parent": {"parent": task},
        "session": {"session": executor},
        "named-cgroup": {"cgroup": f"/nomad/{MINE}.web"},
        "random-cgroup": {"cgroup": f"/nomad/{RANDOM}"},
        "log": {"files": [host.fifo()]},
    }
    assert host.owners(host.executor(VICTIM, **options[trace])) == [TASK]


def test_an_old_executor_inside_its_tasks_cgroup_is_the_executor(host):
    assert host.owners(host.executor(cgroup=f"/nomad.slice/{MINE}.web.scope")) == [EXECUTOR]


def test_pretenders_stay_host_processes(host):
    host.start("/gone/nomad", "agent")
    pids = [
        host.start("/gone/vault", "agent"),
        host.start("/bin/grep", "logmon"),
        host.executor(program="/gone/script"),
        host.executor(uid=USER),
    ]
    assert host.owners(*pids) == [None] * 4


def test_an_executor_of_another_user_than_its_directorys_and_its_agents_is_said_to_be_unnamed(host):
    assert host.owners(host.executor(uid=USER)) == [None]
    assert host.unnamed == {b'role="executor",reason="user"': 1}


def test_only_an_executors_first_child_is_the_main_process(host):
    executor = host.executor()
    main, check = host.start("/app", parent=executor), host.start("/check", parent=executor)
    pids = [main, host.start("/worker", parent=main), check, host.start("/curl", parent=check)]
    assert host.owners(*pids) == [TASK] * 4
    assert [host.flags[pid] for pid in pids] == [MAIN, 0, BESIDE, BESIDE]


def test_a_drivers_child_in_a_tasks_cgroup_is_the_task_unless_a_user_made_that(host):
    driver = host.start("/exec2", parent=host.start("/gone/nomad", "agent"))
    pids = [
        host.start("/unshare", parent=driver, cgroup=f"/nomad.slice/{MINE}.web.scope"),
        host.start("/app", cgroup=f"/user.slice/nomad.slice/{VICTIM}.web.scope", uid=USER),
    ]
    assert host.owners(driver, *pids) == [Owner("agent"), TASK, None]


@pytest.mark.parametrize(
    ("container", "connections", "owners"),
    [
        ({"uid": 0}, [], [Owner("runtime", MINE, "web"), TASK]),
        ({"uid": USER}, [(0, USER)], [Owner("runtime", MINE, "web"), TASK]),
        ({"uid": 0, "mount": "elsewhere"}, [], [Owner("runtime"), None]),
        ({"uid": 0, "name": "web"}, [], [Owner("runtime"), None]),
        ({"uid": USER}, [(0, USER + 1)], [None, None]),
        ({"uid": USER}, [(USER, USER)], [None, None]),
    ],
    ids=["root", "rootless", "only-the-name", "only-the-mount", "another-user", "a-users-own-driver"],
)
def test_podman(host, container, connections, owners):
    host.start("/gone/nomad", "agent")
    host.driver_connections = connections
    assert host.owners(*host.podman_container(**container)) == owners


def test_a_renamed_binary_is_known_by_its_content(host, tmp_path):
    pids = []
    for name, content in [
        ("a", "nomad/command/agent.Run"),
        ("b", "consul/command/agent.New"),
        ("c", "nomad/api.X"),
    ]:
        with (tmp_path / name).open("wb") as file:
            file.seek((9 << 20) - 20)
            file.write(f"github.com/hashicorp/{content}".encode())
        pids.append(host.start(str(tmp_path / name), "agent"))
    assert host.owners(*pids) == [Owner("agent"), Owner("consul"), None]


def test_containers_under_a_custom_docker_root(host, tmp_path):
    pids = []
    for container, name in [("a" * 64, f"/web-{MINE}"), ("b" * 64, "/other")]:
        config = tmp_path / "docker/containers" / container / "config.v2.json"
        config.parent.mkdir(parents=True)
        config.write_text(
            json.dumps({"Name": name, "Config": {"Labels": {"com.hashicorp.nomad.alloc_id": MINE}}})
        )
        pids.append(host.start("/usr/bin/containerd-shim-runc-v2", "-id", container, uid=0))
        pids.append(host.start("/app", parent=pids[-1], cgroup=f"/docker/{container}"))
    # Restarted, and so younger than its containers; and another daemon that has nothing to do with them.
    host.start("/usr/bin/dockerd", uid=0, files=[f"{tmp_path}/docker/volumes/metadata.db"])
    host.start("/usr/bin/dockerd", uid=0, files=[f"{tmp_path}/nested/volumes/metadata.db"])
    assert host.owners(*pids) == [Owner("runtime", MINE, "web"), TASK, Owner("runtime"), None]
