"""Fills a Cluster from Nomad's API. Jobs hold secrets, so only the fields named here are ever decoded."""

import math
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct

from allocscope.errors import UserError
from allocscope.nomad.api import ApiError, Client, Forbidden, NotFound, Settings, Unreachable, segment
from allocscope.report.cluster import Allocation, Cluster, Group, GroupKey, Node
from allocscope.report.options import Options
from allocscope.report.parallel import parallel_map
from allocscope.report.retry import with_retries

T = TypeVar("T")
PAGE_ROWS = 2000


class _Summary(Struct):
    Summary: dict[str, "_Ignored"] | None = None


class _Ignored(Struct):
    pass


class _JobStub(Struct):
    ID: str
    Name: str = ""
    Namespace: str = ""
    ParentID: str = ""
    Type: str = ""
    Status: str = ""
    Stop: bool = False
    JobSummary: _Summary | None = None

    @property
    def namespace(self) -> str:
        return self.Namespace or "default"

    @property
    def group_names(self) -> list[str]:
        return list((self.JobSummary and self.JobSummary.Summary) or ())


class _Resources(Struct):
    CPU: float | None = None
    Cores: int | None = None


class _Lifecycle(Struct):
    Hook: str = ""
    Sidecar: bool = False


class _Task(Struct):
    Name: str
    Resources: _Resources | None = None
    Lifecycle: _Lifecycle | None = None


class _TaskGroup(Struct):
    Name: str
    Count: int | None = None
    Tasks: list[_Task] | None = None


class _Job(Struct):
    TaskGroups: list[_TaskGroup] | None = None


class _Cpu(Struct):
    CpuShares: float = 0


class _TaskShare(Struct):
    Cpu: _Cpu | None = None


class _Shares(Struct):
    Tasks: dict[str, _TaskShare] | None = None


class _AllocStub(Struct):
    ID: str
    JobID: str
    TaskGroup: str
    Namespace: str = ""
    NodeID: str = ""
    ClientStatus: str = ""
    CreateIndex: int = 0
    AllocatedResources: _Shares | None = None


class _Node(Struct):
    ID: str
    Name: str = ""
    Attributes: dict[str, str] | None = None


def read_cluster(settings: Settings, options: Options) -> Cluster:
    reader = _Reader(settings, options)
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
    finally:
        for client in reader.clients.values():
            client.close()
    return reader.cluster


