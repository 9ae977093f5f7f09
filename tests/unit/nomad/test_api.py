import base64
import json
import socket
import ssl
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct
from msgspec.structs import replace

from allocscope.errors import UserError
from allocscope.nomad import api
from allocscope.nomad.api import Client, Settings
from tests.lab.fake_nomad_api import Server
from tests.lab.fake_nomad_state import SECRET
from tests.lab.tls import Certificates


class Row(Struct):
    ID: str


def client_of(server, timeout=30, **settings):
    return Client(Settings(address=server.url, token=SECRET, **settings), timeout=timeout)


def answer_row(handler, _):
    handler.reply({"ID": "a", "Secret": SECRET}, X_Nomad_Index=7)


def failure(kind, call):
    with pytest.raises(kind) as caught:
        call()
    assert SECRET not in str(caught.value)
    assert "\n" not in str(caught.value)
    return caught.value


@pytest.mark.parametrize(
    ("address", "endpoint"),
    [
        ("", "http://127.0.0.1:4646"),
        (" https://nomad.example:4646/\r\n", "https://nomad.example:4646"),
        ("HTTPS://nomad.example", "https://nomad.example"),
        (f"http://user:{SECRET}@[::1]:1", "http://[::1]:1"),
        ("unix:///run/api.sock", "unix:///run/api.sock"),
    ],
)
def test_addresses(address, endpoint):
    settings = Settings.from_environ({"NOMAD_ADDR": address, "NOMAD_TOKEN": SECRET})
    assert str(settings.endpoint()) == endpoint
    assert SECRET not in repr(settings)


@pytest.mark.parametrize(
    ("environ", "named"),
    [
        ({"NOMAD_ADDR": "127.0.0.1:4646"}, "NOMAD_ADDR"),
        ({"NOMAD_ADDR": f"http://user:{SECRET}@host:port"}, "NOMAD_ADDR"),
        ({"NOMAD_ADDR": "unix://"}, "NOMAD_ADDR"),
        ({"NOMAD_TOKEN": f"{SECRET}\r\nX-Other: 1"}, "token"),
        ({"NOMAD_SKIP_VERIFY": "yes"}, "NOMAD_SKIP_VERIFY"),
        ({"NOMAD_ADDR": "https://127.0.0.1:1", "NOMAD_CACERT": "/absent.pem"}, "NOMAD_CACERT /absent.pem"),
        ({"NOMAD_ADDR": "https://127.0.0.1:1", "NOMAD_CACERT": __file__}, "PEM"),
        ({"NOMAD_ADDR": "https://127.0.0.1:1", "NOMAD_CLIENT_CERT": "/a.pem"}, "NOMAD_CLIENT_KEY"),
    ],
)
def test_malformed_settings(environ, named):
    assert named in str(failure(UserError, lambda: Client(Settings.from_environ(environ))))


@given(st.sampled_from(["", "http://", "https://", "unix://"]), st.text(), st.text(), st.text())
def test_any_settings_give_a_client_or_a_message(scheme, address, token, auth):
    try:
        settings = Settings(address=scheme + address, token=token, http_auth=auth, skip_verify=True)
        assert Client(settings).endpoint.host
    except UserError as error:
        assert "NOMAD_ADDR" in str(error) or "token" in str(error)


@pytest.mark.parametrize(("content", "token"), [(b"\xef\xbb\xbfabc\r\n", "abc"), (b"\n", ""), (None, "")])
def test_token_from_systemd_credential(tmp_path, content, token):
    if content:
        (tmp_path / "nomad-token").write_bytes(content)
    environ = {"CREDENTIALS_DIRECTORY": str(tmp_path)}
    assert Settings.from_environ(environ).token == token
    assert Settings.from_environ(environ | {"NOMAD_TOKEN": "set"}).token == "set"


def test_requests_are_stale_authenticated_and_share_a_connection():
    with Server(answer_row) as server:
        client = client_of(server, region="eu", http_auth="me:pw")
        assert client.get("/v1/a", Row)[:2] == (Row("a"), 7)
        client.get(f"/v1/job/{api.segment('a/b?c')}", Row, {"index": 7, "filter": 'A == "&"'}, wait=1.5)
    first, second = server.requests
    assert first.peer == second.peer
    assert first.headers["X-Nomad-Token"] == SECRET
    assert first.headers["Authorization"] == "Basic " + base64.b64encode(b"me:pw").decode()
    assert second.path == "/v1/job/a/b?c"
    assert second.query == {"stale": "", "region": "eu", "index": "7", "filter": 'A == "&"', "wait": "1500ms"}


def test_idle_connection_that_was_closed_is_replaced():
    def answer(handler, request):
        answer_row(handler, request)
        handler.close_connection = True

    with Server(answer) as server:
        client = client_of(server)
        assert [client.get("/v1/a", Row).value.ID for _ in range(3)] == ["a"] * 3


def test_unix_socket(tmp_path):
    with Server(answer_row, unix_path=tmp_path / "s") as server:
        assert client_of(server).get("/v1/a", Row).value == Row("a")


