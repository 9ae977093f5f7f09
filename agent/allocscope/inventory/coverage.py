"""Sets the tasks that Nomad runs against those whose processes have an owner, and says where they differ."""

from collections.abc import Iterator

from allocscope.attribution.registry import Registry
from allocscope.inventory.roster import Roster
from allocscope.model.metrics import TASK_MEASURED, TASK_UNMEASURED
from allocscope.model.owner import Owner

# Either side may hear of a task first. A difference that lasts this long is a loss.
PATIENCE_SECONDS = 30


class Coverage:
    def __init__(self, registry: Registry, roster: Roster) -> None:
        self._registry, self._ledger, self._roster = registry, registry.ledger, roster
        # Tasks whose processes have an owner, or had one while Nomad still calls them running.
        self._tied: set[Owner] = set()
        self._published: object = None
        # By table of dropped_total and name: when the difference began, or None once it has been counted.
        self._differences: dict[tuple[str, Owner], float | None] = {}

    def publish(self, *, roster_changed: bool, measuring: bool) -> None:
        if roster_changed or self._published != (self._registry.namings, measuring):
            self._published = self._registry.namings, measuring
            self._compare(measuring=measuring)
        now = self._ledger.clock()
        for (table, owner), since in self._differences.items():
            if since is not None and now - since >= PATIENCE_SECONDS:
                self._differences[table, owner] = None
                # What is known to have left the node is an orphan, and is reported as one.
                if table == "tasks" or self._roster.ended_for(owner.alloc_id, "") is None:
                    self._ledger.drop(table)

    def tasks_with_processes(self) -> Iterator[Owner]:
        """Now, or in the last moments."""
        owners = (identity.owner for identity in self._registry.identities.values())
        return (owner for owner in owners if owner and owner.role == "task")

    def _compare(self, *, measuring: bool) -> None:
        running = {
            Owner("task", alloc_id, task.name)
            for alloc_id, allocation in self._roster.present.items()
            if allocation.live
            for task, state in zip(allocation.spec.tasks, allocation.states, strict=True)
            if state.running
        }
        self._tied = (self._tied & running).union(self.tasks_with_processes())
        measured = {owner: int(measuring and owner in self._tied) for owner in running}
        self._ledger.gauge(TASK_MEASURED, measured)
        self._ledger.gauge(TASK_UNMEASURED, {owner: 1 for owner, value in measured.items() if not value})
        differences = [("tasks", owner) for owner in running - self._tied]
        for alloc_id in {owner.alloc_id for owner in self._tied} - self._roster.named.keys():
            differences.append(("allocations", Owner("task", alloc_id)))
            self._roster.ended_for(alloc_id, "")
        now = self._ledger.clock()
        self._differences = {key: self._differences.get(key, now) for key in differences}
