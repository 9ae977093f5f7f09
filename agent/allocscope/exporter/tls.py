"""TLS for the web server."""

import ipaddress
import socket
import ssl
from collections.abc import Callable
from typing import Any

from allocscope.errors import UserError
from allocscope.exporter.web_schema import TlsSection
from allocscope.kernel.descriptors import memfd_create

_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_VERIFY_MODES = {
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}
# Go's names and OpenSSL's. As in Go, the suites of TLS 1.3 may be listed and are always on.
_CIPHERS = {
    f"TLS_ECDHE_{signature}_WITH_{go}": f"ECDHE-{signature}-{openssl}"
    for signature in ("ECDSA", "RSA")
    for go, openssl in (
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
        ("AES_128_CBC_SHA", "AES128-SHA"),
        ("AES_256_CBC_SHA", "AES256-SHA"),
    )
}
_TLS13_CIPHERS = {"TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256"}
# Python can allow only one curve, so we take the first of these that is listed: every client has P-256.
_CURVES = {"CurveP256": "prime256v1", "X25519": "X25519", "CurveP384": "secp384r1", "CurveP521": "secp521r1"}
# OpenSSL would keep 20,000 sessions, and Python has no switch for that.
MAX_CACHED_SESSIONS = 256


class Tls:
    def __init__(self, section: TlsSection, read: Callable[[str], bytes]) -> None:
        self._section = section
        self._cert = _pem("cert", section.cert, section.cert_file, read)
        self._key = _pem("key", section.key, section.key_file, read)
        self._client_ca = _pem("client_ca", section.client_ca, section.client_ca_file, read)
        self._verify_mode = _VERIFY_MODES.get(section.client_auth_type, ssl.CERT_NONE)
        self.requires_certificate = self._verify_mode == ssl.CERT_REQUIRED
        self.allowed_sans = section.client_allowed_sans
        if not self._cert or not self._key:
            raise UserError("TLS lacks a certificate or a key", "set both cert_file and key_file")
        if bool(self._client_ca) != (self._verify_mode != ssl.CERT_NONE):
            raise UserError(
                "client certificates are half set up",
                "set both client_ca_file and client_auth_type: RequireAndVerifyClientCert",
            )
        if self.allowed_sans is not None and not self.requires_certificate:
            raise UserError(
                "client_allowed_sans has no effect", "set client_auth_type: RequireAndVerifyClientCert"
            )
        if section.min_version > section.max_version:
            raise UserError("min_version is above max_version", "correct one")
        if unknown := set(section.cipher_suites) - _CIPHERS.keys() - _TLS13_CIPHERS:
            raise UserError(f"unsupported cipher suite {min(unknown)!r}", "remove it")
        self._context = self._new_context()

    def wrap(self, plain: socket.socket) -> ssl.SSLSocket:
        if self._context.session_stats()["number"] >= MAX_CACHED_SESSIONS:
            self._context = self._new_context()
        return self._context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)

    def admits(self, client: ssl.SSLSocket) -> bool:
        if self.allowed_sans is None:
            return True
        certificate: dict[str, Any] = client.getpeercert() or {}
        return any(
            (str(ipaddress.ip_address(name)) if kind == "IP Address" else name) in self.allowed_sans
            for kind, name in certificate.get("subjectAltName", ())
            if kind in ("DNS", "IP Address", "email", "URI")
        )

    def _new_context(self) -> ssl.SSLContext:
        section = self._section
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = _VERSIONS[section.min_version]
        context.maximum_version = _VERSIONS[section.max_version]
        context.options |= ssl.OP_NO_RENEGOTIATION
        if not section.prefer_server_cipher_suites:
            context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
        if ciphers := [_CIPHERS[name] for name in section.cipher_suites if name in _CIPHERS]:
            context.set_ciphers(":".join(ciphers))
        elif section.cipher_suites:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
        if curves := [name for go, name in _CURVES.items() if go in section.curve_preferences]:
            try:
                context.set_ecdh_curve(curves[0])
            except ssl.SSLError:
                raise UserError(f"this Python cannot select {curves[0]}", "list CurveP256 too") from None
        context.verify_mode = self._verify_mode
        # Like Go, trust an intermediate authority that is given without its root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            _load(self._cert + b"\n" + self._key, lambda path: context.load_cert_chain(path, password=b""))
        except ssl.SSLError:
            raise UserError(
                "the certificate and key do not load", "give a matching pair in PEM, without a passphrase"
            ) from None
        try:
            if self._client_ca:
                _load(self._client_ca, context.load_verify_locations)
        except ssl.SSLError:
            raise UserError("the client authority does not load", "give its certificate in PEM") from None
        return context


def _pem(key: str, inline: str, file: str, read: Callable[[str], bytes]) -> bytes:
    if inline and file:
        raise UserError(f"both {key} and {key}_file are set", "remove one")
    pem = (read(file) if file else inline.encode()).removeprefix(b"\xef\xbb\xbf")
    if file and not pem:
        raise UserError(f"its {key}_file is empty", "put the PEM text there")
    return pem


def _load(pem: bytes, loader: Callable[[str], None]) -> None:
    """OpenSSL wants a path, and a key must not touch the disk."""
    with open(memfd_create("pem"), "wb", buffering=0) as file:
        file.write(pem)
        loader(f"/proc/self/fd/{file.fileno()}")
