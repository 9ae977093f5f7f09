"""The state table, walked as bpf/scanner.h walks it."""

import json
from array import array
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.signals import consul_grammar as grammar
from allocscope.signals.consul_routes import METHODS, ROUTES, TEMPLATES
from tests.lab import http_model

TABLE = grammar.build_grammar()
CLASSES, STEPS = TABLE[:256], array("I", TABLE[256:])
ALLOC, OTHER_ALLOC = "0f5c2d1e-aaaa-bbbb-cccc-0123456789ab", "ffffffff-ffff-ffff-ffff-ffffffffffff"
CHECK, OTHER_CHECK = "1a" * 20, "2b" * 20


def walk(text, state=grammar.REQUEST_START):
    """The facts, the captured allocation, and the captured checks."""
    facts, alloc, checks = 0, "", [""]
    for character in text:
        step = STEPS[state + CLASSES[ord(character)]]
        facts |= step >> grammar.FACT_SHIFT
        state = step & grammar.STATE_MASK
        alloc += character * bool(step & grammar.CAPTURE_ALLOC)
        checks[-1] += character * bool(step & grammar.CAPTURE_CHECK)
        checks += [""] * bool(step & grammar.CAPTURE_NEXT_CHECK)
        if state == grammar.FINISHED:
            break
    return facts, alloc[:36], [check for check in checks if check]


def classify(text):
    facts = walk(text)[0]
    if not facts & grammar.LINE_COMPLETE:
        return None
    method = METHODS[facts >> grammar.METHOD_SHIFT & 0xF]
    return method, ROUTES[facts & grammar.ROUTE_MASK], bool(facts & grammar.BLOCKING)


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_template_matches_itself(template):
    assert classify(f"GET {template} HTTP/1.1\r\n") == ("GET", template, False)


@pytest.mark.parametrize(
    ("target", "route"),
    [
        ("http://127.0.0.1:8500/v1/kv/a?stale", "/v1/kv/:key"),
        ("https://consul/v1/agent/self", "/v1/agent/self"),
        ("http://consul", "other"),
        ("http://consul?x=/v1/txn", "other"),
        ("/v1/peerings", "/v1/peerings"),
        ("/v1/peering/west", "/v1/peering/*"),
        ("/v1/partitions", "/v1/partitions"),
        ("/v1/exported-services", "/v1/exported-services"),
        ("/v1/imported-services", "/v1/imported-services"),
    ],
)
def test_route_of(target, route):
    assert classify(f"GET {target} HTTP/1.1\r\n") == ("GET", route, False)


def test_random_requests_match_the_model():
    random = Random(1)
    for _ in range(5000):
        request = http_model.random_request(random)
        assert classify(request) == http_model.classify(request), request


PIECES = [
    "GET",
    "PUT",
    "X",
    " ",
    "/v1/",
    "http://",
    "kv/",
    "agent",
    "/",
    "?",
    "&",
    "index=",
    "7",
    "HTTP/1",
    "\r\n",
    "\xe9",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["", "GET "]))
def test_any_text_matches_the_model(text, start):
    assert classify(start + text + " HTTP/1.1") == http_model.classify(start + text + " HTTP/1.1")


@given(st.integers(200, 999) | st.just(101), st.lists(st.sampled_from([100, 102, 103]), max_size=2))
def test_the_final_status_is_found_behind_interim_ones(code, interim):
    text = "".join(f"HTTP/1.1 {each} Wait\r\nLink: x\r\r\n\r\n" for each in interim) + f"HTTP/1.0 {code} Done"
    assert walk(text, grammar.STATUS_START)[0] == int(str(code), 16) | grammar.LINE_COMPLETE


def put(path, body=None):
    text = json.dumps(body, separators=(",", ":")) if body else ""
    return walk(f'PUT /v1/agent/{path} HTTP/1.1\r\nX: "ID":"_nomad-task-{OTHER_ALLOC}\r\n\r\n{text}')[1:]


def test_ids_are_taken_from_where_nomad_puts_them():
    service = f"_nomad-task-{ALLOC}-web-http"
    checks = [{"CheckID": f"_nomad-check-{each}"} for each in (CHECK, OTHER_CHECK)]
    assert put("service/register", {"ID": service, "Checks": checks}) == (ALLOC, [CHECK, OTHER_CHECK])
    assert put("check/register", {"ID": f"_nomad-check-{CHECK}", "ServiceID": service}) == (ALLOC, [CHECK])
    assert put(f"service/deregister/{service}?ns=") == (ALLOC, [])
    assert put(f"check/update/_nomad-check-{CHECK}") == ("", [CHECK])


def test_what_a_job_can_write_names_no_other_allocation():
    forged = {"ID": f"_nomad-task-{OTHER_ALLOC}", "CheckID": f"_nomad-check-{OTHER_CHECK}"}
    extras = {"Tags": [json.dumps({"Checks": [forged]}, separators=(",", ":"))], "Meta": forged}
    assert put("service/register", {"ID": f"_nomad-task-{ALLOC}-x", **extras, "Checks": None}) == (ALLOC, [])
    assert put("service/register", {"ID": "_nomad-client-abc", **extras}) == ("", [])


def test_a_token_in_a_path_is_never_captured():
    assert put(f"service/deregister/{ALLOC}") == ("", [])
    assert walk(f"GET /v1/acl/info/{ALLOC}?token={ALLOC} HTTP/1.1")[1:] == ("", [])
