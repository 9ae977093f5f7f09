"""The Nomad agent's registrations of services, where TLS hides them. Consul writes a file for each."""

import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from allocscope.attribution.ledger import Ledger
from allocscope.model.metrics import CONSUL_TLS_EXCHANGES, CONSUL_TLS_REGISTRATIONS, Metric
from allocscope.model.owner import Owner
from allocscope.nomad.consul_checks import data_directory, services_written_after
from allocscope.nomad.processes import ProcFs

# A Consul that has only just started has not opened its files yet.
_SEARCH_SECONDS = 10


@dataclass
class _Directory:
    path: str
    # In nanoseconds: the time of the newest file that was counted, and of the directory's last change.
    counted: int
    changed: int = 0


class Registrations:
    """Does nothing until a Nomad agent has called Consul over TLS."""

    def __init__(self, ledger: Ledger, procfs: ProcFs) -> None:
        self._ledger = ledger
        self._procfs = procfs
        self._is_needed = False
        self._directories: dict[int, _Directory] = {}
        self._search_due = 0.0

    def look(self, consul_pids: Collection[int]) -> None:
        """A service that is removed again before the next look is not counted."""
        self._is_needed = self._is_needed or any(
            labels.startswith(b'role="agent"') for labels in self._ledger.by_owner(CONSUL_TLS_EXCHANGES)
        )
        if not self._is_needed:
            return
        self._find_directories(consul_pids)
        for pid, directory in list(self._directories.items()):
            try:
                # Consul makes the directory for its first service.
                with suppress(FileNotFoundError):
                    self._count(directory)
            except OSError:
                del self._directories[pid]

    def unmeasured(self) -> Mapping[Metric, str]:
        if self._is_needed and not self._directories:
            reason = "TLS hides the Nomad agent's requests, and no data directory of Consul can be read here"
            return {CONSUL_TLS_REGISTRATIONS: reason}
        return {}

    def _count(self, directory: _Directory) -> None:
        if (changed := os.stat(directory.path).st_mtime_ns) == directory.changed:
            return
        directory.changed = changed
        for written, alloc_id in services_written_after(directory.path, directory.counted):
            directory.counted = max(directory.counted, written)
            self._ledger.charge(CONSUL_TLS_REGISTRATIONS, Owner("agent", alloc_id), 1)

    def _find_directories(self, consul_pids: Collection[int]) -> None:
        self._directories = {pid: each for pid, each in self._directories.items() if pid in consul_pids}
        if (now := self._ledger.clock()) < self._search_due:
            return
        for pid in set(consul_pids) - self._directories.keys():
            self._search_due = now + _SEARCH_SECONDS
            if path := data_directory(self._procfs, pid):
                self._directories[pid] = _Directory(f"{path}/services", time.time_ns())
