"""Turns readings into the frames of one segment."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, pairwise, repeat
from operator import floordiv, sub

import msgspec
from msgspec import Raw

from allocscope.history import frames
from allocscope.history.job_sums import JobSums, sources_of
from allocscope.history.reading import Column, Packed, Reading
from allocscope.history.stored_form import (
    CLOCK_STEP_SECONDS,
    EMPTY,
    MAX_FRAMES,
    MAX_UNPACKED_BYTES,
    SEGMENT_BYTES,
    SEGMENT_SECONDS,
    Change,
    Frame,
    rearranged,
)

_NONE = Column()


class SegmentWriter:
    """`finest_scale` 1000 keeps times to the millisecond."""

    def __init__(self, first: Reading, finest_scale: int = 1000) -> None:
        self._start, self._clock_offset = first.time, first.time - first.steady_time
        self._finest_scale = finest_scale
        self._metrics: dict[str, int] = {}
        self._scales: dict[str, int] = {}
        self._job_sums = JobSums(-1)
        self._given: Mapping[str, Column] = {}
        self._stored: dict[str, Column] = {}
        self._times = (0, 0)
        self._index = -1
        self.size = self.unpacked_size = self.steps_since_key = 0

    def takes(self, reading: Reading, most_bytes: int = SEGMENT_BYTES) -> bool:
        """False if it is time for a new segment."""
        return (
            self.size < most_bytes
            and self._index < MAX_FRAMES // 2
            and self.unpacked_size < MAX_UNPACKED_BYTES // 4
            and 0 <= reading.time - self._start < SEGMENT_SECONDS
            and abs(reading.time - reading.steady_time - self._clock_offset) < CLOCK_STEP_SECONDS
        )

    def frame(self, reading: Reading) -> bytes:
        """A key for the first reading, and a step for each later one."""
        (time, steady), self._index = self._times, self._index + 1
        self._times = round(reading.time * 1000), round(reading.steady_time * 1000)
        given, columns = self._given, dict(reading.columns)
        self._given = columns
        new = [name for name in columns if name not in self._metrics]
        for name in new:
            self._metrics[name] = len(self._metrics)
            self._scales[name] = min(columns[name].scale, self._finest_scale)
        changes: dict[int, Change] = {}
        numbers: dict[bytes, int] = {}
        for name, column in self._renewed(given):
            if not self._index:
                self._stored[name] = self._kept(name, column)
            elif change := self._change(name, column, numbers):
                changes[self._metrics[name]] = change
        if not self._index:
            return self.key()
        self.steps_since_key += 1
        return self._pack((self._times[0] - time, self._times[1] - steady), changes, new, [*numbers])

    def key(self) -> bytes:
        """The latest reading once more, whole. The steps on both sides of it can be read from it."""
        numbers = _numbered(chain.from_iterable(column.labels for column in self._stored.values()))
        changes = {
            self._metrics[name]: Change(
                *_factored(list(values)), added=_steps(map(numbers.__getitem__, labels))
            )
            for name, (labels, values, _) in self._stored.items()
            if labels
        }
        self.steps_since_key = 0
        labels = [*numbers]
        numbers.clear()
        return self._pack(None, changes, self._metrics, labels)

    def _pack(
        self,
        elapsed: tuple[int, int] | None,
        changes: dict[int, Change],
        names: Iterable[str],
        labels: list[bytes],
    ) -> bytes:
        metrics = {self._metrics[name]: (name, self._scales[name]) for name in names}
        frame = Frame(*self._times, round(self._start * 1000), self._index, elapsed, changes, metrics, labels)
        content = msgspec.msgpack.encode(frame)
        packed = frames.pack(content)
        self.size += len(packed)
        self.unpacked_size += frame.memory(content)
        return packed

    def _renewed(self, before: Mapping[str, Column]) -> Iterator[tuple[str, Column]]:
        """Each metric that may have changed, as it is to be stored."""
        names = [*self._given, *(name for name in before if name not in self._given)]
        renewed = {name for name in names if self._given.get(name) is not before.get(name)}
        # A job's sum is directly followed by its owners, which are then unpacked only once.
        rounded = lru_cache(4)(self._rounded)
        for name in names:
            if not renewed.isdisjoint(sources := sources_of(name)):
                yield name, self._job_sums.convert(name, list(map(rounded, sources)))

    def _rounded(self, name: str) -> Column:
        """Totals are rounded, and not differences, so that the error never adds up."""
        labels, values, scale = self._given.get(name, _NONE)
        if scale <= self._finest_scale:
            return Column(labels, values.unpack() if isinstance(values, Packed) else values, scale)
        return Column(
            labels, list(map(floordiv, values, repeat(scale // self._finest_scale))), self._finest_scale
        )

    def _kept(self, name: str, column: Column) -> Column:
        """Most metrics are stored as they are given, and then need no copy."""
        given = self._given.get(name, _NONE)
        if given.scale == column.scale and len(sources_of(name)) == 1:
            return given
        return column._replace(values=Packed.of([*column.values]))

    def _change(self, name: str, column: Column, numbers: dict[bytes, int]) -> Change | None:
        """The labels that it needs are added to `numbers`."""

        def numbered(texts: Iterable[bytes]) -> Raw:
            return _steps([numbers.setdefault(text, len(numbers)) for text in texts])

        labels, before, _ = self._stored.get(name, _NONE)
        # Mostly the series are the same, or new ones have been appended.
        if column.labels is labels or tuple(column.labels[: len(labels)]) == tuple(labels):
            self._stored[name] = self._kept(name, column)
            differences = list(map(sub, column.values, chain(before, repeat(0))))
            if appended := column.labels[len(labels) :]:
                return Change(*_factored(differences), added=numbered(appended))
            return Change(*_factored(differences)) if any(differences) else None
        by_label, known, before = dict(zip(column.labels, column.values, strict=True)), set(labels), [*before]
        removed = [position for position, text in enumerate(labels) if text not in by_label]
        added = [text for text in column.labels if text not in known]
        kept_labels, kept_values = rearranged(labels, before, removed, added)
        values = list(map(by_label.__getitem__, kept_labels))
        self._stored[name] = Column(kept_labels, Packed.of(values))
        differences = list(map(sub, values, kept_values))
        if not (removed or added or any(differences)):
            return None
        return Change(
            *_factored(differences),
            _steps(removed),
            numbered(added),
            numbered(map(labels.__getitem__, removed)),
            _raw([before[position] for position in removed]),
        )


def as_segment(readings: Sequence[Reading]) -> bytes:
    """With nothing rounded, for a command that asks for the present."""
    return b"".join(map(SegmentWriter(readings[0], finest_scale=10**9).frame, readings)) if readings else b""


def _numbered(labels: Iterator[bytes]) -> dict[bytes, int]:
    """Those of one allocation follow each other, where the compressor sees that its id repeats."""
    by_allocation = defaultdict(list)
    for text in dict.fromkeys(labels):
        by_allocation[text.partition(b"alloc_id=")[2][:12]].append(text)
    return {text: number for number, text in enumerate(chain.from_iterable(by_allocation.values()))}


def _factored(numbers: list[int]) -> tuple[Raw, int]:
    """Memory changes by whole pages."""
    # The first few mostly show that there is no factor.
    factor = 1 if math.gcd(*numbers[:16]) == 1 else math.gcd(*filter(None, numbers)) or 1
    return _raw(list(map(floordiv, numbers, repeat(factor))) if factor > 1 else numbers), factor


def _steps(numbers: Iterable[int]) -> Raw:
    """Each number less the one before it, which mostly gives the same few."""
    return _raw([later - earlier for earlier, later in pairwise([0, *numbers])])


def _raw(numbers: list[int]) -> Raw:
    return Raw(msgspec.msgpack.encode(numbers)) if numbers else EMPTY
