"""fsync and fdatasync by file, and the agent's commits to state.db."""

from collections.abc import Mapping

from allocscope.attribution.ledger import Account
from allocscope.attribution.rows import Fanout, Sink
from allocscope.kernel.bpf import BpfObject
from allocscope.kernel.layouts import c_string
from allocscope.kernel.layouts.fsync import DATABASE, SETTINGS
from allocscope.kernel.libbpf import BpfError
from allocscope.kernel.mounts import HostMounts
from allocscope.model import metrics
from allocscope.signals import file_systems
from allocscope.signals.counts import CountingProbe

# A row's detail, as bpf/fsync.bpf.c packs it.
_FILES = ("other", "state.db", "raft.db")
_FILE_MASK = 0b11
_SYNCED_BY_HOLDER = 1 << 2
_WRITES = 1 << 3
_BUCKET_SHIFT = 4
_UNTIMED = 0xF

_WRITE_COLUMNS = (
    (metrics.STATEDB_COMMITS, "empty"),
    (metrics.STATEDB_COMMITS, "data"),
    (metrics.STATEDB_WRITTEN,),
)
_EVENT_PROGRAMS = ("note_database", "event_begins", "event_ends", "event_without_end")
# An exit comes first, so that no sync begins whose end is missed.
_TRACEPOINTS = ("every_exit", "every_entry")
_WRITES_BY_FENTRY = "spare_writes"
# A file there is mapped through the file system below, where the probe does not look.
_OVERLAY = "overlay"
# How long a new agent may take to open its database. One in dev mode never does.
_STARTING_SECONDS = 15


class Fsync(CountingProbe):
    name = "fsync"
    _mounts: HostMounts | None = None

    def configure(self, probe: BpfObject) -> None:
        probe.set_constants("settings", SETTINGS.pack(*metrics.DURATION_BOUNDS))
        if self.loader.hook != "events":
            for program in _EVENT_PROGRAMS:
                probe.skip(program)

    def start(self) -> None:
        self._writes = [self.ledger.counter(*column) for column in _WRITE_COLUMNS]
        self._databases = self.probe.map("databases")
        # Whether each driver whose events are attached tells when a sync ends.
        self._timed: dict[str, bool] = {}
        self._storage: dict[str, str] = {}
        self._saw_untimed = self._tracing = False
        # The file systems of Nomad's databases, and how many finds and which agents that rests on.
        self._kinds: set[str] = set()
        self._basis: tuple[int, list[int]] | None = None
        # Until when each agent may still be about to open its database.
        self._starting = dict.fromkeys(self.owners.agent_pids(), 0.0)
        if self.loader.hook == "events":
            self.probe.attach("note_database")
            self._mounts = HostMounts()
            self._review_mounts(self._mounts)
        self.probe.iterator("find_databases")()
        self.tick()

    def tick(self) -> None:
        if self._mounts and self._mounts.has_changed():
            self._review_mounts(self._mounts)
        agents = self.owners.agent_pids()
        if (basis := (self.probe.counter("databases_found"), agents)) != self._basis or self.fallback:
            self._basis = basis
            self._review_databases()
        if self.loader.hook == "fentry":
            self._watch_writes(_OVERLAY in self._kinds)
        elif self.loader.hook == "events":
            self._trace_calls(self._what_events_miss(), self._is_any_starting(agents))

    def unmeasured(self) -> Mapping[metrics.Metric, str]:
        if self.hook == "tracepoint":
            return {}
        missing = {}
        if not self.fallback:
            missing[metrics.STATEDB_WRITTEN] = "it takes a hook on every write; --hooks=tracepoint adds one"
        untimed = [driver for driver in self._storage if self._timed.get(driver) is False]
        if untimed or self._saw_untimed:
            names = " and ".join(untimed) or "a file system"
            why = f"without fentry, the end of a sync on {names} is not seen; --hooks=tracepoint sees it"
            missing |= dict.fromkeys((metrics.FSYNC_SECONDS, metrics.FSYNC_DURATION), why)
        return missing

    def route(self, account: Account, detail: int, column: int) -> Sink:
        # The kernel takes any `<program> agent` for Nomad, and Consul has a raft.db too.
        by_nomad = account.owner.role == "agent"
        if detail & _WRITES:
            return self._writes[column] if by_nomad else Fanout()
        file = _FILES[detail & _FILE_MASK] if by_nomad or not detail & _SYNCED_BY_HOLDER else "other"
        if (bucket := detail >> _BUCKET_SHIFT) == _UNTIMED:
            self._saw_untimed = True
            return self.ledger.cell(account, metrics.FSYNCS, file)
        histogram = self.ledger.histogram(metrics.FSYNC_DURATION, file)
        if column == 0:
            return Fanout(self.ledger.cell(account, metrics.FSYNCS, file), histogram.buckets[bucket])
        return Fanout(self.ledger.cell(account, metrics.FSYNC_SECONDS, file), histogram.sum)

    def close(self) -> None:
        if self._mounts:
            self._mounts.close()

    def _review_databases(self) -> None:
        """Forgets the files that are another program's."""
        self._kinds = set()
        for key, (_, kind, holder, *_) in self._databases.items(DATABASE):
            if not (owner := self.registry.owner(holder)):
                if holder in self.registry.identities:
                    # It is about to be named.
                    self._basis = None
            elif owner.role == "agent":
                self._kinds.add(file_systems.driver_of(c_string(kind)))
                self._starting[self.registry.identities[holder].pid] = 0
            else:
                self._databases.delete(key)

    def _review_mounts(self, mounts: HostMounts) -> None:
        """A driver has its events once its module is loaded, which a mount does."""
        self._storage = file_systems.storage(mounts.read(), file_systems.kinds_on_devices())
        for driver, choices in file_systems.EVENTS.items():
            for events in choices:
                if driver not in self._timed and self._try_events(events):
                    self._timed[driver] = "event_ends" in events.values()

    def _try_events(self, events: Mapping[str, str]) -> bool:
        try:
            for event, program in events.items():
                self.probe.attach_to_event(program, event)
        except BpfError:
            self.probe.detach(*events)
            return False
        return True

    def _what_events_miss(self) -> str:
        if unseen := self._kinds - self._timed.keys():
            return f"Nomad's database is on {min(unseen)}, whose events do not show its commits"
        if unseen := self._storage.keys() - self._timed.keys():
            return f"{self._storage[min(unseen)]} is on {min(unseen)}, which has no event for a sync"
        return ""

    def _is_any_starting(self, agents: list[int]) -> bool:
        """Its first commits follow the opening of state.db too closely to fall back only then."""
        now = self.ledger.clock()
        self._starting = {pid: self._starting.get(pid, now + _STARTING_SECONDS) for pid in agents}
        return any(now < until for until in self._starting.values())

    def _trace_calls(self, reason: str, agent_is_starting: bool) -> None:
        wanted = agent_is_starting or bool(reason)
        if wanted and not self._tracing:
            self.probe.attach(*_TRACEPOINTS)
        elif self._tracing and not wanted:
            self.probe.detach(*reversed(_TRACEPOINTS))
        self._tracing = wanted
        self.fall_back(reason, "tracepoint" if reason else "events")

    def _watch_writes(self, wanted: bool) -> None:
        if wanted and not self.fallback:
            self.probe.attach(_WRITES_BY_FENTRY)
        elif self.fallback and not wanted:
            self.probe.detach(_WRITES_BY_FENTRY)
        self.fall_back(
            "Nomad's database is on overlay, so pwrite64 is watched too" if wanted else "", "fentry"
        )
