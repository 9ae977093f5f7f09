"""A segment: readings in a row, each stored as its differences from the one before."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, compress, islice, pairwise, repeat
from operator import add, floordiv, mul, sub
from typing import Annotated, NamedTuple, Self

import msgspec
from msgspec import Meta, Raw, Struct

from allocscope.history import frames
from allocscope.history.frames import Damaged
from allocscope.history.job_sums import JobSums
from allocscope.history.reading import Column, Reading

VERSION = 1
SEGMENT_SECONDS = 1800
# The agent serves a segment from memory.
SEGMENT_BYTES = 2 * 2**20
MAX_UNPACKED_BYTES = 128 * 2**20
MAX_METRICS = MAX_FRAMES = 1024
CLOCK_STEP_SECONDS = 2

_NAME = re.compile(r"([0-9]{10})-([0-9]{1,11})\.v([0-9]{1,4})")
_NONE = Column()
_EMPTY = Raw(b"\x90")
_Milliseconds = Annotated[int, Meta(ge=0, le=10**14)]
_integers = msgspec.msgpack.Decoder(list[int]).decode


class SegmentName(NamedTuple):
    # Segments are ordered by this, since the clock can be set back.
    sequence: int
    # Of its first reading, in whole Unix seconds.
    start: int
    version: int = VERSION

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = _NAME.fullmatch(text)
        return cls(*map(int, match.groups())) if match else None

    def __str__(self) -> str:
        return f"{self.sequence:010d}-{self.start}.v{self.version}"


class _Change(Struct, array_like=True, omit_defaults=True, gc=False):
    """What happened to one metric. Its three lists stay packed until the metric is asked for."""

    differences: Raw
    factor: int = 1
    removed: Raw = _EMPTY
    added: Raw = _EMPTY


class _Frame(Struct, array_like=True, gc=False):
    time: _Milliseconds
    steady_time: _Milliseconds
    changes: Annotated[dict[int, _Change], Meta(max_length=MAX_METRICS)]
    new_metrics: Annotated[list[tuple[str, Annotated[int, Meta(ge=1)]]], Meta(max_length=MAX_METRICS)]
    new_labels: Annotated[list[Annotated[str, Meta(max_length=2**16)]], Meta(max_length=400_000)]

    def memory(self, content: bytes) -> int:
        """About how much it takes once everything in it is unpacked."""
        series = sum([len(change.added) for change in self.changes.values() if change.added is not _EMPTY])
        objects = len(self.changes) + len(self.new_metrics) + len(self.new_labels) + 2
        return len(content) + 200 * objects + 64 * series


_decode_frame = msgspec.msgpack.Decoder(_Frame).decode


class SegmentWriter:
    """Turns readings into the frames of one segment. `finest_scale` 1000 keeps times to the millisecond."""

    def __init__(self, first: Reading, finest_scale: int = 1000) -> None:
        self._start, self._clock_offset = first.time, first.time - first.steady_time
        self._finest_scale = finest_scale
        self._metrics: dict[str, int] = {}
        self._labels: dict[str, int] = {}
        self._rounded: dict[str, tuple[Column, Column]] = {}
        self._job_sums = JobSums(-1)
        self._given: Mapping[str, Column] = {}
        self._stored: dict[str, Column] = {}
        self.size = self.unpacked_size = self._frames = 0

    def takes(self, reading: Reading, most_bytes: int = SEGMENT_BYTES) -> bool:
        """False if it is time for a new segment."""
        return (
            self.size < most_bytes
            and self._frames < MAX_FRAMES
            and self.unpacked_size < MAX_UNPACKED_BYTES // 4
            and 0 <= reading.time - self._start < SEGMENT_SECONDS
            and abs(reading.time - reading.steady_time - self._clock_offset) < CLOCK_STEP_SECONDS
        )

    def frame(self, reading: Reading) -> bytes:
        frame = _Frame(round(reading.time * 1000), round(reading.steady_time * 1000), {}, [], [])
        rounded = {name: self._round(name, column) for name, column in reading.columns.items()}
        columns = {
            name: self._job_sums.convert(name, lambda each: rounded.get(each, _NONE)) for name in rounded
        }
        for name, column in (dict.fromkeys(self._given, _NONE) | columns).items():
            if column is self._given.get(name):
                continue
            if name not in self._metrics:
                self._metrics[name] = len(self._metrics)
                self._stored[name] = Column(scale=column.scale)
                frame.new_metrics.append((name, self._stored[name].scale))
            if change := self._change(name, column, frame.new_labels):
                frame.changes[self._metrics[name]] = change
        self._given = columns
        content = msgspec.msgpack.encode(frame)
        packed = frames.pack(content)
        self._frames += 1
        self.size += len(packed)
        self.unpacked_size += frame.memory(content)
        return packed

    def _round(self, name: str, column: Column) -> Column:
        """Totals are rounded, and not differences, so that the error never adds up."""
        if column.scale <= self._finest_scale:
            return column
        if name not in self._rounded or self._rounded[name][0] is not column:
            values = array("q", map(floordiv, column.values, repeat(column.scale // self._finest_scale)))
            self._rounded[name] = column, Column(column.labels, values, self._finest_scale)
        return self._rounded[name][1]

    def _change(self, name: str, column: Column, new_labels: list[str]) -> _Change | None:
        labels, before, scale = self._stored[name]
        values = column.values
        removed: list[int] = []
        added: list[str] = []
        if column.labels is labels or column.labels == labels:
            labels = column.labels
        else:
            by_label, known = dict(zip(column.labels, values, strict=True)), set(labels)
            removed = [position for position, text in enumerate(labels) if text not in by_label]
            added = [text for text in column.labels if text not in known]
            labels, before = _rearranged(labels, before, removed, added)
            values = list(map(by_label.__getitem__, labels))
            for text in added:
                if text not in self._labels:
                    self._labels[text] = len(self._labels)
                    new_labels.append(text)
        self._stored[name] = Column(labels, values, scale)
        differences = list(map(sub, values, before))
        # Memory changes by whole pages.
        factor = math.gcd(*filter(None, differences))
        if not (factor or removed or added):
            return None
        if factor > 1:
            differences = list(map(floordiv, differences, repeat(factor)))
        numbers = map(self._labels.__getitem__, added)
        return _Change(
            Raw(msgspec.msgpack.encode(differences)), factor or 1, _steps(removed), _steps(numbers)
        )


class Segment:
    """Reads a segment as far as it is whole. A metric is worked out only when a reading is asked for it."""

    def __init__(self, data: bytes) -> None:
        self._frames: list[_Frame] = []
        self.labels: list[str] = []
        # By name: its number and its scale.
        self.metrics: dict[str, tuple[int, int]] = {}
        self.unpacked_size = 0
        self._job_sums = JobSums(1)
        self._worked_out: dict[str, dict[int, Column]] = {}
        for content in islice(frames.unpack(data), MAX_FRAMES):
            try:
                frame = _decode_frame(content)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                break
            self.unpacked_size += frame.memory(content)
            if self.unpacked_size > MAX_UNPACKED_BYTES or len(self.metrics) > MAX_METRICS:
                raise Damaged(f"a segment expands to more than {MAX_UNPACKED_BYTES >> 20} MiB")
            self._frames.append(frame)
            self.labels += frame.new_labels
            for name, scale in frame.new_metrics:
                self.metrics[name] = len(self.metrics), scale

    def __iter__(self) -> Iterator[Reading]:
        for index, frame in enumerate(self._frames):
            yield Reading(frame.time / 1000, frame.steady_time / 1000, _Columns(self, index))

    def column(self, name: str, index: int) -> Column:
        return self._job_sums.convert(name, lambda each: self._stored(each, index))

    def _stored(self, name: str, index: int) -> Column:
        if name not in self.metrics:
            return _NONE
        number, scale = self.metrics[name]
        known = self._worked_out.setdefault(name, {})
        reached = max((each for each in known if each <= index), default=-1)
        column = known.get(reached) or Column(scale=scale)
        for frame in self._frames[reached + 1 : index + 1]:
            if change := frame.changes.get(number):
                column = self._apply(change, column)
        # A window is read from its start, perhaps several times, and looks back by one reading.
        if len(known) > 2 and index not in known:
            del known[next(each for each in known if each not in (min(known), reached))]
        known[index] = column
        return column

    def _apply(self, change: _Change, column: Column) -> Column:
        labels, values, scale = column
        try:
            if change.removed != _EMPTY or change.added != _EMPTY:
                added = list(map(self.labels.__getitem__, accumulate(_integers(change.added))))
                removed = accumulate(_bounded(change.removed, len(labels)))
                labels, values = _rearranged(labels, values, removed, added)
            differences = _bounded(change.differences, len(labels))
            if len(differences) != len(labels):
                raise IndexError
        except (msgspec.DecodeError, IndexError):
            raise Damaged("a reading does not fit the one before it") from None
        steps = differences if change.factor == 1 else map(mul, differences, repeat(change.factor))
        return Column(labels, list(map(add, values, steps)), scale)


class _Columns(Mapping[str, Column]):
    def __init__(self, segment: Segment, index: int) -> None:
        self._segment = segment
        self._index = index

    def __getitem__(self, name: str) -> Column:
        if not (column := self._segment.column(name, self._index)).labels:
            raise KeyError(name)
        return column

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._segment.metrics if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _rearranged(
    labels: Sequence[str], values: Sequence[int], removed: Iterable[int], added: list[str]
) -> tuple[list[str], list[int]]:
    """The series that stay keep their order. New ones follow, and begin at zero."""
    stays = [True] * len(labels)
    for position in removed:
        stays[position] = False
    return [*compress(labels, stays), *added], [*compress(values, stays), *repeat(0, len(added))]


def _steps(numbers: Iterable[int]) -> Raw:
    """Each number less the one before it, which is mostly 1."""
    steps = [later - earlier for earlier, later in pairwise([0, *numbers])]
    return Raw(msgspec.msgpack.encode(steps)) if steps else _EMPTY


def _bounded(packed: Raw, most: int) -> list[int]:
    if len(packed) > 9 * most + 5:
        raise IndexError
    return _integers(packed)
