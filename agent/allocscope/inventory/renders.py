"""Whether Nomad renders a template where only fentry or the system-call tracepoints would see it.

An agent with no sandbox for its renders starts no process for one. It syncs the new file, but only some file
systems announce a sync, and the tmpfs of a task's secrets is not among them.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from allocscope.attribution.registry import Registry
from allocscope.inventory.roster import Roster
from allocscope.inventory.state_files import HostState
from allocscope.kernel import mounts
from allocscope.nomad.config_files import disables_render_sandbox
from allocscope.nomad.directories import find_directories
from allocscope.nomad.processes import ProcFs
from allocscope.nomad.version import release
from allocscope.signals import file_systems

_FIRST_WITH_SANDBOX = (1, 7, 4)
_SEARCH_SECONDS = 60
_WHY = "Nomad renders templates into {} without a sandbox, which takes fentry or --hooks=tracepoint to see"


class UnseenRenders:
    def __init__(self, registry: Registry, roster: Roster) -> None:
        self._registry, self._roster = registry, roster
        self._sandboxed: dict[int, bool] = {}
        self._silent_file_system, self._search_at = "", 0.0

    def reason(self, host: HostState, versions: Iterable[str]) -> str:
        """Empty if the events of file systems show every render."""
        pids = {client.pid for client in host.clients if client.pid} | host.without_file
        if pids != self._sandboxed.keys():
            self._sandboxed = {pid: not disables_render_sandbox(ProcFs(), pid) for pid in pids}
            self._search_at = 0
        if all(self._sandboxed.values()) and all(release(each) >= _FIRST_WITH_SANDBOX for each in versions):
            return ""
        tasks = [task for each in self._roster.present.values() for task in each.spec.tasks if task.renders]
        if any(task.renders == "secrets" for task in tasks):
            return _WHY.format("secrets/")
        if tasks and (now := self._registry.ledger.clock()) >= self._search_at:
            self._silent_file_system, self._search_at = self._find_silent_file_system(), now + _SEARCH_SECONDS
        return _WHY.format(self._silent_file_system) if tasks and self._silent_file_system else ""

    def _find_silent_file_system(self) -> str:
        """The kind of one that holds allocations and has no event for a sync."""
        logmons = [
            each.pid
            for each in self._registry.identities.values()
            if each.owner and each.owner.role == "logmon"
        ]
        devices, kinds = set(), set()
        for directory, path in find_directories(self._sandboxed, logmons[-1:]):
            with contextlib.suppress(OSError):
                devices |= {os.stat(path).st_dev} if directory == "alloc" else set()
        for pid in self._sandboxed:
            with contextlib.suppress(OSError):
                table = mounts.parse(Path(f"/proc/{pid}/mountinfo").read_bytes())
                kinds |= {file_systems.driver_of(mount.kind) for mount in table if mount.device in devices}
        return min(kinds - file_systems.EVENTS.keys(), default="")
