"""A single look at what allocscope can learn from Nomad on this host, for `allocscope check`."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from allocscope.errors import UserError
from allocscope.nomad.agents import PRIVILEGES, StateFile, find_state_db, runs_in_dev_mode
from allocscope.nomad.api import Client, Settings
from allocscope.nomad.bolt import Unreadable
from allocscope.nomad.node import local_node_id, read_node, require_read_job
from allocscope.nomad.statedb import StateDb

TIMEOUT_SECONDS = 5
MAX_NAMESPACES = 20


class Access(NamedTuple):
    # "state.db", "api" or "core clock".
    name: str
    # None where there is nothing to check, as on a host without a Nomad client.
    ok: bool | None
    detail: str
    remedy: str = ""


def check_access(
    agent_pids: Sequence[int],
    environ: Mapping[str, str],
    *,
    core_mhz: float | None = None,
    executor_core_hertz: int | None = None,
) -> list[Access]:
    """One result for each client's state.db, then the API and the core clock. It never raises UserError."""
    results = []
    node_id = ""
    namespaces: set[str] = set()
    for pid in agent_pids:
        try:
            file = find_state_db(pid)
        except PermissionError:
            results.append(Access("state.db", False, f"cannot see the files of agent {pid}", PRIVILEGES))
            continue
        if file:
            results.append(_check_file(file, namespaces))
            node_id = node_id or file.node_id()
        elif runs_in_dev_mode(pid):
            results.append(
                Access("state.db", None, f"agent {pid} runs with -dev, so names come from the API")
            )
    has_client = bool(results)
    if has_client:
        api, api_hertz = _check_api(environ, node_id, namespaces)
    else:
        results.append(Access("state.db", None, "no Nomad client runs on this host"))
        api, api_hertz = Access("api", None, "not needed without a Nomad client"), None
    clock = _check_clock(core_mhz, executor_core_hertz, api_hertz)
    return [*results, api, clock if has_client or clock.ok else clock._replace(ok=None)]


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


def _check_api(environ: Mapping[str, str], node_id: str, namespaces: set[str]) -> tuple[Access, int | None]:
    client = hertz = None
    try:
        client = Client(Settings.from_environ(environ), timeout=TIMEOUT_SECONDS)
        node, _ = read_node(client, node_id or local_node_id(client)[0])
        hertz = node.core_hertz
        for namespace in sorted(namespaces or {"default"})[:MAX_NAMESPACES]:
            require_read_job(client, namespace)
    except UserError as error:
        return Access("api", False, error.cause, error.remedy), hertz
    finally:
        if client:
            client.close()
    return Access("api", True, f"{client.endpoint} answers, with node:read and read-job"), hertz


def _check_clock(core_mhz: float | None, executor_hertz: int | None, api_hertz: int | None) -> Access:
    sources = {
        "--node.core-mhz": core_mhz and core_mhz * 1e6,
        "an executor": executor_hertz,
        "the API": api_hertz,
    }
    for source, hertz in sources.items():
        if hertz:
            return Access("core clock", True, f"{hertz / 1e6:g} MHz, from {source}")
    return Access(
        "core clock",
        False,
        "unknown, so CPU time cannot be compared with reservations",
        "give NOMAD_TOKEN node:read, or set --node.core-mhz to cpu.totalcompute / cpu.numcores",
    )
