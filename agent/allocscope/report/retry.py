"""A bounded retry, for Nomad and Prometheus alike."""

import time
from collections.abc import Callable
from typing import TypeVar

from allocscope.errors import UserError

T = TypeVar("T")
Sleep = Callable[[float], object]

DELAYS = (0.25, 1, 3)
MAX_RETRY_AFTER = 30


def with_retries(
    call: Callable[[], T], may_pass: Callable[[UserError], bool], sleep: Sleep = time.sleep
) -> T:
    for delay in DELAYS:
        try:
            return call()
        except UserError as error:
            if not may_pass(error):
                raise
            sleep(max(delay, min(getattr(error, "retry_after", 0), MAX_RETRY_AFTER)))
    return call()
