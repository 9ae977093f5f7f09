"""The sentences of the advice, and the block to paste."""

from collections.abc import Iterable, Iterator

from allocscope.model import units
from allocscope.report.cluster import TaskSpec
from allocscope.report.model import Backtest, TaskAdvice
from allocscope.report.resources import CPU, MEMORY, Resource
from allocscope.report.rule import Need
from allocscope.report.windows import DAY, HOUR, duration_text

_NOT_CUT = "so it used less than it needed and is not cut."
DISTRESS = {
    "throttled": f"Its CPU quota throttled it, {_NOT_CUT}",
    "starved": f"It was starved: it waited long for a CPU, {_NOT_CUT}",
    "thrashing": f"It was thrashing for want of memory, {_NOT_CUT}",
    "restarting": f"It has been restarting in a loop, {_NOT_CUT}",
    "killed": f"It was killed for want of memory (OOM), {_NOT_CUT}",
}
NO_ADVICE = "There is no advice."
FAILED = "A query failed, and what it would have shown may be the busiest time."
CONTESTED = (
    "Prometheus has far more allocations of it than the job wants, on nodes that this Nomad does not know."
    " If they are another cluster's, name this one with --prometheus-label."
)
TOO_FEW = "There are too few samples of its CPU for any advice."
UNDER_A_WEEK = "Its history is shorter than a week, so a weekly peak may be missing."
HARD_LIMIT = "With cpu_hard_limit, cpu is a ceiling, so it is sized to the busiest five minutes."
QEMU = "A virtual machine's memory is its guest's, so it is left alone."
JAVA = "A JVM takes the heap that -Xmx or the limit gives it. Change the two together."
_CLAUSES = {
    "mean": "averaged {}",
    "last day": "used {} in the last day",
    "growth": "has grown steadily to {}",
    "daily peak": "reached {} day after day",
    "weekly peak": "reached {} at the same time each week",
    "peak": "peaked at {}",
}


def rule(headroom: float, min_history: float) -> str:
    return (
        f"Each task is sized for its busiest replica. CPU covers its usual use plus {headroom:g}%, and any"
        " peak that comes daily or weekly. A memory limit covers the highest peak with room to spare."
        f" Nothing is cut from less than {span_text(min_history)} of history, or for a task that was held"
        " back or killed."
    )


def span_text(seconds: float) -> str:
    if seconds >= 2 * DAY or seconds == DAY:
        return units.count(round(seconds / DAY), "day")
    if seconds >= 2 * HOUR or seconds == HOUR:
        return units.count(round(seconds / HOUR), "hour")
    return units.count(round(seconds / 60), "minute") if seconds >= 60 else f"{seconds:g} s"


def reason(needs: Iterable[tuple[Resource, Need]], seconds: float, by_run: bool, killed: bool) -> str:
    clauses = []
    for resource, need in needs:
        share = f"in {need.basis[1:]}% of its runs" if by_run else f"for {need.basis[1:]}% of the time"
        clauses.append(
            _CLAUSES.get(need.basis, f"stayed within {{}} {share}").format(resource.text(max(need.use, 1)))
        )
    if not clauses:
        return "It was killed before its use was measured." if killed else "Its use was not measured."
    *first, last = dict.fromkeys([*clauses, *["was killed at its limit"] * killed])
    story = f"{', '.join(first)} and {last}" if first else last
    return f"Over {span_text(seconds)} {'it' if by_run else 'its busiest replica'} {story}."


def unmeasured(resource: Resource, task: TaskSpec) -> str:
    perhaps = "; its runs may be too brief to measure" if task.ends else ""
    return f"There is no data on its {resource.title}{perhaps}."


def missing(measured: int, expected: int) -> str:
    return f"Prometheus has only {measured:,} of its {expected:,} allocations, so it is not cut."


def too_little(min_history: float, runs: int) -> str:
    also = f" and {runs} runs" if runs else ""
    return f"There is too little history for a cut, which takes {span_text(min_history)}{also}."


def cores(task: TaskSpec) -> str:
    return f"It reserves {units.count(task.cores, 'whole core')}, which the report leaves alone."


def rare_peak(mhz: float) -> str:
    return f"It has reached {CPU.text(mhz)}, but too seldom to reserve for. A full node would slow that down."


def backtest(resource: Resource, test: Backtest) -> str:
    periods = {None: "runs", HOUR: "hours"}.get(test.step) or f"steps of {duration_text(test.step or 0)}"
    return (
        f"The earlier history alone gives {resource.text(test.value)}. Use passed that in {test.passed:,} of"
        f" the {test.tried:,} later {periods}, and peaked at {resource.text(test.highest)}."
    )


def backtests(task: TaskAdvice) -> Iterator[tuple[str, str]]:
    for name, resource, advice in (
        ("cpu", CPU, task.cpu),
        ("memory", MEMORY, task.memory),
        ("memory_max", MEMORY, task.memory_max),
    ):
        if advice.backtest:
            yield name, backtest(resource, advice.backtest)


def block(task: TaskAdvice) -> str | None:
    """The whole resources block, with what has no advice as it is today. None if nothing changes."""
    if not task.changes:
        return None
    spec, memory, memory_max = task.spec, task.memory.after, task.memory_max.after
    # Nomad refuses a memory_max below memory, even where it ignores it.
    if memory and memory_max and 0 < memory_max < memory:
        memory_max = None
    cpu = {"cores": spec.cores} if spec.cores else {"cpu": task.cpu.after}
    every = {**cpu, "memory": memory, "memory_max": memory_max, "secrets": spec.secrets}
    values = {name: value for name, value in every.items() if value}
    width = max(map(len, values))
    lines = [f"  {name:<{width}} = {value:.0f}" for name, value in values.items()]
    lines += [f"  # Keep the {name} block that is here." for name in spec.other_blocks]
    return "\n".join(["resources {", *lines, "}"])
