"""The one HTTP client, through each of the three things that use it."""

import socket
import ssl

import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from allocscope import cli
from allocscope.commands.source import Agent
from allocscope.errors import UserError
from allocscope.net.address import Address
from allocscope.net.credentials import Certificates, read_secret
from allocscope.nomad.api import Client, Settings
from allocscope.report.transport import Endpoint, Transport
from tests.unit.report.support import Reply, Server

USERS = {
    "nomad": lambda url, ca: Client(Settings(url, ca_cert=ca)).get("/v1/a", dict).size,
    "prometheus": lambda url, ca: len(Transport(Endpoint(url, ca_cert=ca), 30).post("query", {})),
    "agent": lambda url, ca: len(Agent(url, files=Certificates(ca)).scrape()),
}


@pytest.mark.parametrize("user", USERS)
def test_an_intermediate_authority_is_trusted_without_its_root(user, tmp_path):
    intermediate, context = trustme.CA().create_child_ca(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    intermediate.issue_cert("127.0.0.1").configure_cert(context)
    intermediate.cert_pem.write_to_path(tmp_path / "ca")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other")
    with Server(lambda _: Reply(body=b"{}"), context) as server:
        assert USERS[user](server.url, str(tmp_path / "ca")) == 2
        with pytest.raises(UserError, match="cannot verify"):
            USERS[user](server.url, str(tmp_path / "other"))


def test_only_prometheus_is_reached_through_a_proxy(monkeypatch):
    with Server(lambda _: Reply(body=b"{}")) as proxy, socket.socket() as unused:
        # No proxy is used for 127.0.0.1.
        unused.bind(("127.0.0.2", 0))
        closed = f"127.0.0.2:{unused.getsockname()[1]}"
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//ann:word@"))
        monkeypatch.setenv("no_proxy", "")
        assert Transport(Endpoint(f"http://{closed}/prefix"), 30).post("query", {}) == b"{}"
        with pytest.raises(UserError, match="no agent listens"):
            USERS["agent"](f"http://{closed}", "")
    (request,) = proxy.requests
    assert request.path.endswith("/prefix/api/v1/query")
    assert (request.headers["Host"], request.headers["Proxy-Authorization"]) == (
        closed,
        "Basic YW5uOndvcmQ=",
    )


@pytest.mark.parametrize("saved", ["a b", "a b \t\n", "\ufeffa b\r\n\r\n", " a b\n"])
def test_blanks_around_a_password_do_not_count(saved, tmp_path):
    (tmp_path / "file").write_bytes(saved.encode())
    assert read_secret(str(tmp_path / "file"), "--flag") == "a b"


@pytest.mark.parametrize("saved", [b"", b"one\ntwo\n", "word".encode("utf-16"), b"w\xe4rd"])
def test_a_file_that_holds_no_password_is_named(saved, tmp_path):
    (tmp_path / "file").write_bytes(saved)
    with pytest.raises(UserError, match=r"--flag .*one line of UTF-8"):
        read_secret(str(tmp_path / "file"), "--flag")


def test_a_second_agent_is_refused(monkeypatch):
    monkeypatch.setenv("ALLOCSCOPE_AGENT", "c")
    assert cli.parse(["top", "--agent", "a", "--agent", "a"]).agent == "a"
    with pytest.raises(UserError, match="--agent is given twice"):
        cli.parse(["top", "--agent", "a", "--agent", "b"])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"@:/[]%?# a1.é\n", "::1", "u:SECRET@"]), max_size=8).map("".join))
def test_an_address_is_refused_or_shown_as_it_reads_again(text):
    try:
        address = Address.parse(f"http://{text}")
    except ValueError:
        return
    assert Address.parse(str(address))[2:4] == address[2:4]
    assert "SECRET" not in str(address)
