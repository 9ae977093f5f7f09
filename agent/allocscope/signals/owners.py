"""The probe that every other one builds on: it names the ids that the kernel mints."""

import logging
import os
import select
from collections.abc import Callable, Collection
from functools import partial
from itertools import islice

from allocscope.attribution import ids
from allocscope.attribution.adoption import HOST, Adoption
from allocscope.attribution.claims import LOGGERS, Claims
from allocscope.attribution.loggers import Loggers
from allocscope.attribution.registry import Registry
from allocscope.kernel.bpf import Map
from allocscope.kernel.descriptors import pidfd_open
from allocscope.kernel.layouts import U32, c_string
from allocscope.kernel.layouts import owners as layouts
from allocscope.kernel.layouts.owners import Birth, Process
from allocscope.kernel.loader import Loader
from allocscope.model.owner import Owner, Role
from allocscope.nomad.processes import ProcFs
from allocscope.signals.starts import Starts

log = logging.getLogger(__name__)

_ADOPTION_PASSES = 4
_ADOPTIONS_AT_ONCE = 4096
_MAX_FOREIGN_CONTAINERS = 1024
_MAX_IDENTITIES = 50_000
# Beyond this many false claims at once, their command names are not worth a series each.
_MAX_DOUBTED = 512


class Owners:
    def __init__(self, loader: Loader, registry: Registry) -> None:
        self._registry = registry
        self._claims = Claims(ProcFs())
        self.starts = Starts(registry.ledger)
        self.probe = probe = loader.load("owners")
        self.births_fd = probe.map("births").fd
        self._take_births = probe.ring("births")
        self._list_processes = probe.iterator("list_processes")
        self._apply_adoptions = probe.iterator("adopt")
        self._containers = probe.map("containers")
        self._foreign_containers: dict[str, None] = {}
        self._agents: dict[int, int] = {}
        # Ids whose processes are not what the kernel took them for, or whose announcement was lost.
        self._doubted: set[int] = set()
        self._adoption_due = False
        self.loggers = Loggers(self._claims.procfs, registry.ledger.clock, registry.name, lambda _: None)
        # Tables in which the kernel gives ids to names, by the role of those ids.
        self.interned: dict[Role, tuple[Map, Callable[[str], Owner | None]]] = {
            "host": (probe.map("host_names"), lambda name: Owner("host", process=name))
        }
        registry.on_unknown = self._explain
        probe.attach("classify", "inherit")

    def adopt_older_processes(self) -> None:
        self._adopt(everything=True)

    @property
    def core_hertz(self) -> int | None:
        return self._claims.core_hertz

    def agent_pids(self) -> list[int]:
        """The Nomad agents that are running."""
        ended = select.select(self._agents.values(), (), (), 0)[0]
        for pid in [pid for pid, pidfd in self._agents.items() if pidfd in ended]:
            os.close(self._agents.pop(pid))
            log.info("Nomad agent %d has ended", pid)
        return list(self._agents)

    def name_births(self) -> None:
        for birth in map(layouts.decode_birth, self._take_births()):
            if len(self._registry.identities) >= _MAX_IDENTITIES:
                self._registry.ledger.drop("births")
            elif birth.kind == layouts.BORN_BY_EXEC:
                self._judge(birth)
            else:
                self._enter_container(birth)
        self.loggers.look()

    def review(self, oldest_pids: dict[int, int]) -> None:
        """Look again at the ids that have live processes and no proper name."""
        self._adoption_due |= not self._doubted.isdisjoint(oldest_pids)

    def correct(self) -> None:
        """Give the processes of doubted ids their right ones. This walks every task, so it can wait."""
        if self._adoption_due:
            self._adoption_due = False
            self._adopt(everything=False)

    @staticmethod
    def ids_in_use(live: Collection[int]) -> list[int]:
        """An executor may fork for its task at any time."""
        return [*live, *(ids.task_of(each) for each in live if ids.role_of(each) == "executor")]

    def forget(self, owner_ids: set[int]) -> None:
        self._doubted -= owner_ids

    def close(self) -> None:
        while self._agents:
            os.close(self._agents.popitem()[1])

    def _judge(self, birth: Birth) -> None:
        role = ids.role_of(birth.owner_id)
        from_agent = self._registry.owner(birth.parent_id) == Owner("agent")
        owner = self._claims.judge(
            role, birth.pid, birth.uid, birth.command, birth.words, from_agent=from_agent
        )
        if owner:
            self._admit(birth.owner_id, owner, birth.pid)
            if role == "executor":
                self.starts.count(owner._replace(role="task"))
                self.loggers.task_started(owner)
        else:
            self._reject(birth)
        if owner and owner.role != role:
            self._doubt(birth)

    def _reject(self, birth: Birth) -> None:
        """It is what its parent was."""
        parent = self._registry.owner(birth.parent_id)
        owner = parent if parent and parent.role != "host" and not parent.task else None
        owner = owner or Owner(
            "host", process=birth.command if len(self._doubted) < _MAX_DOUBTED else "other"
        )
        self._registry.name(birth.owner_id, owner)
        if ids.role_of(birth.owner_id) == "executor":
            self._registry.name(ids.task_of(birth.owner_id), owner)
            self._doubted.add(ids.task_of(birth.owner_id))
        self._doubt(birth)

    def _doubt(self, birth: Birth) -> None:
        self._doubted.add(birth.owner_id)
        self._adoption_due |= bool(self._claims.procfs.link(birth.pid, "exe"))

    def _enter_container(self, birth: Birth) -> None:
        container_id = birth.words[0]
        if owner := self._claims.container(container_id):
            self._admit(birth.owner_id, owner, birth.pid)
            if owner.role == "task":
                self.starts.count(owner)
                self.loggers.task_started(owner, with_docker_logger=True)
        else:
            self._reject(birth._replace(parent_id=HOST))
        self._note_container(container_id, birth.owner_id if owner else HOST)

    def _note_container(self, container_id: str, owner_id: int) -> None:
        """Tell the kernel whose processes a later `docker exec` starts."""
        key = container_id.encode()
        if len(key) != self._containers.key_size or not self._containers.put(key, U32.pack(owner_id)):
            return
        if owner_id != HOST:
            self._registry.expect(owner_id).release = partial(self._containers.delete, key)
            return
        self._foreign_containers[container_id] = None
        if len(self._foreign_containers) > _MAX_FOREIGN_CONTAINERS:
            oldest = next(iter(self._foreign_containers))
            del self._foreign_containers[oldest]
            self._containers.delete(oldest.encode())

    def _admit(self, owner_id: int, owner: Owner, pid: int) -> None:
        self._doubted -= {owner_id, ids.task_of(owner_id)}
        if owner.role in LOGGERS and not owner.task:
            self._registry.expect(owner_id, pid)
            self.loggers.watch(owner_id, pid)
            return
        self._registry.name(owner_id, owner, pid)
        if owner.role == "executor":
            self._registry.name(ids.task_of(owner_id), owner._replace(role="task"))
        elif owner.role == "agent" and pid not in self.agent_pids():
            try:
                self._agents[pid] = pidfd_open(pid)
            except ProcessLookupError:
                return
            log.info("found a Nomad agent: pid %d", pid)

    def _explain(self, owner_id: int) -> None:
        if owner_id in (ids.KERNEL_THREADS, ids.OTHER_HOST_PROCESSES):
            name = "kernel" if owner_id == ids.KERNEL_THREADS else "other"
            self._registry.name(owner_id, Owner("host", process=name))
            return
        # The announcement may have come since the ring was last emptied.
        self.name_births()
        if (role := ids.role_of(owner_id)) in self.interned and not self._registry.owner(owner_id):
            table, make_owner = self.interned[role]
            for key, (known_id,) in table.items(U32):
                if not self._registry.owner(known_id) and (owner := make_owner(c_string(key))):
                    self._registry.name(known_id, owner).release = partial(table.delete, key)
        identity = self._registry.identities[owner_id]
        if identity.owner is None and not identity.pid and role != "host":
            self._doubted.add(owner_id)

    def _give_ids(self, changes: dict[Process, int]) -> None:
        adoptions, waiting = self.probe.map("adoptions"), iter(changes.items())
        while batch := list(islice(waiting, _ADOPTIONS_AT_ONCE)):
            for process, owner_id in batch:
                if not adoptions.put(
                    layouts.ADOPTION_KEY.pack(process.start, process.pid), U32.pack(owner_id)
                ):
                    self._registry.ledger.drop("identities")
            self._apply_adoptions()
            adoptions.dump(empty=True)

    def _adopt(self, *, everything: bool) -> None:
        """Repeats for those that were forked by a process in the moment before it got its id."""
        seen: set[tuple[int, int]] = set()

        def undecided(process: Process) -> bool:
            if process.owner_id in self._doubted:
                return True
            return (everything or bool(seen)) and process.owner_id == HOST and process[:2] not in seen

        for _ in range(_ADOPTION_PASSES):
            processes = list(layouts.decode_processes(self._list_processes()))
            if not any(map(undecided, processes)):
                return
            adoption = Adoption(self._claims, self._registry, self._admit)
            changes = adoption.assign(processes, undecided)
            for container_id, owner_id in adoption.containers.items():
                self._note_container(container_id, owner_id)
            if not changes:
                return
            self._give_ids(changes)
            seen.update(process[:2] for process in processes)
