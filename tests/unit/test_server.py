"""The web server, through real sockets."""

import base64
import contextlib
import gzip
import http.client
import logging
import socket
import ssl
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import bcrypt
import pytest
import trustme
from hypothesis import given, settings
from hypothesis import strategies as st

from allocscope.errors import UserError
from allocscope.exporter import connections, tls, web_schema
from allocscope.exporter import server as server_module
from allocscope.exporter.http import Refusal, parse_request
from allocscope.exporter.rate_limit import RateLimit
from allocscope.exporter.server import Server

GET = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"
TLS = "tls_server_config:\n  cert_file: cert.pem\n  key_file: key.pem\n"
CLIENTS = "  client_ca_file: ca.pem\n  client_auth_type: RequireAndVerifyClientCert\n"


class Site:
    """A server whose page tells its level and which reading it is."""

    def __init__(self, config=None, address="127.0.0.1:0"):
        self.readings = 0
        self.padding = 0
        self.healthy = True
        self.gate = threading.Event()
        self.gate.set()
        self.server = Server(address, config, self.render, lambda: self.healthy)
        self.server.start()
        url = urlsplit(self.server.url)
        self.address = (url.hostname, url.port)
        self.sockets = []

    def render(self, level):
        self.readings += 1
        assert self.gate.wait(20)
        yield f"{level} {self.readings}\n".encode()
        for _ in range(self.padding):
            yield b"#" * 99_999 + b"\n"

    def client(self, context=None, source="127.0.0.1"):
        options = {"timeout": 20, "source_address": (source, 0)}
        if context:
            return http.client.HTTPSConnection(*self.address, context=context, **options)
        return http.client.HTTPConnection(*self.address, **options)

    def get(self, path="/metrics", headers=None, **options):
        with contextlib.closing(self.client(**options)) as client:
            return ask(client, path, headers)

    def raw(self, sent, source="127.0.0.1"):
        self.sockets.append(socket.create_connection(self.address, 20, (source, 0)))
        self.sockets[-1].sendall(sent)
        return self.sockets[-1]

    def close(self):
        self.gate.set()
        self.server.close()
        for each in self.sockets:
            each.close()


def ask(client, path="/metrics", headers=None, method="GET"):
    client.request(method, path, headers=headers or {})
    response = client.getresponse()
    response.body = response.read()
    return response


