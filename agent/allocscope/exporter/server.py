"""The agent's web server: /metrics, /history, /-/healthy and a landing page."""

import asyncio
import io
import threading
from collections.abc import Callable, Iterable
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from allocscope.exporter import http
from allocscope.exporter.connections import Connection, Connections
from allocscope.exporter.deflated import Part, gzip_file, text_of
from allocscope.exporter.history_pages import HistoryPages
from allocscope.exporter.http import Refusal, Request, Response, text_response
from allocscope.exporter.landing import landing_page
from allocscope.exporter.listener import listen, url_of
from allocscope.exporter.worker import Worker
from allocscope.history.archive import RECENT_PATH
from allocscope.model.metrics import LEVELS, Level

if TYPE_CHECKING:
    from allocscope.exporter.web_config import WebConfig, WebConfigFile

REQUEST_SECONDS = 10
RESPONSE_SECONDS = 60
# Longer than the slowest usual scrape interval, so that Prometheus keeps its connection.
IDLE_SECONDS = 330

_FAILED = text_response(HTTPStatus.INTERNAL_SERVER_ERROR, "The reading failed; see the agent's log.")


class Server:
    def __init__(
        self,
        listen_address: str,
        web_config: Path | None,
        render: Callable[[Level], Iterable[Part]],
        healthy: Callable[[], bool],
        landing: Callable[[], bytes] = lambda: landing_page(None),
    ) -> None:
        """Bind the address. `healthy` and `landing` are called on the serving thread, and must not wait."""
        self._landing = landing
        self._render = render
        self._healthy = healthy
        self._config_file: WebConfigFile | None = None
        if web_config is not None:
            from allocscope.exporter import web_config as module

            self._config_file = module.WebConfigFile(web_config)
        self.connections = Connections(self._serve)
        self._reader = Worker("scrape", self.connections.release_pages)
        # A slow disk must not hold up a scrape.
        self._archivist = Worker("history", self.connections.release_pages)
        # Wrong passwords get a fifth of a core at most.
        self._verifier = Worker("bcrypt", rest_after_failure=4)
        config = self._config()
        self._listener = listen(listen_address)
        self.url = url_of(self._listener, "https" if config and config.tls else "http")
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="http", daemon=True)

    def start(self, history: HistoryPages | None = None) -> None:
        self._history = history
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
        for worker in (self._reader, self._archivist, self._verifier):
            worker.close()
        self._loop.close()
        self._listener.close()

    def _run(self) -> None:
        # Leaving the runner cancels every task, and so closes every connection.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._accepting = self._loop.create_task(self.connections.accept(self._listener))
            runner.run(self._closing.wait())

    def _config(self) -> "WebConfig | None":
        return self._config_file.current() if self._config_file else None

    async def _serve(self, connection: Connection) -> None:
        connection.allow(REQUEST_SECONDS)
        first_config = self._config()
        if first_config and first_config.tls:
            connection.socket = secured = first_config.tls.wrap(connection.socket)
            await connection.attempt(secured.do_handshake)
            if not first_config.tls.admits(secured):
                return
        received = bytearray()
        while True:
            try:
                request = http.parse_request(await _read_head(connection, received))
            except Refusal as refusal:
                response = text_response(refusal.status, str(refusal), {"Allow": "GET, HEAD"})
                await connection.send(response.head({"Connection": "close"}), response.body)
                return
            config = self._config()
            # After a change the client must show its certificate again.
            keep_alive = request.keep_alive and config is first_config
            await self._answer(connection, request, config, keep_alive)
            if not keep_alive:
                return
            connection.allow(IDLE_SECONDS)
            # A client that pipelines requests takes turns with the others.
            await asyncio.sleep(0)

    async def _answer(
        self, connection: Connection, request: Request, config: "WebConfig | None", keep_alive: bool
    ) -> None:
        connection.allow(RESPONSE_SECONDS)
        if config and not config.rate_limit.admits():
            response = text_response(HTTPStatus.TOO_MANY_REQUESTS, "Too many requests; see rate_limit.")
        elif config and config.users and not await config.users.admit(connection, request, self._verifier):
            challenge = {"WWW-Authenticate": 'Basic realm="allocscope"'}
            response = text_response(HTTPStatus.UNAUTHORIZED, "Unauthorized", challenge)
        else:
            response = await self._route(connection, request)
        headers = {**(config.headers if config else {}), **({} if keep_alive else {"Connection": "close"})}
        connection.allow(RESPONSE_SECONDS)
        await connection.send(response.head(headers), b"" if request.method == "HEAD" else response.body)

    async def _route(self, connection: Connection, request: Request) -> Response:
        match request.path:
            case "/metrics":
                return await self._metrics(connection, request)
            case path if self._history and path == RECENT_PATH:
                seconds = request.query.get("seconds", "60")
                return await self._reader.run(connection, self._history.present, seconds) or _FAILED
            case path if self._history and f"{path}/".startswith("/history/"):
                name = path.removeprefix("/history").removeprefix("/")
                return await self._archivist.run(connection, self._history.stored, name) or _FAILED
            case "/-/healthy" if self._healthy():
                return text_response(HTTPStatus.OK, "Healthy")
            case "/-/healthy":
                return text_response(HTTPStatus.SERVICE_UNAVAILABLE, "Not healthy; see the agent's log.")
            case "/":
                page = self._landing()
                return Response(HTTPStatus.OK, {"Content-Type": "text/html; charset=utf-8"}, page)
        return text_response(HTTPStatus.NOT_FOUND, "Not found; the metrics are at /metrics.")

    async def _metrics(self, connection: Connection, request: Request) -> Response:
        level = request.query.get("level", "alloc")
        if level not in LEVELS:
            return text_response(HTTPStatus.BAD_REQUEST, f"level must be one of {', '.join(LEVELS)}.")
        page = await self._reader.run(connection, self._page, level, request.accepts_gzip)
        if page is None:
            return _FAILED
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8", "Vary": "Accept-Encoding"}
        if request.accepts_gzip:
            headers["Content-Encoding"] = "gzip"
        return Response(HTTPStatus.OK, headers, page)

    def _page(self, level: Level, compressed: bool) -> bytes:
        if compressed:
            return gzip_file(self._render(level))
        page = io.BytesIO()
        page.writelines(map(text_of, self._render(level)))
        return page.getvalue()


async def _read_head(connection: Connection, received: bytearray) -> bytes:
    searched = 0
    while not (end := http.END_OF_HEAD.search(received, searched)):
        if len(received) >= http.MAX_HEAD_BYTES:
            raise Refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "The request is over 16 KiB.")
        searched = max(0, len(received) - 2)
        more = await connection.attempt(connection.socket.recv, http.MAX_HEAD_BYTES - len(received))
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
