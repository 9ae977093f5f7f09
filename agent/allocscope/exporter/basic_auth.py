"""Basic authentication against bcrypt hashes."""

import binascii
import re
from collections.abc import Mapping

import bcrypt

from allocscope.errors import UserError
from allocscope.exporter.connections import Connection
from allocscope.exporter.http import Request
from allocscope.exporter.worker import Worker

# The salt's last character carries only two bits; the library refuses one with more.
_HASH = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}", re.ASCII)
_BCRYPT_READS_BYTES = 72


class Users:
    def __init__(self, hashes: Mapping[str, str], previous: "Users | None") -> None:
        for name, hashed in hashes.items():
            if not _HASH.fullmatch(hashed):
                raise UserError(
                    f"the password of {name!r} is not a bcrypt hash", "make one with htpasswd -nBC 10 USER"
                )
        self._hashes = {name.encode(): hashed.encode() for name, hashed in hashes.items()}
        # Passwords that matched a hash. These skip bcrypt, so wrong guesses cannot delay a known scraper.
        known = previous._known if previous else set()
        self._known: set[tuple[bytes, bytes]] = {pair for pair in known if pair[0] in self._hashes.values()}

    async def admit(self, connection: Connection, request: Request, verifier: Worker) -> bool:
        scheme, _, encoded = request.authorization.partition(" ")
        try:
            name, colon, password = binascii.a2b_base64(encoded.strip(), strict_mode=True).partition(b":")
        except ValueError:
            return False
        if scheme.lower() != "basic" or not colon:
            return False
        password = password[:_BCRYPT_READS_BYTES]
        if (self._hashes.get(name), password) in self._known:
            return True
        if not await verifier.run(connection, self._verify, name, password):
            return False
        self._known.add((self._hashes[name], password))
        return True

    def _verify(self, name: bytes, password: bytes) -> bool:
        # An unknown name costs as much as a known one, so that timing does not tell them apart.
        hashed = self._hashes.get(name) or next(iter(self._hashes.values()))
        return bcrypt.checkpw(password, hashed) and name in self._hashes
