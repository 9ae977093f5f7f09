"""Nomad's containerd driver. A container's cgroup is /<namespace>/<id>, and both are Nomad's to choose."""

from allocscope.kernel.layouts.owners import Cgroup
from allocscope.runtimes.nomad_cgroup import parse_task_cgroup
from allocscope.runtimes.runtime import Runtime, Task, option, parse_container_name


def _parse(namespace: str, container_id: str) -> Task | None:
    if namespace == "nomad":
        return parse_container_name(container_id)
    return parse_task_cgroup(namespace, container_id)


class Containerd(Runtime):
    commands = ("containerd", "containerd-shim")

    def task_of_process(self, pid: int, uid: int, command: str, arguments: list[str]) -> Task | None:
        return _parse(option(arguments, "-namespace"), option(arguments, "-id"))

    def task_of_cgroup(self, cgroup: Cgroup) -> Task | None:
        return None if cgroup.uid else _parse(cgroup.parent, cgroup.name)
