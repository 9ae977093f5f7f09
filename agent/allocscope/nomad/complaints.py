"""Keeps a lasting or recurring problem to one line in the log."""

import logging
import threading
import time

REPEAT_SECONDS = 3600

log = logging.getLogger(__name__)


class Complaints:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_seen: dict[str, float] = {}

    def say(self, topic: str, message: str, *, traceback: bool = False) -> None:
        """Logs unless the same topic came up in the last hour. Either way, the line is out on return."""
        now = time.monotonic()
        with self._lock:
            last_seen = self._last_seen.get(topic)
            self._last_seen[topic] = now
            if last_seen is None or now - last_seen >= REPEAT_SECONDS:
                log.warning("%s", message, exc_info=traceback)
