"""What to write in a task's resources block: the rule's figure, where the evidence can bear it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from allocscope.report import rule, wording
from allocscope.report.cluster import NO_LIMIT, Group, TaskSpec
from allocscope.report.demand import Doubt, TaskPool
from allocscope.report.distress import Distress
from allocscope.report.memory import NOMAD_RSS
from allocscope.report.model import Advice, Backtest, History, TaskAdvice
from allocscope.report.resources import (
    CPU,
    LEAST_LIMIT,
    LEAST_MEMORY,
    MEMORY,
    MEMORY_HEADROOM,
    RESOURCES,
    Resource,
)
from allocscope.report.rule import Demand, Need
from allocscope.report.tracks import Mask
from allocscope.report.windows import DAY, MINUTE, Grid

# More CPU is advised from this much history, or this many runs. More memory, from one reading.
RAISE_SECONDS, RAISE_RUNS = 10 * MINUTE, 2
# A cut takes this many measured runs, and this share of all runs.
CUT_RUNS, CUT_RUN_SHARE = 5, 0.75
AFTER_KILL = 1.25
# The back-test learns on this share of the history, if that leaves so many steps on either side.
LEARNING_SHARE, LEAST_TRIED = 2 / 3, 2
_HONOUR_MEMORY_MAX = ("docker", "exec", "exec2", "java", "podman", "raw_exec")
_HIDING = [doubt for doubt in Doubt if doubt.hides_use]

Rule = Callable[[Demand], Need]


@dataclass(frozen=True)
class Policy:
    headroom: float
    min_history: float
    least_cpu: int


@dataclass
class Evidence:
    pools: Mapping[Resource, TaskPool]
    distress: Distress = field(default_factory=Distress)
    # Set where some of the group's allocations are known to be missing: the warning that says so.
    missing: str = ""


def no_advice(task: TaskSpec, basis: str, warning: str) -> TaskAdvice:
    cpu, memory, memory_max = (Advice(each, None, basis) for each in (task.cpu, task.memory, task.memory_max))
    return TaskAdvice(task, cpu, memory, memory_max, wording.NO_ADVICE, [warning])


def advise(group: Group, task: TaskSpec, evidence: Evidence, policy: Policy) -> TaskAdvice:
    return _Adviser(group, task, evidence, policy).advise()


class _Adviser:
    def __init__(self, group: Group, task: TaskSpec, evidence: Evidence, policy: Policy) -> None:
        self.group, self.task, self.policy = group, task, policy
        self.distress, self.missing = evidence.distress, evidence.missing
        self.pools = {each: pool for each, pool in evidence.pools.items() if pool.measured.any()}
        self.needs: list[tuple[Resource, Need]] = []
        self.warnings = [wording.DISTRESS[kind] for kind in sorted(self.distress.kinds)]
        self.warnings += [self.missing] if self.missing else []
        for resource in RESOURCES:
            if pool := self.pools.get(resource):
                self.warnings += [doubt.value.format(resource.title) for doubt in pool.doubts]
            else:
                self.warnings.append(wording.unmeasured(resource, task))

    def advise(self) -> TaskAdvice:
        cpu = self._cpu()
        memory, memory_max, if_oversubscribed = self._memory()
        seconds = max((self._seconds(resource) for resource in self.pools), default=0)
        cut = any(each.change < 0 for each in (cpu, memory))
        if cut and seconds < (rule.WEEK_DAYS - 0.5) * DAY:
            self.warnings.append(wording.UNDER_A_WEEK)
        return TaskAdvice(
            self.task,
            cpu,
            memory,
            memory_max,
            wording.reason(self.needs, seconds, self.task.ends, "killed" in self.distress.kinds),
            list(dict.fromkeys(self.warnings)),
            if_oversubscribed,
            {resource: _history(pool) for resource, pool in self.pools.items()},
        )

    def _cpu(self) -> Advice:
        task, headroom = self.task, self.policy.headroom
        sizing: Rule = partial(rule.reservation, share=CPU.share, headroom=headroom)
        if not (pool := self.pools.get(CPU)):
            return Advice(task.cpu, None, "no data")
        if task.cores:
            self.needs.append((CPU, sizing(pool.demand)))
            self.warnings.append(wording.cores(task))
            return Advice(task.cpu, None, "reserved cores")
        if task.cpu_hard_limit:
            sizing = partial(rule.ceiling, headroom=headroom)
            self.warnings.append(wording.HARD_LIMIT)
        mean = float(np.nanmean(pool.demand.levels))
        advice = self._decide(CPU, task.cpu, sizing, self.policy.least_cpu, too_low=mean)
        if task.ends:
            enough = pool.runs - pool.doubtful_runs >= RAISE_RUNS or int(pool.measured.sum()) > RAISE_RUNS
        else:
            enough = self._seconds(CPU) >= min(RAISE_SECONDS, self.policy.min_history)
        if advice.value is not None and not enough:
            self.warnings.append(wording.TOO_FEW)
            return Advice(task.cpu, None, "too few samples")
        if advice.value and advice.change < 0 and (peak := np.nanmax(pool.demand.peaks)) > 2 * advice.value:
            self.warnings.append(wording.rare_peak(float(peak)))
        return advice

    def _memory(self) -> tuple[Advice, Advice, int | None]:
        """`memory`, `memory_max`, and what `memory` could be if oversubscription were turned on."""
        task, pool = self.task, self.pools.get(MEMORY)
        unchanged = Advice(task.memory_max, None, "no oversubscription")
        if task.driver == "qemu":
            self.warnings.append(wording.QEMU)
            return Advice(task.memory, None, "a virtual machine"), unchanged, None
        if task.memory is None:
            return Advice(None, None, "no data"), unchanged, None
        if task.driver == "java":
            self.warnings.append(wording.JAVA)
        can_burst = task.driver in _HONOUR_MEMORY_MAX
        bursts = bool(can_burst and self.group.oversubscribed)
        in_force: float = task.memory
        if bursts and task.memory_max:
            in_force = math.inf if task.memory_max == NO_LIMIT else task.memory_max
        least = max(LEAST_MEMORY, task.secrets)
        killed_at = in_force if math.isinf(self.distress.killed_at) else self.distress.killed_at
        after_kill = AFTER_KILL * killed_at if killed_at < math.inf else 0
        least_limit = MEMORY.rounded(after_kill, max(least, int(min(LEAST_LIMIT, in_force))))
        too_low = max(least_limit, rule.LIMIT_MARGIN * float(np.nanmax(pool.demand.peaks)) if pool else 0)
        shared: Rule = partial(rule.reservation, share=MEMORY.share, headroom=MEMORY_HEADROOM)
        mean = float(np.nanmean(pool.demand.levels)) if pool else 0

        # Room for page cache is a precaution for a new limit. A task that does well without needs none.
        spare = 0 if self.distress.kinds & {"killed", "thrashing"} else rule.CACHE_MB
        safe = max(too_low, rule.limit(pool.demand).amount - spare if pool else 0)

        if not bursts:
            possible = self._decide(MEMORY, task.memory, shared, least, mean, hypothetical=True).value
            memory = self._decide(MEMORY, task.memory, rule.limit, least_limit, too_low)
            if memory.change > 0 and task.memory >= safe:
                memory = memory._replace(value=task.memory, basis="close enough")
            frees = can_burst and possible is not None and possible < (memory.value or task.memory)
            return memory, unchanged, possible if frees else None

        memory = self._decide(MEMORY, task.memory, shared, least, mean)
        limit = self._decide(MEMORY, in_force, rule.generous_limit, least_limit, too_low)
        if in_force == math.inf:
            return memory, Advice(NO_LIMIT, None, "no limit"), None
        if not memory.change and in_force >= safe:
            # A limit that is safe gains nothing from a change of its own.
            kept = task.memory_max if memory.value else None
            return (
                memory,
                Advice(task.memory_max, kept, "close enough" if memory.value else memory.basis),
                None,
            )
        if limit.value is None and not memory.change:
            return memory, limit._replace(current=task.memory_max), None
        highest = max(limit.value or int(in_force), memory.value or task.memory)
        return memory, limit._replace(current=task.memory_max, value=highest), None

    def _decide(
        self,
        resource: Resource,
        current: float | None,
        sizing: Rule,
        least: int,
        too_low: float,
        *,
        hypothetical: bool = False,
    ) -> Advice:
        """`too_low` is what the current value must reach to be left as it is."""
        if current is None:
            return Advice(None, None, "no data")
        if not (pool := self.pools.get(resource)):
            # A task may be killed before any scrape sees it.
            after_kill = "killed" in self.distress.kinds and least > current
            return Advice(current, least, "killed") if after_kill else Advice(current, None, "no data")

        def figure(steps: Demand) -> int:
            return resource.rounded(sizing(steps).amount, least)

        need = sizing(pool.demand)
        self.needs += [(resource, need)] * (not hypothetical)
        value = resource.rounded(need.amount, least)
        trusted = pool.measured & ~pool.doubted(*_HIDING)
        # Steps in which use was hidden would dilute a percentile.
        if trusted.any() and (trusted != pool.measured).any():
            value = max(value, figure(pool.only(trusted)))
        if NOMAD_RSS.name in pool.sources and value < current:
            value = int(min(current, resource.rounded(value + self.distress.mapped, least)))
        if value > current and Doubt.UPPER_BOUND in pool.doubts:
            # Page cache fills any limit, so it is no reason to raise one.
            exact = pool.measured & ~pool.doubted(Doubt.UPPER_BOUND)
            if (value := figure(pool.only(exact)) if exact.any() else least) <= current:
                return Advice(current, None, "upper bound")
        if value < current and (obstacle := self._against_a_cut(resource, trusted)):
            if obstacle == "too little history" and not hypothetical:
                self.warnings.append(wording.too_little(self.policy.min_history, CUT_RUNS * self.task.ends))
            return Advice(current, None, obstacle)
        basis = "killed" if "killed" in self.distress.kinds and value == least > need.amount else need.basis
        if not resource.matters(current, value) and current >= too_low:
            value, basis = int(current), "close enough"
        return Advice(current, value, basis, None if hypothetical else _backtest(pool.demand, figure))

    def _against_a_cut(self, resource: Resource, trusted: Mask) -> str:
        pool = self.pools[resource]
        if self.distress.kinds:
            return min(self.distress.kinds)
        if self.missing:
            return "partly measured"
        if self.task.ends:
            sound = pool.runs - pool.doubtful_runs
            if sound < CUT_RUN_SHARE * pool.runs:
                return "partly measured"
            too_little = sound < CUT_RUNS or self._seconds(resource) < self.policy.min_history
            return "too little history" if too_little else ""
        hidden = pool.doubted(*_HIDING)
        latest = np.flatnonzero(pool.measured | hidden)[-1]
        if self._seconds(resource) < self.policy.min_history:
            return "too little history"
        if hidden[latest] or np.count_nonzero(trusted) * pool.demand.step < self.policy.min_history:
            return "partly measured"
        return ""

    def _seconds(self, resource: Resource) -> int:
        """How much history there is. For runs, that is the time from the first to the last."""
        pool = self.pools[resource]
        steps = np.flatnonzero(pool.measured)
        seconds = int(steps[-1] - steps[0] + 1 if self.task.ends else len(steps)) * pool.demand.step
        # Memory is read in long steps, of which a young task has filled only a part.
        finer = CPU in self.pools and self.pools[CPU].demand.step < pool.demand.step
        return min(seconds, self._seconds(CPU)) if finer else seconds


def _backtest(demand: Demand, figure: Callable[[Demand], int]) -> Backtest | None:
    steps = np.flatnonzero(~np.isnan(demand.levels))
    learned = round(len(steps) * LEARNING_SHARE)
    if min(learned, len(steps) - learned) < LEAST_TRIED:
        return None
    split = int(steps[learned])
    value = figure(demand.part(slice(0, split)))
    later = rule.known(demand.peaks[split:])
    return Backtest(
        value,
        passed=int(np.count_nonzero(later > value)),
        tried=len(later),
        highest=float(later.max()),
        step=None if demand.by_run else demand.step,
        later_seconds=(len(demand.levels) - split) * demand.step,
    )


def _history(pool: TaskPool) -> History:
    """From its first reading on, so that a young task fills its chart."""
    demand = pool.demand
    peaks = demand.peaks[int(pool.measured.argmax()) :]
    grid = Grid(0, demand.step, len(peaks))
    line = np.fmax.reduceat(peaks, grid.point_starts())
    return History(grid.span, grid.step * grid.steps_per_point, line, sorted(pool.sources))
