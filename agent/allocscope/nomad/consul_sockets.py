"""Consul's side of its sockets, in this network namespace. Importing pyroute2 is slow: import this late."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from ipaddress import IPv6Address
from socket import AF_INET, AF_INET6
from typing import Any, NamedTuple

from pyroute2.netlink import diag

# The states in which Consul still holds the socket, and so counts it against its cap.
HELD_STATES = {diag.SS_ESTABLISHED: "established", diag.SS_CLOSE_WAIT: "close-wait"}


class Source(NamedTuple):
    address: str
    state: str


def listening_ports(pids: Iterable[int]) -> set[int]:
    """The TCP ports on which these processes listen. One that is gone or hidden from this user has none."""
    held = {link for pid in pids for link in _descriptors(pid)}
    return {row["idiag_sport"] for row in _dump([diag.SS_LISTEN]) if f"socket:[{row['idiag_inode']}]" in held}


def connections(ports: Iterable[int]) -> Counter[Source]:
    """Connections accepted on these local ports, by the caller's address and their state. Needs no root."""
    return Counter(
        Source(_caller(row), HELD_STATES[row["idiag_state"]])
        for port in set(ports)
        for row in _dump(HELD_STATES, port)
    )


def _dump(states: Iterable[int], local_port: int = 0) -> Iterator[Any]:
    mask = sum(1 << state for state in states)
    with diag.DiagSocket() as netlink:
        netlink.bind()
        for family in (AF_INET, AF_INET6):
            yield from netlink.get_sock_stats(family=family, states=mask, sport=local_port)


def _caller(row: Any) -> str:
    if row["idiag_family"] == AF_INET:
        return str(row["idiag_dst"])
    # A dual-stack listener sees 127.0.0.1 as ::ffff:127.0.0.1, and Consul counts both as one.
    address = IPv6Address(row["idiag_dst"])
    return str(address.ipv4_mapped or address)


def _descriptors(pid: int) -> list[str]:
    links = []
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                links.append(os.readlink(entry))
    return links
