"""Where Nomad's API is and how to prove who we are: the NOMAD_* variables, as Nomad's CLI reads them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

from msgspec import Struct

from allocscope.errors import UserError
from allocscope.net.address import Address
from allocscope.net.credentials import Certificates, basic_authorization

DEFAULT_ADDRESS = "http://127.0.0.1:4646"
TOKEN_CREDENTIAL = "nomad-token"
# The spellings of Go's strconv.ParseBool.
_TRUE = ("1", "t", "T", "true", "TRUE", "True")
_FALSE = ("", "0", "f", "F", "false", "FALSE", "False")


class Settings(Struct, frozen=True):
    # An address may hold a password, so messages show `endpoint()` instead.
    address: str = DEFAULT_ADDRESS
    token: str = ""
    http_auth: str = ""
    region: str = ""
    namespace: str = ""
    ca_cert: str = ""
    ca_path: str = ""
    client_cert: str = ""
    client_key: str = ""
    tls_server_name: str = ""
    skip_verify: bool = False

    def __repr__(self) -> str:
        return "Settings(...)"

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> Self:
        def get(name: str) -> str:
            return environ.get(f"NOMAD_{name}", "").strip()

        if get("SKIP_VERIFY") not in _TRUE + _FALSE:
            raise UserError(f"NOMAD_SKIP_VERIFY is {get('SKIP_VERIFY')!r}", "set it to true or false")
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

    def endpoint(self) -> Address:
        if self.address.startswith("unix://") and (path := self.address.removeprefix("unix://")):
            return Address("unix", path)
        try:
            return Address.parse(self.address)._replace(path="")
        except ValueError:
            raise UserError(
                "NOMAD_ADDR is not an address", "write http://HOST:PORT, https://HOST:PORT or unix:///PATH"
            ) from None

    def certificates(self) -> Certificates:
        files = self.ca_cert, self.ca_path, self.client_cert, self.client_key
        return Certificates(*files, self.tls_server_name, self.skip_verify)

    def headers(self) -> dict[str, str]:
        headers = {}
        if self.token:
            if not _is_one_word(self.token):
                raise UserError(
                    "the Nomad token holds spaces or unusual characters", "give its Secret ID alone"
                )
            headers["X-Nomad-Token"] = self.token
        if self.http_auth:
            headers["Authorization"] = basic_authorization(self.http_auth)
        return headers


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
