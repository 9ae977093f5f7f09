"""What can be learnt from Nomad: its agents, their state.db, the API and the core clock."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from allocscope.errors import UserError
from allocscope.exporter.metrics import CORE_HERTZ, NODE_INFO, PREFIX
from allocscope.nomad import api
from allocscope.nomad.agents import PRIVILEGES, StateFile, find_state_db, runs_in_dev_mode
from allocscope.nomad.bolt import Unreadable
from allocscope.nomad.node import local_node_id, read_node, require_read_job
from allocscope.nomad.statedb import StateDb
from allocscope.nomad.version import nomad_version
from allocscope.settings import Settings
from allocscope.views.checks.kernel import Trial
from allocscope.views.checks.result import Result, from_error, needs_probes, switched_off
from allocscope.views.sample import Sample, labels_of

API_SECONDS = 5
MAX_NAMESPACES = 20


@dataclass
class _Known:
    """What the earlier checks found, for the later ones. An empty node id is a client that has no file."""

    node_ids: list[str] = field(default_factory=list)
    namespaces: set[str] = field(default_factory=set)
    api_hertz: int | None = None


def check(settings: Settings, access: api.Settings, trial: Trial, running: Sample | None) -> Iterator[Result]:
    known = _Known()
    sample = trial.sample or running
    if trial.sample is None:
        yield needs_probes("Nomad")
        if running:
            known.node_ids = [
                labels_of(each)["node_id"] for each in running.series.get(PREFIX + NODE_INFO.name, ())
            ]
    elif not trial.nomad_pids:
        yield Result(
            "Nomad", "warning", "no agent is running", "start Nomad; allocscope picks it up by itself"
        )
    for pid in sorted(trial.nomad_pids):
        yield from _agent(pid, settings, known)
    if known.node_ids:
        yield _api(settings, access, known)
        yield _core_clock(sample, known)


def _agent(pid: int, settings: Settings, known: _Known) -> Iterator[Result]:
    agent = " ".join(filter(None, (nomad_version(f"/proc/{pid}/exe"), f"as PID {pid}")))
    try:
        file = find_state_db(pid)
    except OSError as error:
        yield Result("Nomad", "warning", f"{agent}; cannot see its files: {error.strerror}", PRIVILEGES)
        return
    if file:
        known.node_ids.append(file.node_id())
        yield Result("Nomad", "ok", f"{agent}, a client")
        yield (
            _state_db(pid, file, known)
            if "statedb" in settings.collectors
            else switched_off("state.db", "statedb")
        )
    elif runs_in_dev_mode(pid):
        known.node_ids.append("")
        yield Result("Nomad", "ok", f"{agent}, with -dev: it has no state.db, so job names come from the API")
    else:
        yield Result("Nomad", "ok", f"{agent}, a server only")


def _state_db(pid: int, file: StateFile, known: _Known) -> Result:
    path = f"{file.directory.removeprefix(f'/proc/{pid}/root')}/state.db"
    database = StateDb(())
    try:
        with open(file.open(), "rb") as opened:
            # A walk fails when a commit overtakes it.
            complete = any(database.walk(opened.fileno()) for _ in range(5))
    except (OSError, Unreadable) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        return Result("state.db", "warning", f"cannot read {path}: {cause}", "job names then need the API")
    known.namespaces.update(each.spec.job.namespace for each in database.allocations.values())
    if not complete:
        return Result("state.db", "warning", f"{path} changed during each reading", "run the check again")
    if database.damaged:
        detail = f"some allocations in {path} cannot be decoded"
        return Result(
            "state.db", "warning", detail, "they stay without a job name; is this Nomad newer than we are?"
        )
    count = len(database.allocations)
    return Result("state.db", "ok", f"{path}, {count} allocation{'s' * (count != 1)}")


def _api(settings: Settings, access: api.Settings, known: _Known) -> Result:
    name = "Nomad API"
    needed = ["job names"] * ("" in known.node_ids) + ["evaluation counts"] * ("evals" in settings.collectors)
    if not needed:
        return switched_off(name, "evals")
    try:
        with contextlib.closing(api.Client(access, timeout=API_SECONDS)) as client:
            for node_id in known.node_ids:
                node, _ = read_node(client, node_id or local_node_id(client)[0])
                known.api_hertz = node.core_hertz
            for namespace in sorted(known.namespaces)[:MAX_NAMESPACES] or ["default"]:
                require_read_job(client, namespace)
    except UserError as error:
        failure = from_error(name, "warning", error)
        return failure._replace(
            detail=f"no {' or '.join(needed)}: {failure.detail}",
            remedy=failure.remedy or "put such a token in /etc/allocscope/nomad-token, or in NOMAD_TOKEN",
        )
    return Result(name, "ok", f"{access.endpoint()} answers, and allows what we ask")


def _core_clock(sample: Sample | None, known: _Known) -> Result:
    measured = sample and sample.series.get(PREFIX + CORE_HERTZ.name, {}).get("")
    if hertz := float(measured) if measured else known.api_hertz:
        return Result("core clock", "ok", f"{hertz / 1e6:g} MHz a core, as Nomad counts")
    return Result(
        "core clock",
        "warning",
        "unknown, so CPU used cannot be compared with CPU reserved",
        "give access to Nomad's API, or set --node.core-mhz to the node's cpu.totalcompute / cpu.numcores",
    )
