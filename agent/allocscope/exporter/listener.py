"""The listening socket, from an address as Go programs spell it."""

import errno
import os
import re
import socket

from allocscope.errors import UserError

_ADDRESS = re.compile(r"(?:\[([^\[\]]+)\]|([^\[\]:/]*)):([0-9]{1,5})")
_REMEDIES = {
    errno.EADDRINUSE: "stop the program that has it (another allocscope?) or change --web.listen-address",
    errno.EACCES: "choose a port above 1023 with --web.listen-address",
}
_BACKLOG = 1024
# The packages' Python lacks the name.
_TCP_NOTSENT_LOWAT = 25


class AddressInUse(UserError):
    pass


def listen(address: str) -> socket.socket:
    match = _ADDRESS.fullmatch(address)
    if match is None or int(match[3]) > 65535:
        raise UserError(
            f"--web.listen-address {address!r} is malformed", "write 127.0.0.1:14646, [::1]:14646 or :14646"
        )
    host, port = match[1] or match[2], int(match[3])
    try:
        listener = _bind(host, port)
    except OSError as error:
        cause = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        remedy = _REMEDIES.get(error.errno or 0, "give --web.listen-address an address of this host")
        kind = AddressInUse if error.errno == errno.EADDRINUSE else UserError
        raise kind(f"cannot listen on {address!r}: {cause}", remedy) from None
    listener.setblocking(False)
    # Accepted sockets inherit these. The kernel keeps a connection to itself until the client speaks, and
    # buffers little for one that does not read: those buffers count against our memory limit.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
    listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, 128 * 1024)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 * 1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _bind(host: str, port: int) -> socket.socket:
    if host in ("", "::") and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True)
    # Bytes, because a str loads the IDNA tables. IPv4 first, as Go binds a name.
    found = socket.getaddrinfo(os.fsencode(host or "0.0.0.0"), port, type=socket.SOCK_STREAM)
    family, _, _, _, where = min(found, key=lambda entry: entry[0])
    return socket.create_server(where, family=family, backlog=_BACKLOG)


def url_of(listener: socket.socket, scheme: str) -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
