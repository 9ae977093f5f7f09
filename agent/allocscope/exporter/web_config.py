"""--web.config.file, read again whenever it or a file that it names changes."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from allocscope.errors import UserError
from allocscope.exporter import web_schema
from allocscope.exporter.rate_limit import RateLimit
from allocscope.exporter.tls import Tls

if TYPE_CHECKING:
    from allocscope.exporter.basic_auth import Users

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1024 * 1024


class WebConfig(NamedTuple):
    tls: Tls | None
    users: "Users | None"
    headers: dict[str, str]
    rate_limit: RateLimit

    def protections(self) -> set[str]:
        present = {
            "TLS": self.tls,
            "client certificates": self.tls and self.tls.requires_certificate,
            "client_allowed_sans": self.tls and self.tls.allowed_sans is not None,
            "basic authentication": self.users,
        }
        return {name for name, value in present.items() if value}


class WebConfigFile:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._stamps: dict[Path, object] = {}
        try:
            self._config = self._load(None)
        except UserError as error:
            raise UserError(f"--web.config.file {path}: {error}") from None

    def current(self) -> WebConfig:
        """The newest configuration that was valid."""
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            try:
                config = self._load(self._config.users)
                # A file caught half written is valid YAML too, and must not open the port to everyone.
                if lost := self._config.protections() - config.protections():
                    raise UserError(f"it turns off {' and '.join(sorted(lost))}", "restart if that is meant")
            except UserError as error:
                log.error("keeping the previous web configuration: %s: %s", self._path, error)
            else:
                log.info("read %s again", self._path)
                self._config = config
        return self._config

    def _load(self, previous_users: "Users | None") -> WebConfig:
        self._stamps = {}
        document = web_schema.parse(self._read(self._path.name))
        tls = users = None
        if document.tls_server_config and document.tls_server_config != web_schema.TlsSection():
            tls = Tls(document.tls_server_config, self._read)
        if document.basic_auth_users:
            from allocscope.exporter.basic_auth import Users

            users = Users(document.basic_auth_users, previous_users)
        headers = document.http_server_config and document.http_server_config.headers
        rate = document.rate_limit or web_schema.RateSection()
        return WebConfig(tls, users, msgspec.to_builtins(headers) or {}, RateLimit(rate.interval, rate.burst))

    def _read(self, name: str) -> bytes:
        if not name.isprintable():
            raise UserError("a file name has several lines", "PEM text goes under cert, key or client_ca")
        path = self._path.parent / name
        self._stamps[path] = _stamp(path)
        try:
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}", "check the path and its mode") from None
        if len(content) > MAX_FILE_BYTES:
            raise UserError(f"{path} is over 1 MiB", "check the path")
        return content


def _stamp(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
