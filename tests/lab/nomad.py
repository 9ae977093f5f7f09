"""Real Nomad in a lab: a server and one client, apart or in one agent."""

import json
import signal
from pathlib import Path
from urllib.parse import quote

from tests.lab import jobs, programs
from tests.lab.service import Service
from tests.lab.tls import Certificates

TOTAL_COMPUTE_MHZ = 20_000
ENDED = ("complete", "failed", "lost")

COMMON = """
bind_addr = "127.0.0.1"
disable_update_check = true
advertise {{ http = "127.0.0.1"  rpc = "127.0.0.1"  serf = "127.0.0.1" }}
ports {{ http = {port}  rpc = {rpc_port}  serf = {serf_port} }}
consul {{ auto_advertise = false  server_auto_join = false  client_auto_join = false }}
limits {{ http_max_conns_per_client = 0 }}
"""
SERVER = """
server { enabled = true  bootstrap_expect = 1  heartbeat_grace = "5m" }
"""
# Without the denylist Nomad dials the metadata addresses of cloud providers.
CLIENT = """
client {{
  enabled = true
  servers = ["127.0.0.1:{server_rpc_port}"]
  network_interface = "lo"
  cpu_total_compute = {compute}
  memory_total_mb = 1000000
  gc_max_allocs = 10000
  gc_disk_usage_threshold = 99
  gc_inode_usage_threshold = 99
  options {{
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean"
    "driver.allowlist" = "{drivers}"
  }}
  chroot_env {{ "{busybox}" = "/bin/busybox"  "/etc/passwd" = "/etc/passwd" }}
  {volumes}
}}
plugin "raw_exec" {{ config {{ enabled = true  {no_cgroups} }} }}
"""
TLS = """
tls {{
  http = true  rpc = true  verify_server_hostname = true  verify_https_client = true
  ca_file = "{0.ca}"  cert_file = "{0.cert}"  key_file = "{0.key}"
}}
"""


class NomadAgent(Service):
    """One `nomad agent`. Stopping or killing it leaves its tasks running, as on a real host."""

    def __init__(self, cluster, name, binary, port, configs, flags=(), user=None, env=None):
        lab = cluster.lab
        self.cluster = cluster
        self.url = f"{'https' if cluster.tls else 'http'}://127.0.0.1:{port}"
        self.data_dir = lab.make_directory(f"{name}/data", user)
        lab.make_directory(name, user)  # Nomad 1.8+ makes a sibling of data_dir.
        common = COMMON.format(port=port, rpc_port=port + 1, serf_port=port + 2) + f'name = "{name}"\n'
        if "-dev" not in flags:
            common += f'data_dir = "{self.data_dir}"\n'
        argv = [binary, "agent", *flags]
        for number, text in enumerate(filter(None, [common, *configs])):
            path = lab.directory / name / f"{number}.hcl"
            path.write_text(text)
            argv.append(f"-config={path}")
        super().__init__(lab, name, argv, env, user)

    def request(self, path, body=None, method=None):
        headers = {"X-Nomad-Token": self.cluster.token} if self.cluster.token else {}
        context = self.cluster.tls and self.cluster.tls.context
        content = self.lab.http(self.url + path, body, method=method, headers=headers, tls=context)
        return json.loads(content) if content else None

    def is_ready(self):
        return self.request("/v1/agent/health")

    def stop(self, how=signal.SIGINT):
        return super().stop(how)


