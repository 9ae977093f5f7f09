"""One request to Prometheus's HTTP API: credentials, TLS, and what a failure calls for."""

import contextlib
import re
import threading
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlencode

import msgspec

from allocscope.errors import UserError
from allocscope.net.address import Address
from allocscope.net.client import BrokeOff, HttpClient, Oversized, Response, TimedOut, Unreachable
from allocscope.net.credentials import Certificates, SettingNames, basic_authorization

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


class Transport:
    """Each thread that uses it keeps a connection of its own. `flag` is what gave the address."""

    def __init__(self, endpoint: Endpoint, timeout: float, flag: str = "-ph") -> None:
        self.timeout, self.flag = timeout, flag
        try:
            if re.search("[?#]", endpoint.address):
                raise ValueError
            address = Address.parse(endpoint.address)
        except ValueError:
            raise UserError(
                "the address of Prometheus is not http[s]://HOST[:PORT][/PATH]", f"check {flag}"
            ) from None
        address = address._replace(path=address.path.removesuffix("/api/v1"))
        self.base = str(address)
        self.name = f"Prometheus at {self.base}"
        headers = _headers(endpoint, endpoint.http_auth or address.login)
        self._secrets = [text for text in (*headers.values(), endpoint.token) if len(text) > 7]
        # On one machine, compressing a reply takes longer than sending it.
        if not address.is_local:
            headers["Accept-Encoding"] = "gzip"
        names = SettingNames(flag, "--prometheus-ca", "--prometheus-cert and --prometheus-key")
        files = Certificates(endpoint.ca_cert, cert_file=endpoint.client_cert, key_file=endpoint.client_key)
        self._connect = partial(
            HttpClient, self.name, address, names, files, headers, timeout, _proxy(address)
        )
        self._own = threading.local()
        self._own.client = self._connect()

    def post(self, path: str, form: Mapping[str, str | int]) -> bytes:
        if not hasattr(self._own, "client"):
            self._own.client = self._connect()
        client: HttpClient = self._own.client
        try:
            with client.request(f"/api/v1/{path}", urlencode(form, errors="replace").encode()) as response:
                if response.status >= 300:
                    raise self._refused(response)
                return response.read(MAX_REPLY_BYTES)
        except Oversized as error:
            raise TooLarge(error.cause) from None
        except TimedOut as error:
            raise TooSlow(error.cause, "raise --timeout") from None
        except BrokeOff as error:
            raise Busy(error.cause, error.remedy) from None
        except Unreachable as error:
            raise PrometheusError(error.cause, error.remedy) from None

    def _refused(self, refusal: Response) -> PrometheusError:
        status = refusal.status
        said = f"{self.name} answers {status}"
        if status in (401, 403):
            return PrometheusError(said, "check PROMETHEUS_TOKEN, PROMETHEUS_HTTP_AUTH and the headers")
        if status in (404, 405):
            return PrometheusError(said, "check the path in its address")
        if status < 400:
            return PrometheusError(said, "redirects are not followed, so give the final address")
        body = b""
        with contextlib.suppress(Oversized):
            body = refusal.read(1024 * 1024)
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
        busy.retry_after = refusal.number("Retry-After")
        return busy

    def quote(self, text: str) -> str:
        """The server's words, short and without any credential that it echoes."""
        for secret in self._secrets:
            text = text.replace(secret, "...")
        text = " ".join(text.split())
        return text if len(text) <= 200 else f"{text[:60]}...{text[-137:]}"


def _proxy(address: Address) -> Address | None:
    """What HTTP_PROXY, HTTPS_PROXY and NO_PROXY ask for."""
    text = urllib.request.getproxies().get(address.scheme)
    if not text or address.is_local or urllib.request.proxy_bypass(address.authority):
        return None
    try:
        return Address.parse(text if "://" in text else f"http://{text}")
    except ValueError:
        raise UserError(
            f"{address.scheme.upper()}_PROXY is not an address", "write http://HOST:PORT"
        ) from None


def _headers(endpoint: Endpoint, http_auth: str) -> dict[str, str]:
    headers = {}
    if endpoint.token and http_auth:
        raise UserError("Prometheus has both a token and a password", "give one of them")
    if endpoint.token:
        headers["Authorization"] = f"Bearer {endpoint.token.removeprefix('Bearer ')}"
    elif http_auth:
        headers["Authorization"] = basic_authorization(http_auth)
    headers |= endpoint.headers
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()):
            raise UserError(f"the {name} header for Prometheus holds a line break or is not ASCII")
    return headers
