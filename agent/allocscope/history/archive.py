"""Reads recorded history, wherever its segments come from: a directory, an agent or a snapshot."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from allocscope.errors import UserError
from allocscope.history.frames import MAX_FRAME_BYTES
from allocscope.history.reading import READING_SECONDS, Reading
from allocscope.history.segment import Segment
from allocscope.history.stored_form import (
    CLOCK_STEP_SECONDS,
    SEGMENT_BYTES,
    SEGMENT_SECONDS,
    VERSION,
    SegmentName,
)
from allocscope.model.moments import clock_time
from allocscope.model.sample import Sample
from allocscope.model.window import Window, started_at

# Where an agent serves its latest readings, as one segment.
RECENT_PATH = f"/history/recent.v{VERSION}"
# A new segment is begun only after the frame that fills one, and its closing key.
MAX_SEGMENT_BYTES = SEGMENT_BYTES + MAX_FRAME_BYTES
BLOCK_BYTES = 4096
# Readings that follow each other are at most 20 s apart.
GAP_SECONDS = 2.5 * READING_SECONDS
# A long window is made of fewer readings. An ended owner is still served for longer than the widest step.
SAMPLES_IN_A_WINDOW, WIDEST_STEP_SECONDS = 60, 240


class SegmentList(Struct):
    """What an agent answers at /history."""

    segments: list[str]
    # Why it is not recording, if it is not.
    problem: str = ""


class NotRecorded(UserError):
    """There are no two readings in the span."""


class Gap(NamedTuple):
    """Time of which nothing is known."""

    start: float
    end: float
    cause: Literal["not-running", "not-recorded", "clock-stepped"]


def segments_in(directory: Path) -> list[SegmentName]:
    """Oldest first. Whatever else is there is not ours."""
    return sorted(filter(None, map(SegmentName.parse, os.listdir(directory))))


def read_segment(directory: Path, name: SegmentName) -> bytes:
    """Nothing if it has just made room for a newer one, or cannot be opened."""
    try:
        with open(os.open(directory / str(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            size = min(os.fstat(file.fileno()).st_size, MAX_SEGMENT_BYTES)
            return b"".join([_block(file.fileno(), start) for start in range(0, size, BLOCK_BYTES)])
    except OSError:
        return b""


def _block(descriptor: int, start: int) -> bytes:
    """A bad sector takes only the frames in it."""
    try:
        return os.pread(descriptor, BLOCK_BYTES, start)
    except OSError:
        return b""


class Archive:
    def __init__(
        self,
        name: str,
        segments: Iterable[SegmentName],
        read: Callable[[SegmentName], bytes],
        now: float,
        problem: str = "",
    ) -> None:
        self.name = name
        # By the clock of the recorded host. For a snapshot, its end.
        self.now = now
        self._names = sorted(segments)
        # Why it may hold less than is expected.
        self.problem = problem
        self._segment = lru_cache(3)(lambda name: Segment(read(name), name.version))

    @classmethod
    def in_directory(cls, directory: Path) -> Self:
        try:
            return cls(str(directory), segments_in(directory), partial(read_segment, directory), time.time())
        except OSError as error:
            remedy = "use sudo" if isinstance(error, PermissionError) else "check --history.dir"
            raise UserError(f"cannot read the history in {directory}: {error.strerror}", remedy) from None

    def span(self) -> tuple[float, float]:
        """The times of the first and the last reading."""
        first = next((each for name in self._names for each in self._segment(name)), None)
        last = next((each for name in self._names[::-1] for each in [*self._segment(name)][-1:]), None)
        if not first or not last:
            if any(name.version > VERSION for name in self._names):
                raise NotRecorded(f"{self.name} was recorded by a later allocscope", "upgrade this one")
            raise NotRecorded(f"{self.name} holds no history", self.problem)
        return first.time, last.time

    def next_time(self, moment: float, direction: int) -> float:
        """Of the nearest reading after or before this moment. Infinite if there is none."""
        for name in self._names[::direction]:
            if name.start + SEGMENT_SECONDS + 1 > moment if direction > 0 else name.start < moment:
                for reading in list[Reading](self._segment(name))[::direction]:
                    if direction * (reading.time - moment) > 0:
                        return reading.time
        return direction * math.inf

    def readings(self, start: float, end: float) -> Iterator[Reading]:
        """In the order in which they were taken, beginning with the one at or just before `start`."""
        before = None
        for name in self._names:
            if not start - SEGMENT_SECONDS - GAP_SECONDS <= name.start <= end:
                continue
            for reading in self._segment(name):
                if start - GAP_SECONDS <= reading.time <= start:
                    before = reading
                elif start < reading.time <= end:
                    yield from filter(None, (before, reading))
                    before = None
        if before:
            yield before

    def window(self, start: float, end: float) -> Window:
        """Where the clock was set back and the span passed twice, this is the later time."""
        step = min((end - start) / SAMPLES_IN_A_WINDOW, WIDEST_STEP_SECONDS)
        # However short the span, the reading before its last must be found.
        readings = self.readings(min(start, end - GAP_SECONDS), end)
        window = _window_of(map(Reading.sample, readings), start, step)
        if window is None or window.seconds <= 0 or window.end < min(start, end - GAP_SECONDS):
            raise self.nothing_between(start, end)
        return window

    def nothing_between(self, start: float, end: float) -> NotRecorded:
        first, last = self.span()
        held = f"it begins at {clock_time(first)} and ends at {clock_time(last, beside=first)}"
        return NotRecorded(
            f"{self.name} has nothing recorded from {clock_time(start)} to {clock_time(end, beside=start)}",
            "; ".join(
                filter(None, (f"{held}, with a gap there" if first < end < last else held, self.problem))
            ),
        )


def gap_between(earlier: Sample, later: Sample) -> Gap | None:
    wall, steady = later.time - earlier.time, later.steady_time - earlier.steady_time
    if started_at(earlier) != started_at(later):
        return Gap(earlier.time, later.time, "not-running")
    if steady > GAP_SECONDS:
        return Gap(earlier.time, later.time, "not-recorded")
    return Gap(earlier.time, later.time, "clock-stepped") if abs(wall - steady) > CLOCK_STEP_SECONDS else None


def _window_of(samples: Iterable[Sample], start: float, step: float) -> Window | None:
    """From the last sample before `start` that has one after it, with one sample for each step."""
    window = None
    for earlier, later in pairwise(samples):
        gap = gap_between(earlier, later)
        if later.time <= earlier.time and (later.time <= start or not gap or gap.cause != "clock-stepped"):
            window = None
        elif window is None or earlier.time <= start:
            window = Window(earlier)
        # What was counted just before a restart is in no later sample.
        elif gap or abs(earlier.time - window.end) >= step:
            window.extend(earlier)
    return window and window.extend(later)
