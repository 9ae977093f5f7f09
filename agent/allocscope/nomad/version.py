"""The version of a Nomad binary, read from its Go variable. Running it would lend it our privileges."""

import os
import re
import struct
from typing import NamedTuple

_SYMBOL = b"github.com/hashicorp/nomad/version.Version\0"
_VERSION = re.compile(rb"\d+\.\d+\.\d+")
_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<40xQ12xH")
_SECTION = struct.Struct("<4xI8xQQQI20x")
_SYMBOL_ENTRY = struct.Struct("<8xQ8x")
_GO_STRING = struct.Struct("<QQ")
_SYMTAB, _PROGBITS = 2, 1
_CHUNK_BYTES = 48 * 1024
_MAX_TABLE_BYTES = 256 * 1024 * 1024


class _Section(NamedTuple):
    kind: int
    address: int
    offset: int
    size: int
    link: int


def nomad_version(binary: str) -> str:
    """Empty if the binary is stripped or is something else."""
    try:
        with open(binary, "rb", buffering=0) as file:
            version = _read_version(file.fileno())
    except (OSError, OverflowError, LookupError, StopIteration, struct.error):
        return ""
    return version.decode() if _VERSION.fullmatch(version) else ""


def release(version: str) -> tuple[int, ...]:
    """A version as numbers that can be compared; empty if it is unknown."""
    match = _VERSION.match(version.removeprefix("v").encode())
    return tuple(map(int, match[0].split(b"."))) if match else ()


def _read_version(fd: int) -> bytes:
    header = os.pread(fd, _HEADER.size, 0)
    if not header.startswith(_ELF64_LITTLE_ENDIAN):
        return b""
    offset, count = _HEADER.unpack(header)
    sections = [_Section(*each) for each in _SECTION.iter_unpack(os.pread(fd, count * _SECTION.size, offset))]

    def at(address: int, size: int) -> bytes:
        loaded = (each for each in sections if each.kind == _PROGBITS and each.address)
        section = next(each for each in loaded if 0 <= address - each.address < each.size)
        return os.pread(fd, size, section.offset + address - section.address)

    symbols = next(section for section in sections if section.kind == _SYMTAB)
    name = _find(fd, sections[symbols.link], _SYMBOL, 1)
    entry = _find(fd, symbols, struct.pack("<I", name), _SYMBOL_ENTRY.size)
    (address,) = _SYMBOL_ENTRY.unpack(os.pread(fd, _SYMBOL_ENTRY.size, symbols.offset + entry))
    text, length = _GO_STRING.unpack(at(address, _GO_STRING.size))
    return at(text, min(length, 32))


def _find(fd: int, section: _Section, needle: bytes, alignment: int) -> int:
    """The tables hold tens of megabytes, so they are searched a piece at a time."""
    for start in range(0, min(section.size, _MAX_TABLE_BYTES), _CHUNK_BYTES):
        chunk = os.pread(fd, _CHUNK_BYTES + len(needle), section.offset + start)
        found = -1
        while (found := chunk.find(needle, found + 1)) >= 0:
            if (start + found) % alignment == 0:
                return start + found
    raise LookupError
