"""What executors and runtimes launch for a task: the commands beside it, and the causes of its orphans."""

from collections.abc import Callable, Collection, Iterable
from itertools import compress

from allocscope.attribution import orphans
from allocscope.attribution.ledger import Account
from allocscope.attribution.orphans import Launch
from allocscope.attribution.registry import Registry
from allocscope.attribution.rows import Fanout, Rows, Sink
from allocscope.kernel.bpf import Map
from allocscope.kernel.layouts import U32, integers
from allocscope.kernel.layouts.owners import LAUNCHES, Process
from allocscope.model.metrics import ORPHAN_INFO, TASK_EXECS

# Stands for a main process whose launch was not seen, and is no process's PID.
_SOME_PID = 0xFFFFFFFF


class Launches:
    def __init__(
        self, table: Map, registry: Registry, list_processes: Callable[[], Iterable[Process]]
    ) -> None:
        self._table = table
        self._registry = registry
        self._list_processes = list_processes
        self._execs = Rows(registry, self._route)
        self._explained: dict[int, int] = {}

    def adopt(self, task_id: int, launch: Launch, main_pid: int) -> None:
        """For a task older than allocscope. `main_pid` is 0 if its main process is not alive."""
        main_pid = main_pid or _SOME_PID * launch.happened
        execs, *_ = self._entry(task_id)
        value = LAUNCHES.pack(execs, launch.executors_cgroup, launch.mains_cgroup, main_pid, 0)
        if not self._table.put(U32.pack(task_id), value):
            self._registry.ledger.drop("launches")

    def read(self) -> None:
        keys, values = self._table.dump()
        execs = LAUNCHES.column(values, "execs")
        self._execs.update(compress(zip(integers(keys, U32), zip(execs, strict=True), strict=True), execs))

    def explain_orphans(self, processes: dict[int, int]) -> None:
        """`processes` counts the orphans of each id. It walks every task, but only when they have changed."""
        if processes == self._explained:
            return
        owners = {owner_id: owner for owner_id in processes if (owner := self._registry.owner(owner_id))}
        found = orphans.causes(owners, self._list_processes() if owners else (), self._launch_of)
        self._registry.ledger.replace(ORPHAN_INFO, {(*owner, cause): 1 for owner, cause in found})
        self._explained = dict(processes)

    def forget(self, owner_ids: Collection[int]) -> None:
        self._execs.forget(owner_ids)
        for owner_id in owner_ids:
            self._table.delete(U32.pack(owner_id))

    def _entry(self, task_id: int) -> tuple[int, ...]:
        return LAUNCHES.unpack(self._table.get(U32.pack(task_id)) or bytes(LAUNCHES.size))

    def _launch_of(self, task_id: int) -> Launch | None:
        _, executors_cgroup, mains_cgroup, main_pid, _ = self._entry(task_id)
        # A container's entry only counts commands.
        return Launch(bool(main_pid), executors_cgroup, mains_cgroup) if executors_cgroup else None

    def _route(self, account: Account, detail: int, column: int) -> Sink:
        return self._registry.ledger.cell(account, TASK_EXECS) if account.owner.role == "task" else Fanout()
