"""`allocscope run` as a program: its pages, its refusals, and what it leaves behind. No Nomad runs here."""

import ctypes
import gzip
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from tests.lab import truth
from tests.lab.agent import ALLOCSCOPE, Allocscope, Scrape
from tests.lab.consul import Consul
from tests.lab.puppet import spawn_puppet
from tests.lab.sandbox import HttpError
from tests.lab.support import wait_for

KERNEL_PROBES = ("consul", "fsync", "procscan", "usage")


@pytest.fixture
def lab(lab):
    lab.take_machine_lock()
    return lab


def probes_up(agent):
    return {
        probe: up for probe, up in agent.scrape().by("probe_up", "probe").items() if probe in KERNEL_PROBES
    }


def refusal(lab, *argv, env=None):
    """The one line with which allocscope gives up."""
    result = lab.run(argv, env=env, check=False)
    assert result.returncode > 0
    [line] = (result.stdout + result.stderr).splitlines()
    return line


def test_pages_on_a_host_without_nomad(lab):
    agent = Allocscope(lab)
    assert re.search(r"(?i)no nomad", agent.log())
    assert "metrics" in lab.http(f"{agent.url}/").decode()
    compressed = lab.http(f"{agent.url}/metrics", headers={"Accept-Encoding": "gzip"})
    scrape = Scrape(gzip.decompress(compressed).decode())
    assert scrape.value("build_info") == 1
    assert probes_up(agent) == dict.fromkeys(KERNEL_PROBES, 1)
    assert not scrape.dropped()
    rss = int(truth.status(agent.pid)["VmRSS"]) * 1024
    assert scrape.value("process_resident_memory_bytes") == pytest.approx(rss, rel=0.2)
    for path, status in ("/metrics?level=everything", 400), ("/nothing", 404):
        with pytest.raises(HttpError) as error:
            lab.http(agent.url + path)
        assert error.value.status == status


def test_counters_start_at_zero_for_older_processes(lab):
    puppet = spawn_puppet(lab)
    puppet.burn(seconds=1)
    puppet.list_directory(times=5)
    used_before = puppet.usage()["cpu"]
    agent = Allocscope(lab)
    puppet.list_directory()
    scrape = agent.expect(1, "proc_scans_total", **puppet.labels)
    assert scrape.sum("cpu_seconds_total", **puppet.labels) < puppet.usage()["cpu"] - used_before + 0.1


@pytest.mark.parametrize(
    ("flags", "env"),
    [(["--no-collector.procscan"], {}), ([], {"ALLOCSCOPE_NO_COLLECTOR_PROCSCAN": "true"})],
    ids=["flag", "environment"],
)
def test_a_collector_can_be_switched_off(lab, flags, env):
    agent = Allocscope(lab, *flags, env=env)
    puppet = spawn_puppet(lab)
    puppet.list_directory()
    puppet.sync(path="file", fsyncs=2)
    assert not agent.expect(2, "fsyncs_total", **puppet.labels).select("node_proc_scans_total")
    assert probes_up(agent) == {"consul": 1, "fsync": 1, "usage": 1}


def test_a_probe_that_cannot_load_leaves_the_others_running(lab):
    without = "-net_admin,-sys_admin"
    script = f'exec setpriv --bounding-set={without} --inh-caps={without} {ALLOCSCOPE} "$@"'
    agent = Allocscope(lab, program=lab.make_script("without-net-admin", script))
    assert probes_up(agent) == {"consul": 0, "fsync": 1, "procscan": 1, "usage": 1}
    assert "CAP_NET_ADMIN" in agent.log() and "Traceback" not in agent.log()
    puppet = spawn_puppet(lab)
    puppet.list_directory(times=3)
    agent.expect(3, "proc_scans_total", **puppet.labels)


def test_no_privilege(lab):
    line = refusal(lab, "setpriv", "--bounding-set=-all", "--inh-caps=-all", ALLOCSCOPE, "run")
    assert re.search("root|CAP_BPF", line)


def test_no_btf(lab):
    lab.run(["mount", "-t", "tmpfs", "hidden", "/sys/kernel/btf"])
    assert "BTF" in refusal(lab, ALLOCSCOPE, "run")


def test_no_libbpf(lab):
    for library in {path.resolve() for path in Path("/usr/lib").glob("*/libbpf.so.1")}:
        lab.run(["mount", "--bind", "/dev/null", library])
    assert "libbpf1" in refusal(lab, ALLOCSCOPE, "run")


def test_port_in_use(lab):
    with lab.network(), socket.create_server(("127.0.0.1", 14646)):
        line = refusal(lab, ALLOCSCOPE, "run")
    assert "14646" in line and "--web.listen-address" in line


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        (["--consul.port=http"], {}, "consul.port"),
        (["--consul.port=70000"], {}, "consul.port"),
        (["--web.listen-address=127.0.0.1:port"], {}, "listen-address"),
        (["--node.core-mhz=-5"], {}, "core-mhz"),
        (["--node.core-mhz=nan"], {}, "core-mhz"),
        (["--no-collector.nothing"], {}, "no-collector.nothing"),
        (["--web.config.file=missing.yaml"], {}, "missing.yaml"),
        ([], {"ALLOCSCOPE_CONSUL_PORT": "http"}, "(?i)consul.port"),
    ],
)
def test_malformed_setting(lab, flags, env, named):
    assert re.search(named, refusal(lab, ALLOCSCOPE, "run", *flags, env=env))


@pytest.mark.parametrize(("how", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_nothing_stays_in_the_kernel(lab, how, status):
    Consul(lab)
    agent = Allocscope(lab)
    puppet = spawn_puppet(lab)
    truth.assert_all_signals_counted(agent, puppet)
    puppet.connect()
    fdinfo = Path(f"/proc/{agent.pid}/fdinfo")
    # A descriptor may close while they are read.
    descriptors = wait_for(lambda: "".join(map(Path.read_text, fdinfo.iterdir())))
    objects = set(re.findall(r"^(prog|map|link)_id:\s+(\d+)", descriptors, re.MULTILINE))
    assert {kind for kind, _ in objects} == {"prog", "map", "link"}

    def exists(kind, id):
        descriptor = getattr(ctypes.CDLL("libbpf.so.1"), f"bpf_{kind}_get_fd_by_id")(int(id))
        return descriptor >= 0 and os.close(descriptor) is None

    assert agent.stop(how) == status
    wait_for(lambda: not any(exists(*each) for each in objects), "the kernel to free every object")
    assert puppet.request(path="/v1/status/leader")[0]["code"] == 200
