"""One request to Prometheus's HTTP API: credentials, TLS, and what a failure calls for."""

import base64
import gzip
import http.client
import re
import socket
import ssl
import urllib.error
import urllib.request
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import quote, unquote, urlencode, urlsplit

import msgspec

from allocscope import __version__
from allocscope.errors import UserError

MAX_REPLY_BYTES = 128 * 1024 * 1024
# How Prometheus, Thanos, Mimir and VictoriaMetrics refuse a query for its size.
_OVER_LIMIT = re.compile(
    r"too many|too long|too large|exceed|limit|not enough memory|cannot select more", re.I
)
_OUT_OF_TIME = re.compile(r"timeout|timed out|deadline", re.I)


class PrometheusError(UserError):
    """Asking again would not help."""


class Busy(PrometheusError):
    """The same query may work a little later."""

    retry_after = 0


class TooLarge(PrometheusError):
    """A smaller query may work."""


class TooSlow(TooLarge):
    """A smaller query may work, and finding out takes long."""


@dataclass(frozen=True, repr=False)
class Endpoint:
    address: str
    token: str = ""
    http_auth: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    ca_cert: str = ""
    client_cert: str = ""
    client_key: str = ""


class _Failure(msgspec.Struct):
    error: str


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would hand the credentials to whichever host a redirect names."""

    def redirect_request(self, *_: object) -> None:
        return None


class Transport:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.timeout = timeout
        try:
            url = urlsplit(endpoint.address)
            if url.scheme not in ("http", "https") or url.query or url.fragment or url.port == 0:
                raise ValueError
            # This is a password with a slash in it, which must not pass for a host and be shown.
            if "@" in url.path:
                raise ValueError
            if not re.fullmatch(r"[\w.:-]+", (url.hostname or "").encode("idna").decode()):
                raise ValueError
        except ValueError:
            raise UserError(
                "the address of Prometheus is not http[s]://HOST[:PORT][/PATH]", "check -ph"
            ) from None
        path = quote(url.path.rstrip("/").removesuffix("/api/v1"), safe="/%:")
        self.base = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path}"
        self.name = f"Prometheus at {self.base}"

        in_address = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else ""
        self._headers = _headers(endpoint, endpoint.http_auth or in_address)
        local = url.hostname in ("127.0.0.1", "::1", "localhost")
        # On one machine, compressing a reply takes longer than sending it.
        if not local:
            self._headers["Accept-Encoding"] = "gzip"
        self._opener = urllib.request.build_opener(
            _NoRedirects,
            urllib.request.ProxyHandler({} if local else None),
            urllib.request.HTTPSHandler(context=_tls_context(endpoint) if url.scheme == "https" else None),
        )
        self._secrets = [text for text in (*self._headers.values(), endpoint.token) if len(text) > 7]

    def post(self, path: str, form: Mapping[str, str | int]) -> bytes:
        body = urlencode(form, errors="replace").encode()
        request = urllib.request.Request(f"{self.base}/api/v1/{path}", body, self._headers)
        try:
            try:
                response = self._opener.open(request, timeout=self.timeout)
            except urllib.error.HTTPError as refusal:
                with refusal:
                    raise self._refused(refusal) from None
            with response:
                reply = _read(response, response.headers.get("Content-Encoding"), MAX_REPLY_BYTES + 1)
                if len(reply) > MAX_REPLY_BYTES:
                    raise TooLarge(f"{self.name} answers with more than {MAX_REPLY_BYTES >> 20} MiB")
                if response.length:
                    raise EOFError
                return reply
        except urllib.error.URLError as error:
            raise self._broken(error.reason, connected=False) from None
        except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
            raise self._broken(error, connected=True) from None

    def _refused(self, refusal: urllib.error.HTTPError) -> PrometheusError:
        status = refusal.code
        said = f"{self.name} answers {status}"
        if status in (401, 403):
            return PrometheusError(f"{said}", "check PROMETHEUS_TOKEN, PROMETHEUS_HTTP_AUTH and the headers")
        if status in (404, 405):
            return PrometheusError(f"{said}", "check the path in its address")
        if status < 400:
            return PrometheusError(f"{said}", "redirects are not followed, so give the final address")
        body = _read(refusal, refusal.headers.get("Content-Encoding"), 1024 * 1024)
        try:
            reason = msgspec.json.decode(body, type=_Failure).error
        except (msgspec.DecodeError, UnicodeDecodeError):
            # A proxy's error page says nothing that its status does not.
            reason = "" if body.lstrip().startswith(b"<") else body.decode(errors="replace").strip()
        if reason:
            said += f": {self.quote(reason)}"
        if status == 504 or (status != 429 and _OUT_OF_TIME.search(reason)):
            return TooSlow(said)
        if status in (413, 414) or (status not in (429, 503) and _OVER_LIMIT.search(reason)):
            return TooLarge(said)
        if status != 429 and status < 500:
            return PrometheusError(said)
        busy = Busy(said)
        if re.fullmatch(r"[0-9]{1,9}", wait := refusal.headers.get("Retry-After", "")):
            busy.retry_after = int(wait)
        return busy

    def quote(self, text: str) -> str:
        """The server's words, short and without any credential that it echoes."""
        for secret in self._secrets:
            text = text.replace(secret, "...")
        text = " ".join(text.split())
        return text if len(text) <= 200 else f"{text[:60]}...{text[-137:]}"

    def _broken(self, error: object, *, connected: bool) -> PrometheusError:
        match error:
            case ssl.SSLCertVerificationError():
                reason = error.verify_message.rstrip(".")
                return PrometheusError(f"cannot verify {self.name}: {reason}", "check --prometheus-ca")
            case ssl.SSLError():
                return PrometheusError(
                    f"TLS with {self.name} failed", "check its scheme and --prometheus-cert"
                )
            case TimeoutError() if connected:
                return TooSlow(f"{self.name} did not answer within {self.timeout:g} s; raise --timeout")
            case OSError() if not connected and not isinstance(error, ConnectionResetError | BrokenPipeError):
                reason = (
                    "unknown host" if isinstance(error, socket.gaierror) else error.strerror or "timed out"
                )
                return PrometheusError(f"cannot reach {self.name}: {reason}", "check -ph")
        return Busy(f"{self.name} gave no complete answer")


def _read(stream: IO[bytes], encoding: str | None, limit: int) -> bytes:
    return gzip.GzipFile(fileobj=stream).read(limit) if encoding == "gzip" else stream.read(limit)


def _headers(endpoint: Endpoint, http_auth: str) -> dict[str, str]:
    headers = {"User-Agent": f"allocscope/{__version__}"}
    if endpoint.token and http_auth:
        raise UserError("Prometheus has both a token and a password", "give one of them")
    if endpoint.token:
        headers["Authorization"] = f"Bearer {endpoint.token.removeprefix('Bearer ')}"
    elif http_auth:
        headers["Authorization"] = f"Basic {base64.b64encode(http_auth.encode()).decode()}"
    headers |= endpoint.headers
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise UserError(f"the {name} header for Prometheus holds a line break or is not ASCII")
    return headers


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    files = endpoint.ca_cert
    try:
        context = ssl.create_default_context(cafile=endpoint.ca_cert or None)
        if files := endpoint.client_cert:
            # Without a password OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(endpoint.client_cert, endpoint.client_key or None, password="")
    except OSError as error:
        reason = "give matching, unencrypted PEM files" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot load {files} for Prometheus: {reason}") from None
    return context
