"""A process that does the actions of workload.py on request, so that a test knows exactly what it did."""

import json
import socket
import struct
import uuid
from functools import partial

from tests.lab import jobs, loads
from tests.lab.support import SLOWDOWN, wait_for


class Puppet:
    """`puppet.sync(path="f", fsyncs=3)` runs that action in the puppet. `labels` selects its series."""

    def __init__(self, lab):
        self.lab = lab
        self.socket_name = uuid.uuid4().hex
        self.labels = self.pid = None

    def task(self, name="main", driver="raw_exec", **options):
        return loads.workload_task(name, "serve", {"socket_name": self.socket_name}, driver, **options)

    def wait(self):
        wait_for(self.ping, "a puppet to answer")
        return self

    def __getattr__(self, action):
        return partial(self._call, action)

    def _call(self, action, **keywords):
        with self.lab.network():
            connection = socket.socket(socket.AF_UNIX)
        with connection, connection.makefile("rw") as stream:
            connection.settimeout(120 * SLOWDOWN)
            connection.connect(f"\0{self.socket_name}")
            # As we see it: an exec task has a PID namespace of its own.
            self.pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[
                0
            ]
            print(json.dumps([action, keywords], default=str), file=stream, flush=True)
            reply = json.loads(stream.readline())
        assert "error" not in reply, f"{action}: {reply['error']}"
        return reply["result"]

    def shell(self, script):
        """The output of a script for busybox's shell, which must succeed."""
        result = self.execute(argv=["/bin/busybox", "sh", "-ec", script])
        assert result["status"] == 0, result
        return result["output"]

    def __repr__(self):
        return f"Puppet({self.labels})"


def run_puppet(cluster, driver="raw_exec", task="main", job_fields=None, **task_options):
    """A puppet that is the only task of a new service job."""
    puppet = Puppet(cluster.lab)
    job_id = f"puppet-{puppet.socket_name[:8]}"
    puppet.job = jobs.job(job_id, puppet.task(task, driver, **task_options), **job_fields or {})
    [puppet.alloc_id] = cluster.run(puppet.job)
    puppet.labels = {"role": "task", "alloc_id": puppet.alloc_id, "task": task, "process": ""}
    return puppet.wait()


def spawn_puppet(lab, user=None):
    """A puppet that has nothing to do with Nomad, under a command name that no other process has."""
    puppet = Puppet(lab)
    argv, env = loads.workload_command("serve", socket_name=puppet.socket_name)
    program = lab.directory / f"pup-{puppet.socket_name[:8]}"
    program.symlink_to(argv[0])
    puppet.process = lab.spawn([program, *argv[1:]], env=env, user=user)
    puppet.labels = {"role": "host", "alloc_id": "", "task": "", "process": program.name}
    return puppet.wait()
