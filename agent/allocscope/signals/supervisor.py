"""Lets each signal fail alone: one that raises is down until the same step succeeds, and is logged once."""

import logging
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from allocscope.errors import UserError

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, clock: Callable[[], int] = time.perf_counter_ns) -> None:
        self._clock = clock
        self._failures: dict[tuple[str, str], UserError] = {}
        self._logged: set[tuple[str, type[Exception]]] = set()
        self._nanoseconds: Counter[str] = Counter()

    def run(self, signal: str, step: str, action: Callable[[], object]) -> bool:
        """Returns whether it succeeded."""
        started = self._clock()
        try:
            action()
        except Exception as error:
            self._fail(signal, step, error)
            return False
        finally:
            self._nanoseconds[signal] += self._clock() - started
        if self._failures:
            self._failures.pop((signal, step), None)
        return True

    def failure(self, signal: str) -> UserError | None:
        for (name, _), error in self._failures.items():
            if name == signal:
                return error
        return None

    def take_times(self) -> Counter[str]:
        """The nanoseconds that each signal has taken since the last call."""
        times, self._nanoseconds = self._nanoseconds, Counter()
        return times

    def _fail(self, signal: str, step: str, error: Exception) -> None:
        # An unexpected error's text can quote what was being read, so only its kind and place are kept.
        if isinstance(error, UserError):
            failure = UserError(error.cause, error.remedy)
        else:
            place = traceback.extract_tb(error.__traceback__)[-1]
            what = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            failure = UserError(
                f"cannot {step}: {what} at {Path(place.filename).name}:{place.lineno}", "please report this"
            )
        self._failures[signal, step] = failure
        if (signal, type(error)) not in self._logged:
            self._logged.add((signal, type(error)))
            log.warning("the %s probe is down: %s", signal, failure)
