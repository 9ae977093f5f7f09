"""The agent's web server: /metrics, /-/healthy and a landing page."""

import io
from collections.abc import Callable, Iterable
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from isal import isal_zlib

from allocscope import __version__
from allocscope.exporter import http
from allocscope.exporter.http import Refusal, Request, Response, text_response
from allocscope.exporter.listener import listen, url_of
from allocscope.exporter.loop import READABLE, WRITABLE, Connection, Job, Loop, Steps, Worker
from allocscope.model.metrics import LEVELS, Level

if TYPE_CHECKING:
    from allocscope.exporter.web_config import WebConfig, WebConfigFile

REQUEST_SECONDS = 10
RESPONSE_SECONDS = 60
# Longer than the slowest usual scrape interval, so that Prometheus keeps its connection.
IDLE_SECONDS = 330

_GZIP_FORMAT = 16 + isal_zlib.MAX_WBITS
_SSL_WANTS = {2: READABLE, 3: WRITABLE}  # SSL_ERROR_WANT_READ and _WRITE, without importing ssl
_LANDING_PAGE = f"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
<title>allocscope</title>
<body style="font: 1rem/1.6 system-ui, sans-serif; max-width: 44rem; margin: 2rem auto; padding: 0 1rem">
<h1>allocscope {__version__}</h1>
<p>Names the executor, allocation and job behind the load on this Nomad client host.</p>
<ul>
<li><a href="metrics">/metrics</a>: by allocation, job and node
<li><a href="metrics?level=job">/metrics?level=job</a>: by job and node
<li><a href="metrics?level=node">/metrics?level=node</a>: by node only
<li><a href="-/healthy">/-/healthy</a>: 200 while the agent works
</ul>
""".encode()

_T = TypeVar("_T")


class Server:
    def __init__(
        self,
        listen_address: str,
        web_config: Path | None,
        render: Callable[[Level], Iterable[bytes]],
        healthy: Callable[[], bool],
    ) -> None:
        """Bind the address. `healthy` is called on the serving thread, and so must not wait."""
        self._render = render
        self._healthy = healthy
        self._config_file: WebConfigFile | None = None
        if web_config is not None:
            from allocscope.exporter import web_config as module

            self._config_file = module.WebConfigFile(web_config)
        self._reader = Worker("scrape", makes_pages=True)
        # Wrong passwords get a fifth of a core at most.
        self._verifier = Worker("bcrypt", rest_after_failure=4)
        config = self._config()
        listener = listen(listen_address)
        self.url = url_of(listener, "https" if config and config.tls else "http")
        self._loop = Loop(listener, self._serve)

    def start(self) -> None:
        self._loop.start()

    def close(self) -> None:
        self._loop.close()

    def _config(self) -> "WebConfig | None":
        return self._config_file.current() if self._config_file else None

    def _serve(self, connection: Connection) -> Steps[None]:
        connection.allow(REQUEST_SECONDS)
        first_config = self._config()
        if first_config and first_config.tls:
            connection.socket = secured = first_config.tls.wrap(connection.socket)
            yield from _when_ready(READABLE, secured.do_handshake)
            if not first_config.tls.admits(secured):
                return
        received = bytearray()
        while True:
            try:
                request = http.parse_request((yield from _read_head(connection, received)))
            except Refusal as refusal:
                response = text_response(refusal.status, str(refusal), {"Allow": "GET, HEAD"})
                yield from _send(connection, response.head({"Connection": "close"}), response.body)
                return
            config = self._config()
            # After a change the client must show its certificate again.
            keep_alive = request.keep_alive and config is first_config
            yield from self._answer(connection, request, config, keep_alive)
            if not keep_alive:
                return
            connection.allow(IDLE_SECONDS)
            # A client that pipelines requests takes turns with the others.
            yield WRITABLE

    def _answer(
        self, connection: Connection, request: Request, config: "WebConfig | None", keep_alive: bool
    ) -> Steps[None]:
        connection.allow(RESPONSE_SECONDS)
        if config and config.users and not (yield from config.users.admit(request, self._verifier)):
            challenge = {"WWW-Authenticate": 'Basic realm="allocscope"'}
            response = text_response(HTTPStatus.UNAUTHORIZED, "Unauthorized", challenge)
        else:
            response = yield from self._route(request)
        headers = {**(config.headers if config else {}), **({} if keep_alive else {"Connection": "close"})}
        yield from _send(
            connection, response.head(headers), b"" if request.method == "HEAD" else response.body
        )

    def _route(self, request: Request) -> Steps[Response]:
        match request.path:
            case "/metrics":
                return (yield from self._metrics(request))
            case "/-/healthy" if self._healthy():
                return text_response(HTTPStatus.OK, "Healthy")
            case "/-/healthy":
                return text_response(HTTPStatus.SERVICE_UNAVAILABLE, "Not healthy; see the agent's log.")
            case "/":
                return Response(HTTPStatus.OK, {"Content-Type": "text/html; charset=utf-8"}, _LANDING_PAGE)
        return text_response(HTTPStatus.NOT_FOUND, "Not found; the metrics are at /metrics.")

    def _metrics(self, request: Request) -> Steps[Response]:
        level = request.query.get("level", "alloc")
        if level not in LEVELS:
            return text_response(HTTPStatus.BAD_REQUEST, f"level must be one of {', '.join(LEVELS)}.")
        page = yield Job(self._reader, self._page, (level, request.accepts_gzip))
        if page is None:
            return text_response(HTTPStatus.INTERNAL_SERVER_ERROR, "The reading failed; see the agent's log.")
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Vary": "Accept-Encoding"}
        if request.accepts_gzip:
            headers["Content-Encoding"] = "gzip"
        return Response(HTTPStatus.OK, headers, page)

    def _page(self, level: Level, compressed: bool) -> bytes:
        page = io.BytesIO()
        if compressed:
            compressor = isal_zlib.compressobj(1, wbits=_GZIP_FORMAT)
            page.writelines(map(compressor.compress, self._render(level)))
            page.write(compressor.flush())
        else:
            page.writelines(self._render(level))
        return page.getvalue()


def _when_ready(event: int, operation: Callable[..., _T], *arguments: object) -> Steps[_T]:
    while True:
        try:
            return operation(*arguments)
        except BlockingIOError:
            wanted = event
        except OSError as error:
            if error.errno not in _SSL_WANTS:
                raise
            wanted = _SSL_WANTS[error.errno]
        yield wanted


def _read_head(connection: Connection, received: bytearray) -> Steps[bytes]:
    searched = 0
    while not (end := http.END_OF_HEAD.search(received, searched)):
        if len(received) >= http.MAX_HEAD_BYTES:
            raise Refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "The request is over 16 KiB.")
        searched = max(0, len(received) - 2)
        more = yield from _when_ready(READABLE, connection.socket.recv, http.MAX_HEAD_BYTES - len(received))
        if not more:
            raise ConnectionResetError
        if not received:
            connection.allow(REQUEST_SECONDS)
            if more.startswith(b"\x16"):
                raise Refusal(HTTPStatus.BAD_REQUEST, "This port does not speak TLS.")
        received += more
    head = bytes(received[: end.start()])
    del received[: end.end()]
    return head


def _send(connection: Connection, head: bytes, body: bytes) -> Steps[None]:
    connection.allow(RESPONSE_SECONDS)
    connection.held = body
    for part in (head, body):
        rest = memoryview(part)
        while rest:
            rest = rest[(yield from _when_ready(WRITABLE, connection.socket.send, rest)) :]
    connection.held = b""
