"""Runs every rule, and says what could not be judged."""

from collections.abc import Callable
from typing import NamedTuple

from allocscope.findings import consul, lifecycle, resources, thresholds
from allocscope.findings.finding import SEVERITIES, Finding
from allocscope.findings.proc_scans import proc_scans
from allocscope.findings.statedb import statedb_syncs
from allocscope.model import metrics
from allocscope.model.units import count, duration
from allocscope.model.window import AllocationNames, Window, values


class Verdict(NamedTuple):
    # By kind, worst first.
    findings: dict[str, Finding]
    # The kinds that could not be judged, each with the reason.
    unknown: dict[str, str]
    healthy: list[str]
    notes: list[str]


def judge(window: Window, crowding: consul.Crowding) -> Verdict:
    down = window.probe_problem
    cpu_problem = down("usage") or resources.reservation_problem(window)
    rules: dict[str, tuple[Callable[[Window], Finding | None], str | None]] = {
        "consul-polling": (consul.polling, down("consul")),
        "consul-connection-cap": (crowding.connection_cap, down("consul")),
        "proc-scans": (proc_scans, down("procscan")),
        "statedb-syncs": (statedb_syncs, down("fsync")),
        "cpu-over-reservation": (resources.over_reservation, cpu_problem),
        "cpu-under-reservation": (resources.under_reservation, cpu_problem),
        "terminal-evals": (lifecycle.terminal_evals, down("evals")),
        "orphans": (lifecycle.orphans, down("usage") or down("statedb")),
        "restart-loop": (lifecycle.restart_loop, None),
        "oom": (lifecycle.oom, down("usage")),
        "nomad-overhead": (resources.overhead, down("usage")),
    }
    # What a probe counted before it went down still happened, so its rule runs all the same.
    found = {kind: finding for kind, (rule, _) in rules.items() if (finding := rule(window))}
    unknown = {kind: problem for kind, (_, problem) in rules.items() if problem and kind not in found}
    return Verdict(
        dict(sorted(found.items(), key=lambda item: (SEVERITIES.index(item[1].severity), -item[1].excess))),
        unknown,
        [kind for kind in rules if kind not in found and kind not in unknown],
        _notes(window),
    )


def _notes(window: Window) -> list[str]:
    notes = []
    if window.seconds < thresholds.WINDOW_SECONDS - 1:
        notes.append(
            f"A watch of {duration(window.seconds)} can miss the snapshot that Nomad saves every 60 s."
        )
    if dropped := window.increase(metrics.DROPPED).by("table"):
        notes.append(f"The agent dropped counts ({', '.join(sorted(dropped))}), so culprits may be missing.")
    # A counter does not say when it rose, so what came before the window is no finding.
    if kills := values(window.first, metrics.OOM_KILLS, node=True).total():
        owners = values(window.first, metrics.OOM_KILLS).by_owner()
        names = [
            window.allocation(owner.alloc_id).job_name or owner.process or owner.role for owner in owners
        ]
        notes.append(_earlier(count(kills, "OOM kill"), names))
    evals = values(window.first, metrics.NODE_UPDATE_EVALS).where(allocs="terminal")
    if evals.total():
        jobs = [AllocationNames(labels["namespace"], labels["nomad_job"]).job_name for labels, _ in evals]
        notes.append(_earlier(f"{count(evals.total(), 'evaluation')} for ended allocations", jobs))
    return notes


def _earlier(events: str, names: list[str]) -> str:
    distinct = sorted(set(names))
    listed = f" ({', '.join(distinct[:3])}{', ...' * (len(distinct) > 3)})" if distinct else ""
    return f"Before this watch, the agent counted {events}{listed}."
