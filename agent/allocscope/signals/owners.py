"""The probe that every other one builds on: it names the ids that the kernel mints."""

import logging
import math
import os
import select
import time
from collections.abc import Callable, Collection
from functools import partial

from allocscope.attribution import ids
from allocscope.attribution.adoption import Adoption
from allocscope.attribution.host_names import OTHER, HostNames
from allocscope.attribution.ids import HOST, LOGGERS
from allocscope.attribution.loggers import Loggers
from allocscope.attribution.registry import Registry
from allocscope.attribution.unnamed import Unnamed
from allocscope.attribution.vetting import Vetting
from allocscope.kernel.bpf import Map
from allocscope.kernel.descriptors import pidfd_open
from allocscope.kernel.layouts import U32, U64
from allocscope.kernel.layouts import owners as layouts
from allocscope.kernel.layouts.owners import Announcement, Process
from allocscope.kernel.loader import Loader
from allocscope.model.owner import Owner, Role
from allocscope.nomad.processes import ProcFs
from allocscope.runtimes.docker import is_dockers
from allocscope.signals.containers import Containers
from allocscope.signals.launches import Launches
from allocscope.signals.starts import Starts

log = logging.getLogger(__name__)

_ADOPTION_PASSES = 4
_ADOPTIONS_AT_ONCE = 4096
_MAX_IDENTITIES = 50_000
_SECONDS_BETWEEN_CORRECTIONS = 1
# By then a new agent's drivers have found their containers again.
_AGENT_SETTLING_SECONDS = 15


