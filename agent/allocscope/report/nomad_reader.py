"""Fills a Cluster from Nomad's API."""

import math
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

import msgspec

from allocscope.errors import UserError
from allocscope.model.metrics import RESTART_LOOP_SECONDS, RESTART_LOOP_STARTS
from allocscope.nomad.allocation import parent_job
from allocscope.nomad.api import ApiError, Client, Forbidden, NotFound, Settings, Unreachable, segment
from allocscope.report import nomad_replies as replies
from allocscope.report.cluster import Cluster, Group, GroupKey, Life, Node, Placement, TaskSpec, host_key
from allocscope.report.options import Options
from allocscope.report.parallel import parallel_map
from allocscope.report.retry import Sleep, with_retries
from allocscope.report.windows import DAY

T = TypeVar("T")
PAGE_ROWS = 2000
# An allocation that has run for this long has been scraped, if it is scraped at all.
SETTLED_SECONDS = 300


def read_cluster(settings: Settings, options: Options, sleep: Sleep = time.sleep) -> Cluster:
    reader = _Reader(settings, options, sleep)
    try:
        reader.read_jobs()
        for read, without in (
            (reader.read_allocations, "allocations"),
            (reader.read_nodes, "nodes, so clocks may be guessed"),
        ):
            try:
                read()
            except Forbidden:
                reader.cluster.notes.append(f"The Nomad token may not read {without}.")
            except ApiError as error:
                reader.cluster.errors.append(str(error))
        reader.read_oversubscription()
    finally:
        for client in reader.clients.values():
            client.close()
    return reader.cluster


