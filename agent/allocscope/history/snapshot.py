"""A snapshot: a span of history in one file. Whoever opens it does not trust it."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct

from allocscope.errors import UserError
from allocscope.history.archive import MAX_SEGMENT_BYTES, Archive
from allocscope.history.frames import Damaged
from allocscope.history.reading import Reading
from allocscope.history.segment import Segment
from allocscope.history.stored_form import VERSION, SegmentName
from allocscope.history.writer import SegmentWriter
from allocscope.model.text import printable

MAX_FILE_BYTES = 64 * 2**20
MAX_UNPACKED_BYTES = 256 * 2**20
MAX_HEADER_BYTES = 2**20
MAX_SEGMENTS = 4096
_FIRST_LINE = re.compile(rb"allocscope snapshot ([1-9][0-9]{0,3})\n")
_Time = Annotated[float, Meta(ge=0, le=10**11)]


class CheckLine(Struct):
    name: str
    status: str
    detail: str = ""
    remedy: str = ""


class About(Struct):
    """What a snapshot says of itself."""

    # The window that it opens at. Its readings can begin earlier.
    start: _Time
    end: _Time
    anonymized: bool
    versions: dict[str, str]
    # The output of `allocscope check` when the snapshot was made.
    check: list[CheckLine]


class _Header(Struct):
    about: About
    # The Unix second of each segment's first reading, and its length.
    segments: Annotated[
        list[tuple[Annotated[int, Meta(ge=0)], Annotated[int, Meta(ge=1, le=MAX_SEGMENT_BYTES)]]],
        Meta(max_length=MAX_SEGMENTS),
    ]


class OpenedSnapshot(NamedTuple):
    about: About
    archive: Archive


def encode(about: About, readings: Iterable[Reading]) -> bytes:
    segments: list[tuple[int, bytes]] = []
    size = unpacked_size = 0
    for start, writer, data in _segments(readings):
        segments.append((start, data))
        size, unpacked_size = size + len(data), unpacked_size + writer.unpacked_size
        too_large = size > MAX_FILE_BYTES - MAX_HEADER_BYTES or unpacked_size > MAX_UNPACKED_BYTES
        if too_large or len(segments) > MAX_SEGMENTS:
            raise UserError("this span is too long for a snapshot", "choose a later --since")
    header = msgspec.json.encode(_Header(about, [(start, len(data)) for start, data in segments]))
    return b"".join([b"allocscope snapshot %d\n%b\n" % (VERSION, header), *(data for _, data in segments)])


def load(path: str) -> OpenedSnapshot:
    name = printable(path)
    try:
        with open(path, "rb") as file:
            if not (first_line := _FIRST_LINE.fullmatch(file.readline(32))):
                raise UserError(
                    f"{name} is not a snapshot",
                    "give a file from 'allocscope snapshot', copied byte for byte",
                )
            if (version := int(first_line[1])) > VERSION:
                raise UserError(f"{name} was made by a later allocscope", "upgrade this one")
            header = msgspec.json.decode(file.readline(MAX_HEADER_BYTES), type=_Header)
            if (size := sum(length for _, length in header.segments)) > MAX_FILE_BYTES:
                raise Damaged(f"it is larger than {MAX_FILE_BYTES >> 20} MiB")
            segments = {
                SegmentName(number, start, version): file.read(length)
                for number, (start, length) in enumerate(header.segments)
            }
        _weigh(segments.values(), version)
    except OSError as error:
        remedy = "for a directory of history, use --history.dir" * isinstance(error, IsADirectoryError)
        raise UserError(f"cannot read {name}: {error.strerror}", remedy) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise Damaged(f"cannot open {name}: its header is damaged") from None
    except Damaged as error:
        raise Damaged(f"cannot open {name}: {error}") from None
    problem = "the file is cut short, so copy it again" * (sum(map(len, segments.values())) < size)
    return OpenedSnapshot(
        header.about, Archive(name, segments, segments.__getitem__, header.about.end, problem)
    )


def _weigh(segments: Iterable[bytes], version: int) -> None:
    left = MAX_UNPACKED_BYTES
    for data in segments:
        if (left := left - Segment(data, version).unpacked_size) < 0:
            raise Damaged(f"it expands to more than {MAX_UNPACKED_BYTES >> 20} MiB")


def _segments(readings: Iterable[Reading]) -> Iterator[tuple[int, SegmentWriter, bytes]]:
    remaining = iter(readings)
    reading = next(remaining, None)
    while reading:
        writer, start = SegmentWriter(reading), int(reading.time)
        try:
            frames = [writer.frame(reading)]
            while (reading := next(remaining, None)) and writer.takes(reading):
                frames.append(writer.frame(reading))
            frames.append(writer.key())
        except OverflowError:
            raise Damaged("a reading holds a number that no agent could have recorded") from None
        yield start, writer, b"".join(frames)