def everything(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def login(name, password):
    return {"Authorization": "Basic " + base64.b64encode(f"{name}:{password}".encode()).decode()}


def users(**passwords):
    hashes = {name: bcrypt.hashpw(word.encode()[:72], bcrypt.gensalt(4)) for name, word in passwords.items()}
    return "basic_auth_users:\n" + "".join(f"  {name}: {each.decode()}\n" for name, each in hashes.items())


@pytest.fixture
def config(tmp_path):
    return tmp_path / "web.yml"


@pytest.fixture
def serve(config):
    with contextlib.ExitStack() as stack:

        def start(text=None, **options):
            if text is not None:
                config.write_bytes(text.encode())
            site = Site(None if text is None else config, **options)
            return stack.enter_context(contextlib.closing(site))

        yield start


def issue_server_files(directory):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(directory / "cert.pem")
    issued.private_key_pem.write_to_path(directory / "key.pem")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    return authority


@pytest.fixture
def authority(tmp_path):
    return issue_server_files(tmp_path)


def trusting(authority, certificate=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    if certificate:
        certificate.configure_cert(context)
    return context


def test_each_scrape_on_a_kept_connection_gets_a_fresh_reading_at_its_level(serve):
    with contextlib.closing(serve().client()) as client:
        assert ask(client).body == b"alloc 1\n"
        first_socket = client.sock
        assert ask(client).body == b"alloc 2\n"
        head = ask(client, method="HEAD")
        assert (head.body, head.headers["Content-Length"]) == (b"", "8")
        assert ask(client, "/metrics?x=1&level=job").body == b"job 4\n"
        assert ask(client, "/metrics?level=node").body == b"node 5\n"
        assert ask(client, "/metrics?level=task").status == 400
        assert ask(client, "/nothing").status == 404
        assert b'href="metrics"' in ask(client, "/").body
        assert b"no verdict yet" in ask(client, "/").body
        assert client.sock is first_socket


@pytest.mark.parametrize(
    ("accepted", "compressed"),
    [("gzip", True), ("br, GZIP;q=0.5", True), ("gzip; q=0", False), ("identity", False)],
)
def test_gzip(serve, accepted, compressed):
    site = serve()
    site.padding = 20
    response = site.get(headers={"Accept-Encoding": accepted})
    assert (response.headers["Content-Encoding"] == "gzip") == compressed
    page = gzip.decompress(response.body) if compressed else response.body
    assert page == b"alloc 1\n" + 20 * (b"#" * 99_999 + b"\n")


def test_scrapes_that_arrive_together_share_a_reading_and_health_answers_meanwhile(serve):
    site = serve()
    site.gate.clear()
    scrapes = [site.raw(b"GET /metrics HTTP/1.0\r\n\r\n") for _ in range(50)]
    assert site.get("/-/healthy").status == 200
    site.healthy = False
    assert site.get("/-/healthy").status == 503
    site.gate.set()
    assert all(everything(each).endswith(b"\r\n\r\nalloc 1\n") for each in scrapes)
    assert site.get().body == b"alloc 2\n"


def test_more_scrapers_than_connections_are_all_served(serve):
    site = serve()
    site.gate.clear()
    scrapes = [site.raw(b"GET /metrics HTTP/1.0\r\n\r\n") for _ in range(3 * connections.MAX_CONNECTIONS)]
    site.gate.set()
    assert all(everything(each).startswith(b"HTTP/1.1 200") for each in scrapes)


def test_a_failed_reading_is_an_error_and_not_half_a_page(serve):
    site = serve()
    site.padding = None
    assert site.get().status == 500
    site.padding = 0
    assert site.get().body == b"alloc 2\n"


def test_requests_split_or_pipelined(serve):
    connection = serve().raw(b"")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in GET:
        connection.send(bytes([byte]))
        time.sleep(0.001)
    connection.sendall(GET + b"GET /metrics HTTP/1.1\nConnection: close\n\n")
    assert everything(connection).count(b"HTTP/1.1 200 OK") == 3


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"SECRET\r\n\r\n", 400),
        (b"GET /SECRET HTTP/1.1\r\nSECRET\r\n\r\n", 400),
        (b"GET //[SECRET HTTP/1.1\r\n\r\n", 400),
        (b"GET /SECRET HTTP/1.1\r\nContent-Length: 6\r\n\r\nSECRET", 400),
        (b"POST /SECRET HTTP/1.1\r\n\r\n", 405),
        (b"GET /SECRET".ljust(16384, b"x"), 431),
        (b"\x16\x03\x01SECRET", 400),
        (b"GET /metrics?level=SECRET HTTP/1.0\r\nX-Token: SECRET\r\n\r\n", 400),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_refused_without_being_quoted(serve, caplog, sent, status):
    caplog.set_level(logging.DEBUG)
    reply = everything(serve().raw(sent))
    assert reply.startswith(b"HTTP/1.1 %d" % status)
    assert b"SECRET" not in reply
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize("secure", [False, True])
def test_idle_and_slow_clients_neither_stall_a_scrape_nor_pile_up(serve, authority, secure):
    site = serve(TLS if secure else None)
    options = {"context": trusting(authority)} if secure else {}
    with contextlib.closing(site.client(source="127.0.0.2", **options)) as prometheus:
        assert ask(prometheus).status == 200
        for _ in range(2 * connections.MAX_CONNECTIONS):
            site.raw(b"")
            site.raw(b"\x16\x03\x01\x02\x00\x01" if secure else b"GET /metr")
        assert site.get(**options).status == 200
        assert len(site.server.connections) <= connections.MAX_CONNECTIONS
        # The crowd did not cost another address its connection.
        assert ask(prometheus).status == 200


def test_a_request_that_never_ends_is_cut_off(serve, monkeypatch):
    monkeypatch.setattr(server_module, "REQUEST_SECONDS", 0.1)
    connection = serve().raw(b"GET /")
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.send(b"x")
            time.sleep(0.01)


def test_clients_that_do_not_read_hold_little_memory(serve):
    site = serve()
    site.padding = 20
    tracemalloc.start()
    try:
        for _ in range(12):
            assert site.raw(GET).recv(12) == b"HTTP/1.1 200"
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert site.readings == 12
    assert held < connections.MAX_HELD_BYTES + 2 * 2_200_000
    assert len(site.get().body) > 2_000_000


def test_a_slow_reader_of_a_large_page_is_not_cut_off_by_other_scrapes(serve, monkeypatch):
    monkeypatch.setattr(connections, "GRACE_SECONDS", 0)
    site = serve()
    site.padding = 100
    slow = site.raw(b"GET /metrics HTTP/1.0\r\n\r\n")
    assert slow.recv(12) == b"HTTP/1.1 200"
    for _ in range(3):
        assert len(site.get().body) == 10_000_008
    assert len(everything(slow).partition(b"\r\n\r\n")[2]) == 10_000_008


@pytest.mark.parametrize(("address", "host"), [(":0", "127.0.0.1"), ("localhost:0", "127.0.0.1")])
def test_addresses(serve, address, host):
    site = serve(address=address)
    site.address = (host, site.address[1])
    assert site.get().status == 200


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this host has no IPv6")
@pytest.mark.parametrize("address", ["[::1]:0", ":0"])
def test_ipv6(serve, address):
    site = serve(address=address)
    assert site.server.url.startswith("http://[::")
    site.address = ("::1", site.address[1])
    assert site.get(source="::1").status == 200


@pytest.mark.parametrize("address", ["", "14646", "host", "::1:80", ":65536", ":-1", "http://localhost:80"])
def test_malformed_addresses(address):
    with pytest.raises(UserError, match=r"is malformed; write 127\.0\.0\.1:14646"):
        Site(address=address)


def test_a_port_is_refused_while_in_use_and_free_once_closed(serve):
    site = serve()
    address = "{}:{}".format(*site.address)
    site.get(headers={"Connection": "close"})
    with pytest.raises(UserError, match="Address already in use; stop the program"):
        Site(address=address)
    site.close()
    assert serve(address=address).get().status == 200


def test_plain_serving_loads_no_heavy_library():
    code = """if True:
        import sys
        from allocscope.exporter.server import Server
        Server("127.0.0.1:0", None, list, bool).start()
        print(*{"yaml", "bcrypt"} & sys.modules.keys(), end="")"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b""


def test_basic_auth(serve):
    site = serve(users(prometheus="pä:ss", long="x" * 100))
    refused = site.get()
    assert (refused.status, refused.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    for _ in range(2):
        assert site.get(headers=login("prometheus", "pä:ss")).status == 200
        assert site.get(headers=login("long", "x" * 100)).status == 200
        for wrong in (
            login("prometheus", "wrong"),
            login("prometheus", "\0"),
            login("long", "pä:ss"),
            login("nobody", "pä:ss"),
            {"Authorization": "Basic é!"},
            {"Authorization": login("prometheus", "pä:ss")["Authorization"].replace("Basic", "Bearer")},
        ):
            assert site.get(headers=wrong).status == 401
    assert site.get("/-/healthy").status == 401
    assert site.readings == 4


def test_wrong_passwords_do_not_stall_a_known_scraper(serve, monkeypatch):
    site = serve(users(prometheus="right"))
    assert site.get(headers=login("prometheus", "right")).status == 200
    release = threading.Event()
    monkeypatch.setattr(bcrypt, "checkpw", lambda *_: not release.wait(30))
    for guess in range(2 * connections.MAX_CONNECTIONS):
        site.raw(f"GET / HTTP/1.1\nAuthorization: {login('prometheus', guess)['Authorization']}\n\n".encode())
    assert site.get(headers=login("prometheus", "right")).status == 200
    release.set()


def test_a_changed_password_applies_at_once_and_a_bad_file_never_opens_the_port(serve, config, caplog):
    site = serve(users(prometheus="old"))
    with contextlib.closing(site.client()) as kept:
        assert ask(kept, headers=login("prometheus", "old")).status == 200
        config.write_text(users(prometheus="new") + "\n")
        assert ask(kept, headers=login("prometheus", "old")).status == 401
    for change in (lambda: config.write_text(""), lambda: config.write_text("{"), config.unlink):
        change()
        assert site.get().status == 401
        assert site.get(headers=login("prometheus", "new")).status == 200
    assert caplog.text.count("keeping the previous web configuration") == 3
    config.write_text(users(prometheus="newer"))
    assert site.get(headers=login("prometheus", "newer")).status == 200


def test_tls_with_a_certificate_replaced_while_running(serve, authority, tmp_path, monkeypatch):
    # With room for every page, no reader is cut off for being slow on a busy machine.
    monkeypatch.setattr(connections, "MAX_HELD_BYTES", 8 * 2_000_008)
    site = serve(TLS)
    site.padding = 20
    assert site.server.url.startswith("https://")
    with ThreadPoolExecutor(8) as pool:
        pages = pool.map(lambda _: site.get(context=trusting(authority)).body, range(8))
    assert {len(page) for page in pages} == {2_000_008}
    with pytest.raises((OSError, http.client.HTTPException)):
        site.get()
    renewed = issue_server_files(tmp_path)
    assert site.get(context=trusting(renewed)).status == 200


def test_inline_pem_versions_ciphers_and_headers(serve, authority, tmp_path):
    cert, key = ((tmp_path / name).read_text().replace("\n", "\n    ") for name in ("cert.pem", "key.pem"))
    site = serve(
        f"tls_server_config:\n  cert: |\n    {cert}\n  key: |\n    {key}\n  max_version: TLS12\n"
        "  cipher_suites: [TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256]\n"
        "http_server_config:\n  http2: false\n  headers:\n    X-Frame-Options: deny\n"
    )
    with contextlib.closing(site.client(trusting(authority))) as client:
        assert ask(client).headers["X-Frame-Options"] == "deny"
        assert client.sock.cipher()[:2] == ("ECDHE-ECDSA-CHACHA20-POLY1305", "TLSv1.2")


def test_only_a_listed_curve_is_agreed_on(serve, authority):
    site = serve(TLS + "  curve_preferences: [CurveP521, CurveP384]\n")
    context = trusting(authority)
    assert site.get(context=context).status == 200
    context.set_ecdh_curve("prime256v1")
    with pytest.raises(OSError):
        site.get(context=context)


def test_requests_past_the_rate_limit_are_refused_before_any_password_is_tried(serve):
    site = serve("rate_limit:\n  interval: 1h30m\n  burst: 2\n" + users(a="b"))
    assert [site.get(headers=login("a", word)).status for word in "bxbx"] == [200, 401, 429, 429]


def test_the_rate_limit_earns_one_request_each_interval_up_to_its_burst():
    moments = [0, 0, 0, 0, 1, 2, 2, 100, 100, 100]
    limit = RateLimit("2s", 2, iter(moments).__next__)
    assert [limit.admits() for _ in moments[1:]] == [1, 1, 0, 0, 1, 0, 1, 1, 0]


def test_client_certificates(serve, authority):
    site = serve(TLS + CLIENTS + "  client_allowed_sans: [prometheus.example, '::1']\n")
    for name in ("prometheus.example", "::1"):
        assert site.get(context=trusting(authority, authority.issue_cert(name))).status == 200
    for wrong in (None, authority.issue_cert("other.example"), trustme.CA().issue_cert("prometheus.example")):
        with pytest.raises(OSError):
            site.get(context=trusting(authority, wrong))
    assert site.readings == 2


def test_tls_sessions_do_not_accumulate(serve, authority, monkeypatch):
    monkeypatch.setattr(tls, "MAX_CACHED_SESSIONS", 5)
    site = serve(TLS + "  max_version: TLS12\n")
    context = trusting(authority)
    context.options |= ssl.OP_NO_TICKET
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            assert ask(stack.enter_context(contextlib.closing(site.client(context)))).status == 200
        assert 0 < site.server._config().tls._context.session_stats()["number"] <= 5


def test_a_file_saved_on_windows_with_empty_sections(serve, authority):
    text = "\ufeff" + TLS + "  client_ca_file:\nhttp_server_config:\n" + users(a="b")
    site = serve(text.replace("\n", "\r\n"))
    assert site.get(context=trusting(authority)).status == 401
    assert site.get(context=trusting(authority), headers=login("a", "b")).status == 200


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rate_limit: {interval: 1s}", "would refuse every request"),
        ("rate_limit: {interval: 5, burst: 1}", "write it like 100ms"),
        ('"a\\nb": 1', r"unsupported key `a\nb`"),
        (TLS + "  curve_preferences: [P256]", "unsupported value 'P256'"),
        ("http_server_config: {headers: {Server: x}}", "unsupported key `Server`"),
        ('http_server_config: {headers: {X-XSS-Protection: "a\\nb"}}', "X-XSS-Protection"),
        (TLS + "  client_auth_type: RequireAnyClientCert", "unsupported value 'RequireAnyClientCert'"),
        (TLS + "  min_version: TLS10", "unsupported value 'TLS10'"),
        (TLS + "  min_version: TLS13\n  max_version: TLS12", "min_version is above"),
        (TLS + "  cipher_suites: [RC4]", "unsupported cipher suite 'RC4'"),
        (TLS + "  client_ca_file: ca.pem", "half set up"),
        (TLS + "  client_auth_type: RequireAndVerifyClientCert", "half set up"),
        (TLS + CLIENTS.replace("ca.pem", "key.pem"), "authority does not load"),
        (TLS + "  client_allowed_sans: [a]", "has no effect"),
        (TLS + "  key: SECRET", "both key and key_file"),
        (TLS.replace("cert.pem", "ca.pem"), "matching pair"),
        (TLS.replace("cert.pem", "absent.pem"), "absent.pem: No such file"),
        (TLS.replace("cert.pem", "/dev/zero"), "over 1 MiB"),
        (TLS.replace("key.pem", '"SECRET\\nSECRET"'), "several lines"),
        ("tls_server_config: {min_version: TLS13}", "lacks a certificate"),
        ("basic_auth_users: {a: SECRET}", "the password of 'a' is not a bcrypt hash"),
        ("basic_auth_users:\n  a:\n", "not a bcrypt hash"),
        ("basic_auth_users:\n  a:SECRET\n", "basic_auth_users"),
        (users(a="b") + "basic_auth_users: {}", "a key twice"),
        ("basic_auth_users:\n\ta: SECRET", "not valid YAML at line 2; indent with spaces"),
        (TLS.replace("cert_file: ", "cert_file:\xa0"), "non-breaking"),
        (TLS.replace("key.pem", "/dev/null"), "key_file is empty"),
        ("[" * 5000, "not valid YAML"),
        ("SECRET", "Expected `object`"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_configurations_are_refused_in_one_line(serve, authority, text, cause):
    with pytest.raises(UserError) as raised:
        serve(text)
    message = str(raised.value)
    assert cause in message
    assert "\n" not in message
    assert "SECRET" not in message


def spliced(pieces):
    return st.lists(st.sampled_from(pieces) | st.binary(max_size=3), max_size=12).map(b"".join)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    spliced([b"/metrics", b"?level=", b"//", b"[", b"%", b"#", b"&"]),
    spliced([b"\r\n", b"Accept-Encoding:", b"gzip", b";q=0", b",", b" ", b"Content-Length: "]),
)
def test_any_head_is_parsed_or_refused(target, headers):
    with contextlib.suppress(Refusal):
        request = parse_request(b"GET " + target + b" HTTP/1.1\r\n" + headers)
        assert request.method == "GET"
        assert not request.accepts_gzip or b"gzip" in headers


@settings(derandomize=True, max_examples=300, deadline=None)
@given(spliced([b"basic_auth_users", b"tls_server_config", b": ", b"\n", b"  ", b"? ", b"&a ", b"*a", b"[]"]))
def test_any_configuration_is_parsed_or_refused_in_one_line(content):
    try:
        assert isinstance(web_schema.parse(content), web_schema.Document)
    except UserError as error:
        assert str(error).isprintable()
