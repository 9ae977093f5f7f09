"""The structures of bpf/consul.bpf.c."""

import struct
from collections import Counter
from ipaddress import IPv6Address
from typing import NamedTuple

from allocscope.kernel.layouts import Layout

SETTINGS = Layout("consul", "settings", duration_bounds="11Q", ports_given="I")
PORTS = Layout("consul", "ports", flags="65536s")
ENDPOINT = Layout("consul", "endpoint", address="16s", network="I", port="I")
LISTENER = Layout("consul", "listener", cgroup="Q", pid="I", vantage="B", is_api="?")
DESTINATION = Layout(
    "consul", "destination", last_used="Q", strange_requests="I", is_api="?", is_local="?", is_tls="?"
)
STANDING = Layout(
    "consul",
    "standing",
    server="24s",
    source="16s",
    caller="I",
    stage="B",
    at_consul="?",
    at_relay="?",
    is_api="?",
)
CONNECTION = Layout("consul", "connection", standing="48s", progress="184s")
UNREAD = Layout(
    "consul",
    "unread",
    server="24s",
    opened_at="Q",
    caller="I",
    bytes_sent="I",
    bytes_received="I",
    segments_sent="I",
    segments_received="I",
    owes_opening="?",
)
_STANDING_OF_CONNECTION = struct.Struct(f"{STANDING.size}s{CONNECTION.size - STANDING.size}x")

# The values of the enums in bpf/ports.h, bpf/connection.h and bpf/pairing.h.
WATCHED, NOT_API = 1, 2
IN_ITS_CGROUP, AT_CALLERS, AS_RELAY = range(3)
IGNORED, OPEN, ABANDONED = range(3)
CONSUL_HERE, AT_ROOT = range(2)
MAX_STRANGE_REQUESTS = 8


class Endpoint(NamedTuple):
    address: bytes
    network: int
    port: int


class Listener(NamedTuple):
    cgroup: int
    pid: int
    vantage: int
    is_api: bool


class Destination(NamedTuple):
    last_used: int
    strange_requests: int
    is_api: bool
    is_local: bool
    is_tls: bool


class Standing(NamedTuple):
    server: bytes
    source: bytes
    caller: int
    stage: int
    at_consul: bool
    at_relay: bool
    is_api: bool


class Unread(NamedTuple):
    server: bytes
    opened_at: int
    caller: int
    bytes_sent: int
    bytes_received: int
    segments_sent: int
    segments_received: int
    owes_opening: bool


def count_standings(connections: bytes) -> dict[Standing, int]:
    """How many of the packed connections are in each standing."""
    alike = Counter(_STANDING_OF_CONNECTION.iter_unpack(connections))
    return {Standing(*STANDING.unpack(each)): count for (each,), count in alike.items()}


def address_text(packed: bytes) -> str:
    address = IPv6Address(packed)
    return str(address.ipv4_mapped or address)
