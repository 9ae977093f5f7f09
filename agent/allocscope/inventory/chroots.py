"""How long the agent spends building each task's chroot.

Nomad records when it begins, and starts one of the task's helpers when it has finished. Where it may wait for
something else first, the build is counted and its time stays unknown. Counting the files instead would take a
hook that every process on the host pays for.
"""

from collections.abc import Callable, Mapping

from allocscope.attribution.registry import Registry
from allocscope.model.metrics import CHROOT_BUILDS, CHROOT_SECONDS
from allocscope.model.owner import Owner
from allocscope.nomad.agents import start_time
from allocscope.nomad.allocation import Allocation


class Chroots:
    def __init__(self, registry: Registry, wall_clock: Callable[[], float]) -> None:
        self._registry, self._ledger, self._wall_clock = registry, registry.ledger, wall_clock
        self._since = wall_clock()
        self._counted: set[Owner] = set()
        # When each build that has yet to be timed began, by the helper that follows it.
        self._untimed: dict[Owner, float] = {}
        self._namings = 0

    def publish(self, allocations: Mapping[str, Allocation], *, roster_changed: bool) -> None:
        if roster_changed:
            self._find_builds(allocations)
        if (roster_changed or self._namings != self._registry.namings) and self._untimed:
            self._namings = self._registry.namings
            self._time_builds()

    def _find_builds(self, allocations: Mapping[str, Allocation]) -> None:
        before, self._counted = self._counted, set()
        for alloc_id, allocation in allocations.items():
            for task, state in zip(allocation.spec.tasks, allocation.states, strict=True):
                if state.chroot_begun_at > self._since:
                    self._counted.add(owner := Owner("agent", alloc_id, task.name))
                    if owner not in before:
                        self._ledger.charge(CHROOT_BUILDS, owner, 1)
                        if task.after_chroot:
                            self._untimed[owner._replace(role=task.after_chroot)] = state.chroot_begun_at
        self._untimed = {
            helper: at
            for helper, at in self._untimed.items()
            if helper._replace(role="agent") in self._counted
        }

    def _time_builds(self) -> None:
        offset = self._wall_clock() - self._ledger.clock()
        for identity in self._registry.identities.values():
            if identity.owner and (begun_at := self._untimed.pop(identity.owner, None)):
                # On a busy host we hear of the helper late, but it may have gone by now.
                heard_at = identity.born + offset
                seconds = max(min(start_time(identity.pid) or heard_at, heard_at) - begun_at, 0)
                owner = identity.owner._replace(role="agent")
                self._ledger.charge(CHROOT_SECONDS, owner, round(seconds * CHROOT_SECONDS.scale))
