"""Every series at one moment, as integers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from operator import truediv
from typing import NamedTuple

from allocscope.model.sample import Sample

READING_SECONDS = 10


class Column(NamedTuple):
    """The series of one metric. Readings share what has not changed, so nothing in it is ever altered."""

    # What stands between the braces of each series.
    labels: Sequence[str] = ()
    values: Sequence[int] = ()
    # How many of these integers make one of the metric's unit.
    scale: int = 1


class Reading(NamedTuple):
    time: float
    steady_time: float
    # By the name that /metrics serves.
    columns: Mapping[str, Column]

    def sample(self) -> Sample:
        return Sample(self.time, _Series(self.columns), self.steady_time)


class _Series(Mapping[str, Mapping[str, float]]):
    """Builds a metric's series whenever it is asked for, so that a sample holds no memory."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self._columns = columns

    def __getitem__(self, name: str) -> Mapping[str, float]:
        labels, values, scale = self._columns[name]
        return dict(
            zip(labels, values if scale == 1 else map(truediv, values, repeat(float(scale))), strict=True)
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
