"""A real Consul in a lab, on 127.0.0.1 and ::1, and what else it takes to test the Consul probe."""

import json
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from allocscope.commands.stacks.symbols import SYSTEM_PYTHON
from allocscope.kernel.host import cgroup2_root
from tests.lab import lender, programs, router
from tests.lab.service import Service
from tests.lab.tls import Certificates

# Like systemd, makes the cgroup anew at each start.
_IN_OWN_CGROUP = """
group=$(grep -m1 ' cgroup2 ' /proc/mounts | cut -d' ' -f2)$(sed -n 's/^0:://p' /proc/self/cgroup)/$0.service
[ ! -d "$group" ] || rmdir "$group"
mkdir "$group"
echo $$ > "$group/cgroup.procs"
exec "$@"
"""


def in_own_cgroup(name, argv):
    return ["sh", "-ec", _IN_OWN_CGROUP, name, *argv]


class Consul(Service):
    """Starts at once, and unless `persistent` keeps no files. `config` adds to its JSON configuration.

    It has a cgroup of its own, as under systemd. With `launcher`, that function makes its argv instead.
    """

    def __init__(
        self, lab, port=8500, config=None, client_addr="127.0.0.1 ::1", persistent=False, launcher=None
    ):
        self.url = f"http://127.0.0.1:{port}"
        settings = {
            "node_name": "lab",
            "bind_addr": "127.0.0.1",
            "client_addr": client_addr,
            "ports": {"http": port, "dns": -1, "grpc": -1},
            "disable_update_check": True,
            "connect": {"enabled": False},
            "log_level": "info",
            "performance": {"raft_multiplier": 1},
            **(config or {}),
        }
        path = lab.directory / f"consul-{port}.json"
        path.write_text(json.dumps(settings))
        mode = ["-server", "-bootstrap", f"-data-dir={path.with_suffix('')}"] if persistent else ["-dev"]
        argv = [programs.consul(), "agent", *mode, f"-config-file={path}"]
        super().__init__(lab, "consul", launcher(argv) if launcher else in_own_cgroup(f"consul-{port}", argv))
        lab.take_machine_lock()
        self.start()

    def get(self, path):
        return json.loads(self.lab.http(self.url + path))

    def put(self, path, body=None):
        return self.lab.http(self.url + path, body, method="PUT")

    def is_ready(self):
        return self.get("/v1/status/leader") and self.get("/v1/catalog/nodes")

    def register_services(self, count, padding=0):
        """Make /v1/agent/services and /v1/agent/checks large: each service adds `padding` bytes and some."""
        for number in range(count):
            service = {"Name": f"service-{number}", "Tags": ["x" * padding], "Check": {"TTL": "24h"}}
            self.put("/v1/agent/service/register", service)


class SecureConsul(Consul):
    """Serves TLS on 8501, and logs every request. The lab's own calls stay plain, and all go to /v1/kv/."""

    def __init__(self, lab, **options):
        files = Certificates(lab.make_directory("consul-tls"))
        self.nomad_config = f'consul {{ address = "127.0.0.1:8501"  ssl = true  ca_file = "{files.ca}" }}'
        tls = {"ca_file": str(files.ca), "cert_file": str(files.cert), "key_file": str(files.key)}
        ports = {"http": 8500, "https": 8501, "dns": -1, "grpc": -1}
        super().__init__(lab, config={**tls, "ports": ports, "log_level": "debug"}, **options)
        self._ready_at = len(self.log())

    def served_over_tls(self):
        """The method and path of each request since it was ready, but for the lab's own."""
        calls = re.findall(r'Request finished: method=(\w+) url="?([^\s?"]*)', self.log()[self._ready_at :])
        return [(method, path) for method, path in calls if method != "PUT" or not path.startswith("/v1/kv/")]


class _Script(Service):
    def is_ready(self):
        return "ready" in self.log()


class StandIn(_Script):
    """lender.py, as a program that allocscope takes for `consul agent`. Start it before allocscope."""

    def __init__(self, lab):
        program = shutil.copy(SYSTEM_PYTHON, lab.directory / "consul")
        shutil.copy(lender.__file__, lab.directory / "agent")
        super().__init__(lab, "stand-in", in_own_cgroup("stand-in", [program, "agent"]))
        lab.take_machine_lock()
        self.start()


class Router(_Script):
    """See router.py."""

    def __init__(self, lab, port, to_port, as_another_host=False):
        super().__init__(
            lab, "router", [sys.executable, "-IS", router.__file__, port, to_port, 10**6 * as_another_host]
        )
        self.start()


def watched_cgroups(agent):
    """The last names of the cgroups to which the kernel says that allocscope is attached; "" for the root."""
    ids = set()
    for entry in Path(f"/proc/{agent.pid}/fdinfo").iterdir():
        with suppress(OSError):
            ids.update(map(int, re.findall(r"^cgroup_id:\s+(\d+)", entry.read_text(), re.MULTILINE)))
    root = agent.lab.inside(cgroup2_root())
    names = {path.stat().st_ino: path.name for path in root.glob("**")} | {root.stat().st_ino: ""}
    return {names.get(each, "a cgroup that has gone") for each in ids}
