"""Task starts, and those of them that belong to a restart loop."""

from allocscope.attribution.ledger import Ledger
from allocscope.model.metrics import RESTART_LOOP_SECONDS, RESTART_LOOP_STARTS, TASK_LOOP_STARTS, TASK_STARTS
from allocscope.model.owner import Owner

_MAX_TASKS = 4096


class Starts:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # The task that started longest ago comes first.
        self._recent: dict[Owner, tuple[float, ...]] = ledger.new_table()

    def count(self, task: Owner) -> None:
        now = self._ledger.clock()
        starts = (*self._recent.pop(task, ()), now)[-RESTART_LOOP_STARTS:]
        self._recent[task] = starts
        self._ledger.charge(TASK_STARTS, task, 1)
        if len(starts) == RESTART_LOOP_STARTS and now - starts[0] <= RESTART_LOOP_SECONDS:
            self._ledger.charge(TASK_LOOP_STARTS, task, 1)
        self.expire()

    def expire(self) -> None:
        now = self._ledger.clock()
        while self._recent:
            task, starts = next(iter(self._recent.items()))
            if now - starts[-1] <= RESTART_LOOP_SECONDS and len(self._recent) <= _MAX_TASKS:
                return
            del self._recent[task]
