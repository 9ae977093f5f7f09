"""The client, against a server that misbehaves in ways that the real one is hard to bring to."""

import gzip
import json
import re
import ssl

import numpy as np
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from allocscope.errors import UserError
from allocscope.report import transport
from allocscope.report.prometheus import Prometheus, decode_points
from allocscope.report.spelling import Scope
from allocscope.report.transport import Endpoint, Transport
from allocscope.report.windows import Grid
from tests.unit.report.support import Reply, Server, refusal

GRID = Grid(end=4000, step=100, size=8)
IDS = list("abcd")
NAN, INF = float("nan"), float("inf")


def matrix(*series, **more):
    result = [{"metric": {"alloc_id": alloc_id}, "values": values} for alloc_id, values in series]
    return Reply(body={"status": "success", "data": {"resultType": "matrix", "result": result}, **more})


def honest(request):
    start, end, step = (int(request.form[name]) for name in ("start", "end", "step"))
    values = [[time, str(time)] for time in range(start, end + 1, step)]
    return matrix(*((alloc_id, values) for alloc_id in request.form["query"]))


def ask(server, timeout=30, sleep=lambda _: None, **endpoint):
    client = Prometheus(Transport(Endpoint(server.url, **endpoint), timeout), pause=0, sleep=sleep)
    return list(client.over("".join, IDS, GRID))


def go_float(value):
    return {"nan": "NaN", "inf": "+Inf", "-inf": "-Inf"}.get(repr(value), repr(value))


@given(st.lists(st.tuples(st.integers(0, 2 * 10**12).map(lambda ms: ms / 1000), st.floats())), st.booleans())
def test_points_decode_to_what_was_sent(points, pretty):
    text = json.dumps([[time, go_float(value)] for time, value in points], indent=2 if pretty else None)
    np.testing.assert_array_equal(np.transpose(decode_points(text.encode())), np.reshape(points, (-1, 2)))


@given(st.lists(st.text(min_size=1), min_size=1, max_size=4), st.text())
def test_any_text_stays_inside_its_matcher(ids, value):
    quoted = r'("(?:[^"\\\n]|\\.)*")'
    text = Scope({"env": value}).expression("$m")(ids)
    found = re.fullmatch(rf"\(m\{{env={quoted},alloc_id=~{quoted}\}}\)", text)
    assert json.loads(found[1]) == value
    pattern = json.loads(found[2])
    assert all(re.fullmatch(pattern, each) for each in ids)
    assert not re.fullmatch(pattern, max(ids, key=len) + "x")


def test_absent_and_unreadable_points_differ_and_moved_times_find_their_step():
    values = [[3150, "9"], [3300, "1"], [3400, "NaN"], [3500, "-3"], [3570, "2"], [4100, "9"]]
    with Server(lambda _: matrix(("a", values))) as server:
        np.testing.assert_array_equal(ask(server)[0].values, [1, INF, INF, 2, NAN, NAN, NAN, NAN])


@pytest.mark.parametrize(
    "too_much",
    [
        refusal(422, "query processing would load too many samples into memory in query execution"),
        refusal(422, "the query exceeded the maximum number of series (err-mimir-max-series-per-query)"),
        refusal(422, "too long query; got 37000 bytes; mustn't exceed `-search.maxQueryLen=16384` bytes"),
        refusal(500, "rpc error: code = Aborted desc = exceeded chunks limit"),
        refusal(503, "query timed out in expression evaluation"),
        Reply(413, b"<html>"),
        Reply(504),
    ],
)
def test_a_query_that_is_too_much_is_asked_in_parts_that_add_up(too_much):
    def answer(request):
        reply = honest(request)
        return too_much if sum(len(each["values"]) for each in reply.body["data"]["result"]) > 8 else reply

    with Server(answer) as server:
        found = ask(server)
    for alloc_id in IDS:
        parts = [each.values for each in found if each.labels["alloc_id"] == alloc_id]
        assert np.nansum(parts, axis=0).tolist() == list(range(3300, 4001, 100))


def test_retry_after_is_obeyed_up_to_a_bound():
    sleeps = []
    replies = [Reply(429, headers={"Retry-After": "2"}), Reply(503, headers={"Retry-After": "86400"})]
    with Server(lambda request: replies.pop(0) if replies else honest(request)) as server:
        assert len(ask(server, sleep=sleeps.append)) == 4
    assert list(filter(None, sleeps)) == [2, 30]


@pytest.mark.parametrize(
    ("reply", "requests", "message"),
    [
        (Reply(500, b"<html>oops"), 4, "answers 500$"),
        (refusal(429, "rate limit exceeded"), 4, "answers 429"),
        (Reply(200, b"{", {"Content-Length": "99"}), 4, "no complete answer"),
        (Reply(200, b"x", {"Content-Encoding": "gzip"}), 4, "no complete answer"),
        (Reply(delay=30), 5, "did not answer within"),
        (refusal(422, "too many samples"), 6, "too many samples"),
        (refusal(400, "parse error"), 1, "parse error"),
        (Reply(401), 1, "PROMETHEUS_TOKEN"),
        (Reply(404), 1, "check the path"),
        (Reply(302, headers={"Location": "/elsewhere"}), 1, "redirects are not followed"),
        (Reply(200, b"<html>Sign in"), 1, "other than a query's result"),
        (matrix(("a", [[1, "x"]])), 1, "other than a query's result"),
        (matrix(("a", [[1]])), 1, "other than a query's result"),
    ],
)
def test_a_lasting_failure_ends_after_few_requests(reply, requests, message):
    with Server(lambda _: reply) as server, pytest.raises(UserError, match=message):
        ask(server, timeout=0.1 if reply.delay else 30)
    assert len(server.requests) == requests or reply.delay
    assert len(server.requests) <= requests


def test_a_reply_is_unpacked_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 10_000)
    small = gzip.compress(json.dumps(matrix(("a", [[4000, "5"]])).body).encode())
    bodies = [gzip.compress(b" " * 10**7)]
    with Server(
        lambda _: Reply(200, bodies.pop() if bodies else small, {"Content-Encoding": "gzip"})
    ) as server:
        assert [each.values[-1] for each in ask(server)] == [5, 5]


def test_no_message_holds_a_credential():
    with Server(lambda request: refusal(400, f"bad {request.headers['Authorization']}")) as server:
        server.url = server.url.replace("//", "//ann:p%40ssword@")
        with pytest.raises(UserError) as raised:
            ask(server)
    assert server.requests[0].headers["Authorization"] == "Basic YW5uOnBAc3N3b3Jk"
    assert not re.search("ssword|YW5u", str(raised.value))


def test_an_unknown_ca_is_refused_and_a_client_certificate_is_shown(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    leaf = authority.issue_cert("127.0.0.1")
    leaf.configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    leaf.private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "both")
    with Server(honest, context) as server:
        with pytest.raises(UserError, match="cannot verify"):
            ask(server)
        assert len(ask(server, ca_cert=str(ca), client_cert=str(both))) == 4


@pytest.mark.parametrize(
    "address",
    ["prom:9090", "http://a:1/b@c", "file:///a", "http://", "http://a b", "http://a:x", "http://[", ""],
)
def test_bad_addresses(address):
    with pytest.raises(UserError, match="address of Prometheus"):
        Transport(Endpoint(address), 1)


def test_a_header_cannot_smuggle_another():
    with pytest.raises(UserError, match="line break"):
        Transport(Endpoint("http://127.0.0.1:1", headers={"X-Scope-OrgID": "a\r\nB: c"}), 1)
