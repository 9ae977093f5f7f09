"""Processes that are, or may be, Nomad's and whose allocation could not be established."""

import logging
from collections import Counter
from typing import Literal

from allocscope.attribution.ledger import Ledger
from allocscope.model.metrics import UNNAMED
from allocscope.model.owner import Role
from allocscope.nomad.processes import ProcFs

log = logging.getLogger(__name__)

# commands/checks/owners.py explains each.
Reason = Literal["arguments", "user", "no_log", "container"]
_MAX_PROCESSES = 4096


class Unnamed:
    def __init__(self, ledger: Ledger, procfs: ProcFs) -> None:
        self._ledger = ledger
        self._procfs = procfs
        self._by_pid: dict[int, tuple[Role, Reason]] = {}
        self._logged: set[Reason] = set()
        ledger.drop("owners", 0)

    def __bool__(self) -> bool:
        return bool(self._by_pid)

    def note(self, pid: int, role: Role, reason: Reason) -> None:
        """Each process counts once, however often it is looked at."""
        if pid not in self._by_pid:
            self._ledger.drop("owners")
            if len(self._by_pid) < _MAX_PROCESSES:
                self._by_pid[pid] = role, reason
        if reason not in self._logged:
            self._logged.add(reason)
            log.warning("cannot tie the %s with PID %d to an allocation; see 'allocscope check'", role, pid)

    def clear(self, pid: int) -> None:
        self._by_pid.pop(pid, None)

    def publish(self) -> None:
        self._by_pid = {pid: why for pid, why in self._by_pid.items() if self._procfs.is_alive(pid)}
        self._ledger.replace(UNNAMED, Counter[tuple[str, ...]](self._by_pid.values()))
