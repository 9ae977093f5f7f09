"""How long each task's log FIFO stays full and unread. The task cannot print in that time."""

from allocscope.attribution.registry import Registry
from allocscope.kernel.layouts.usage import FULL_LOG
from allocscope.model.metrics import LOG_BLOCKED_SECONDS


class LogPipes:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.full: set[tuple[int, ...]] = set()
        self._noted = 0.0

    def note(self, full_logs: bytes) -> None:
        """A FIFO that two walks in a row find full at the same place was not read between them."""
        ledger = self._registry.ledger
        full, now = set(FULL_LOG.iter_unpack(full_logs)), ledger.clock()
        for owner_id in {owner_id for _, owner_id, _ in full & self.full}:
            account = self._registry.resolve(owner_id).account
            if account and account.owner.role == "task":
                ledger.cell(account, LOG_BLOCKED_SECONDS).add(round((now - self._noted) * 1e9))
        self.full, self._noted = full, now
