"""Queries about many allocations over a grid. One that is too much for the server is asked in parts."""

import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from allocscope.report.parallel import waiting
from allocscope.report.retry import Sleep, with_retries
from allocscope.report.transport import Busy, PrometheusError, TooLarge, TooSlow, Transport
from allocscope.report.windows import Grid

T = TypeVar("T")
R = TypeVar("R")
Labels = Mapping[str, str]
Floats = NDArray[np.float64]
# PromQL about the given allocations.
Expression = Callable[[Sequence[str]], str]

# A query is halved this often at most. A timeout counts as several halvings, as it takes long to meet.
MAX_HALVINGS = 12
HALVINGS_PER_TIMEOUT = 3
# Thanos and VictoriaMetrics would answer from whichever stores are up, and the latter would move the steps.
_DIALECTS = {"partial_response": "false", "deny_partial_response": "1", "nocache": "1"}


class Series(NamedTuple):
    labels: Labels
    # One per step of the grid: NaN where there is no point, and infinite where the point is not a number.
    values: Floats


class _Stream(msgspec.Struct):
    metric: dict[str, str]
    values: msgspec.Raw = msgspec.Raw(b"[]")


class _Matrix(msgspec.Struct):
    result: list[_Stream] | None


class _Answer(msgspec.Struct, Generic[T]):
    data: T
    warnings: list[str] | None = None


_NUMBERS = msgspec.json.Decoder(list[float], strict=False)


def decode_points(text: bytes) -> tuple[Floats, Floats]:
    """The times and values of `[[1,"2"],...]`. One flat list decodes far faster than pairs."""
    numbers = _NUMBERS.decode(b"[%b]" % text.translate(None, b"[]").replace(b'"+Inf', b'"Inf'))
    pairs = np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers)).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]


class Prometheus:
    def __init__(self, transport: Transport, pause: float, sleep: Sleep = time.sleep) -> None:
        self._sleep = sleep
        self._transport = transport
        self._pause = pause
        self._lock = threading.Lock()
        self.queries = 0
        self.warnings: set[str] = set()

    def label_sets(self, selector: str, grid: Grid) -> Iterator[Labels]:
        """The series that may have points on the grid, from the index alone. Some may come twice."""

        def ask(_: Sequence[str], part: Grid) -> list[Labels]:
            form: dict[str, str | int] = {"match[]": selector, "start": part.end - part.span, "end": part.end}
            return self._ask("series", form, _Answer[list[Labels] | None], lambda found: found or [])

        return _in_parts(ask, (), grid)

    def reading_times(self, selector: Expression, ids: Sequence[str], grid: Grid) -> Iterator[Floats]:
        """For each series, when it was scraped."""

        def convert(matrix: _Matrix) -> list[Floats]:
            return [decode_points(bytes(stream.values))[0] for stream in matrix.result or ()]

        def ask(some: Sequence[str], part: Grid) -> list[Floats]:
            form: dict[str, str | int] = {"query": f"{selector(some)}[{part.span}s]", "time": part.end}
            return self._ask("query", form, _Answer[_Matrix], convert)

        return _in_parts(ask, ids, grid)

    def over(self, expression: Expression, ids: Sequence[str], grid: Grid) -> Iterator[Series]:
        """A series comes once for each part that it was asked in."""

        def convert(matrix: _Matrix) -> list[Series]:
            return [Series(stream.metric, _on_grid(stream, grid)) for stream in matrix.result or ()]

        def ask(some: Sequence[str], part: Grid) -> list[Series]:
            form: dict[str, str | int] = {"start": part.first, "end": part.end, "step": part.step}
            return self._ask("query_range", {"query": expression(some), **form}, _Answer[_Matrix], convert)

        return _in_parts(ask, ids, grid)

    def _ask(
        self,
        path: str,
        form: Mapping[str, str | int],
        shape: type[_Answer[T]],
        convert: Callable[[T], list[R]],
    ) -> list[R]:
        def post() -> bytes:
            with self._lock:
                if self.queries:
                    self._sleep(self._pause)
                self.queries += 1
            return self._transport.post(
                path, {**form, **_DIALECTS, "timeout": f"{self._transport.timeout:g}"}
            )

        with waiting():
            body = with_retries(post, lambda error: isinstance(error, Busy), self._sleep)
        try:
            answer = msgspec.json.decode(body, type=shape)
            self.warnings.update(self._transport.quote(warning) for warning in answer.warnings or ())
            return convert(answer.data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise PrometheusError(
                f"{self._transport.name} answers with something other than a query's result", "check -ph"
            ) from None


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
