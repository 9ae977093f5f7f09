"""Frames: compressed pieces of a file, each with a mark, a length and a checksum."""

import struct
import zlib
from collections.abc import Iterator

from isal import isal_zlib

from allocscope.errors import UserError

MAX_FRAME_BYTES = 32 * 2**20
# A damaged frame is unpacked this far, and further only in proportion to its length.
DOUBTFUL_BYTES = 2**16
# A reader finds the next frame by this. No byte repeats in it, so two marks cannot overlap.
MARK = b"\xf5FRAME\xc1\x02"
_MOST_MARKS = 4096
# The length of the zlib stream that follows, and its Adler-32.
_HEADER = struct.Struct("<II")
_ADLER_MODULUS = 65521


class Damaged(UserError):
    """Recorded data is not what allocscope wrote, or is past a limit."""


def pack(content: bytes) -> bytes:
    stream = isal_zlib.compress(content, 2)
    return MARK + _HEADER.pack(len(stream), zlib.adler32(stream)) + stream


def unpack(data: bytes) -> Iterator[bytes]:
    """The content of each frame. It is empty for one that is beyond repair."""
    for row in data[len(MARK) :].split(MARK, _MOST_MARKS):
        yield from unpack_row(row, len(MARK))


def unpack_row(data: bytes, spacing: int = 0) -> Iterator[bytes]:
    """It ends with the first frame that is beyond repair. Version 1 has no marks, and so no spacing."""
    view, offset = memoryview(data), 0
    while offset + _HEADER.size < len(data):
        length, checksum = _HEADER.unpack_from(view, offset)
        offset += _HEADER.size
        stream = view[offset : offset + length]
        if zlib.adler32(stream) == checksum:
            found = _inflate(stream, MAX_FRAME_BYTES)
            if not found:
                raise Damaged(
                    f"a reading is no zlib stream, or expands to more than {MAX_FRAME_BYTES >> 20} MiB"
                )
        else:
            # A stream marks its own end and has its own checksum, so a wrong header does no harm.
            found = _inflate_doubtful(view[offset:]) or _repair(stream, checksum)
        yield found[0] if found else b""
        if not found:
            return
        offset += found[1] + spacing


def _inflate(stream: memoryview | bytearray, most_bytes: int) -> tuple[bytes, int] | None:
    """The content, and the length of the stream."""
    unpacker = isal_zlib.decompressobj()
    try:
        content = unpacker.decompress(stream, most_bytes)
    except isal_zlib.error:  # type: ignore[misc]
        return None
    return (content, len(stream) - len(unpacker.unused_data)) if unpacker.eof else None


def _inflate_doubtful(stream: memoryview | bytearray) -> tuple[bytes, int] | None:
    """Zeros in a stream can stand for very long runs, which are not worth unpacking."""
    return _inflate(stream, min(MAX_FRAME_BYTES, DOUBTFUL_BYTES + 16 * len(stream)))


def _repair(stream: memoryview, checksum: int) -> tuple[bytes, int] | None:
    """Put one wrong byte right, since the frames that no key follows yet build on this one.

    Adler-32's first sum is off by the error, and its second by the error times its distance from the end.
    """
    (weighted, plain), (found_weighted, found_plain) = (
        divmod(x, 2**16) for x in (checksum, zlib.adler32(stream))
    )
    error = (plain - found_plain + 255) % _ADLER_MODULUS - 255
    if not 0 < abs(error) <= 255:
        return None
    distance = (weighted - found_weighted) * pow(error, -1, _ADLER_MODULUS) % _ADLER_MODULUS or _ADLER_MODULUS
    for position in range(len(stream) - distance, -1, -_ADLER_MODULUS)[:8]:
        mended = bytearray(stream)
        mended[position] = (mended[position] + error) % 256
        if found := _inflate_doubtful(mended):
            return found
    return None
