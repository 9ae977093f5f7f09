"""A lab: cgroups and network, mount and cgroup namespaces of its own, in which programs touch nothing else.

It has no PID namespace, so a PID means the same inside and outside.
"""

import ctypes
import json
import os
import pwd
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.lab import cgroups, programs
from tests.lab.support import SLOWDOWN, Unavailable, file_lock

CHECKOUT = Path(__file__).parents[2]
LOCK = "/run/lock/allocscope-lab.lock"
CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)
_held_locks = weakref.WeakSet()


class _MachineLock:
    """The probes see every process on the machine, so labs take turns. Labs of one process share the lock."""

    def __init__(self):
        self._lock = file_lock(LOCK)
        self._lock.__enter__()
        Path(LOCK).write_text(f"{os.getpid()} {' '.join(sys.argv)}\n")
        self.taken_at = time.monotonic()
        _held_locks.add(self)


def held_lock():
    """The machine lock if this process has it. It is released when nothing refers to it any more."""
    return next(iter(_held_locks), None)


class HttpError(OSError):
    def __init__(self, url, status, body):
        super().__init__(f"{url} answered {status}: {body[:500]!r}")
        self.status = status


class Lab:
    """Use as a context manager. Leaving it, or dying, kills all that runs inside and removes `directory`.

    `own_network=False` shares the machine's network, which only a disposable guest should do.
    """

    def __init__(self, memory_mb=8192, own_network=True):
        if os.geteuid() != 0:
            raise Unavailable("the lab needs root")
        machine_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._memory_bytes = min(memory_mb << 20, machine_memory * 2 // 3)
        self._namespaces = ["--mount", "--cgroup", *(["--net"] if own_network else [])]
        self._machine_lock = None
        self._children = []
        self._cleanups = ExitStack()
        self.services = []

    def __enter__(self):
        # Not /tmp, which may be in memory: syncs and disk bytes need a real disk.
        self.directory = Path(tempfile.mkdtemp(prefix="allocscope-lab-", dir="/var/tmp"))
        self.directory.chmod(0o755)
        self._hierarchies = cgroups.plan(self.directory.name)
        self.groups = [hierarchy.group for hierarchy in self._hierarchies]
        self._janitor = subprocess.Popen(
            [sys.executable, "-S", "-m", "tests.lab.janitor", self.directory, *self.groups],
            stdin=subprocess.PIPE,
            cwd=CHECKOUT,
            start_new_session=True,
        )
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self._cleanups.close()
        finally:
            self._janitor.communicate(b"\n")
            for child in self._children:
                child.wait()
            self._machine_lock = None

    def _build(self):
        try:
            cgroups.create(self._hierarchies, self._memory_bytes)
        except OSError as error:
            raise Unavailable(f"the lab cannot make its cgroups: {error}") from error
        self.make_directory("tmp").chmod(0o1777)
        steps = [f"umount --lazy {cgroups.ROOT}"]
        if not cgroups.is_unified():
            steps.append(f"mount -t tmpfs -o mode=755 tmpfs {cgroups.ROOT}")
            links = [entry for entry in cgroups.ROOT.iterdir() if entry.is_symlink()]
            steps += [f"ln -s {link.readlink()} {link}" for link in links]
        for mount_point, filesystem, options, _ in self._hierarchies:
            options = f"none,{options}" if options.startswith("name=") else options or "rw"
            steps += [f"mkdir -p {mount_point}", f"mount -t {filesystem} -o {options} cgroup {mount_point}"]
        if cgroups.is_unified():
            steps.append(f"echo $$ > {cgroups.ROOT}/{cgroups.LEAF}/cgroup.procs")
            steps.append(f"echo {cgroups.CONTROLLERS} > {cgroups.ROOT}/cgroup.subtree_control")
        steps += [f"{programs.system('ip')} link set lo up", "echo ready", "exec sleep infinity"]
        unshare = ["unshare", *self._namespaces, "sh", "-ec", "\n".join(steps)]
        holder = subprocess.Popen(
            _joining(self.groups, unshare),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._children.append(holder)
        with holder.stdout:
            if (answer := holder.stdout.readline()) != "ready\n":
                raise Unavailable(f"the lab cannot make its namespaces: {answer.strip()}")
        self.pid = holder.pid
        self.network_path = f"/proc/{self.pid}/ns/net"

    def take_machine_lock(self):
        """Wait until no other run has a Nomad, a Consul or an allocscope. Those three call this."""
        self._machine_lock = held_lock() or _MachineLock()

    def on_close(self, callback):
        self._cleanups.callback(callback)

    def make_directory(self, name, user=None):
        path = self.directory / name
        path.mkdir(parents=True, exist_ok=True)
        if user:
            account = pwd.getpwnam(user)
            os.chown(path, account.pw_uid, account.pw_gid)
        return path

    def make_script(self, name, text):
        path = self.directory / name
        path.write_text(f"#!/bin/sh -e\n{text}\n")
        path.chmod(0o755)
        return path

    def inside(self, path):
        """`path` as the lab's processes see it, mounts of their own included."""
        return Path(f"/proc/{self.pid}/root{path}")

    def pids(self):
        return cgroups.pids(self.groups)

    def command(self, argv, user=None, cwd=None):
        """An argv that runs `argv` inside the lab, under the same PID."""
        enter = ["nsenter", f"--target={self.pid}", *self._namespaces, f"--wdns={cwd or self.directory}"]
        if user:
            account = pwd.getpwnam(user)
            enter += [f"--setuid={account.pw_uid}", f"--setgid={account.pw_gid}"]
        leaves = [group / cgroups.LEAF for group in self.groups] if cgroups.is_unified() else self.groups
        return _joining(leaves, [*enter, "--", *map(str, argv)])

    def environment(self, extra=None):
        """Nothing is inherited, so no proxy, token or address of the caller's reaches a program."""
        return {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(self.directory),
            "TMPDIR": str(self.directory / "tmp"),
            "LANG": "C.UTF-8",
            "CHECKPOINT_DISABLE": "1",
            "ALLOCSCOPE_HISTORY_DIR": str(self.directory / "history"),
            **(extra or {}),
        }

    def spawn(self, argv, *, env=None, user=None, cwd=None, **popen_options):
        """subprocess.Popen inside the lab; `env` adds to a clean environment."""
        popen_options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **popen_options}
        child = subprocess.Popen(self.command(argv, user, cwd), env=self.environment(env), **popen_options)
        self._children.append(child)
        return child

    def run(self, argv, *, env=None, user=None, cwd=None, check=True, timeout=60, input=""):
        """subprocess.run inside the lab, with the output captured as text."""
        result = subprocess.run(
            self.command(argv, user, cwd),
            env=self.environment(env),
            input=input,
            capture_output=True,
            text=True,
            timeout=timeout * SLOWDOWN,
        )
        assert not check or result.returncode == 0, f"{argv} gave {result.returncode}: {result.stderr}"
        return result

    @contextmanager
    def network(self):
        """Sockets that this thread makes inside the block are on the lab's network, and stay there.

        They are not in the lab's cgroups, so its allocscope does not count their packets.
        """
        with open("/proc/thread-self/ns/net") as ours, open(self.network_path) as labs:
            _set_network(labs)
            try:
                yield
            finally:
                _set_network(ours)

    def free_port(self):
        with self.network(), socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    def http(self, url, body=None, *, method=None, headers=None, tls=None, timeout=30):
        """The body of a successful reply on the lab's network. A `body` that is not bytes goes as JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPSHandler(context=tls) if tls else urllib.request.HTTPHandler())
        request = urllib.request.Request(url, data, headers or {}, method=method)
        with self.network(), opener.open(request, timeout=timeout * SLOWDOWN) as reply:
            content = reply.read()
        if reply.status >= 300:
            raise HttpError(url, reply.status, content)
        return content


def _joining(groups, argv):
    joins = "".join(f"echo $$ > {shlex.quote(str(group))}/cgroup.procs\n" for group in groups)
    return ["sh", "-ec", joins + 'exec "$@"', "lab", *argv]


def _set_network(namespace):
    if _libc.setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns")
