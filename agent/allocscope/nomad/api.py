"""A read-only client for Nomad's HTTP API. With no proxy and no redirects, a token goes to one place only."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from allocscope.net.client import CHUNK_BYTES, HttpClient, Response, TimedOut, Unreachable
from allocscope.net.client import RequestError as ApiError
from allocscope.net.credentials import SettingNames
from allocscope.nomad.settings import Settings

__all__ = [
    "ApiError",
    "Client",
    "Forbidden",
    "NotFound",
    "Reply",
    "Settings",
    "Throttled",
    "TimedOut",
    "Unreachable",
    "segment",
]

T = TypeVar("T")
Params = Mapping[str, str | int]

# What is held at once: a whole reply, or a few rows of a list.
MAX_HELD_BYTES = 32 * 1024 * 1024
MAX_LIST_BYTES = 2 * 1024**3
MAX_PAGES = 10_000


class Forbidden(ApiError):
    """401 or 403."""


class NotFound(ApiError):
    """404."""


class Throttled(ApiError):
    """429."""

    retry_after = 0


class Reply(NamedTuple, Generic[T]):
    value: T
    # X-Nomad-Index: pass it back as `index` to block until the value changes.
    last_index: int
    next_token: str
    size: int


def segment(name: str) -> str:
    """An id as part of a path."""
    return quote(name, safe="")


class Client:
    """One kept-alive connection, for one thread at a time. Every read is stale: any server may answer it."""

    def __init__(self, settings: Settings, *, timeout: float = 30) -> None:
        self.settings = settings
        self.endpoint = settings.endpoint()
        self.timeout = timeout
        names = SettingNames(
            "NOMAD_ADDR",
            "NOMAD_CAPATH" if settings.ca_path and not settings.ca_cert else "NOMAD_CACERT",
            "NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY",
            "NOMAD_TLS_SERVER_NAME",
        )
        self._nomad = f"Nomad at {self.endpoint}"
        self._http = HttpClient(
            self._nomad, self.endpoint, names, settings.certificates(), settings.headers(), timeout
        )

    def get(self, path: str, shape: type[T], params: Params | None = None, *, wait: float = 0) -> Reply[T]:
        """One object. With `wait` (seconds) and an `index` in `params`, this is a blocking query."""
        with self._request(path, params or {}, wait) as response:
            body = response.read(MAX_HELD_BYTES)
            return _reply(msgspec.json.decode(body, type=shape), response, len(body))

    def page(
        self, path: str, row: type[T], params: Params | None = None, *, wait: float = 0
    ) -> Reply[list[T]]:
        """One reply that is a list."""
        return next(self.pages(path, row, params, wait=wait))

    def pages(
        self, path: str, row: type[T], params: Params | None = None, *, wait: float = 0
    ) -> Iterator[Reply[list[T]]]:
        """Each page of a list, asked for only when the caller wants it. Only the first can block."""
        rows: list[T] = []
        for reply in self._follow_pages(path, row, rows.append, params or {}, wait):
            yield Reply(rows.copy(), reply.last_index, reply.next_token, reply.size)
            rows.clear()

    def stream(
        self,
        path: str,
        row: type[T],
        take: Callable[[T], None],
        params: Params | None = None,
        *,
        wait: float = 0,
    ) -> Reply[None]:
        """Hands each row of every page to `take` as it arrives, so that no reply is ever held whole."""
        replies = list(self._follow_pages(path, row, take, params or {}, wait))
        return Reply(None, replies[0].last_index, "", sum(reply.size for reply in replies))

    def rows(self, path: str, row: type[T], params: Params | None = None) -> Iterator[T]:
        """Every row of every page."""
        for reply in self.pages(path, row, params):
            yield from reply.value

    def close(self) -> None:
        """Ends the client for good. Another thread may call it, to cut a blocking query short."""
        self._http.close()

    def _follow_pages(
        self, path: str, row: type[T], take: Callable[[T], None], params: Params, wait: float
    ) -> Iterator[Reply[None]]:
        params = dict(params)
        tokens = {""}
        size = 0
        while True:
            size_before = size
            with self._request(path, params, wait) as response:
                rows = _Rows(row)
                for chunk in response.chunks():
                    size += len(chunk)
                    for each in rows.feed(chunk):
                        take(each)
                    self._bound(path, len(rows.text), MAX_HELD_BYTES)
                    self._bound(path, size, MAX_LIST_BYTES)
                for each in rows.finish():
                    take(each)
            reply = _reply(None, response, size - size_before)
            yield reply
            if not reply.next_token:
                return
            if reply.next_token in tokens or len(tokens) >= MAX_PAGES:
                raise ApiError(f"{self._nomad} pages {path} without end")
            tokens.add(reply.next_token)
            params["next_token"], wait = reply.next_token, 0
            params.pop("index", None)

    def _bound(self, path: str, size: int, limit: int) -> None:
        if size > limit:
            raise ApiError(f"{self._nomad} answers {path} with more than {limit >> 20} MiB")

    @contextlib.contextmanager
    def _request(self, path: str, params: Params, wait: float) -> Iterator[Response]:
        query: dict[str, str | int] = {"stale": "", **params}
        if self.settings.region:
            query["region"] = self.settings.region
        if wait:
            query["wait"] = f"{round(wait * 1000)}ms"
        target = f"{path}?{urlencode(query, quote_via=quote)}"
        try:
            # Nomad lengthens a wait by up to a sixteenth.
            with self._http.request(target, wait=wait * 17 / 16) as response:
                self._check_status(path, response)
                yield response
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            problem = f"{self._nomad} answers {path} with something other than the expected JSON"
            raise ApiError(problem) from None

    def _check_status(self, path: str, response: Response) -> None:
        status = response.status
        if status == 200:
            return
        said = f"{self._nomad} answers {status} to {path}"
        body = next(response.chunks(), b"")[:200]
        # Before 1.6, an unknown token gets a 500.
        if status in (401, 403) or b"ACL token not found" in body or b"ACL token expired" in body:
            remedy = (
                "the token is unknown or lacks a capability" if self.settings.token else "set NOMAD_TOKEN"
            )
            raise Forbidden(said, remedy)
        if status == 404:
            raise NotFound(said)
        if status == 429:
            error = Throttled(said, "it is limiting requests or connections from this host")
            error.retry_after = response.number("Retry-After")
            raise error
        if 300 <= status < 400:
            raise ApiError(said, "redirects are not followed, so set NOMAD_ADDR to the final address")
        if b"HTTP request to an HTTPS server" in body:
            raise ApiError(said, "it speaks TLS, so set NOMAD_ADDR to https:// and NOMAD_CACERT")
        if b"No path to region" in body:
            raise ApiError(said, f"it knows no region {self.settings.region!r}, so check NOMAD_REGION")
        raise ApiError(said)


class _Rows(Generic[T]):
    """Decodes a JSON list of objects piece by piece.

    Nomad begins every row with the same key. A cut before that key is proved to lie between two rows when
    the text up to it, closed with a bracket, is valid JSON.
    """

    def __init__(self, row: type[T]) -> None:
        self._decoder = msgspec.json.Decoder(list[row] | None)  # type: ignore[valid-type]
        self._next_try = CHUNK_BYTES
        self.text = bytearray()

    def feed(self, chunk: bytes) -> list[T]:
        text = self.text
        text += chunk
        rows: list[T] = []
        if len(text) >= self._next_try:
            cut = text.rfind(b"," + text[1 : text.find(b":") + 1])
            if cut > 0:
                with contextlib.suppress(msgspec.DecodeError):
                    rows = self._decoder.decode(text[:cut] + b"]")
                    del text[1 : cut + 1]
            self._next_try = max(CHUNK_BYTES, 2 * len(text))
        return rows

    def finish(self) -> list[T]:
        return self._decoder.decode(self.text) or []


def _reply(value: T, response: Response, size: int) -> Reply[T]:
    return Reply(value, response.number("X-Nomad-Index"), response.headers.get("X-Nomad-NextToken", ""), size)
