"""top and diagnose as users run them, against the agent's own web server."""

import http.server
import json
import os
import re
import subprocess
import threading
import time

import bcrypt
import pytest
import trustme

from allocscope import cli
from allocscope.commands import source
from allocscope.errors import UserError
from allocscope.model import metrics
from tests.lab.agent import ALLOCSCOPE
from tests.lab.synthetic import BusyHost, Host, serving

HOSTILE = "\x1b]0;owned\x07\x9b2J\u202e[red]x"


def run(*arguments):
    return subprocess.run([ALLOCSCOPE, *arguments, "--seconds=1"], capture_output=True, text=True)


def first_sample(*arguments):
    with source.connect(cli.parse(["top", *map(str, arguments)])) as agent:
        return agent.first


def test_diagnose_exits_0_on_a_healthy_host():
    began = time.monotonic()
    with serving(Host().scrape) as url:
        result = run("diagnose", "--agent", url)
    assert (result.returncode, result.stderr) == (0, "")
    # It states the time that it really watched, which a busy machine makes longer.
    watched = re.match(r"No harm was found\.\nnode-1 \(Nomad 1\.3\.14\), ([\d.]+) s up to ", result.stdout)
    assert watched and 1 <= float(watched[1]) <= round(time.monotonic() - began, 1), result.stdout


def test_diagnose_prints_json_and_exits_1_with_findings():
    with serving(BusyHost(8).scrape) as url:
        result = run("diagnose", "--json", "--agent", url)
    findings = {finding["kind"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert result.returncode == 1
    assert len(findings["proc-scans"]["culprits"]) == 8
    for finding in findings.values():
        assert all(finding[key] for key in ("severity", "summary", "cause", "remedy"))
        assert {"role", "alloc_id", "task", "pid"} <= finding["culprits"][0].keys()


@pytest.mark.parametrize("command", [["top"], ["top", "--json"], ["diagnose"], ["diagnose", "--json"]])
def test_names_stay_text(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    host = Host(version=HOSTILE)
    host.gauges[metrics.ORPHANS][host.allocate(HOSTILE, HOSTILE, namespace=HOSTILE).task] = 1
    with serving(host.scrape) as url:
        output = run(*command, "--agent", url).stdout
    assert "[red]x" in output
    assert output.replace("\n", "").isprintable()


def test_top_ends_quietly_when_its_reader_does():
    with serving(BusyHost(500).scrape) as url:
        pipeline = f"{ALLOCSCOPE} top --seconds 1 --agent {url} | head -6"
        result = subprocess.run(pipeline, shell=True, capture_output=True, text=True)
    assert result.stderr == ""
    assert "service-0/main" in result.stdout.splitlines()[-1]


@pytest.mark.parametrize("command", ["diagnose", "diagnose --json", "top", "top --help", "--version"])
def test_output_that_cannot_be_written_is_an_error_of_one_line(command):
    with serving(BusyHost(8).scrape) as url:
        line = f"{ALLOCSCOPE} {command} --seconds 1 --agent {url} >/dev/full"
        result = subprocess.run(line, shell=True, capture_output=True, text=True)
    message = "allocscope: cannot write the output: No space left on device\n"
    assert (result.returncode, result.stderr) == (2, message)


def test_an_agent_that_restarts_mid_run():
    host = Host()

    def scrape():
        host.started_at += 1
        return host.scrape()

    with serving(scrape) as url:
        result = run("diagnose", "--agent", url)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_named_agent_that_is_down_is_an_error_even_for_root(closed_port):
    with pytest.raises(UserError, match=f"no agent listens at http://127.0.0.1:{closed_port};"):
        first_sample("--agent", f"user:secret@127.0.0.1:{closed_port}")


def test_without_an_agent_others_are_told_about_sudo(closed_port, monkeypatch):
    monkeypatch.setattr(source, "DEFAULT_URL", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(UserError, match="use sudo"):
        first_sample()


@pytest.mark.parametrize("spelling", ["{}", "{}/", "{}/metrics", " {}/metrics?level=job\n"])
@pytest.mark.parametrize("scheme", ["", "http://"])
def test_addresses_as_people_type_them(spelling, scheme):
    with serving(BusyHost(1).scrape) as url:
        assert (
            "allocscope_alloc_info"
            in first_sample("--agent", spelling.format(url.replace("http://", scheme))).series
        )


@pytest.mark.parametrize(
    "address", ["ftp://u:secret@127.0.0.1", "u:secret@127.0.0.1:port", "http://", "http://[::1", "a b"]
)
def test_a_malformed_address_is_refused_and_not_repeated(address):
    with pytest.raises(UserError, match="not an HTTP address") as caught:
        first_sample("--agent", address)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("seconds", ["0", "nan", "1e9", "ten"])
def test_a_senseless_window_is_refused(seconds):
    with pytest.raises(UserError, match="from 1 to 3600"):
        cli.parse(["diagnose", "--seconds", seconds])


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nnode_load1 0.5\n", "is not an allocscope agent"),
        (b"HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n", "answered HTTP 302"),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 999\r\n\r\nallocscope_build_info 1\n", "no complete answer"),
        (b"HTTP/1.0 200 OK\r\n\r\n" + b"#" * 2000, "more than"),
        (b"SSH-2.0-OpenSSH\r\n", "no complete answer"),
    ],
    ids=["exporter", "redirect", "cut short", "endless", "not HTTP"],
)
def test_something_else_on_the_port(reply, message, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(reply)

    monkeypatch.setattr(source, "MAX_SCRAPE_BYTES", 1500)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(UserError, match=message):
            first_sample("--agent", f"127.0.0.1:{server.server_port}")


def test_an_agent_behind_mutual_tls_and_a_password(tmp_path, monkeypatch):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("server", "client"):
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    config = {
        "tls_server_config": {
            "cert_file": "server.pem",
            "key_file": "server.pem",
            "client_ca_file": "ca.pem",
            "client_auth_type": "RequireAndVerifyClientCert",
        },
        "basic_auth_users": {"ops": bcrypt.hashpw("pä@ss".encode(), bcrypt.gensalt(4)).decode()},
    }
    (tmp_path / "web.yml").write_text(json.dumps(config))
    (tmp_path / "password").write_bytes("\ufeffpä@ss\r\n".encode())
    with serving(Host().scrape, tmp_path / "web.yml") as url:
        with pytest.raises(UserError, match="https"):
            first_sample("--agent", url.replace("https", "http"))
        monkeypatch.setenv("ALLOCSCOPE_AGENT", url.replace("://", "://ops@"))
        flags = []
        for flag, file in (("ca-file", "ca.pem"), ("cert-file", "client.pem"), ("password-file", "password")):
            with pytest.raises(UserError, match=f"--agent.{flag}"):
                first_sample(*flags)
            with pytest.raises(UserError, match=f"--agent.{flag}.*No such file"):
                first_sample(*flags, f"--agent.{flag}", tmp_path / "missing")
            flags += [f"--agent.{flag}", tmp_path / file]
        assert first_sample(*flags).series
        assert first_sample(*flags[:4], "--agent", url.replace("://", "://ops:p%C3%A4%40ss@")).series
