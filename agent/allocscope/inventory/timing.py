"""The clocks and the pace of the inventory's threads."""

import time
from collections.abc import Callable
from threading import Event
from typing import NamedTuple


class Timing(NamedTuple):
    wall_clock: Callable[[], float] = time.time
    # What the pauses between requests are measured on, and a wait for an event by that clock.
    api_clock: Callable[[], float] = time.monotonic
    api_wait: Callable[[Event, float], bool] = Event.wait
    api_timeout_seconds: float = 30
    walk_seconds: float = 2
    # The least pause between two looks for new allocations in state.db, unless a process starts.
    peek_seconds: float = 0.05
