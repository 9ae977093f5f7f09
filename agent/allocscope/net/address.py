"""The address of an HTTP server."""

import re
from typing import NamedTuple, Self
from urllib.parse import quote, unquote, urlsplit

_PORTS = {"http": 80, "https": 443}


class Address(NamedTuple):
    scheme: str
    # For unix://, the socket's path.
    host: str
    port: int = 0
    # Percent-encoded, and without a slash at its end.
    path: str = ""
    # USER:PASSWORD, which is never shown.
    login: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError. Do not repeat the text in a message, because it can hold a password."""
        url = urlsplit(text)
        host = (url.hostname or "").encode("idna").decode()
        # An @ in the path is a password with a slash in it, which must not pass for a host and be shown.
        if url.scheme not in _PORTS or url.port == 0 or "@" in url.path or not text.isprintable():
            raise ValueError
        if not re.fullmatch(r"[\w.:%-]+", host):
            raise ValueError
        login = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else ""
        path = quote(url.path.rstrip("/"), safe="/%:")
        return cls(url.scheme, host, url.port or _PORTS[url.scheme], path, login)

    @property
    def authority(self) -> str:
        """What the Host header says."""
        if self.scheme == "unix":
            return "localhost"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def is_local(self) -> bool:
        return self.scheme == "unix" or self.host in ("127.0.0.1", "::1", "localhost")

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.host if self.scheme == 'unix' else self.authority}{self.path}"
