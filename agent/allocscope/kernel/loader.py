"""Loads the probes so that they share their owner maps, and hooks system calls as cheaply as allowed."""

import logging
from collections.abc import Callable
from typing import Literal

from allocscope.errors import UserError
from allocscope.kernel.bpf import BpfObject, Map
from allocscope.kernel.features import find_features, function_ids
from allocscope.kernel.layouts import U32
from allocscope.kernel.libbpf import BpfError

log = logging.getLogger(__name__)

# With `events` nothing watches system calls, and a signal makes do with the kernel's other tracepoints.
Hook = Literal["fentry", "events", "tracepoint"]
_LOST = "lost_"
# The sections of bpf/syscall.h's two kinds of program.
_ON_FUNCTION = ("fentry/", "fexit/")
_ON_EVERY_CALL = ("tp_btf/sys_enter", "tp_btf/sys_exit")
# A program with such a name is attached by its signal, if at all.
_SPARE = "spare_"
# The probes whose calls bpf/tracepoints.bpf.c passes on, in the order of bpf/handlers.h, and its two tables.
# An exit comes first, so that no call begins whose end is missed.
_HANDLERS = ("fsync", "procscan", "agentwork")
_HANDLER_TABLES = {"every_exit": "exit_handlers", "every_entry": "entry_handlers"}


def _programs(probe: BpfObject, sections: tuple[str, ...]) -> list[str]:
    return [name for name in probe.programs if probe.section(name).startswith(sections)]


def _as_it_is(probe: BpfObject) -> None:
    pass


class Loader:
    def __init__(self, hook: Hook | None = None) -> None:
        """With no `hook`, it is fentry where the kernel allows that."""
        features = find_features()
        self.hook: Hook = hook or ("fentry" if features.fentry else "events")
        self._casts = features.casts
        self._shared: dict[str, Map] = {}
        self.objects: list[BpfObject] = []
        # Found anew when `objects` has changed.
        self._loss_counters: dict[str, tuple[BpfObject, str]] = {}

    def load(
        self, name: str, configure: Callable[[BpfObject], None] = _as_it_is, *, hook_now: bool = True
    ) -> BpfObject:
        """Load bpf/<name>.bpf.c. The caller attaches all but the programs that watch system calls.

        `hook_now` is for a brief watch: it attaches those, through the tracepoints if there is no fentry.
        """
        if self._is_handler(name) and "entry_handlers" not in self._shared:
            tracepoints = self.load("tracepoints")
            self._shared |= {table: tracepoints.map(table) for table in _HANDLER_TABLES.values()}
        if self._casts:
            try:
                return self._load(name, configure, True, hook_now)
            except BpfError as error:
                log.debug("%s, with casts", error)
        return self._load(name, configure, False, hook_now)

    def hook_calls(self, probe: BpfObject) -> None:
        if self._is_handler(probe.name):
            self._install_handlers(probe)
        elif self.hook != "events":
            self._attach_call_programs(probe)

    def losses(self) -> dict[str, int]:
        """What the probes could not count so far, by the `table` label of dropped_total."""
        if not self._loss_counters:
            self._loss_counters = {
                probe.name if name == "lost_rows" else name.removeprefix(_LOST): (probe, name)
                for probe in self.objects
                for name in probe.maps
                if name.startswith(_LOST)
            }
        return {table: probe.counter(name) for table, (probe, name) in self._loss_counters.items()}

    def missed_runs(self) -> int:
        """This asks about each program, so it is too dear for every reading."""
        return sum(probe.missed_runs() for probe in self.objects)

    def unload(self, probe: BpfObject) -> None:
        self.objects.remove(probe)
        self._loss_counters = {}
        if self._is_handler(probe.name):
            for table in _HANDLER_TABLES.values():
                self._shared[table].delete(U32.pack(_HANDLERS.index(probe.name)))
        if not self.objects:
            self._shared.clear()
        probe.close()

    def close(self) -> None:
        while self.objects:
            self.unload(self.objects[-1])

    def _is_handler(self, name: str) -> bool:
        return self.hook == "tracepoint" and name in _HANDLERS

    def _install_handlers(self, probe: BpfObject) -> None:
        slot = U32.pack(_HANDLERS.index(probe.name))
        for program, table in _HANDLER_TABLES.items():
            if program not in probe.programs:
                continue
            if not self._shared[table].put(slot, U32.pack(probe.program_fd(program))):
                raise UserError(f"the kernel passes no system call to {probe.name}", "use other --hooks")

    def _load(
        self, name: str, configure: Callable[[BpfObject], None], casts: bool, hook_now: bool
    ) -> BpfObject:
        probe = BpfObject(name, casts=casts)
        self.objects.append(probe)
        self._loss_counters = {}
        try:
            configure(probe)
            self._choose_programs(probe)
            for map_name in probe.maps.keys() & self._shared.keys():
                probe.reuse(self._shared[map_name])
            probe.load()
            # The first probe outlives the others, which share each map of its that they declare too.
            if len(self.objects) == 1:
                self._shared = {name: probe.map(name) for name in probe.maps if "." not in name}
            if hook_now:
                self._attach_call_programs(probe)
        except BaseException:
            self.unload(probe)
            raise
        return probe

    def _choose_programs(self, probe: BpfObject) -> None:
        functions = {name: probe.section(name).partition("/")[2] for name in _programs(probe, _ON_FUNCTION)}
        if self.hook == "fentry":
            # A kernel may be built without 32-bit calls, for instance.
            present = function_ids(functions.values()) if functions else {}
            unused = [name for name, function in functions.items() if function not in present]
            unused += _programs(probe, _ON_EVERY_CALL)
        else:
            unused = list(functions)
        for name in unused:
            probe.skip(name)

    @staticmethod
    def _attach_call_programs(probe: BpfObject) -> None:
        names = _programs(probe, _ON_FUNCTION + _ON_EVERY_CALL)
        probe.attach(*(name for name in names if not name.startswith(_SPARE)))
