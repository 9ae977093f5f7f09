"""What the API says about a node, and which capability each question needs."""

import socket
from collections import Counter
from typing import NamedTuple

from msgspec import Struct, field

from allocscope.nomad.api import ApiError, Client, Forbidden
from allocscope.nomad.settings import DEFAULT_ADDRESS, Settings
from allocscope.nomad.wire import Present


class MissingCapability(Forbidden):
    def __init__(self, client: Client, capability: str) -> None:
        self.capability = capability
        who = "the token is unknown or lacks" if client.settings.token else "a request without a token lacks"
        super().__init__(
            f"Nomad at {client.endpoint} refuses us: {who} {capability}",
            "set NOMAD_TOKEN to a token with allocscope.policy.hcl",
        )


class Node(NamedTuple):
    name: str
    version: str
    core_hertz: int | None


class _Attributes(Struct):
    version: str = field(default="", name="nomad.version")
    total_mhz: str = field(default="", name="cpu.totalcompute")
    cores: str = field(default="", name="cpu.numcores")


class _WireNode(Struct):
    Name: str = ""
    Attributes: _Attributes | None = None


class _Acl(Struct):
    Enabled: bool = True


class _Config(Struct):
    ACL: _Acl | None = None


class _ClientStats(Struct):
    node_id: str = ""


class _Stats(Struct):
    client: _ClientStats | None = None


class _Self(Struct):
    config: _Config | None = None
    stats: _Stats | None = None


class _Tags(Struct):
    build: str = ""
    region: str = ""


class _Member(Struct):
    Tags: _Tags
    Status: str = ""


class _Members(Struct):
    ServerRegion: str = ""
    Members: list[_Member] | None = None


def is_unconfigured(settings: Settings, error: Exception, *, has_worked: bool = False) -> bool:
    """Whether a request failed only because nobody has given us access, which is a choice and no fault."""
    if isinstance(error, Forbidden):
        # Nomad hands every task a workload identity, a JWT, whether or not a policy goes with it.
        return not settings.token or (settings.token.count(".") == 2 and not has_worked)
    untouched = settings.address == DEFAULT_ADDRESS and not settings.token
    return isinstance(error, ApiError) and untouched and not has_worked


def server_versions(client: Client) -> dict[str, int]:
    """How many of the region's live servers run each version."""
    reply = client.get("/v1/agent/members", _Members).value
    live = (each.Tags for each in reply.Members or () if each.Status == "alive")
    return Counter(tags.build[:40] for tags in live if tags.build and tags.region == reply.ServerRegion)


def read_node(client: Client, node_id: str, index: int = 0, wait: float = 0) -> tuple[Node, int]:
    """The node and its index; given an index, once it has passed that or `wait` is over."""
    try:
        reply = client.get(f"/v1/node/{node_id}", _WireNode, {"index": index} if wait else {}, wait=wait)
    except Forbidden:
        raise MissingCapability(client, "node:read") from None
    attributes = reply.value.Attributes or _Attributes()
    try:
        hertz = int(attributes.total_mhz) * 1_000_000 // int(attributes.cores)
    except (ValueError, ZeroDivisionError):
        hertz = 0
    return Node(reply.value.Name, attributes.version, hertz if hertz > 0 else None), reply.last_index


def local_node_id(client: Client) -> tuple[str, bool]:
    """For a client whose files do not tell: its node's id, and whether ACLs may hide allocations from us."""
    if not _is_this_host(client):
        raise ApiError(f"NOMAD_ADDR, {client.endpoint}, is another host", "set it to this host's Nomad agent")
    try:
        agent = client.get("/v1/agent/self", _Self).value
    except Forbidden:
        raise MissingCapability(
            client, "agent:read (needed besides, as no state.db names the node)"
        ) from None
    node_id = agent.stats.client.node_id if agent.stats and agent.stats.client else ""
    if not node_id.replace("-", "").isalnum() or not node_id.isascii():
        raise ApiError(f"Nomad at {client.endpoint} is not a client", "set NOMAD_ADDR to this host's client")
    # Before Nomad 0.7 there are no ACLs.
    return node_id, not agent.config or bool(agent.config.ACL and agent.config.ACL.Enabled)


def require_read_job(client: Client, namespace: str) -> None:
    """Lists omit a forbidden namespace in silence. A question about one job, even an absent one, fails."""
    try:
        client.page("/v1/job/allocscope-acl-check/evaluations", Present, {"namespace": namespace})
    except Forbidden:
        raise MissingCapability(client, f"read-job in the namespace {namespace!r}") from None


def _is_this_host(client: Client) -> bool:
    if client.endpoint.scheme == "unix":
        return True
    try:
        family, kind, _, _, address = socket.getaddrinfo(client.endpoint.host, 0, type=socket.SOCK_DGRAM)[0]
        # Only an address of this host can be bound.
        with socket.socket(family, kind) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True
