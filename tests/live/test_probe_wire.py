"""The in-kernel HTTP reader, fed one packet at a time."""

import json
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from random import Random

import pytest

from tests.lab import http_model, wire
from tests.lab.agent import Allocscope
from tests.lab.consul import StandIn

ASK = "GET /v1/agent/services?stale HTTP/1.1\r\nHost: consul\r\n\r\n"
PUT = "PUT /v1/kv/some/key HTTP/1.1\r\nHost: consul\r\nExpect: 100-continue\r\n\r\n"
OK = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
CONTINUE = "HTTP/1.1 100 Continue\r\n\r\n"
TOO_LARGE = "HTTP/1.1 413 Request Entity Too Large\r\n\r\n"
SERVICES, KV = "/v1/agent/services", "/v1/kv/:key"


@pytest.fixture(scope="module", params=["at Consul", "at the caller"])
def play(module_lab, request):
    def play(*conversations):
        module_lab.run([sys.executable, "-IS", Path(wire.__file__)], input=json.dumps(conversations))
        return agent.scrape()

    at_consul = request.param == "at Consul"
    with (
        StandIn(module_lab) if at_consul else nullcontext(),
        Allocscope(module_lab, *([] if at_consul else ["--consul.port=8500"])) as agent,
    ):
        yield play


def counts(scrape, name):
    return (
        scrape.by("consul_requests_total", "method", "route", "code", process=name),
        scrape.by("consul_request_bytes_total", "route", process=name),
        scrape.by("consul_response_bytes_total", "route", process=name),
    )


def test_lines_split_at_every_byte(play):
    steps = []
    for cut in range(1, len(OK)):
        steps += [("ask", ASK[:cut]), ("ask", ASK[cut:]), ("answer", OK[:cut]), ("answer", OK[cut:])]
    steps += [("ask", byte) for byte in ASK] + [("answer", byte) for byte in OK]
    times = len(OK)
    assert counts(play({"name": "split", "steps": steps}), "split") == (
        {("GET", SERVICES, "200"): times},
        {SERVICES: times * len(ASK)},
        {SERVICES: times * len(OK)},
    )


CASES = {
    "retransmitted": (
        [("ask-twice", ASK), ("answer-twice", OK)],
        ({("GET", SERVICES, "200"): 1}, {SERVICES: len(ASK)}, {SERVICES: len(OK)}),
    ),
    "continue": (
        [("ask", PUT), ("answer", CONTINUE), ("ask", ASK), ("answer", OK)],
        ({("PUT", KV, "200"): 1}, {KV: len(PUT + ASK)}, {KV: len(CONTINUE + OK)}),
    ),
    "continue-joined": (
        [("ask", PUT), ("answer", CONTINUE + OK)],
        ({("PUT", KV, "200"): 1}, {KV: len(PUT)}, {KV: len(CONTINUE + OK)}),
    ),
    "refused-early": (
        [("ask", PUT), ("answer", TOO_LARGE), ("ask", "x" * 5000)],
        ({("PUT", KV, "413"): 1}, {KV: len(PUT) + 5000}, {KV: len(TOO_LARGE)}),
    ),
    "reply-like-http": (
        [("ask", ASK), ("answer", OK), ("answer", TOO_LARGE)],
        ({("GET", SERVICES, "200"): 1}, {SERVICES: len(ASK)}, {SERVICES: len(OK + TOO_LARGE)}),
    ),
    "half-closed": (
        [("ask", ASK), ("half-close",), ("answer", OK)],
        ({("GET", SERVICES, "200"): 1}, {SERVICES: len(ASK)}, {SERVICES: len(OK)}),
    ),
    "closed": (
        [("ask", ASK), ("close",), ("answer-nobody", OK)],
        ({("GET", SERVICES, "none"): 1}, {SERVICES: len(ASK)}, {}),
    ),
    "hung-up": ([("ask", ASK), ("hang-up",)], ({("GET", SERVICES, "none"): 1}, {SERVICES: len(ASK)}, {})),
    "unfinished": ([("ask", ASK[:15]), ("hang-up",)], ({}, {"opaque": 15}, {})),
    "then-garbage": (
        [("ask", ASK), ("answer", OK), ("ask", "\x16\x03\x01"), ("answer", "no")],
        ({("GET", SERVICES, "200"): 1}, {SERVICES: len(ASK), "opaque": 3}, {SERVICES: len(OK), "opaque": 2}),
    ),
    "http2": (
        [("ask", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"), ("answer", "\0\0")],
        ({}, {"opaque": 24}, {"opaque": 2}),
    ),
    "huge-query": (
        [("ask", ASK.replace("stale", "s" * 20_005)), ("answer", OK)],
        ({("GET", SERVICES, "200"): 1}, {SERVICES: len(ASK) + 20_000}, {SERVICES: len(OK)}),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_odd_conversations(play, name):
    steps, expected = CASES[name]
    scrape = play({"name": name, "steps": steps})
    assert counts(scrape, name) == expected
    assert scrape.sum("consul_connections_opened_total", process=name) == 1
    assert scrape.sum("consul_connections", process=name) == 0


def test_ipv6_extension_header(play):
    scrape = play(
        {"name": "v6", "host": "::1", "extension_header": True, "steps": [("ask", ASK), ("answer", OK)]}
    )
    assert counts(scrape, "v6") == ({("GET", SERVICES, "200"): 1}, {SERVICES: len(ASK)}, {SERVICES: len(OK)})


def test_random_requests_in_random_packets_match_a_model(play):
    random, steps = Random(8500), []
    requests, sent, received, timed = Counter(), Counter(), Counter(), 0
    for _ in range(1500):
        request, code = http_model.random_request(random), random.choice(["200", "200", "404", "429", "503"])
        reply = f"HTTP/1.1 {code} X\r\n\r\n{'GET / HTTP/1.1 ' * random.randrange(9)}"
        method, route, blocking = http_model.classify(request)
        steps += [("ask", piece) for piece in http_model.random_pieces(random, request)]
        steps += [("answer", piece) for piece in http_model.random_pieces(random, reply)]
        requests[method, route, code] += 1
        sent[route] += len(request)
        received[route] += len(reply)
        timed += not blocking
    before = play().sum("consul_request_duration_seconds_count")
    scrape = play({"name": "fuzz", "steps": steps})
    assert counts(scrape, "fuzz") == (requests, sent, received)
    assert scrape.sum("consul_request_duration_seconds_count") - before == timed


def test_no_byte_of_a_random_stream_is_lost_or_counted_twice(play):
    random, conversations, totals = Random(8501), [], Counter()
    for _ in range(200):
        steps = []
        for _ in range(random.randint(1, 12)):
            text = random.choice([ASK, PUT, OK, CONTINUE, TOO_LARGE, random.randbytes(99).decode("latin-1")])
            steps.append((random.choice(["ask", "answer"]), text[: random.choice([1, 7, 12, 30, 999])]))
            totals[steps[-1][0]] += len(steps[-1][1])
        conversations.append({"name": "noise", "steps": steps})
    _, sent, received = counts(play(*conversations), "noise")
    assert (sum(sent.values()), sum(received.values())) == (totals["ask"], totals["answer"])