class _Reader:
    def __init__(self, settings: Settings, options: Options, sleep: Sleep) -> None:
        self.sleep = sleep
        self.settings = settings
        self.options = options
        self.cluster = Cluster()
        self.namespace = "*"
        self.clients: dict[threading.Thread, Client] = {}
        # By node pool: whether its newest allocation of a task with a memory_max was given one.
        self.honoured: dict[str, bool] = {}
        self.enterprise = False

    def read_jobs(self) -> None:
        cluster, filters = self.cluster, self.options.filters
        stubs = self._list("/v1/jobs", replies.JobStub, namespace=self.namespace)
        if not stubs:
            # Before 0.12, Nomad takes * for the name of an empty namespace.
            self.namespace = "default"
            with suppress(Forbidden):
                stubs = self._list("/v1/jobs", replies.JobStub, namespace=self.namespace)
        for stub in stubs:
            if not stub.ParentID:
                cluster.jobs.add((stub.namespace, stub.ID))
                for group in stub.group_names:
                    cluster.ids_by_name.setdefault(GroupKey(stub.namespace, stub.Name, group), []).append(
                        stub.ID
                    )
        chosen: dict[tuple[str, str], replies.JobStub] = {}
        namespaces, names = set(), set()
        # A child that still runs stands in for a parent that was stopped or purged.
        for stub in sorted(stubs, key=lambda stub: bool(stub.ParentID)):
            if stub.Stop or (stub.ParentID and stub.Status == "dead"):
                continue
            root = cluster.root(stub.namespace, parent_job(stub.ID, stub.ParentID))
            namespaces.add(stub.namespace)
            names |= {root, stub.Name}
            if filters.admits(stub.namespace, root, stub.Name, stub.Type):
                chosen.setdefault((stub.namespace, root), stub)
        cluster.unmatched = filters.unmatched(namespaces, names)
        jobs = [(root, stub) for (_, root), stub in chosen.items()]
        for groups in parallel_map(lambda job: self._groups(*job), jobs, self.options.concurrency):
            cluster.groups.update((group.key, group) for group in groups)

    def _groups(self, root: str, stub: replies.JobStub) -> list[Group]:
        def group(name: str) -> Group:
            return Group(
                GroupKey(stub.namespace, root, name), root if stub.ParentID else stub.Name, stub.Type
            )

        try:
            job = self._get(f"/v1/job/{segment(stub.ID)}", replies.JobSpec, namespace=stub.namespace)
        except NotFound:
            return []
        except Unreachable:
            raise
        except ApiError as error:
            self.cluster.errors.append(f"job {stub.ID} in {stub.namespace} has no known reservation: {error}")
            return [group(name) for name in stub.group_names]
        return [_with_spec(group(spec.Name), job, spec, self.options.meta) for spec in job.TaskGroups or ()]

    def read_allocations(self) -> None:
        cluster = self.cluster
        stubs = self._list("/v1/allocations", replies.AllocStub, namespace=self.namespace, resources="true")
        for stub in sorted(stubs, key=lambda stub: -stub.CreateIndex):
            namespace = stub.Namespace or "default"
            key = GroupKey(namespace, cluster.root(namespace, stub.JobID), stub.TaskGroup)
            cluster.allocations[stub.ID] = placement = _placement(key, stub)
            if not (group := cluster.groups.get(key)):
                continue
            group.running += stub.ClientStatus == "running"
            began = max((_seconds(each.StartedAt) for each in (stub.TaskStates or {}).values()), default=0)
            if stub.ClientStatus == "running" and 0 < began <= self.options.end - SETTLED_SECONDS:
                group.settled.append(stub.ID)
            elif (
                0 < began <= placement.ended - SETTLED_SECONDS
                and 0 <= self.options.end - placement.ended < DAY
            ):
                group.finished.append(stub.ID)
            shares = (stub.AllocatedResources and stub.AllocatedResources.Tasks) or {}
            for name, task in group.tasks.items():
                if task.cpu is None:
                    task.cpu = placement.cpu.get(name)
                if task.memory_max and name in shares and (memory := shares[name].Memory):
                    self.honoured.setdefault(group.node_pool, bool(memory.MemoryMaxMB))

    def read_nodes(self) -> None:
        cluster = self.cluster
        stubs = self._list("/v1/nodes", replies.NodeRecord)
        skipped, versions = [], []
        for record in parallel_map(self._node, stubs, self.options.concurrency):
            attributes = record.Attributes or {}
            versions.append(_version(attributes))
            self.enterprise |= "+ent" in attributes.get("nomad.version", "")
            if node := node_from(attributes):
                cluster.nodes[record.ID] = node
            else:
                skipped.append(record.Name or record.ID)
            for host in {host_key(record.Name), host_key(attributes.get("unique.hostname", ""))} - {""}:
                cluster.hosts[host] = node if cluster.hosts.get(host, node) == node else None
        # Servers are upgraded first, so they are no older than the newest client.
        if max(versions, default=()) >= (1,):
            cluster.least_cpu = 10
        if skipped:
            cluster.notes.append(f"{len(skipped)} of the nodes tell no clock, such as {min(skipped)}.")

    def read_oversubscription(self) -> None:
        """From the node pool, else the scheduler; for a token that may read neither, from the allocations."""
        groups = self.cluster.groups.values()
        everywhere = None
        by_pool: dict[str, bool | None] = {}
        with suppress(ApiError):
            found = self._get("/v1/operator/scheduler/configuration", replies.SchedulerReply).SchedulerConfig
            everywhere = bool(found and found.MemoryOversubscriptionEnabled)
        if any(group.node_pool for group in groups):
            with suppress(ApiError):
                pools = self._list("/v1/node/pools", replies.NodePool)
                for pool in pools:
                    own = pool.SchedulerConfiguration or replies.Scheduling()
                    by_pool[pool.Name] = own.MemoryOversubscriptionEnabled
        for group in groups:
            # In Nomad Enterprise, a pool that the token may not read can overrule the scheduler.
            hidden = self.enterprise and group.node_pool and group.node_pool not in by_pool
            told = (
                by_pool.get(group.node_pool),
                None if hidden else everywhere,
                self.honoured.get(group.node_pool),
            )
            group.oversubscribed = next((each for each in told if each is not None), None)

    def _node(self, stub: replies.NodeRecord) -> replies.NodeRecord:
        try:
            return self._get(f"/v1/node/{segment(stub.ID)}", replies.NodeRecord)
        except (Unreachable, Forbidden):
            raise
        except ApiError:
            return stub

    def _list(self, path: str, row: type[T], **params: str) -> list[T]:
        return self._retry(lambda client: list(client.rows(path, row, {"per_page": PAGE_ROWS, **params})))

    def _get(self, path: str, shape: type[T], **params: str) -> T:
        return self._retry(lambda client: client.get(path, shape, params).value)

    def _retry(self, call: Callable[[Client], T]) -> T:
        thread = threading.current_thread()
        if thread not in self.clients:
            self.clients[thread] = Client(self.settings, timeout=self.options.timeout)
        return with_retries(lambda: call(self.clients[thread]), _may_pass, self.sleep)


