"""As much of HTTP/1.1 as a scrape needs."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

MAX_HEAD_BYTES = 16 * 1024
END_OF_HEAD = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(r"([A-Z]+) ([!-~]+) HTTP/1\.([01])")
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):(.*)", re.ASCII)
_REFUSED = re.compile(r"q=0(\.0*)?")


class Refusal(Exception):
    """A request that gets an error. The text never quotes the request."""

    def __init__(self, status: HTTPStatus, text: str) -> None:
        super().__init__(text)
        self.status = status


class Request(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    authorization: str
    accepts_gzip: bool
    keep_alive: bool


class Response(NamedTuple):
    status: HTTPStatus
    headers: Mapping[str, str]
    body: bytes

    def head(self, more_headers: Mapping[str, str]) -> bytes:
        headers = {**more_headers, **self.headers, "Content-Length": str(len(self.body))}
        lines = [f"HTTP/1.1 {self.status.value} {self.status.phrase}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode()


def text_response(status: HTTPStatus, text: str, headers: Mapping[str, str] | None = None) -> Response:
    return Response(
        status, {"Content-Type": "text/plain; charset=utf-8", **(headers or {})}, f"{text}\n".encode()
    )


def parse_request(head: bytes) -> Request:
    """Parse what stands before the empty line."""
    first, *rest = (line.removesuffix("\r") for line in head.decode("latin-1").strip("\r\n").split("\n"))
    request_line = _REQUEST_LINE.fullmatch(first)
    if request_line is None:
        raise Refusal(HTTPStatus.BAD_REQUEST, "This is not an HTTP/1 request.")
    method, target, minor_version = request_line.groups()
    headers: dict[str, str] = {}
    for line in rest:
        header = _HEADER.fullmatch(line)
        if header is None:
            raise Refusal(HTTPStatus.BAD_REQUEST, "A header is malformed.")
        name, value = header[1].lower(), header[2].strip(" \t")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    if method not in ("GET", "HEAD"):
        raise Refusal(HTTPStatus.METHOD_NOT_ALLOWED, "Only GET and HEAD are served.")
    if "transfer-encoding" in headers or headers.get("content-length", "0") != "0":
        raise Refusal(HTTPStatus.BAD_REQUEST, "A request must have no body.")
    try:
        url = urlsplit(target)
    except ValueError:
        raise Refusal(HTTPStatus.BAD_REQUEST, "The URL is malformed.") from None
    codings = (item.partition(";") for item in _items(headers.get("accept-encoding", "")))
    return Request(
        method,
        url.path,
        dict(parse_qsl(url.query, keep_blank_values=True)),
        headers.get("authorization", ""),
        accepts_gzip=any(coding == "gzip" and not _REFUSED.fullmatch(q) for coding, _, q in codings),
        keep_alive=minor_version == "1" and "close" not in _items(headers.get("connection", "")),
    )


def _items(value: str) -> list[str]:
    return "".join(value.lower().split()).split(",")