class _Reader:
    def __init__(self, settings: Settings, options: Options) -> None:
        self.settings = settings
        self.options = options
        self.cluster = Cluster()
        self.namespace = "*"
        self.clients: dict[threading.Thread, Client] = {}

    def read_jobs(self) -> None:
        cluster = self.cluster
        stubs = self._list("/v1/jobs", _JobStub, namespace=self.namespace)
        if not stubs:
            # Before 0.12, Nomad takes * for the name of an empty namespace.
            self.namespace = "default"
            with suppress(Forbidden):
                stubs = self._list("/v1/jobs", _JobStub, namespace=self.namespace)
        for stub in stubs:
            if not stub.ParentID:
                cluster.jobs.add((stub.namespace, stub.ID))
                for group in stub.group_names:
                    cluster.ids_by_name.setdefault(GroupKey(stub.namespace, stub.Name, group), []).append(
                        stub.ID
                    )
        chosen: dict[tuple[str, str], _JobStub] = {}
        # A child that still runs stands in for a parent that was stopped or purged.
        for stub in sorted(stubs, key=lambda stub: bool(stub.ParentID)):
            root = cluster.root(stub.namespace, stub.ParentID or stub.ID)
            gone = stub.Stop or (stub.ParentID and stub.Status == "dead")
            if not gone and self.options.filters.admits(stub.namespace, root, stub.Name, stub.Type):
                chosen.setdefault((stub.namespace, root), stub)
        jobs = [(root, stub) for (_, root), stub in chosen.items()]
        for groups in parallel_map(lambda job: self._groups(*job), jobs, self.options.concurrency):
            cluster.groups.update((group.key, group) for group in groups)

    def _groups(self, root: str, stub: _JobStub) -> list[Group]:
        def group(name: str) -> Group:
            return Group(
                GroupKey(stub.namespace, root, name), root if stub.ParentID else stub.Name, stub.Type
            )

        try:
            job = self._get(f"/v1/job/{segment(stub.ID)}", _Job, namespace=stub.namespace)
        except NotFound:
            return []
        except Unreachable:
            raise
        except ApiError as error:
            self.cluster.errors.append(f"job {stub.ID} in {stub.namespace} has no known reservation: {error}")
            return [group(name) for name in stub.group_names]
        return [_with_spec(group(spec.Name), spec) for spec in job.TaskGroups or ()]

    def read_allocations(self) -> None:
        cluster = self.cluster
        stubs = self._list(
            "/v1/allocations", _AllocStub, namespace=self.namespace, resources="true", task_states="false"
        )
        for stub in sorted(stubs, key=lambda stub: -stub.CreateIndex):
            namespace = stub.Namespace or "default"
            key = GroupKey(namespace, cluster.root(namespace, stub.JobID), stub.TaskGroup)
            shares = (stub.AllocatedResources and stub.AllocatedResources.Tasks) or {}
            tasks = {name: share.Cpu.CpuShares for name, share in shares.items() if share.Cpu}
            cluster.allocations[stub.ID] = Allocation(key, stub.NodeID, tasks)
            if group := cluster.groups.get(key):
                group.running += stub.ClientStatus == "running"
                for name, mhz in group.tasks.items():
                    if mhz is None:
                        group.tasks[name] = tasks.get(name)

    def read_nodes(self) -> None:
        cluster = self.cluster
        stubs = self._list("/v1/nodes", _Node)
        skipped = []
        for record in parallel_map(self._node, stubs, self.options.concurrency):
            attributes = record.Attributes or {}
            if not (node := node_from(attributes)):
                skipped.append(record.Name or record.ID)
                continue
            cluster.nodes[record.ID] = node
            for host in {record.Name, attributes.get("unique.hostname", "")} - {""}:
                cluster.hosts[host] = node if cluster.hosts.get(host, node) == node else None
        if skipped:
            cluster.notes.append(f"{len(skipped)} of the nodes tell no clock, such as {min(skipped)}.")

    def _node(self, stub: _Node) -> _Node:
        try:
            return self._get(f"/v1/node/{segment(stub.ID)}", _Node)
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
        return with_retries(lambda: call(self.clients[thread]), _may_pass)


def _may_pass(error: UserError) -> bool:
    return isinstance(error, ApiError) and not isinstance(error, Forbidden | NotFound)


def _with_spec(group: Group, spec: _TaskGroup) -> Group:
    group.wanted = None if group.job_type in ("system", "sysbatch") else spec.Count
    for task in spec.Tasks or ():
        resources = task.Resources or _Resources()
        group.tasks[task.Name] = None if resources.Cores else resources.CPU or 0
        if (lifecycle := task.Lifecycle) and lifecycle.Hook in ("prestart", "poststop"):
            sidecar = lifecycle.Sidecar and lifecycle.Hook == "prestart"
            group.phases[task.Name] = "sidecar" if sidecar else lifecycle.Hook
    return group


def node_from(attributes: dict[str, str]) -> Node | None:
    def number(name: str) -> float:
        text = attributes.get(name, "")
        return float(text) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text) else 0

    total, cores, frequency = number("cpu.totalcompute"), number("cpu.numcores"), number("cpu.frequency")
    if not (clock := total / cores if total and cores else frequency):
        return None
    version = tuple(map(int, re.findall(r"[0-9]{1,9}", attributes.get("nomad.version", ""))[:3]))
    # These versions measure with the CPU's own frequency, whatever total the scheduler was given.
    ignores_total = bool(version) and (version < (1, 5, 8) or version == (1, 6, 0))
    return Node(clock, not ignores_total or math.isclose(clock, frequency, rel_tol=0.001))
