"""Pages of which some parts are compressed beforehand, so that they can serve in many gzip files."""

import struct
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from isal import isal_zlib

_RAW = -isal_zlib.MAX_WBITS
# RFC 1952: deflate, with no name and no time, from an unknown system.
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
_EMPTY_LAST_BLOCK = b"\x03\0"
_GZIP_TRAILER = struct.Struct("<II")


class Deflated(NamedTuple):
    """Whole deflate blocks that refer to nothing before them, with the checksum and size of their text."""

    blocks: bytes
    checksum: int
    size: int


Part = bytes | Deflated


def deflate(texts: Iterable[bytes]) -> Deflated:
    compressor = isal_zlib.compressobj(1, wbits=_RAW)
    blocks, checksum, size = [], 0, 0
    for text in texts:
        blocks.append(compressor.compress(text))
        checksum, size = isal_zlib.crc32(text, checksum), size + len(text)
    return Deflated(b"".join([*blocks, compressor.flush(isal_zlib.Z_SYNC_FLUSH)]), checksum, size)


def text_of(part: Part) -> bytes:
    if isinstance(part, bytes):
        return part
    return isal_zlib.decompress(part.blocks + _EMPTY_LAST_BLOCK, _RAW, part.size)


def gzip_file(parts: Iterable[Part]) -> bytes:
    """Of one member, since some clients read no further."""
    file, checksum, size = [_GZIP_HEADER], 0, 0
    for kind, run in groupby(parts, type):
        for part in [deflate(map(text_of, run))] if kind is bytes else run:
            assert isinstance(part, Deflated)
            file.append(part.blocks)
            checksum, size = isal_zlib.crc32_combine(checksum, part.checksum, part.size), size + part.size
    return b"".join([*file, _EMPTY_LAST_BLOCK, _GZIP_TRAILER.pack(checksum, size % 2**32)])
