"""Passwords, tokens and certificates."""

import base64
import ssl
from pathlib import Path
from typing import NamedTuple

from allocscope.errors import UserError

MAX_SECRET_BYTES = 64 * 1024


class SettingNames(NamedTuple):
    """What the user sets each thing with, for the remedy of an error."""

    address: str
    ca: str
    certificate: str
    server_name: str = ""


class Certificates(NamedTuple):
    ca_file: str = ""
    ca_directory: str = ""
    cert_file: str = ""
    key_file: str = ""
    server_name: str = ""
    skip_verify: bool = False

    def context(self, names: SettingNames) -> ssl.SSLContext:
        """Reads the files anew, so that a rotated certificate is used from the next connection on."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # Like Go, trust an intermediate authority that is given without its root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.skip_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        setting = f"{names.ca} {self.ca_file or self.ca_directory}"
        try:
            if self.ca_file:
                context.load_verify_locations(self.ca_file)
            elif self.ca_directory:
                # OpenSSL would want hashed file names here; Nomad reads every file.
                for path in filter(Path.is_file, Path(self.ca_directory).iterdir()):
                    context.load_verify_locations(path)
            elif not self.skip_verify:
                context.load_default_certs()
            if self.cert_file:
                setting = f"{names.certificate} {self.cert_file} {self.key_file}".rstrip()
                # Without a password OpenSSL would ask the terminal for that of an encrypted key.
                context.load_cert_chain(self.cert_file, self.key_file or None, password="")
            elif self.key_file:
                raise UserError("a client key is given without its certificate", f"set {names.certificate}")
        except ssl.SSLError:
            raise UserError(f"cannot load {setting}", "give matching, unencrypted PEM files") from None
        except OSError as error:
            raise UserError(f"cannot read {setting}: {error.strerror}") from None
        return context


def basic_authorization(login: str) -> str:
    pair = login if ":" in login else f"{login}:"
    return f"Basic {base64.b64encode(pair.encode(errors='surrogateescape')).decode()}"


def read_secret(path: str, what: str) -> str:
    """A password or token. Blanks around it do not count, as in Prometheus's own password files."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            secret = file.read(MAX_SECRET_BYTES).strip()
    except OSError as error:
        raise UserError(f"cannot read {what} {path}: {error.strerror}") from None
    if not secret or not secret.isprintable() or "\ufffd" in secret:
        raise UserError(f"cannot use {what} {path}", "save the secret alone, as one line of UTF-8")
    return secret
