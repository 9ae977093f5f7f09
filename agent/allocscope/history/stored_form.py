"""What a frame holds, and how a segment is named. docs/history-format.md describes both."""

import re
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from typing import Annotated, NamedTuple, Self

from msgspec import Meta, Raw, Struct

VERSION = 2
SEGMENT_SECONDS = 1800
# The agent serves a segment from memory.
SEGMENT_BYTES = 2 * 2**20
MAX_UNPACKED_BYTES = 128 * 2**20
MAX_METRICS = MAX_FRAMES = 1024
CLOCK_STEP_SECONDS = 2

EMPTY = Raw(b"\x90")
_NAME = re.compile(r"([0-9]{10})-([0-9]{1,11})\.v([0-9]{1,4})")
_Milliseconds = Annotated[int, Meta(ge=0, le=10**14)]
_Elapsed = Annotated[int, Meta(ge=-(10**14), le=10**14)]
_Scale = Annotated[int, Meta(ge=1)]
_MOST_METRICS, _MOST_LABELS, _LONGEST_LABEL = (Meta(max_length=n) for n in (MAX_METRICS, 400_000, 2**16))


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


class Change(Struct, array_like=True, omit_defaults=True, gc=False):
    """What happened to one metric. Its lists stay packed until the metric is asked for."""

    differences: Raw
    factor: int = 1
    removed: Raw = EMPTY
    added: Raw = EMPTY
    # With these two, it can be undone.
    removed_labels: Raw = EMPTY
    removed_values: Raw = EMPTY


class Frame(Struct, array_like=True, gc=False):
    """A step from the reading before, or else a key, which holds a whole reading."""

    time: _Milliseconds
    steady_time: _Milliseconds
    # The time of the segment's first reading. It tells a frame that has strayed in from another file.
    origin: _Milliseconds
    # Of its reading within the segment.
    index: Annotated[int, Meta(ge=0, lt=MAX_FRAMES)]
    # Since the reading before, on both clocks. A key has none.
    elapsed: tuple[_Elapsed, _Elapsed] | None
    changes: Annotated[dict[int, Change], _MOST_METRICS]
    # By number: the name and the scale.
    metrics: Annotated[dict[int, tuple[str, _Scale]], _MOST_METRICS]
    labels: Annotated[list[Annotated[bytes, _LONGEST_LABEL]], _MOST_LABELS]

    def memory(self, content: bytes) -> int:
        """About how much it takes once everything in it is unpacked."""
        changes = self.changes.values()
        series = sum([len(each.added) for each in changes if each.added is not EMPTY])
        series += sum([len(each.removed) for each in changes if each.removed is not EMPTY])
        objects = len(changes) + len(self.metrics) + len(self.labels) + 2
        return len(content) + 200 * objects + 64 * series


class FirstFrame(Struct, array_like=True, gc=False):
    """Of version 1, which has only steps. It numbers metrics and labels throughout the segment."""

    time: _Milliseconds
    steady_time: _Milliseconds
    changes: Annotated[dict[int, Change], _MOST_METRICS]
    new_metrics: Annotated[list[tuple[str, _Scale]], _MOST_METRICS]
    new_labels: Annotated[list[Annotated[str, _LONGEST_LABEL]], _MOST_LABELS]


def rearranged(
    labels: Sequence[bytes], values: Iterable[int], removed: Iterable[int], added: list[bytes]
) -> tuple[list[bytes], list[int]]:
    """The series that stay keep their order. New ones follow, and begin at zero."""
    stays = [True] * len(labels)
    for position in removed:
        stays[position] = False
    return [*compress(labels, stays), *added], [*compress(values, stays), *repeat(0, len(added))]
