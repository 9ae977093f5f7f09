"""`rate_limit` of the web configuration: one bucket of tokens for all clients, as in exporter-toolkit."""

import re
import time
from collections.abc import Callable

from allocscope.errors import UserError
from allocscope.model.units import parse_duration


class RateLimit:
    def __init__(self, interval: str, burst: int, clock: Callable[[], float] = time.monotonic) -> None:
        try:
            self._interval = 0 if re.fullmatch("0*", interval) else parse_duration(interval)
        except ValueError:
            raise UserError(f"rate_limit's interval is {interval!r}", "write it like 100ms or 2s") from None
        if self._interval and burst < 1:
            raise UserError("rate_limit would refuse every request", "set its burst to 1 or more")
        self._burst = burst
        self._clock = clock
        # When the bucket will be full again.
        self._full_at = clock()

    def admits(self) -> bool:
        now = self._clock()
        full_at = max(now, self._full_at)
        if full_at - now > (self._burst - 1) * self._interval:
            return False
        self._full_at = full_at + self._interval
        return True
