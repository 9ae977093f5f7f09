"""What a rule returns, and the pieces that rules share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from allocscope.findings import thresholds
from allocscope.model.owner import Owner
from allocscope.model.window import Window

Severity = Literal["critical", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = ("critical", "warning", "info")
# Each entry holds from its Nomad version up to the next entry's: the version, the cause, the remedy.
History = Sequence[tuple[tuple[int, ...], str, str]]


class Culprit(NamedTuple):
    role: str
    alloc_id: str
    task: str
    process: str
    pid: int | None
    namespace: str
    nomad_job: str
    task_group: str
    evidence: str


class Advice(NamedTuple):
    cause: str
    remedy: str


@dataclass
class Finding:
    severity: Severity
    # How many times over its limit the load is, which orders findings of one severity.
    excess: float
    summary: str
    evidence: list[str]
    advice: Sequence[Advice]
    culprits: list[Culprit]
    # Allocations that may be behind the agent's load. Nothing measured points at them.
    suspects: list[Culprit] = field(default_factory=list)


def severity_of(excess: float) -> Severity:
    return "critical" if excess >= thresholds.CRITICAL_FACTOR else "warning"


def times_over(window: Window, events: float, limit_per_second: float) -> float:
    """A rate as a multiple of its limit, or zero if there were too few events to call it a rate."""
    return events / window.seconds / limit_per_second if events >= thresholds.REPEATS else 0


def culprit(window: Window, owner: Owner, evidence: str) -> Culprit:
    return Culprit(*owner, window.pid(owner), *window.allocation(owner.alloc_id)[:3], evidence)


def ranked(window: Window, loads: Mapping[Owner, float], describe: Callable[[Owner], str]) -> list[Culprit]:
    """The owners of these loads, heaviest first."""
    owners = sorted(loads, key=lambda owner: (-loads[owner], owner))
    return [culprit(window, owner, describe(owner)) for owner in owners]


def for_version(window: Window, history: History, otherwise: Advice) -> list[Advice]:
    """The advice for each Nomad version on this host."""
    advice = []
    for version in window.nomad_versions:
        _, cause, remedy = max(entry for entry in history if entry[0] <= version)
        advice.append(Advice(cause.format(nomad=f"Nomad {'.'.join(map(str, version))}"), remedy))
    return advice or [otherwise]
