"""HTTP over one kept-alive connection. It follows no redirect, so credentials go to one place only."""

import contextlib
import http.client
import socket
import ssl
import time
import zlib
from collections.abc import Iterator, Mapping

from allocscope import __version__
from allocscope.errors import UserError
from allocscope.net.address import Address
from allocscope.net.credentials import Certificates, SettingNames, basic_authorization

CHUNK_BYTES = 64 * 1024
# A long reply earns more time at this rate; one that only drips does not.
SLOWEST_BYTES_PER_SECOND = 100_000


class RequestError(UserError):
    """Its text never holds a credential or any part of a reply."""


class Unreachable(RequestError):
    """No connection, a failed TLS handshake, or no complete answer."""


class NotListening(Unreachable):
    """Nothing accepts connections at the address."""


class TimedOut(Unreachable):
    """The server was reached, and gave no complete answer in time."""


class BrokeOff(Unreachable):
    """The server was reached, and its answer was cut short or was not HTTP."""


class Oversized(RequestError):
    """The reply is longer than the caller will hold."""


class Response:
    def __init__(self, raw: http.client.HTTPResponse, peer: str, timeout: float) -> None:
        self.status = raw.status
        self.headers = raw.headers
        self._raw = raw
        self._peer = peer
        self._timeout = timeout

    def number(self, header: str) -> int:
        """0 if the header is absent or no number."""
        text = self.headers.get(header, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) <= 20 else 0

    def read(self, limit: int) -> bytes:
        chunks, size = [], 0
        for chunk in self.chunks():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                raise Oversized(f"{self._peer} answers with more than {limit >> 20} MiB")
        return b"".join(chunks)

    def chunks(self) -> Iterator[bytes]:
        """The body, unpacked, in pieces of a bounded size."""
        if self.headers.get("Content-Encoding") != "gzip":
            yield from self._received()
            return
        unpacker = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        for packed in self._received():
            while chunk := unpacker.decompress(packed, CHUNK_BYTES):
                yield chunk
                packed = unpacker.unconsumed_tail
        if not unpacker.eof:
            raise http.client.IncompleteRead(b"")

    def _received(self) -> Iterator[bytes]:
        deadline = time.monotonic() + self._timeout
        while chunk := self._raw.read1(CHUNK_BYTES):
            deadline += len(chunk) / SLOWEST_BYTES_PER_SECOND
            if time.monotonic() > deadline:
                raise TimeoutError
            yield chunk
        if self._raw.length:
            raise http.client.IncompleteRead(b"")
        self._raw.close()


class HttpClient:
    """For one thread at a time. `peer` names the server in messages, as in "Nomad at http://..."."""

    def __init__(
        self,
        peer: str,
        address: Address,
        names: SettingNames,
        certificates: Certificates,
        headers: Mapping[str, str],
        timeout: float,
        proxy: Address | None = None,
    ) -> None:
        self.peer = peer
        self._address = address
        self._names = names
        self._certificates = certificates
        self._timeout = timeout
        self._headers = {"Host": address.authority, "User-Agent": f"allocscope/{__version__}"}
        if address.login:
            self._headers["Authorization"] = basic_authorization(address.login)
        self._headers |= headers
        self._prefix = address.path
        first_hop = proxy or address
        self._connection = http.client.HTTPConnection(
            "localhost" if first_hop.scheme == "unix" else first_hop.host, first_hop.port, timeout
        )
        self._connection.auto_open = False
        if proxy:
            login = {"Proxy-Authorization": basic_authorization(proxy.login)} if proxy.login else {}
            if address.scheme == "https":
                self._connection.set_tunnel(address.host, address.port, login)
            else:
                self._prefix = str(address)
                self._headers |= login
        self._socket: socket.socket | None = None
        self._closed = False
        # A wrong file is reported at once, and not at the first request.
        self._first_context = certificates.context(names) if address.scheme == "https" else None

    @contextlib.contextmanager
    def request(self, target: str, form: bytes | None = None, *, wait: float = 0) -> Iterator[Response]:
        """GET, or POST with a form. The server may take `wait` more seconds before it begins to answer."""
        raw = None
        try:
            raw = self._send(self._prefix + target, form, self._timeout + wait)
            yield Response(raw, self.peer, self._timeout)
        except (OSError, http.client.HTTPException, zlib.error) as error:
            self._connection.close()
            raise self._explain(error, target.partition("?")[0]) from None
        finally:
            if raw is None or not raw.closed:
                self._connection.close()
            if raw:
                raw.close()

    def close(self) -> None:
        """Ends the client for good. Another thread may call it, to cut a request short."""
        self._closed = True
        if sock := self._socket:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)
            sock.close()

    def _send(self, target: str, form: bytes | None, patience: float) -> http.client.HTTPResponse:
        connection = self._connection
        reused = connection.sock is not None
        try:
            if self._closed:
                raise ConnectionAbortedError
            sock = connection.sock or self._connect()
            sock.settimeout(patience)
            if form is None:
                connection.request("GET", target, headers=self._headers)
            else:
                kind = {"Content-Type": "application/x-www-form-urlencoded"}
                connection.request("POST", target, form, self._headers | kind)
            response = connection.getresponse()
            sock.settimeout(self._timeout)
            return response
        except (ConnectionError, ssl.SSLEOFError):
            # The other side may have closed a connection that lay idle.
            if not reused:
                raise
        connection.close()
        return self._send(target, form, patience)

    def _connect(self) -> socket.socket:
        address, connection = self._address, self._connection
        try:
            if address.scheme == "unix":
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.settimeout(self._timeout)
                connection.sock.connect(address.host)
            else:
                connection.connect()
        except OSError as error:
            kind = NotListening if isinstance(error, ConnectionRefusedError) else Unreachable
            reason = "unknown host" if isinstance(error, socket.gaierror) else error.strerror or str(error)
            raise kind(f"cannot reach {self.peer}: {reason}", f"check {self._names.address}") from None
        if address.scheme == "https":
            context = self._first_context or self._certificates.context(self._names)
            self._first_context = None
            name = self._certificates.server_name or address.host
            connection.sock = context.wrap_socket(connection.sock, server_hostname=name)
        sock: socket.socket = connection.sock
        self._socket = sock
        return sock

    def _explain(self, error: Exception, path: str) -> Unreachable:
        peer, names = self.peer, self._names
        match error:
            case ssl.SSLCertVerificationError():
                settings = " and ".join(filter(None, (names.ca, names.server_name)))
                return Unreachable(
                    f"cannot verify {peer}: {error.verify_message.rstrip('.')}", f"check {settings}"
                )
            case ssl.SSLError():
                reason = (getattr(error, "reason", None) or "closed").lower().replace("_", " ")
                remedy = f"check the scheme of {names.address}, and {names.certificate}"
                return Unreachable(f"TLS with {peer} failed: {reason}", remedy)
            case TimeoutError():
                return TimedOut(f"{peer} did not answer within {self._timeout:g} s")
        wanted = names.certificate if self._address.scheme == "https" else f"https:// in {names.address}"
        return BrokeOff(f"{peer} gave no complete answer to {path}", f"it has stopped, or it wants {wanted}")
