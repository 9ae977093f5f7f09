"""What can be learnt from Nomad: its agents, their state.db, the API, the core clock and the tasks."""

import os
import re
from collections.abc import Iterator

from allocscope.commands.checks.kernel import Trial
from allocscope.commands.checks.result import Result, Status, needs_probes, switched_off
from allocscope.model import metrics
from allocscope.model.window import Window
from allocscope.nomad.access import check_access
from allocscope.nomad.version import nomad_version
from allocscope.settings import Settings

_STATUSES: dict[bool | None, Status] = {True: "ok", False: "warning", None: "skipped"}
_TOKEN_REMEDY = "put such a token in /etc/allocscope/nomad-token, or in NOMAD_TOKEN"
_EXAMPLES = 3


def check(settings: Settings, trial: Trial) -> Iterator[Result]:
    if trial.sample is None:
        yield needs_probes("Nomad")
        return
    if not trial.nomad_pids:
        yield Result(
            "Nomad", "warning", "no agent is running", "start Nomad; allocscope picks it up by itself"
        )
        return
    agents = (f"{nomad_version(f'/proc/{pid}/exe')} as PID {pid}".strip() for pid in sorted(trial.nomad_pids))
    yield Result("Nomad", "ok", ", ".join(agents))
    window = Window(trial.sample)
    clocks = window.now(metrics.CLIENT_CORE_HERTZ).by("node_id") | {"": window.core_hertz or 0}
    running = {owner.alloc_id for owner in window.pids if owner.role in ("task", "executor")}
    results = check_access(trial.nomad_pids, os.environ, clocks, has_tasks=bool(running))
    reads_file = "statedb" in settings.collectors
    all_from_files = reads_file and all(each.ok for each in results if each.name == "state.db")
    for name, ok, detail, remedy in results:
        if name == "state.db" and not reads_file:
            yield switched_off(name, "statedb")
        elif name == "api":
            status = _STATUSES[ok]
            if not ok and not all_from_files and remedy:
                status = "warning"
            elif not ok and "evals" not in settings.collectors:
                status = "skipped"
            yield Result("Nomad API", status, detail, remedy or (_TOKEN_REMEDY if ok is False else ""))
        else:
            yield Result(name, _STATUSES[ok], re.sub(r"/proc/\d+/root/", "/", detail), remedy)
    # Names from the API take longer to come than the probes were tried for.
    if all_from_files or not any(each.ok for each in results if each.name == "api"):
        yield from _check_names(running - window.allocations.keys())
    if not window.probe_problem("usage"):
        yield from _check_tasks(window)


def _check_names(unnamed: set[str]) -> Iterator[Result]:
    if unnamed:
        yield Result(
            "job names",
            "warning",
            f"unknown for allocations that have processes here: {_some({each[:8] for each in unnamed})}",
            "mend the warnings above, if any; 'allocscope diagnose' tells whether Nomad has lost them",
        )


def _check_tasks(window: Window) -> Iterator[Result]:
    drivers = {
        tuple(labels[name] for name in metrics.TASK_DRIVER_INFO.labels[:-1]): labels["driver"]
        for labels, _ in window.now(metrics.TASK_DRIVER_INFO)
    }
    unmeasured = window.now(metrics.TASK_UNMEASURED).by_owner()
    measured = round(window.now(metrics.TASK_MEASURED).total())
    if unmeasured:
        tasks = {(window.allocation(owner.alloc_id), owner.task) for owner in unmeasured}
        names = {f"{job.job_name}/{task} ({drivers.get((*job[:3], task), '?')})" for job, task in tasks}
        yield Result(
            "tasks",
            "warning",
            f"no process is tied to {len(unmeasured)} of {len(unmeasured) + measured} running tasks,"
            f" so their use is unknown: {_some(names)}",
            "docs/compatibility.md lists the drivers that are measured; if this is one, please report it",
        )
    elif measured:
        yield Result("tasks", "ok", f"every running task is measured ({measured})")


def _some(names: set[str]) -> str:
    more = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
    return ", ".join(sorted(names)[:_EXAMPLES]) + more
