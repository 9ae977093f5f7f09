"""One question to Prometheus: asked again while it is busy, and taken out of its envelope."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import msgspec

from allocscope.report.parallel import waiting
from allocscope.report.retry import Sleep, with_retries
from allocscope.report.transport import Busy, PrometheusError, Transport

T = TypeVar("T")
R = TypeVar("R")

# Thanos and VictoriaMetrics would answer from whichever stores are up, and the latter would move the steps.
_DIALECTS = {"partial_response": "false", "deny_partial_response": "1", "nocache": "1"}


class Answer(msgspec.Struct, Generic[T]):
    data: T
    warnings: list[str] | None = None


class Api:
    """It waits `pause` seconds between two questions, whichever threads ask them."""

    def __init__(self, transport: Transport, pause: float = 0, sleep: Sleep = time.sleep) -> None:
        self._sleep = sleep
        self._transport = transport
        self._pause = pause
        self._lock = threading.Lock()
        self.queries = 0
        self.warnings: set[str] = set()

    def ask(
        self, path: str, form: Mapping[str, str | int], shape: type[Answer[T]], convert: Callable[[T], R]
    ) -> R:
        transport = self._transport

        def post() -> bytes:
            with self._lock:
                if self.queries:
                    self._sleep(self._pause)
                self.queries += 1
            return transport.post(path, {**form, **_DIALECTS, "timeout": f"{transport.timeout:g}"})

        with waiting():
            body = with_retries(post, lambda error: isinstance(error, Busy), self._sleep)
        try:
            # Prometheus writes its numbers as text.
            answer = msgspec.json.decode(body, type=shape, strict=False)
            self.warnings.update(map(transport.quote, answer.warnings or ()))
            return convert(answer.data)
        except (msgspec.DecodeError, ValueError, RecursionError):
            problem = f"{transport.name} answers with something other than a query's result"
            raise PrometheusError(problem, f"check {transport.flag}") from None
