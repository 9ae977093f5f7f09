"""A thread that asks Nomad's API again and again, and backs off when it fails.

Every host runs these against the same few servers, and most of all when they are in trouble. So each pause is
jittered, and grows with what the last request cost.
"""

import contextlib
import random
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from allocscope.errors import UserError
from allocscope.inventory.timing import Timing
from allocscope.nomad.api import Client, Forbidden, Settings, Throttled, TimedOut
from allocscope.nomad.complaints import Complaints
from allocscope.nomad.node import MissingCapability, is_unconfigured


class ApiAccess(NamedTuple):
    """What all of a host's pollers have in common."""

    settings: Settings
    meta_keys: Sequence[str]
    complaints: Complaints
    timing: Timing
    # The ledger's.
    clock: Callable[[], float]


class Stopped(BaseException):
    """Ends a poller's thread from wherever it sleeps."""


class ApiHealth:
    """Which of the questions about one node fail, and whether that is a fault."""

    def __init__(self, access: ApiAccess) -> None:
        self._access = access
        self._has_worked = False
        # Whether no state.db names this node's allocations. The owner keeps it current.
        self.supplies_names = False
        self.failures: Counter[str] = Counter()
        # For each question that has failed for long: True if only because nobody has given us access.
        self.failing: dict[str, bool] = {}
        # Set once the allocations have been listed, or something has failed.
        self.tried = threading.Event()

    def worked(self, question: str) -> None:
        self._has_worked = True
        self.failures[question] = 0
        self.failing.pop(question, None)

    def failed(self, question: str, error: Exception) -> float:
        """Gives the pause before the next try."""
        self.failures[question] += 1
        self.tried.set()
        refused = isinstance(error, Forbidden | Throttled | TimedOut)
        # An agent that is starting or restarting fails once or twice.
        if refused or self.failures[question] > 2:
            unconfigured = is_unconfigured(self._access.settings, error, has_worked=self._has_worked)
            expected = isinstance(error, UserError)
            lost = "job names, reservations" if self.supplies_names else "collected allocations"
            self._access.complaints.say(
                error.capability.split()[0] if isinstance(error, MissingCapability) else "api",
                f"{error if expected else 'following the Nomad API failed'}; missing: {lost} and evaluations",
                traceback=not expected,
                is_fault=self.supplies_names or not unconfigured,
            )
            # Last, so that whoever sees the probe down finds the reason in the log.
            self.failing[question] = unconfigured
        # Only the question about the node is cheap for the servers.
        first, longest = 20 if refused else 1, 60 if question == "node" and not refused else 240
        pause = min(first * 2 ** min(self.failures[question] - 1, 10), longest)
        return jitter(max(pause, min(error.retry_after, 600)) if isinstance(error, Throttled) else pause)


class Poller:
    """Repeats `step`. Its thread replaces public attributes whole, so others may read them without a lock."""

    question: str

    def __init__(self, access: ApiAccess, health: ApiHealth) -> None:
        self.access, self.health = access, health
        self.now = access.timing.api_clock
        self._client: Client | None = None
        self._stopped, self._nudged = threading.Event(), threading.Event()

    def step(self, client: Client) -> None:
        raise NotImplementedError

    def start(self) -> None:
        threading.Thread(target=self._repeat, name=self.question, daemon=True).start()

    def nudge(self) -> None:
        """Something has changed, so there is no need to wait out a pause after a failure."""
        self._nudged.set()

    def close(self) -> None:
        self._stopped.set()
        self.nudge()
        if self._client:
            self._client.close()

    def sleep(self, seconds: float, *, until_nudged: bool = False) -> bool:
        """Returns whether it was cut short."""
        woken = self.access.timing.api_wait(self._nudged if until_nudged else self._stopped, seconds)
        if self._stopped.is_set():
            raise Stopped
        return woken

    def failed(self, question: str, error: Exception) -> float:
        # Closing the client fails the request that it holds.
        self.sleep(0)
        return self.health.failed(question, error)

    def _repeat(self) -> None:
        timeout = self.access.timing.api_timeout_seconds
        with contextlib.suppress(Stopped):
            while True:
                self._nudged.clear()
                self.sleep(0)
                try:
                    self._client = self._client or Client(self.access.settings, timeout=timeout)
                    self.step(self._client)
                except Exception as error:
                    if self.sleep(self.failed(self.question, error), until_nudged=True):
                        self.health.failures[self.question] = 0
        if self._client:
            self._client.close()


def jitter(seconds: float) -> float:
    return seconds * random.uniform(1, 1.5)
