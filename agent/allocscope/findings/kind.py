"""What defines a kind of finding, and what its rule works with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from allocscope.findings.finding import Advice, Culprit, Finding, Party
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.owner import Job, Owner, Role
from allocscope.model.window import AllocationNames, Window

# One period of Nomad's state snapshot, which is fixed at 60 s, and time for its commits to end.
WINDOW_SECONDS = 65
# A rate needs this many events: one `curl` or `ps` in a short window is not polling.
REPEATS = 4
# Each job that has a trouble of its own gets a series, up to this many.
MOST_JOBS = 10

# A load can be charged to a job as a whole, where its allocations are not known.
Bearer = Owner | Job
_Bearer = TypeVar("_Bearer", bound=Bearer)
# Sums a load over the owners that are being described.
Summer = Callable[[Mapping[_Bearer, float]], float]


class Limit(NamedTuple):
    name: str
    default: float
    # What follows the number in the runbook.
    meaning: str


class Inquiry:
    """One window, as the operator's limits and silences for one kind have it."""

    def __init__(
        self, window: Window, limits: Mapping[str, float], silenced: Collection[tuple[str, str]]
    ) -> None:
        self.window = window
        self.changed_limits = limits
        self.silenced = silenced

    def limit(self, limit: Limit) -> float:
        return self.changed_limits.get(limit.name, limit.default)

    def times_over(self, events: float, per_second: Limit) -> float:
        """A rate as a multiple of its limit, or zero if there were too few events to call it a rate."""
        return events / self.window.seconds / self.limit(per_second) if events >= REPEATS else 0

    def heeded(self, loads: Mapping[_Bearer, float]) -> dict[_Bearer, float]:
        """Without the jobs for which this kind is silenced."""
        return {each: load for each, load in loads.items() if self._names(each)[:2] not in self.silenced}

    def by_party(self, loads: Mapping[_Bearer, float]) -> list[dict[_Bearer, float]]:
        """The loads of each job, and of each owner that has none."""
        parties: dict[object, dict[_Bearer, float]] = {}
        for bearer, load in loads.items():
            names, owner = self._names(bearer), _owner(bearer)
            key = names[:2] if names.nomad_job else owner.alloc_id or owner
            parties.setdefault(key, {})[bearer] = load
        return list(parties.values())

    def reaching(self, loads: Mapping[_Bearer, float], lowest: float) -> dict[_Bearer, float]:
        """The loads of those parties whose loads add up to this much."""
        parties = (party for party in self.by_party(loads) if sum(party.values()) >= lowest)
        return {bearer: load for party in parties for bearer, load in party.items()}

    def rank(
        self,
        loads: Mapping[_Bearer, float],
        describe: Callable[[Summer[_Bearer]], str],
        whole: float = 0,
        role: Role = "task",
        pids: Mapping[Owner, int] | None = None,
    ) -> list[Party]:
        """Sums the loads by job, heaviest first. Shares are of `whole`, or else of all these loads.

        `role` is for loads that are charged to a job as a whole. `pids` are known better to the rule.
        """
        whole = max(whole, sum(loads.values())) or 1

        def evidence(bearers: Collection[_Bearer]) -> str:
            return describe(lambda load: sum(load.get(bearer, 0) for bearer in bearers))

        def member(bearer: _Bearer) -> Culprit:
            owner, names = _owner(bearer, role), self._names(bearer)
            pid = (pids or {}).get(owner) or self.window.pid(self._main_tasks.get(owner, owner))
            return Culprit(*owner, pid, *names[:3], evidence([bearer]), loads[bearer] / whole)

        parties = []
        for party in self.by_party(loads):
            bearers = sorted(party, key=lambda bearer: (-loads[bearer], bearer))
            name, members = self._name(bearers[0]), [member(bearer) for bearer in bearers]
            parties.append(Party(name, sum(party.values()) / whole, evidence(bearers), members))
        return sorted(parties, key=lambda party: (-party.share, party.name))

    def advice_by_job(self, causes: Mapping[Owner, str], advice: Mapping[str, Advice]) -> list[Advice]:
        """The advice for each of these causes, in their order. Where they differ, each says whose it is."""
        jobs: dict[str, dict[str, None]] = {}
        for owner, cause in causes.items():
            jobs.setdefault(cause, {})[self._name(owner)] = None
        if len(jobs) == 1:
            return [advice[cause] for cause in jobs]
        return [
            advice[cause]._replace(cause=f"For {listed(list(names))}: {advice[cause].cause}")
            for cause, names in jobs.items()
        ]

    @cached_property
    def _main_tasks(self) -> dict[Owner, Owner]:
        """For what is charged to an allocation as a whole, its oldest task gives the PID."""
        tasks = sorted((pids, task) for task, pids in self.window.pids.items() if task.role == "task")
        return {Owner("task", task.alloc_id): task for _, task in reversed(tasks)}

    def _name(self, bearer: Bearer) -> str:
        owner = _owner(bearer)
        return self._names(bearer).job_name or owner.alloc_id[:8] or owner.process or owner.role

    def _names(self, bearer: Bearer) -> AllocationNames:
        return (
            AllocationNames(*bearer) if isinstance(bearer, Job) else self.window.allocation(bearer.alloc_id)
        )


class Kind(NamedTuple):
    name: str
    # What is wrong, in a few words that name nobody.
    title: str
    # Each value of the label `cause`, with its meaning.
    causes: Mapping[str, str]
    limits: Sequence[Limit]
    rule: Callable[[Inquiry], Finding | None]
    # Without one of these, finding nothing means unknown and not healthy.
    needs: Sequence[Metric]
    # Without one of these it is judged only in part, which a note says.
    wants: Sequence[Metric] = ()
    # Any other reason why finding nothing would mean unknown.
    blind: Callable[[Window], str | None] = lambda window: None
    # Whether each job is judged by itself, and not for its part in a load on the whole node.
    each_job: bool = False
    # The causes that are single events. The agent goes on serving them for a while, and they alert at once.
    events: Collection[str] = ()
    # How long any other cause must last before its alert fires.
    alert_after: str = "10m"
    # Kinds that can bring this one about. If one of them names the same culprit, the two are one story.
    follows: Sequence[str] = ()


def unmeasured_tasks(window: Window) -> str | None:
    """The `blind` of kinds that judge tasks. A task that has only just started is given time to be found."""
    if not window.now(metrics.TASK_UNMEASURED, node=True).total():
        return None
    tasks = window.now(metrics.TASK_UNMEASURED).by_owner().keys()
    earlier = Window(window.samples[(len(window.samples) - 1) // 2]).now(metrics.TASK_UNMEASURED).by_owner()
    jobs = sorted({window.allocation(task.alloc_id).job_name or task.task for task in tasks & earlier.keys()})
    return f"tasks of {listed(jobs)} are not measured (see 'allocscope check')" if jobs else None


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _owner(bearer: Bearer, role: Role = "task") -> Owner:
    return Owner(role) if isinstance(bearer, Job) else bearer