class Cluster:
    """Starts at once, and returns when the node is ready. The client's API is on port 4646.

    `layout` is "separate", "combined" or "dev". `client_config` and `server_config` are HCL that overrides
    the lab's own. `user` runs the client as an ordinary user, and `binary` runs it from another path.
    """

    def __init__(
        self,
        lab,
        version=programs.NEWEST_NOMAD,
        layout="separate",
        *,
        client_config="",
        server_config="",
        acl=False,
        tls=False,
        user=None,
        no_cgroups=False,
        drivers=("raw_exec", "exec"),
        state_dir=None,
        alloc_dir=None,
        binary=None,
        env=None,
    ):
        self.lab, self.version, self.token = lab, version, None
        packaged = programs.nomad(version)
        self.tls = Certificates(lab.make_directory("nomad-tls")) if tls else None
        shared = ("acl { enabled = true }\n" if acl else "") + (TLS.format(self.tls) if tls else "")
        volumes = [f'host_volume "{name}" {{ path = "{path}" }}' for name, path in jobs.HOST_VOLUMES.items()]
        client = CLIENT.format(
            server_rpc_port=5647 if layout == "separate" else 4647,
            compute=TOTAL_COMPUTE_MHZ,
            drivers=",".join(drivers),
            busybox=programs.system("busybox").resolve(),
            volumes="\n".join(volumes),
            no_cgroups="no_cgroups = true" if no_cgroups else "",
        )
        flags = ["-dev"] if layout == "dev" else []
        flags += [f"-state-dir={state_dir}"] if state_dir else []
        flags += [f"-alloc-dir={alloc_dir}"] if alloc_dir else []
        server_configs = [SERVER, server_config]
        configs = [shared, client, client_config, *([] if layout == "separate" else server_configs)]
        self.server = self.client = NomadAgent(
            self, "client", binary or packaged, 4646, configs, flags, user, env
        )
        if layout == "separate":
            self.server = NomadAgent(self, "server", packaged, 5646, [shared, *server_configs])
        self._client_configs = [shared, client]
        self.state_db = Path(state_dir or self.client.data_dir / "client") / "state.db"
        self.alloc_dir = Path(alloc_dir or self.client.data_dir / "alloc")
        self.raft_db = self.server.data_dir / "server/raft/raft.db"
        lab.take_machine_lock()
        self._start(layout, acl, "exec" in drivers and not user)

    def _start(self, layout, acl, with_exec):
        self.server.start()
        if tuple(map(int, self.version.split("."))) >= (1, 7):
            # A client that registers before the keyring exists tries again only after 15 to 30 s.
            self.server.wait_for(lambda: self.get("/.well-known/jwks.json")["keys"], "the keyring")
        if acl:
            self.token = self.server.wait_for(lambda: self.post("/v1/acl/bootstrap"), "ACLs")["SecretID"]
        if layout == "separate":
            self.client.start()
        elif layout == "combined" and not self.get("/v1/nodes"):
            self.client.restart()

        def ready_node():
            for node in self.get("/v1/nodes"):
                healthy = {name for name, driver in (node["Drivers"] or {}).items() if driver["Healthy"]}
                if node["Status"] == "ready" and (not with_exec or "exec" in healthy):
                    return node["ID"]
            return None

        self.node_id = self.client.wait_for(ready_node, "the node to be ready")

    def add_client(self, config=""):
        """A second client on this host, called "second". Returns its node's id once that is ready."""
        configs = [*self._client_configs, config]
        NomadAgent(self, "second", programs.nomad(self.version), 6646, configs).start()

        def ready():
            return [
                node["ID"]
                for node in self.get("/v1/nodes")
                if (node["Name"], node["Status"]) == ("second", "ready")
            ]

        return self.server.wait_for(ready, "the second node to be ready")[0]

    def get(self, path):
        return self.server.request(path)

    def post(self, path, body=None):
        return self.server.request(path, body, "POST")

    def delete(self, path):
        return self.server.request(path, method="DELETE")

    def environment(self, token=None):
        """The NOMAD_* settings with which a caller reaches the client's API; by default as management."""
        settings = {"NOMAD_ADDR": self.client.url, "NOMAD_TOKEN": token or self.token}
        if self.tls:
            settings |= {
                "NOMAD_CACERT": self.tls.ca,
                "NOMAD_CLIENT_CERT": self.tls.cert,
                "NOMAD_CLIENT_KEY": self.tls.key,
            }
        return {name: str(value) for name, value in settings.items() if value}

    def create_token(self, rules, name="policy"):
        """The secret of a new token that has exactly this HCL policy."""
        self.post(f"/v1/acl/policy/{name}", {"Name": name, "Rules": rules})
        return self.post("/v1/acl/token", {"Type": "client", "Policies": [name]})["SecretID"]

    def submit(self, job):
        return self.post("/v1/jobs", {"Job": job})

    def allocations(self, job):
        return self.get(_job_path(job, "/allocations"))

    def wait(self, job, status=None, timeout=90):
        """The job's allocation ids, once all are `status`: "running", or for a batch job "complete"."""
        status = status or ("complete" if job["Type"] == "batch" else "running")
        count = sum(group["Count"] for group in job["TaskGroups"])

        def arrived():
            allocations = self.allocations(job)
            for allocation in allocations:
                if allocation["ClientStatus"] == "failed" != status:
                    raise AssertionError(f"{job['ID']} failed: {self._failure(allocation)}")
            ids = sorted(each["ID"] for each in allocations if each["ClientStatus"] == status)
            return ids if len(ids) >= count else None

        return self.server.wait_for(arrived, f"{job['ID']} to be {status}", timeout)

    def run(self, job, status=None, timeout=90):
        """Submit, then `wait`."""
        self.submit(job)
        return self.wait(job, status, timeout)

    def stop_job(self, job, purge=False):
        """Returns once its allocations have ended."""
        ids = [allocation["ID"] for allocation in self.allocations(job)]
        self.delete(_job_path(job) + f"&purge={str(purge).lower()}")
        self.server.wait_for(
            lambda: all(self.get(f"/v1/allocation/{id}")["ClientStatus"] in ENDED for id in ids),
            f"{job['ID']} to stop",
        )

    def set_eligible(self, eligible):
        state = "eligible" if eligible else "ineligible"
        self.post(f"/v1/node/{self.node_id}/eligibility", {"Eligibility": state})

    def output(self, alloc_id, task="main", stream="stdout"):
        path = self.alloc_dir / alloc_id / "alloc/logs" / f"{task}.{stream}.0"
        return self.lab.inside(path).read_text(errors="replace")

    def _failure(self, allocation):
        report = []
        for task, state in (allocation["TaskStates"] or {}).items():
            report += [event["DisplayMessage"] for event in state["Events"]]
            logs = self.lab.inside(self.alloc_dir / allocation["ID"] / "alloc/logs")
            report += [path.read_text(errors="replace")[-1000:] for path in logs.glob(f"{task}.stderr.0")]
        return report


def _job_path(job, below=""):
    return f"/v1/job/{quote(job['ID'], safe='')}{below}?namespace={job.get('Namespace', 'default')}"