def _may_pass(error: UserError) -> bool:
    return isinstance(error, ApiError) and not isinstance(error, Forbidden | NotFound)


def _with_spec(group: Group, job: replies.JobSpec, spec: replies.JobGroup, meta_key: str) -> Group:
    group.wanted = None if group.job_type in ("system", "sysbatch") else spec.Count
    group.node_pool = job.NodePool or ""
    for task in spec.Tasks or ():
        resources = task.Resources or replies.TaskResources()
        lifecycle = task.Lifecycle or replies.TaskLifecycle()
        phase = lifecycle.Hook if lifecycle.Hook in ("prestart", "poststop") else "main"
        blocks = {"device": resources.Devices, "network": resources.Networks, "numa": resources.NUMA}
        meta = ((job.Meta or {}) | (spec.Meta or {}) | (task.Meta or {})).get(meta_key)
        group.tasks[task.Name] = TaskSpec(
            task.Name,
            cpu=None if resources.Cores else resources.CPU or 0,
            memory=resources.MemoryMB,
            memory_max=resources.MemoryMaxMB or None,
            cores=resources.Cores or 0,
            secrets=resources.SecretsMB or 0,
            driver=task.Driver,
            cpu_hard_limit=bool(task.Config and task.Config.cpu_hard_limit in (True, "true", "1")),
            phase="sidecar" if lifecycle.Sidecar and phase == "prestart" else phase,
            ends=group.is_batch or bool(lifecycle.Hook and not lifecycle.Sidecar),
            other_blocks=tuple(name for name, block in blocks.items() if block),
            meta="" if meta is None else str(msgspec.json.decode(meta)),
        )
    return group


def _seconds(moment: datetime | None) -> float:
    return moment.timestamp() if moment and moment.year > 1970 else 0


def _placement(key: GroupKey, stub: replies.AllocStub) -> Placement:
    shares = (stub.AllocatedResources and stub.AllocatedResources.Tasks) or {}
    states = stub.TaskStates or {}
    lives = {name: Life(_seconds(each.StartedAt), _seconds(each.FinishedAt)) for name, each in states.items()}
    return Placement(
        key,
        stub.NodeID,
        cpu={name: share.Cpu.CpuShares for name, share in shares.items() if share.Cpu},
        limits={
            name: max(share.Memory.MemoryMB, share.Memory.MemoryMaxMB)
            for name, share in shares.items()
            if share.Memory
        },
        lives={
            name: life
            for name, life in lives.items()
            if 0 < life.start < life.end and not states[name].Restarts
        },
        kills={
            name: event.Time / 1e9
            for name, state in states.items()
            for event in state.Events or ()
            if event.Details and event.Details.oom_killed == "true"
        },
        loops={name: at for name, state in states.items() if (at := _looped_at(state))},
        ended=max((life.end or math.inf for life in lives.values()), default=math.inf),
    )


def _looped_at(state: replies.TaskHistory) -> float:
    restarts = [event.Time / 1e9 for event in state.Events or () if event.Type == "Restarting"]
    latest = restarts[-RESTART_LOOP_STARTS:]
    return (
        latest[-1]
        if len(latest) == RESTART_LOOP_STARTS and latest[-1] - latest[0] <= RESTART_LOOP_SECONDS
        else 0
    )


def _version(attributes: dict[str, str]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", attributes.get("nomad.version", ""))[:3]))


def node_from(attributes: dict[str, str]) -> Node | None:
    def number(name: str) -> float:
        text = attributes.get(name, "")
        return float(text) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text) else 0

    total, cores, frequency = number("cpu.totalcompute"), number("cpu.numcores"), number("cpu.frequency")
    if not (clock := total / cores if total and cores else frequency):
        return None
    version = _version(attributes)
    # These versions measure with the CPU's own frequency, whatever total the scheduler was given.
    ignores_total = bool(version) and (version < (1, 5, 8) or version == (1, 6, 0))
    return Node(clock, not ignores_total or math.isclose(clock, frequency, rel_tol=0.001))
