"""How long the agent spends building each task's chroot.

Nomad records when it begins, and starts the task's logger when it has finished. Counting the files instead
would take a hook that every process on the host pays for.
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
        # When each build began, by the owner that it is charged to; None once it has been timed.
        self._builds: dict[Owner, float | None] = {}
        self._namings = 0

    def publish(self, allocations: Mapping[str, Allocation], *, roster_changed: bool) -> None:
        if roster_changed:
            self._find_builds(allocations)
        if (roster_changed or self._namings != self._registry.namings) and any(self._builds.values()):
            self._namings = self._registry.namings
            self._time_builds()

    def _find_builds(self, allocations: Mapping[str, Allocation]) -> None:
        before, self._builds = self._builds, {}
        for alloc_id, allocation in allocations.items():
            for task, state in zip(allocation.spec.tasks, allocation.states, strict=True):
                if state.chroot_begun_at > self._since:
                    owner = Owner("agent", alloc_id, task.name)
                    self._ledger.charge(CHROOT_BUILDS, owner, int(owner not in before))
                    # The wait for a Vault token also comes before the logger, and can be long.
                    self._builds[owner] = before.get(
                        owner, None if task.uses_vault else state.chroot_begun_at
                    )

    def _time_builds(self) -> None:
        offset = self._wall_clock() - self._ledger.clock()
        for identity in self._registry.identities.values():
            if identity.owner and identity.owner.role == "logmon":
                owner = identity.owner._replace(role="agent")
                if begun_at := self._builds.get(owner):
                    self._builds[owner] = None
                    # On a busy host we hear of the logger late, but it may have gone by now.
                    heard_at = identity.born + offset
                    seconds = max(min(start_time(identity.pid) or heard_at, heard_at) - begun_at, 0)
                    self._ledger.charge(CHROOT_SECONDS, owner, round(seconds * CHROOT_SECONDS.scale))
