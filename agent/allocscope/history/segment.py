"""Reads a segment: forwards from a key, and backwards to it from where damage ends."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, islice, repeat
from operator import add, is_, mul, sub
from typing import NamedTuple

import msgspec
from msgspec import Raw

from allocscope.history import frames
from allocscope.history.frames import Damaged
from allocscope.history.job_sums import JobSums, sources_of
from allocscope.history.reading import Column, Reading
from allocscope.history.stored_form import (
    EMPTY,
    MAX_FRAMES,
    MAX_METRICS,
    MAX_UNPACKED_BYTES,
    VERSION,
    Change,
    FirstFrame,
    Frame,
    rearranged,
)

_NONE = Column()
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_integers = msgspec.msgpack.Decoder(list[int]).decode
_decode_frame = msgspec.msgpack.Decoder(Frame).decode
_decode_first_frame = msgspec.msgpack.Decoder(FirstFrame).decode


class _Run(NamedTuple):
    """Readings with no step missing between them, and the earliest key among them."""

    first: int
    last: int
    key: Frame


class Segment:
    """A metric is worked out only when a reading is asked for it. An unknown version has no readings."""

    def __init__(self, data: bytes, version: int = VERSION) -> None:
        self.unpacked_size = 0
        found = list(
            self._frames(data) if version == VERSION else self._first_frames(data) if version == 1 else ()
        )
        origins = Counter(frame.origin for frame in found)
        origin = max(origins, key=origins.__getitem__, default=0)
        found = [frame for frame in found if frame.origin == origin]
        self._steps = {frame.index: frame for frame in found if frame.elapsed}
        self._runs = list(self._runs_of({frame.index: frame for frame in found if not frame.elapsed}))
        # By name: its number and its scale.
        self.metrics = {
            name: (number, scale) for frame in found for number, (name, scale) in frame.metrics.items()
        }
        if len(self.metrics) > MAX_METRICS:
            raise Damaged(f"a segment has more than {MAX_METRICS} metrics")
        # Guards what follows, since `top` draws one window while another thread reads the next.
        self._lock = threading.Lock()
        self._job_sums = JobSums(1)
        self._converted: dict[str, tuple[list[Column], Column]] = {}
        self._worked_out: dict[str, dict[int, Column]] = {}

    def __iter__(self) -> Iterator[Reading]:
        for run in self._runs:
            for index in range(run.first, run.last + 1):
                time, steady_time = self._times(run, index)
                yield Reading(time / 1000, steady_time / 1000, _Columns(self, run, index))

    def column(self, name: str, run: _Run, index: int) -> Column:
        with self._lock:
            sources = [self._stored(each, run, index) for each in sources_of(name)]
            if name not in self._converted or not all(map(is_, sources, self._converted[name][0])):
                self._converted[name] = sources, self._job_sums.convert(name, sources)
            return self._converted[name][1]

    def _frames(self, data: bytes) -> Iterator[Frame]:
        for content in islice(frames.unpack(data), MAX_FRAMES):
            try:
                frame = _decode_frame(content)
            except _UNDECODABLE:
                self._weigh(len(content) or frames.DOUBTFUL_BYTES)
            else:
                self._weigh(frame.memory(content))
                yield frame

    def _first_frames(self, data: bytes) -> Iterator[Frame]:
        """Those of version 1, as if they were of this one."""
        labels: list[bytes] = []
        numbered = 0
        for index, content in enumerate(islice(frames.unpack_row(data), MAX_FRAMES)):
            try:
                old = _decode_first_frame(content)
            except _UNDECODABLE:
                self._weigh(len(content) or frames.DOUBTFUL_BYTES)
                return
            metrics, elapsed = dict(enumerate(old.new_metrics, numbered)), (0, 0) if index else None
            frame = Frame(old.time, old.steady_time, 0, index, elapsed, old.changes, metrics, [])
            self._weigh(frame.memory(content) + 200 * len(old.new_labels))
            numbered += len(metrics)
            labels += map(str.encode, old.new_labels)
            frame.labels = labels
            yield frame

    def _weigh(self, size: int) -> None:
        self.unpacked_size += size
        if self.unpacked_size > MAX_UNPACKED_BYTES:
            raise Damaged(f"a segment expands to more than {MAX_UNPACKED_BYTES >> 20} MiB")

    def _runs_of(self, keys: Mapping[int, Frame]) -> Iterator[_Run]:
        last = -1
        for index in sorted(keys):
            if index > last:
                first = last = index
                while first in self._steps:
                    first -= 1
                while last + 1 in self._steps:
                    last += 1
                yield _Run(first, last, keys[index])

    def _times(self, run: _Run, index: int) -> tuple[int, int]:
        frame = run.key if index == run.key.index else self._steps.get(index)
        if frame:
            return frame.time, frame.steady_time
        following = self._steps[index + 1]
        elapsed, steadily_elapsed = following.elapsed or (0, 0)
        return max(0, following.time - elapsed), following.steady_time - steadily_elapsed

    def _stored(self, name: str, run: _Run, index: int) -> Column:
        if name not in self.metrics:
            return _NONE
        number, scale = self.metrics[name]
        known = self._worked_out.setdefault(name, {})
        reached = max((each for each in known if run.first <= each <= index), default=run.key.index)
        try:
            column = known.get(reached) or _forwards(run.key, number, Column(scale=scale))
            for later in range(reached + 1, index + 1):
                column = _forwards(self._steps[later], number, column)
            for later in range(reached, index, -1):
                column = _backwards(self._steps[later], number, column)
        except (msgspec.DecodeError, IndexError, ValueError):
            raise Damaged("a reading does not fit the one before it") from None
        # A window is read from its start, perhaps several times, and looks back by one reading.
        if len(known) > 2 and index not in known:
            del known[next(each for each in known if each not in (min(known), reached))]
        known[index] = column
        return column


class _Columns(Mapping[str, Column]):
    def __init__(self, segment: Segment, run: _Run, index: int) -> None:
        self._segment, self._run, self._index = segment, run, index

    def __getitem__(self, name: str) -> Column:
        if not (column := self._segment.column(name, self._run, self._index)).labels:
            raise KeyError(name)
        return column

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._segment.metrics if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _forwards(frame: Frame, number: int, column: Column) -> Column:
    if not (change := frame.changes.get(number)):
        return column
    labels, values, scale = column
    if change.removed != EMPTY or change.added != EMPTY:
        removed = accumulate(_bounded(change.removed, len(labels)))
        labels, values = rearranged(labels, values, removed, _named(frame, _integers(change.added)))
    return Column(labels, list(map(add, values, _differences(change, len(labels)))), scale)


def _backwards(frame: Frame, number: int, column: Column) -> Column:
    if not (change := frame.changes.get(number)):
        return column
    values = list(map(sub, column.values, _differences(change, len(column.labels))))
    if change.removed == EMPTY and change.added == EMPTY:
        return column._replace(values=values)
    stayed = len(values) - len(_bounded(change.added, len(values)))
    positions = list(accumulate(_integers(change.removed)))
    labels = _named(frame, _bounded(change.removed_labels, len(positions)))
    last_values = _bounded(change.removed_values, len(positions))
    removed = dict(zip(positions, zip(labels, last_values, strict=True), strict=True))
    others = list(zip(column.labels[:stayed], values, strict=False))[::-1]
    series = [removed.get(position) or others.pop() for position in range(len(others) + len(removed))]
    return Column([text for text, _ in series], [value for _, value in series], column.scale)


def _differences(change: Change, count: int) -> Iterator[int]:
    differences = _bounded(change.differences, count)
    if len(differences) != count:
        raise IndexError
    return iter(differences) if change.factor == 1 else map(mul, differences, repeat(change.factor))


def _named(frame: Frame, steps: list[int]) -> list[bytes]:
    return list(map(frame.labels.__getitem__, accumulate(steps)))


def _bounded(packed: Raw, most: int) -> list[int]:
    if len(packed) > 9 * most + 5:
        raise IndexError
    return _integers(packed)
