"""A single look at what allocscope can learn from Nomad on this host, for `allocscope check`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allocscope.errors import UserError
from allocscope.nomad.agents import (
    PRIVILEGES,
    StateFile,
    clients_without_state_db,
    find_state_db,
    kind_without_state_db,
)
from allocscope.nomad.api import Client, Settings
from allocscope.nomad.bolt import Unreadable
from allocscope.nomad.node import is_unconfigured, local_node_id, read_node, require_read_job
from allocscope.nomad.statedb import StateDb

TIMEOUT_SECONDS = 5
MAX_NAMESPACES = 20
_WOULD_ADD = "not set up; it would add evaluation counts, collected allocations and the servers' versions."


class Access(NamedTuple):
    # "state.db", "api" or "core clock".
    name: str
    # None where there is nothing to check, or where nobody has set it up.
    ok: bool | None
    detail: str
    remedy: str = ""


def check_access(
    agent_pids: Sequence[int],
    environ: Mapping[str, str],
    known_clocks: Mapping[str, float],
    *,
    has_tasks: bool = False,
) -> list[Access]:
    """Results for each client's state.db, then the API, then each client's clock. It never raises UserError.

    `known_clocks` is in hertz, by node id. The key "" stands for all clients.
    """
    results = []
    node_ids = []
    kinds = {}
    namespaces: set[str] = set()
    for pid in agent_pids:
        try:
            file = find_state_db(pid)
        except PermissionError:
            results.append(Access("state.db", False, f"cannot see the files of agent {pid}", PRIVILEGES))
            node_ids.append("")
            continue
        if file:
            results.append(_check_file(file, namespaces))
            node_ids.append(file.node_id())
        else:
            kinds[pid] = kind_without_state_db(pid)
    without_file = clients_without_state_db(kinds, tasks_lack_a_client=has_tasks and not results)
    for pid in without_file:
        why = "runs with -dev" if kinds[pid] == "dev" else "has none, like any Nomad before 0.6"
        results.append(Access("state.db", None, f"agent {pid} {why}, so names come from the API"))
        node_ids.append("")
    if not results:
        return [
            Access("state.db", None, "no Nomad client runs on this host"),
            *(Access(name, None, "not needed without a Nomad client") for name in ("api", "core clock")),
        ]
    clocks = {node_id: known_clocks.get(node_id) or known_clocks.get("", 0) for node_id in node_ids}
    api = _check_api(environ, node_ids, namespaces, clocks)
    if without_file and not api.ok:
        api = api._replace(ok=False, detail=f"no job names, reservations or evaluation counts: {api.detail}")
    elif not api.ok:
        api = api._replace(detail=f"{_WOULD_ADD if api.ok is None else 'no evaluation counts:'} {api.detail}")
    if len(set(clocks.values())) == 1:
        clocks = {"": clocks[node_ids[0]]}
    return [*results, api, *(_check_clock(node_id, hertz) for node_id, hertz in clocks.items())]


def _check_file(file: StateFile, namespaces: set[str]) -> Access:
    db = StateDb()
    path = f"{file.directory}/state.db"
    try:
        fd = file.open()
        try:
            db.walk(fd)
        finally:
            os.close(fd)
    except OSError as error:
        return Access("state.db", False, f"cannot read {path}: {error.strerror}", PRIVILEGES)
    except Unreadable as error:
        return Access("state.db", False, f"cannot read {path}: {error}", "let the API supply the names")
    if db.damaged:
        detail = f"{len(db.damaged)} allocations in {path} cannot be decoded"
        return Access("state.db", False, detail, "report this with your Nomad version")
    namespaces.update(allocation.spec.job.namespace for allocation in db.allocations.values())
    return Access("state.db", True, f"{path}, allocations: {len(db.allocations)}")


def _check_api(
    environ: Mapping[str, str], node_ids: Sequence[str], namespaces: set[str], clocks: dict[str, float]
) -> Access:
    """Adds to `clocks` what the API says."""
    settings = None
    try:
        settings = Settings.from_environ(environ)
        with contextlib.closing(Client(settings, timeout=TIMEOUT_SECONDS)) as client:
            for node_id in node_ids:
                node, _ = read_node(client, node_id or local_node_id(client)[0])
                clocks[node_id] = clocks[node_id] or node.core_hertz or 0
            for namespace in sorted(namespaces or {"default"})[:MAX_NAMESPACES]:
                require_read_job(client, namespace)
    except UserError as error:
        ok = None if settings and is_unconfigured(settings, error) else False
        return Access("api", ok, error.cause, error.remedy)
    return Access("api", True, f"{client.endpoint} answers, with node:read and read-job")


def _check_clock(node_id: str, hertz: float) -> Access:
    where = f" on node {node_id[:8]}" if node_id else ""
    if hertz:
        return Access("core clock", True, f"{hertz / 1e6:g} MHz{where}")
    return Access(
        "core clock",
        False,
        f"unknown{where}, so CPU time cannot be compared with reservations",
        "give NOMAD_TOKEN node:read, or set --node.core-mhz to cpu.totalcompute / cpu.numcores",
    )
