"""Queries about many allocations over a grid. One that is too much for the server is asked in parts."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from allocscope.report.api import Answer, Api
from allocscope.report.transport import TooLarge, TooSlow
from allocscope.report.windows import Grid

T = TypeVar("T")
Labels = Mapping[str, str]
Floats = NDArray[np.float64]
# PromQL about the given allocations.
Expression = Callable[[Sequence[str]], str]

# A query is halved this often at most. A timeout counts as several halvings, as it takes long to meet.
MAX_HALVINGS = 12
HALVINGS_PER_TIMEOUT = 3


class Series(NamedTuple):
    labels: Labels
    # One per step of the grid: NaN where there is no point, and infinite where the point is not a number.
    values: Floats


class _Stream(msgspec.Struct):
    metric: dict[str, str]
    values: msgspec.Raw = msgspec.Raw(b"[]")


class _Matrix(msgspec.Struct):
    result: list[_Stream] | None


_NUMBERS = msgspec.json.Decoder(list[float], strict=False)


def decode_points(text: bytes) -> tuple[Floats, Floats]:
    """The times and values of `[[1,"2"],...]`. One flat list decodes far faster than pairs."""
    numbers = _NUMBERS.decode(b"[%b]" % text.translate(None, b"[]").replace(b'"+Inf', b'"Inf'))
    pairs = np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers)).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]


class Prometheus(Api):
    def label_sets(self, selector: str, grid: Grid) -> Iterator[Labels]:
        """The series that may have points on the grid, from the index alone. Some may come twice."""

        def ask(_: Sequence[str], part: Grid) -> list[Labels]:
            form: dict[str, str | int] = {"match[]": selector, "start": part.end - part.span, "end": part.end}
            return self.ask("series", form, Answer[list[Labels] | None], lambda found: found or [])

        return _in_parts(ask, (), grid)

    def reading_times(self, selector: Expression, ids: Sequence[str], grid: Grid) -> Iterator[Floats]:
        """For each series, when it was scraped."""

        def convert(matrix: _Matrix) -> list[Floats]:
            return [decode_points(bytes(stream.values))[0] for stream in matrix.result or ()]

        def ask(some: Sequence[str], part: Grid) -> list[Floats]:
            form: dict[str, str | int] = {"query": f"{selector(some)}[{part.span}s]", "time": part.end}
            return self.ask("query", form, Answer[_Matrix], convert)

        return _in_parts(ask, ids, grid)

    def over(self, expression: Expression, ids: Sequence[str], grid: Grid) -> Iterator[Series]:
        """A series comes once for each part that it was asked in."""

        def convert(matrix: _Matrix) -> list[Series]:
            return [Series(stream.metric, _on_grid(stream, grid)) for stream in matrix.result or ()]

        def ask(some: Sequence[str], part: Grid) -> list[Series]:
            form: dict[str, str | int] = {"start": part.first, "end": part.end, "step": part.step}
            return self.ask("query_range", {"query": expression(some), **form}, Answer[_Matrix], convert)

        return _in_parts(ask, ids, grid)


def _on_grid(stream: _Stream, grid: Grid) -> Floats:
    times, values = decode_points(bytes(stream.values))
    values = np.where(values >= 0, values, np.inf)
    first = grid.first
    if len(times) == grid.size and times[0] == first:
        return values
    # A caching front end may move the times back to multiples of the step.
    steps = np.ceil((times - first) / grid.step)
    dense = np.full(grid.size + 2, np.nan)
    dense[np.fmin(np.fmax(steps, -1), grid.size).astype(np.intp)] = values
    return dense[: grid.size]


def _in_parts(
    ask: Callable[[Sequence[str], Grid], list[T]], ids: Sequence[str], grid: Grid, halvings: int = 0
) -> Iterator[T]:
    try:
        whole = ask(ids, grid)
    except TooLarge as error:
        spent = halvings + (HALVINGS_PER_TIMEOUT if isinstance(error, TooSlow) else 1)
        if spent > MAX_HALVINGS:
            raise
        # Limits are on series or on time, and the refusal does not always say which: take turns.
        if len(ids) > 1 and (halvings % 2 == 0 or grid.size == 1):
            parts = [(ids[: len(ids) // 2], grid), (ids[len(ids) // 2 :], grid)]
        elif grid.size > 1:
            parts = [(ids, half) for half in grid.divide(2)]
        else:
            raise
    else:
        yield from whole
        return
    for some, part in parts:
        yield from _in_parts(ask, some, part, spent)
