"""What the agent does for each task: it renders templates and downloads artifacts."""

import contextlib
import re

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Fanout, Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import c_string
from allocscope.kernel.layouts.agentwork import SERVED_TASK
from allocscope.kernel.libbpf import BpfError
from allocscope.model.metrics import ARTIFACT_DOWNLOADS, TEMPLATE_RENDERS
from allocscope.model.owner import Owner
from allocscope.nomad.paths import ALLOC_ID
from allocscope.signals.counts import CountingProbe

_COLUMNS = (TEMPLATE_RENDERS, ARTIFACT_DOWNLOADS)
_PLACE = re.compile(rf"({ALLOC_ID})/([^/]+)(?:/tmp)?\Z")
# What the tasks of an allocation share.
_SHARED_DIRECTORY = "alloc"
# For each file system, the names that its event for the start of a file's sync has had.
_SYNC_EVENTS = (("ext4_sync_file_enter",), ("xfs_file_fsync",), ("btrfs_sync_file_enter", "btrfs_sync_file"))
_AGENT = Owner("agent")


class AgentWork(CountingProbe):
    name = "agentwork"

    def configure(self, probe: BpfObject) -> None:
        probe.skip("every_entry" if self.loader.hook == "events" else "sync_event")

    def start(self) -> None:
        self.owners.interned.append(("agent", self.probe.map("served_tasks"), self._owner_of))
        self.probe.attach("follow_child")
        self._unattached = list(_SYNC_EVENTS) if self.hook == "events" else []
        self._agents: list[int] | None = None
        self.tick()

    def tick(self) -> None:
        """A file system's events exist once its module is loaded, which may be just before Nomad starts."""
        if self._unattached and (agents := self.owners.agent_pids()) != self._agents:
            self._agents = agents
            self._unattached = [names for names in self._unattached if not any(map(self._attach, names))]

    def route(self, account: Account, detail: int, column: int) -> Sink:
        return self.ledger.cell(account, _COLUMNS[column]) if account.owner.role == "agent" else Fanout()

    def _attach(self, event: str) -> bool:
        with contextlib.suppress(BpfError):
            self.probe.attach_to_event("sync_event", event)
            return True
        return False

    def _owner_of(self, key: bytes) -> Owner:
        agent_id, place = SERVED_TASK.unpack(key)
        # The kernel takes any `<program> agent` for Nomad.
        if (parent := self.registry.owner(agent_id)) != _AGENT:
            return parent or Owner("host", process="other")
        match = _PLACE.search(c_string(place))
        return (
            Owner("agent", match[1], "" if match[2] == _SHARED_DIRECTORY else match[2]) if match else _AGENT
        )