class Owners:
    def __init__(self, loader: Loader, registry: Registry) -> None:
        self._registry = registry
        self._clock = registry.ledger.clock
        self.probe = probe = loader.load("owners")
        self.announcements_fd = probe.map("announcements").fd
        self._take_announcements = probe.ring("announcements")
        self._list_processes = probe.iterator("list_processes")
        self._list_cgroups = probe.iterator("list_cgroups")
        self._apply_adoptions = probe.iterator("adopt")
        list_connections = probe.iterator("list_driver_connections")
        self._procfs = procfs = ProcFs()
        self._unnamed = Unnamed(registry.ledger, procfs)
        self._vetting = Vetting(
            procfs, self._unnamed, lambda: layouts.DRIVER_CONNECTION.iter_unpack(list_connections())
        )
        self.executor_clocks = self._vetting.executor_clocks
        self.starts = Starts(registry.ledger)
        self.loggers = Loggers(procfs, registry, self._unnamed)
        self.launches = Launches(probe.map("launches"), registry, self._processes)
        self._host_names = HostNames(probe.map("host_names"), registry)
        self._containers = Containers(probe.map("containers"), registry)
        self._agents: dict[int, int] = {}
        # Ids whose processes are not what the kernel took them for, or whose announcement was lost.
        self._doubted: set[int] = set()
        self._correction_due = False
        self._last_correction = -math.inf
        self._second_try_at = math.inf
        # Other probes' tables in which the kernel gives ids to names, with the role of those ids.
        self.interned: list[tuple[Role, Map, Callable[[bytes], Owner]]] = []
        registry.on_unknown = self._explain
        probe.map("start_time").put(U32.pack(0), U64.pack(time.monotonic_ns()))
        probe.attach("classify", "inherit")

    def adopt_older_processes(self) -> None:
        try:
            self._adopt(everything=True)
        finally:
            self._second_try_at = math.inf

    def agent_pids(self) -> list[int]:
        """The Nomad agents that are running."""
        ended = select.select(self._agents.values(), (), (), 0)[0]
        for pid in [pid for pid, pidfd in self._agents.items() if pidfd in ended]:
            os.close(self._agents.pop(pid))
            log.info("Nomad agent %d has ended", pid)
        return list(self._agents)

    def name_new_processes(self) -> None:
        self._name_announced()
        self.loggers.look()
        self._correct()

    def seconds_to_next_look(self) -> float:
        """Until `name_new_processes` has work although nothing is announced."""
        correction = (
            self._last_correction + _SECONDS_BETWEEN_CORRECTIONS if self._correction_due else math.inf
        )
        return min(self.loggers.next_look(), self._second_try_at, correction) - self._clock()

    def review(self, live_ids: Collection[int]) -> None:
        """At each reading, with the ids that have processes."""
        self._correction_due |= not self._doubted.isdisjoint(live_ids)
        self._unnamed.publish()
        self.launches.read()

    @staticmethod
    def ids_in_use(live: Collection[int]) -> list[int]:
        """An executor may fork for its task at any time."""
        return [*live, *(ids.task_of(each) for each in live if ids.role_of(each) == "executor")]

    def forget(self, owner_ids: set[int]) -> None:
        self._doubted -= owner_ids
        self._host_names.forget(owner_ids)
        self.launches.forget(owner_ids)

    def close(self) -> None:
        while self._agents:
            os.close(self._agents.popitem()[1])

    def _name_announced(self) -> None:
        for news in map(layouts.decode_announcement, self._take_announcements()):
            if len(self._registry.identities) >= _MAX_IDENTITIES:
                self._registry.ledger.drop("births")
                self.launches.forget([ids.task_of(news.owner_id)])
            elif ids.role_of(news.owner_id) == "task":
                self._judge_cgroup(news)
            else:
                self._judge_arguments(news)

    def _judge_arguments(self, news: Announcement) -> None:
        role = ids.role_of(news.owner_id)
        from_agent = self._registry.owner(news.parent_id) == Owner("agent")
        owner = self._vetting.judge(
            role, news.pid, news.uid, news.command, news.arguments(), from_agent=from_agent
        )
        if not owner:
            self._reject(news)
            return
        self._admit(news.owner_id, owner, news.pid, self._clock())
        if owner.role != role:
            self._doubt(news)
        elif role == "executor" and owner.task:
            self.starts.count(owner._replace(role="task"))
            self.loggers.task_started(owner)

    def _judge_cgroup(self, news: Announcement) -> None:
        cgroup, launcher = news.cgroup(), self._registry.owner(news.parent_id)
        by_runtime = ids.role_of(news.parent_id) == "runtime"
        by_impostor = by_runtime and launcher and launcher.role != "runtime"
        owner = None if by_impostor else self._vetting.owner_of_cgroup(cgroup)
        if not owner:
            self._reject(news._replace(parent_id=HOST) if by_runtime else news)
        elif news.parent_id == HOST and self._registry.knows(owner):
            # Someone has joined a running task's cgroup by hand. That is no start.
            self._registry.name(news.owner_id, owner, supersede=False)
            self._doubt(news)
        else:
            self._admit(news.owner_id, owner, news.pid, self._clock())
            if owner.role == "task":
                self.starts.count(owner)
                self.loggers.task_started(owner, with_docker_logger=is_dockers(cgroup))
        if by_runtime:
            self._containers.note(cgroup.key, news.owner_id if owner else HOST)

    def _reject(self, news: Announcement) -> None:
        """It is what its parent was."""
        parent = self._registry.owner(news.parent_id)
        owner = parent if parent and parent.role != "host" and not parent.task else None
        owner = owner or self._host_names.owner(news.command)
        self._registry.name(news.owner_id, owner)
        if ids.role_of(news.owner_id) == "executor":
            self._registry.name(ids.task_of(news.owner_id), owner)
            self._doubted.add(ids.task_of(news.owner_id))
        self._doubt(news)

    def _doubt(self, news: Announcement) -> None:
        self._doubted.add(news.owner_id)
        # conmon forks and ends at once.
        self._correction_due |= news.command == "conmon" or self._procfs.is_alive(news.pid)

    def _admit(self, owner_id: int, owner: Owner, pid: int, start: float) -> None:
        self._doubted -= {owner_id, ids.task_of(owner_id)}
        if owner.role in LOGGERS and not owner.task:
            self.loggers.watch(owner_id, pid, start)
        elif owner.role == "executor" and not owner.task:
            # They count by role alone.
            self._registry.expect(owner_id, pid)
            self._registry.expect(ids.task_of(owner_id), pid)
        else:
            self._registry.name(owner_id, owner, pid)
            if owner.alloc_id:
                self._unnamed.clear(pid)
            if owner.role == "executor":
                self._registry.name(ids.task_of(owner_id), owner._replace(role="task"))
            elif owner.role == "agent" and pid not in self.agent_pids():
                self._watch_agent(pid)

    def _watch_agent(self, pid: int) -> None:
        try:
            self._agents[pid] = pidfd_open(pid)
        except ProcessLookupError:
            return
        log.info("found a Nomad agent: pid %d", pid)
        if self._unnamed:
            # It may vouch for the users of processes that were found before it.
            self._second_try_at = self._clock() + _AGENT_SETTLING_SECONDS

    def _explain(self, owner_id: int) -> None:
        if owner_id in (ids.KERNEL_THREADS, ids.OTHER_HOST_PROCESSES):
            is_kernel = owner_id == ids.KERNEL_THREADS
            self._registry.name(owner_id, Owner("host", process="kernel") if is_kernel else OTHER)
            return
        role = ids.role_of(owner_id)
        if role == "host":
            self._host_names.name_new_ids()
            return
        # The announcement may have come since the ring was last emptied.
        self._name_announced()
        for table_role, table, owner_of in self.interned:
            if table_role == role and not self._registry.owner(owner_id):
                for key, (known_id,) in table.items(U32):
                    if not self._registry.owner(known_id):
                        self._registry.name(known_id, owner_of(key)).release = partial(table.delete, key)
        identity = self._registry.identities[owner_id]
        if identity.owner is None and not identity.pid:
            self._doubted.add(owner_id)

    def _correct(self) -> None:
        """Give the processes of doubted ids their right ones. This walks every task, so it is done seldom."""
        now = self._clock()
        if now >= self._second_try_at:
            self.adopt_older_processes()
        elif self._correction_due and now - self._last_correction >= _SECONDS_BETWEEN_CORRECTIONS:
            self._correction_due, self._last_correction = False, now
            self._adopt(everything=False)

    def _processes(self) -> list[Process]:
        return list(layouts.decode_processes(self._list_processes()))

    def _give_ids(self, processes: list[Process]) -> None:
        adoptions = self.probe.map("adoptions")
        for first in range(0, len(processes), _ADOPTIONS_AT_ONCE):
            for process in processes[first : first + _ADOPTIONS_AT_ONCE]:
                key = layouts.ADOPTION_KEY.pack(process.start, process.pid)
                if not adoptions.put(key, layouts.IDENTITY.pack(process.owner_id, process.flags)):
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
            processes = self._processes()
            if not any(map(undecided, processes)):
                return
            memberships = layouts.decode_memberships(self._list_cgroups())
            adoption = Adoption(self._vetting, self._registry, self._admit, memberships)
            changed = adoption.assign(processes, undecided)
            for cgroup_key, owner_id in adoption.containers.items():
                self._containers.note(cgroup_key, owner_id)
            for task_id, (launch, main_pid) in adoption.launches.items():
                self.launches.adopt(task_id, launch, main_pid)
            if not changed:
                return
            self._give_ids(changed)
            seen.update(process[:2] for process in processes)
