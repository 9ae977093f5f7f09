"""Secrets planted wherever allocscope looks appear in nothing that it puts out."""

import re
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from allocscope.history import frames
from tests.lab import jobs, programs
from tests.lab.agent import ALLOCSCOPE, Allocscope
from tests.lab.consul import Consul
from tests.lab.nomad import Cluster
from tests.lab.prometheus import Prometheus, scrape_config
from tests.lab.puppet import run_puppet

MARK = "planted"
COMMANDS = [
    ["check"],
    ["check", "--json"],
    ["top", "--once"],
    ["top", "--once", "--json"],
    ["diagnose", "--seconds=3"],
    ["diagnose", "--seconds=3", "--json"],
]


def secret(place):
    return f"{MARK}-{place}"


def leak_everywhere(puppet):
    headers = [f"X-Consul-Token: {secret('header')}", f"Authorization: Bearer {secret('bearer')}"]
    for path in [
        f"/v1/agent/services?token={secret('query')}",
        f"/v1/kv/{secret('key')}/below",
        f"/v1/acl/info/{secret('legacy-token')}",
        f"/v1/health/service/{secret('service')}?filter={secret('filter')}",
        f"/v1/{secret('route')}",
        f"/{secret('root')}",
    ]:
        puppet.connect()
        puppet.request(path=path, headers=headers)
        puppet.disconnect()
    for method in ("PUT", secret("method").upper()):
        puppet.connect()
        puppet.request(path="/v1/kv/key", method=method, body=secret("body"))
        puppet.disconnect()
    puppet.connect()
    puppet.send_raw(hex=f"{secret('raw')}\r\n\r\n".encode().hex())
    puppet.sync(path=secret("file-name"), fsyncs=1)
    puppet.execute(argv=["/bin/busybox", "ls", "/proc", secret("child-argv")], env={"X": secret("child-env")})


# Only an older Nomad registers services with the packaged Consul.
@pytest.mark.parametrize(
    ("version", "provider"),
    [(programs.NEWEST_NOMAD, "nomad"), pytest.param(programs.OLDEST_NOMAD, "consul", marks=pytest.mark.slow)],
)
def test_no_output_holds_a_secret(lab, version, provider):
    Consul(lab)
    cluster = Cluster(
        lab,
        version,
        acl=True,
        no_cgroups=provider == "consul",
        env={"VAULT_TOKEN": secret("agent-env")},
        client_config=f"""
            consul {{ token = "{secret("consul-token")}" }}
            client {{ meta {{ key = "{secret("node-meta")}" }} }}
        """,
    )
    cluster.client.argv.append(f"-consul-auth=user:{secret('agent-argv')}")
    environment = {**cluster.environment(), "NOMAD_HTTP_AUTH": f"user:{secret('http-auth')}"}
    early = Allocscope(lab, "--job.meta=team", "--log.level=debug", env=environment)
    prometheus = Prometheus(lab, [scrape_config(early.address)])
    cluster.client.restart()

    puppet = run_puppet(
        cluster,
        job_fields={"Meta": {"team": "payments", "password": secret("job-meta")}},
        env={"PASSWORD": secret("task-env")},
        Templates=[{"EmbeddedTmpl": secret("template"), "DestPath": "secrets/file"}],
        Services=[{"Name": "web", "Provider": provider, "Tags": [secret("service-tag")]}],
    )
    cluster.run(jobs.batch("fails", [f"/{secret('command')}", secret("argument")]), "failed")
    cluster.run(jobs.service("sleeps", f"sleep 86400; echo {secret('task-argv')}"))
    # Things that imitate Nomad's processes are read with most care, and complained about.
    for role in ("agent", "executor", "logmon"):
        (lab.directory / role).write_text("import time; time.sleep(3600)")
        lab.spawn([programs.system("python3"), role, f'{{"LogFile": "/{secret("false-argv")}"'])
    refused = Allocscope(lab, port=lab.free_port(), env={**environment, "NOMAD_TOKEN": secret("wrong-token")})

    commands = [*COMMANDS]
    commands.append(["explain", puppet.alloc_id, "--seconds=3", "--output=out.folded"])
    commands.append(["explain", cluster.client.pid, "--seconds=3", "--json"])
    with ThreadPoolExecutor(len(commands)) as pool:
        runs = [pool.submit(lab.run, [ALLOCSCOPE, *each], env=environment, check=False) for each in commands]
        rounds = 0
        while not all(run.done() for run in runs):
            leak_everywhere(puppet)
            rounds += 1
            wait(runs, timeout=0.1)
    outputs = [run.result().stdout + run.result().stderr for run in runs]
    assert all(outputs) and {run.result().returncode for run in runs} <= {0, 1}, outputs
    assert not any("Traceback" in output for output in outputs)
    files = [f"--output=out.{ending}" for ending in ("csv", "html", "json")]
    report = lab.run([ALLOCSCOPE, "report", "-ph", prometheus.url, *files], env=environment, check=False)
    assert puppet.job["ID"] in (lab.directory / "out.json").read_text()
    outputs += [report.stdout, report.stderr, *(file.read_text() for file in lab.directory.glob("out.*"))]
    for agent in early, refused:
        agent.expect(rounds, "consul_requests_total", route="/v1/agent/services", **puppet.labels)
        outputs += [agent.scrape(level).text for level in ("alloc", "job", "node")]
        outputs.append(lab.http(agent.url).decode())
    early.expect(1, "alloc_info", alloc_id=puppet.alloc_id, meta_team="payments")
    for agent in early, refused:
        agent.stop()
        outputs.append(agent.log())
    segments = list(lab.directory.glob("history*/*"))
    outputs += [frame.decode("latin-1") for path in segments for frame in frames.unpack(path.read_bytes())]
    assert len(segments) >= 2

    node_secret = (cluster.state_db.parent / "secret-id").read_text()
    assert not re.findall(rf"(?i).*(?:{MARK}|{cluster.token}|{node_secret}).*", "\n".join(outputs))
