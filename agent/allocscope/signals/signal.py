"""What the collector asks of a signal. The module signals/<name>.py defines the signal of that name."""

import importlib
import logging
from collections.abc import Collection, Mapping
from typing import ClassVar, NamedTuple

from allocscope.attribution.registry import Registry
from allocscope.kernel.loader import Loader
from allocscope.model.metrics import Metric
from allocscope.model.text import printable
from allocscope.settings import Settings
from allocscope.signals.owners import Owners

log = logging.getLogger(__name__)


class Context(NamedTuple):
    loader: Loader
    registry: Registry
    owners: Owners
    settings: Settings


class Signal:
    """Any method may raise: the signal is then down, and its metrics are absent, until it succeeds again."""

    name: ClassVar[str]
    # How it is attached, for probe_up and `check`.
    hook = ""
    # Why it uses a dearer hook than it could elsewhere, for `check`.
    fallback = ""
    # A descriptor that calls `tick` at once when it can be read.
    news_fd: int | None = None

    def __init__(self, context: Context) -> None:
        """Load what is needed. Older processes have no owner yet."""
        self.loader, self.registry, self.owners = context.loader, context.registry, context.owners
        self.ledger = context.registry.ledger
        self.settings = context.settings

    def attach(self) -> None:
        """Begin to count. Every process has its owner by now."""

    def read(self) -> None:
        """Bring the ledger up to date."""
        raise NotImplementedError

    def tick(self) -> None:
        """Called every second and when a Nomad agent starts, for what cannot wait for a reading."""

    def fall_back(self, reason: str, hook: str) -> None:
        """Report a change of hook. With no reason, it is the cheap one again."""
        if reason and not self.fallback:
            log.info("the %s probe now costs other processes more: %s", self.name, printable(reason))
        self.fallback, self.hook = reason, hook

    def unmeasured(self) -> Mapping[Metric, str]:
        """Its metrics that cannot be measured on this host now, each with the reason. They are not served."""
        return {}

    def ids_in_use(self) -> Collection[int]:
        """Ids that may count again although no process has them."""
        return ()

    def forget(self, owner_ids: Collection[int]) -> None:
        """Nothing will count under these ids any more."""

    def close(self) -> None:
        """Release what the loader does not hold."""


def signal_named(name: str) -> type[Signal]:
    members = vars(importlib.import_module(f"allocscope.signals.{name}")).values()
    return next(
        each
        for each in members
        if isinstance(each, type) and issubclass(each, Signal) and vars(each).get("name") == name
    )
