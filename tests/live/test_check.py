"""`allocscope check` on hosts that lack one thing or another."""

import json
import subprocess

import pytest

from tests.lab import jobs
from tests.lab.agent import ALLOCSCOPE, Allocscope
from tests.lab.consul import Consul
from tests.lab.nomad import TOTAL_COMPUTE_MHZ, Cluster
from tests.lab.sandbox import CHECKOUT

WITHOUT_PRIVILEGE = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def check(lab, *flags, before=(), env=None):
    lab.take_machine_lock()
    done = lab.run([*before, ALLOCSCOPE, "check", "--json", *flags], env=env, check=False)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["ok"] else 1)
    for result in report["checks"]:
        assert result["remedy"] or result["status"] in ("ok", "skipped"), result
    return report["ok"], {result["name"]: result for result in report["checks"]}


def hiding(path):
    return ["unshare", "--mount", "sh", "-ec", f'mount -t tmpfs none {path}; exec "$@"', "sh"]


def having(results, status):
    return {name for name, result in results.items() if result["status"] == status}


def test_a_host_without_nomad_can_run_every_probe(lab):
    ready, results = check(lab)
    assert ready
    assert having(results, "ok") >= {"consul probe", "fsync probe", "procscan probe", "usage probe"}
    assert having(results, "warning") == {"Nomad"}
    text = lab.run([ALLOCSCOPE, "check"]).stdout
    assert text.endswith("Every kernel probe can run. 1 warning.\n")
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("before", "failed"),
    [
        (WITHOUT_PRIVILEGE, {"privileges"}),
        ([*hiding("/sys/kernel/btf"), *WITHOUT_PRIVILEGE], {"privileges", "kernel"}),
        (["unshare", "--pid", "--fork", "--mount-proc"], {"PID namespace"}),
        (["setpriv", "--bounding-set=-net_admin,-sys_admin"], {"consul probe"}),
    ],
    ids=["privilege", "privilege and BTF", "PID namespace", "one probe"],
)
def test_each_lack_is_named(lab, before, failed):
    ready, results = check(lab, before=before)
    assert (ready, having(results, "failed")) == (False, failed)


def test_a_running_agent_is_described_without_privilege(lab):
    with Allocscope(lab):
        _, results = check(lab, before=WITHOUT_PRIVILEGE)
    assert "is running at 127.0.0.1:14646, with every probe up" in results["agent"]["detail"]


def test_consuls_port_is_found_unless_the_flag_leaves_it_out(lab):
    Consul(lab, port=18500)
    assert check(lab)[1]["Consul ports"]["detail"] == "Consul listens on 18500, which we watch"
    ready, results = check(lab, "--consul.port=8500")
    assert ready
    assert results["Consul ports"]["detail"] == "Consul listens on 18500, which --consul.port leaves out"
    assert "Consul ports" in having(check(lab, "--no-collector.consul")[1], "skipped")


def test_nomad_with_acls(lab):
    cluster = Cluster(lab, acl=True, drivers=("raw_exec",))
    ready, results = check(lab)
    assert ready
    assert having(results, "warning") == {"core clock"}
    assert "Nomad API" in having(results, "skipped")
    assert "node:read" in results["Nomad API"]["detail"]

    cluster.run(jobs.service("web", count=2))
    secret = cluster.create_token('node { policy = "read" }', "narrow")
    _, results = check(lab, env=cluster.environment(secret))
    assert "read-job" in results["Nomad API"]["detail"]
    assert secret not in json.dumps(results)
    assert results["state.db"]["detail"] == f"{cluster.state_db}, allocations: 2"

    (policy,) = CHECKOUT.glob("systemd/*.hcl")
    _, results = check(lab, env=cluster.environment(cluster.create_token(policy.read_text())))
    assert not having(results, "warning")
    cores = int(cluster.get(f"/v1/node/{cluster.node_id}")["Attributes"]["cpu.numcores"])
    assert results["core clock"]["detail"].startswith(f"{TOTAL_COMPUTE_MHZ / cores:g} MHz")


def test_a_malformed_flag_is_one_line():
    done = subprocess.run([ALLOCSCOPE, "check", "--consul.port=x"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