def test_token_follows_no_redirect_and_no_proxy(monkeypatch):
    with Server(answer_row) as other, Server(lambda h, _: h.reply(b"", 307, Location=other.url)) as server:
        monkeypatch.setenv("http_proxy", other.url)
        assert "redirect" in str(failure(api.ApiError, lambda: client_of(server).get("/v1/a", Row)))
    assert (len(server.requests), other.requests) == (1, [])


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (403, SECRET, api.Forbidden),
        (500, "rpc error: ACL token not found", api.Forbidden),
        (404, SECRET, api.NotFound),
        (429, SECRET, api.Throttled),
        (500, SECRET, api.ApiError),
        (200, f"<html>{SECRET}", api.ApiError),
        (200, f'{{"ID": ["{SECRET}"]}}', api.ApiError),
        (200, '{"x":' + "[" * 100_000, api.ApiError),
    ],
    ids=range(8),
)
def test_bad_answers_are_typed_and_leave_the_client_usable(status, body, kind):
    with Server(lambda handler, _: handler.reply(body.encode(), status, Retry_After=9)) as server:
        client = client_of(server)
        error = failure(kind, lambda: client.get("/v1/a", Row))
        assert type(error) is kind
        assert getattr(error, "retry_after", 9) == 9
        server.answer = answer_row
        assert client.get("/v1/a", Row).value == Row("a")


def test_nothing_listens():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        client = Client(Settings(address=f"http://127.0.0.1:{bound.getsockname()[1]}"))
        assert "refused" in str(failure(api.Unreachable, lambda: client.get("/v1/a", Row)))


@pytest.mark.parametrize("drips", [False, True])
def test_silent_and_dripping_servers_time_out(drips):
    done = threading.Event()

    def answer(handler, _):
        if drips:
            handler.reply(b"[", **{"Content-Length": 10**6})
        while not done.wait(0.01):
            handler.connection.sendall(b" " * drips)

    with Server(answer) as server:
        failure(api.TimedOut, lambda: client_of(server, timeout=0.2).page("/v1/a", Row))
        done.set()


def test_close_ends_a_blocking_query():
    done = threading.Event()
    with Server(lambda *_: (client.close(), done.wait())) as server:
        client = client_of(server)
        failure(api.Unreachable, lambda: client.get("/v1/a", Row, {"index": 1}, wait=3600))
        done.set()


def test_oversized_reply_is_refused(monkeypatch):
    monkeypatch.setattr(api, "MAX_HELD_BYTES", 1 << 20)
    with Server(lambda handler, _: handler.reply([{"ID": "x" * (2 << 20)}])) as server:
        assert "1 MiB" in str(failure(api.ApiError, lambda: client_of(server).page("/v1/a", Row)))
        assert "1 MiB" in str(failure(api.ApiError, lambda: client_of(server).get("/v1/a", list[Row])))


def test_paging_and_paging_in_a_circle():
    following = {"": "b", "b": "c", "c": ""}

    def answer(handler, request):
        token = request.query.get("next_token", "")
        handler.reply([{"ID": token}], X_Nomad_NextToken=following[token])

    with Server(answer) as server:
        assert [row.ID for row in client_of(server).rows("/v1/a", Row)] == ["", "b", "c"]
        following["c"] = "b"
        failure(api.ApiError, lambda: list(client_of(server).rows("/v1/a", Row)))


def test_long_list_is_never_held_whole():
    rows = [{"ID": str(number), "Job": "x" * 5000} for number in range(4000)]
    body = json.dumps(rows, separators=(",", ":")).encode()
    with Server(lambda handler, _: handler.reply(body)) as server:
        tracemalloc.start()
        value = client_of(server).page("/v1/a", Row).value
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert [row.ID for row in value] == [row["ID"] for row in rows]
    assert peak < len(body) / 10


TRICKY = st.sampled_from([',{"ID":', "}]", '"', "\\", "é"])
NESTED = st.recursive(
    TRICKY, lambda inner: st.lists(st.fixed_dictionaries({"ID": inner}), max_size=3), max_leaves=6
)


@given(st.lists(st.fixed_dictionaries({"ID": TRICKY, "In": NESTED})), st.integers(1, 60), st.booleans())
def test_rows_are_the_same_wherever_the_reply_is_cut(rows, size, compact):
    text = json.dumps(rows, separators=(",", ":") if compact else None, ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "CHUNK_BYTES", 1)
        decoder = api._Rows(Row)
        decoded = [row for at in range(0, len(text), size) for row in decoder.feed(text[at : at + size])]
    assert decoded + decoder.finish() == [Row(row["ID"]) for row in rows]


def test_mutual_tls(tmp_path):
    (tmp_path / "authorities").mkdir()
    files = Certificates(tmp_path)
    (tmp_path / "authorities/any-name.crt").write_bytes(files.ca.read_bytes())
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files.ca)
    context.load_cert_chain(files.cert, files.key)
    context.verify_mode = ssl.CERT_REQUIRED
    with Server(answer_row, tls=context) as server:
        good = Settings(
            server.url, ca_cert=str(files.ca), client_cert=str(files.cert), client_key=str(files.key)
        )

        def get(**changes):
            return Client(replace(good, **changes)).get("/v1/a", Row).value

        assert get() == get(tls_server_name="client.global.nomad") == Row("a")
        assert get(ca_cert="", ca_path=str(tmp_path / "authorities")) == Row("a")
        assert get(ca_cert="", skip_verify=True) == Row("a")
        assert "NOMAD_CACERT" in str(failure(api.Unreachable, lambda: get(ca_cert="")))
        assert "SERVER_NAME" in str(failure(api.Unreachable, lambda: get(tls_server_name="other")))
        failure(api.Unreachable, lambda: get(client_cert="", client_key=""))
        assert "PEM" in str(failure(UserError, lambda: get(client_key=str(files.ca))))
