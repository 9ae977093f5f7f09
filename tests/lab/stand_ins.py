"""Stand-ins for runtimes and drivers that cannot run in a lab, with the same processes and cgroups."""

import shlex
import shutil

from tests.lab import cgroups, loads, programs
from tests.lab.puppet import Puppet

# Where containers and tasks have cgroups of their own.
HIERARCHY = cgroups.ROOT if cgroups.is_unified() else cgroups.ROOT / "memory"
HIERARCHIES = [HIERARCHY] if cgroups.is_unified() else [HIERARCHY, cgroups.ROOT / "freezer"]


def nomad_task_cgroup(alloc_id, task):
    if cgroups.is_unified():
        return f"nomad.slice/share.slice/{alloc_id}.{task}.scope"
    return f"nomad/{alloc_id}.{task}"


def in_cgroup(cgroup, argv):
    """An argv that makes the cgroup, joins it, and runs `argv` in a mount namespace of its own."""
    joins = "".join(f'mkdir -p "{root}/$0"; echo $$ > "{root}/$0/cgroup.procs"; ' for root in HIERARCHIES)
    return ["/bin/sh", "-ec", f'{joins}exec unshare --mount "$@"', cgroup, *map(str, argv)]


def _copy(lab, program, name):
    path = lab.directory / name
    if not path.exists():
        shutil.copy(programs.system(program), path)
    return path


def run_under_shim(lab, namespace, container_id, cgroup, argv, **options):
    """As containerd runs a container, or a command in one."""
    script = lab.make_script(
        f"container-{len(list(lab.directory.iterdir()))}", shlex.join(in_cgroup(cgroup, argv))
    )
    shim = _copy(lab, "dash", "containerd-shim-runc-v2")
    return lab.spawn([shim, script, "-namespace", namespace, "-id", container_id], **options)


def puppet_as_nomad(lab, *arguments, user=None):
    """A puppet whose executable is called nomad, and which has these arguments."""
    puppet = Puppet(lab)
    directory = lab.make_directory(puppet.socket_name)
    shutil.copy(loads.WORKLOAD, directory)
    (directory / arguments[0]).write_text(f"import workload; workload.serve({puppet.socket_name!r})")
    puppet.process = lab.spawn([_copy(lab, "python3", "nomad"), *arguments], cwd=directory, user=user)
    return puppet.wait()
