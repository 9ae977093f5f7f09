"""The keys of --web.config.file that we support, as prometheus/exporter-toolkit spells them."""

from typing import Annotated, Any, Literal

import msgspec
import yaml

from allocscope.errors import UserError
from allocscope.model.text import printable

TlsVersion = Literal["TLS12", "TLS13"]
HeaderValue = Annotated[str, msgspec.Meta(pattern=r"\A[ -~]*\Z")]


class Section(msgspec.Struct, forbid_unknown_fields=True):
    pass


class TlsSection(Section):
    cert: str = ""
    cert_file: str = ""
    key: str = ""
    key_file: str = ""
    client_ca: str = ""
    client_ca_file: str = ""
    # The toolkit's other values ask for a certificate without verifying it.
    client_auth_type: Literal["", "NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert"] = (
        ""
    )
    client_allowed_sans: list[str] | None = None
    min_version: TlsVersion = "TLS12"
    max_version: TlsVersion = "TLS13"
    cipher_suites: list[str] = []
    prefer_server_cipher_suites: bool = True
    curve_preferences: list[Literal["CurveP256", "X25519", "CurveP384", "CurveP521"]] = []


class Headers(Section, omit_defaults=True):
    policy: HeaderValue = msgspec.field(default="", name="Content-Security-Policy")
    transport: HeaderValue = msgspec.field(default="", name="Strict-Transport-Security")
    sniffing: Literal["", "nosniff"] = msgspec.field(default="", name="X-Content-Type-Options")
    frames: Literal["", "deny", "sameorigin"] = msgspec.field(default="", name="X-Frame-Options")
    xss: HeaderValue = msgspec.field(default="", name="X-XSS-Protection")


class HttpSection(Section):
    # It only permits HTTP/2. Clients negotiate, and get HTTP/1.1 either way.
    http2: bool = True
    headers: Headers | None = None


class RateSection(Section):
    interval: str = ""
    burst: int = 0


class Document(Section):
    tls_server_config: TlsSection | None = None
    http_server_config: HttpSection | None = None
    basic_auth_users: dict[str, str] | None = None
    rate_limit: RateSection | None = None


class _Loader(yaml.BaseLoader):
    """Reads scalars as text, as Go does for a string, and refuses a repeated key, which would hide one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) != len(node.value):
            raise UserError(f"the section at line {node.start_mark.line + 1} has a key twice", "remove one")
        # A key with nothing after it is as good as absent, except for a user, who must not vanish.
        return {key: value for key, value in mapping.items() if value != "" or key not in _OPTIONAL_KEYS}


_OPTIONAL_KEYS = {
    name for section in (Document, TlsSection, HttpSection, RateSection) for name in section.__struct_fields__
}
# What copying from a page or a chat leaves in a file, and cannot always be seen.
_PASTED = {
    b"\n\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "replace its non-breaking spaces with plain ones",
    b"```": "delete the lines with ```",
}


def parse(content: bytes) -> Document:
    try:
        return msgspec.convert(yaml.load(content, _Loader) or {}, Document, strict=False)
    except (yaml.YAMLError, RecursionError) as error:
        # The library's message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        remedy = next((text for sign, text in _PASTED.items() if sign in content), "correct it")
        raise UserError(f"not valid YAML{f' at line {mark.line + 1}' if mark else ''}", remedy) from None
    except msgspec.ValidationError as error:
        cause = printable(str(error)).replace("Object contains unknown field", "unsupported key")
        cause = cause.replace("Invalid enum value", "unsupported value").replace(" - at `$.", " in `")
        raise UserError(f"{cause}", "docs/install.md lists what is supported") from None
