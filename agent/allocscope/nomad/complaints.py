"""Keeps a lasting or recurring problem to one line in the log."""

import logging
import threading
from collections.abc import Callable

REPEAT_SECONDS = 3600

log = logging.getLogger(__name__)


class Complaints:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._last_seen: dict[str, float] = {}

    def say(self, topic: str, message: str, *, traceback: bool = False, is_fault: bool = True) -> None:
        """Logs unless the same topic came up in the last hour. Either way, the line is out on return."""
        now = self._clock()
        with self._lock:
            last_seen = self._last_seen.get(topic)
            self._last_seen[topic] = now
            if last_seen is None or now - last_seen >= REPEAT_SECONDS:
                log.log(logging.WARNING if is_fault else logging.INFO, "%s", message, exc_info=traceback)
