"""Every series at one moment, as integers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import truediv
from typing import Annotated, NamedTuple

import msgspec

from allocscope.model.sample import Sample, decoded

READING_SECONDS = 10
# The difference of two such numbers can still be stored.
_LARGEST = 2**62
_unpack = msgspec.msgpack.Decoder(list[Annotated[int, msgspec.Meta(ge=-_LARGEST, le=_LARGEST)]]).decode


class Packed(msgspec.Struct, gc=False):
    """Integers as MessagePack, which is smaller than an array and four times as quick to fill."""

    data: bytes

    @classmethod
    def of(cls, values: Sequence[int]) -> "Packed":
        try:
            return cls(msgspec.msgpack.encode(values))
        except OverflowError:
            return cls(msgspec.msgpack.encode(_tamed(values)))

    def __iter__(self) -> Iterator[int]:
        return iter(self.unpack())

    def unpack(self) -> list[int]:
        try:
            return _unpack(self.data)
        except msgspec.ValidationError:
            return _tamed(msgspec.msgpack.decode(self.data, type=list[int | float]))


def _tamed(values: Iterable[float]) -> list[int]:
    """One absurd figure from the kernel or from Nomad must not stop the readings."""
    return [int(max(-_LARGEST, min(value, _LARGEST))) for value in values]


class Column(NamedTuple):
    """The series of one metric. Readings share what has not changed, so nothing in it is ever altered."""

    # What stands between the braces of each series. In the agent, these are the ledger's own objects.
    labels: Sequence[bytes] = ()
    values: Sequence[int] | Packed = ()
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
        numbers = values if scale == 1 else map(truediv, values, repeat(float(scale)))
        return dict(zip(decoded(labels), numbers, strict=True))

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
