"""Real containerd, called as Nomad's containerd driver calls it, and allocscope under the shipped unit."""

import uuid

from tests.vm.inside.machine import Machine, sh
from tests.vm.inside.podman import make_image_archive
from tests.vm.inside.unit import Unit

SCAN = ["/bin/busybox", "sh", "-c", ": /proc/*"]


def ctr(namespace, *arguments):
    sh("ctr", "--namespace", namespace, *arguments)


def test_only_containers_in_nomads_namespace_are_tasks():
    with Machine() as machine:
        agent = Unit(machine)
        sh("systemctl", "start", "containerd")
        make_image_archive(machine)
        ours, other = str(uuid.uuid4()), str(uuid.uuid4())
        containers = {"nomad.slice": f"{ours}.web.scope", "default": f"{other}.web.scope"}
        for namespace, name in containers.items():
            options = ["--detach", "--null-io", "--rootfs", machine.directory / "image"]
            ctr(namespace, "run", *options, name, "/bin/busybox", "sleep", "300")
        for starts in (1, 0):
            for namespace, name in containers.items():
                ctr(namespace, "task", "exec", "--exec-id=scan", name, *SCAN)
            agent.expect(1, "proc_scans_total", timeout=3, role="host", process="busybox")
            scrape = agent.expect(1, "proc_scans_total", timeout=3, role="task", alloc_id=ours, task="web")
            assert (scrape.sum("task_starts_total"), scrape.sum("task_execs_total")) == (starts, 1)
            assert scrape.sum("memory_rss_bytes", role="runtime", alloc_id=ours) > 0
            assert other not in scrape.text
            if starts:
                agent.restart()
        for namespace, name in containers.items():
            ctr(namespace, "task", "delete", "--force", name)
