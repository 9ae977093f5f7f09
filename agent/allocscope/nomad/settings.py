"""Where Nomad's API is and how to prove who we are: the NOMAD_* variables, as Nomad's CLI reads them."""

import base64
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

from allocscope.errors import UserError

DEFAULT_ADDRESS = "http://127.0.0.1:4646"
TOKEN_CREDENTIAL = "nomad-token"
# The spellings of Go's strconv.ParseBool.
_TRUE = ("1", "t", "T", "true", "TRUE", "True")
_FALSE = ("", "0", "f", "F", "false", "FALSE", "False")


class Endpoint(NamedTuple):
    scheme: str
    # For unix://, the socket's path.
    host: str
    port: int = 0
    basic_auth: str = ""

    def __repr__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"unix://{self.host}" if self.scheme == "unix" else f"{self.scheme}://{host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    # An address may hold a password, so messages show `endpoint()` instead.
    address: str = field(default=DEFAULT_ADDRESS, repr=False)
    token: str = field(default="", repr=False)
    http_auth: str = field(default="", repr=False)
    region: str = ""
    namespace: str = ""
    ca_cert: str = ""
    ca_path: str = ""
    client_cert: str = ""
    client_key: str = ""
    tls_server_name: str = ""
    skip_verify: bool = False

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> Self:
        def get(name: str) -> str:
            return environ.get(f"NOMAD_{name}", "").strip()

        if get("SKIP_VERIFY") not in _TRUE + _FALSE:
            raise UserError(f"NOMAD_SKIP_VERIFY is {get('SKIP_VERIFY')!r}; set it to true or false")
        return cls(
            address=get("ADDR") or DEFAULT_ADDRESS,
            token=get("TOKEN") or _credential(environ.get("CREDENTIALS_DIRECTORY", "")),
            http_auth=get("HTTP_AUTH"),
            region=get("REGION"),
            namespace=get("NAMESPACE"),
            ca_cert=get("CACERT"),
            ca_path=get("CAPATH"),
            client_cert=get("CLIENT_CERT"),
            client_key=get("CLIENT_KEY"),
            tls_server_name=get("TLS_SERVER_NAME"),
            skip_verify=get("SKIP_VERIFY") in _TRUE,
        )

    def endpoint(self) -> Endpoint:
        if self.address.startswith("unix://") and (path := self.address.removeprefix("unix://")):
            return Endpoint("unix", path)
        try:
            url = urlsplit(self.address)
            if url.scheme in ("http", "https") and url.hostname and _is_one_word(self.address):
                url.hostname.encode("idna")
                auth = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else ""
                port = url.port or (443 if url.scheme == "https" else 80)
                return Endpoint(url.scheme, url.hostname, port, auth)
        except ValueError:
            pass
        raise UserError(
            "NOMAD_ADDR is not an address; write http://HOST:PORT, https://HOST:PORT or unix:///PATH"
        )

    def headers(self) -> dict[str, str]:
        headers = {}
        if self.token:
            if not _is_one_word(self.token):
                raise UserError(
                    "the Nomad token holds spaces or unusual characters; give its Secret ID alone"
                )
            headers["X-Nomad-Token"] = self.token
        if auth := self.http_auth or self.endpoint().basic_auth:
            pair = auth if ":" in auth else f"{auth}:"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        return headers

    def tls_context(self) -> ssl.SSLContext:
        """Reads the files anew, so that a rotated certificate is used from the next connection on."""
        if bool(self.client_cert) != bool(self.client_key):
            raise UserError("only one of NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY is set; set both")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Go trusts any certificate in the pool, an intermediate one too.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.skip_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        setting = f"NOMAD_CACERT {self.ca_cert}" if self.ca_cert else f"NOMAD_CAPATH {self.ca_path}"
        try:
            if self.ca_cert:
                context.load_verify_locations(self.ca_cert)
            elif self.ca_path:
                # OpenSSL would want hashed file names here; Nomad reads every file.
                for path in Path(self.ca_path).iterdir():
                    if path.is_file():
                        context.load_verify_locations(path)
            elif not self.skip_verify:
                context.load_default_certs()
            if self.client_cert:
                setting = f"NOMAD_CLIENT_CERT {self.client_cert} with NOMAD_CLIENT_KEY {self.client_key}"
                # Without a password OpenSSL would ask the terminal for that of an encrypted key.
                context.load_cert_chain(self.client_cert, self.client_key, password="")
        except ssl.SSLError:
            raise UserError(f"cannot load {setting}; give matching, unencrypted PEM files") from None
        except OSError as error:
            raise UserError(f"cannot read {setting}: {error.strerror}") from None
        return context


def _is_one_word(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


def _credential(directory: str) -> str:
    if not directory:
        return ""
    path = Path(directory, TOKEN_CREDENTIAL)
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UserError(f"cannot read the Nomad token in {path}: {error.strerror}") from None
