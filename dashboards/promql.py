"""PromQL that the dashboards and the rules share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Metric
from allocscope.model.owner import OVERHEAD_ROLES

# One scraped allocscope. Joins name these two labels, so that further target labels do no harm.
TARGET = "job, instance"
JOB = "namespace, nomad_job"
GROUP = f"{JOB}, task_group"
# The target labels by which stores usually tell Nomad clusters apart.
CLUSTER_LABELS = ("cluster", "env", "environment", "region")


def one_of(label: str, values: Sequence[str]) -> str:
    return f'{label}=~"{"|".join(values)}"'


TASK = 'role="task"'
EXECUTOR = 'role="executor"'
AGENT = 'role="agent"'
OVERHEAD = one_of("role", OVERHEAD_ROLES)
STATEDB = 'file="state.db"'
TERMINAL = 'allocs="terminal"'


class Lookback(NamedTuple):
    """The time that a query looks back over."""

    duration: str
    seconds: str
    # Pins the window to the end of a graph, so that every step of it gives the same answer.
    pinned: bool = False

    @classmethod
    def of(cls, seconds: int) -> "Lookback":
        return cls(f"{seconds // 60}m" if seconds % 60 == 0 else f"{seconds}s", str(seconds))

    def over(self, selector: str) -> str:
        return f"{selector}[{self.duration}]" + (" @ end()" if self.pinned else "")

    def rate(self, selector: str) -> str:
        return f"rate({self.over(selector)})"

    def mean(self, selector: str) -> str:
        """A gauge's average, with the time before it appeared counted as zero, as rate() does."""
        steps = f"[{self.duration}:5s]"
        return f"sum_over_time({selector}{steps}) / scalar(count_over_time(vector(1){steps}))"

    def gauge(self, selector: str) -> str:
        """The current value; for a pinned window the highest, which keeps series that have ended."""
        return f"max_over_time({self.over(selector)})" if self.pinned else selector

    def value(self, metric: Metric, selector: str) -> str:
        return self.rate(selector) if metric.kind == "counter" else self.gauge(selector)


RECENT = Lookback.of(300)


@dataclass(frozen=True)
class Scope:
    """Writes selectors that are limited to some targets and, at the job level, to some jobs."""

    targets: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()

    def series(self, name: str, *matchers: str) -> str:
        inside = ", ".join((*self.targets, *matchers))
        return f"{name}{{{inside}}}" if inside else name

    def plain(self, metric: Metric, *matchers: str) -> str:
        """A metric under its own name: for one that is charged to owners, its per-owner series."""
        return self.series(PREFIX + metric.name, *matchers)

    def node(self, metric: Metric, *matchers: str) -> str:
        return self.series(f"{PREFIX}node_{metric.name}", *matchers)

    def job(self, metric: Metric, *matchers: str) -> str:
        name = f"job_{metric.name}" if metric.owner_labels else metric.name
        return self.series(PREFIX + name, *self.jobs, *matchers)

    def buckets(self, metric: Metric, *matchers: str) -> str:
        return self.series(f"{PREFIX}{metric.name}_bucket", *matchers)

    def once(self, expression: str) -> str:
        """Where several targets report the same Nomad node, keeps one, so that sums count the node once."""
        nodes = self.plain(metrics.NODE_INFO)
        spare = f"{nodes} unless on ({TARGET}) topk by (node_id) (1, {nodes})"
        return f"({expression}) unless on ({TARGET}) ({spare})"

    def total(self, expression: str, by: str = "") -> str:
        return f"sum by ({by}) ({self.once(expression)})" if by else f"sum({self.once(expression)})"

    def measuring(self, metric: Metric) -> str:
        """The targets that measure a metric. Only there does the lack of a series mean zero."""
        if not metric.probe:
            return self.plain(metrics.BUILD_INFO)
        works = self.plain(metrics.PROBE_UP, f'probe="{metric.probe}"')
        left_out = self.plain(metrics.UNMEASURED_INFO, f'metric="{metric.name}"')
        renamed = self.node(metrics.CPU_SECONDS, 'exported_role!=""')
        return f"({works} == 1 unless on ({TARGET}) ({left_out} or {renamed}))"

    def hertz(self, cores: str, window: Lookback = RECENT) -> str:
        """CPU seconds per second in Nomad's unit, by the figure of each node."""
        per_core = window.gauge(self.plain(metrics.CORE_HERTZ))
        return f"{cores} * on ({TARGET}) group_left () max by ({TARGET}) ({per_core})"

    def measured_whole(self, expression: str) -> str:
        """Leaves out a task group on the nodes where one of its tasks is not measured."""
        return f"({expression}) unless on ({TARGET}, {GROUP}) {self.job(metrics.TASK_UNMEASURED)} > 0"

    def megahertz_used(self, by: str = "", window: Lookback = RECENT) -> str:
        cores = window.rate(self.job(metrics.CPU_SECONDS, TASK))
        return f"({self.total(self.measured_whole(self.hertz(cores)), by)} / 1e6)"

    def megahertz_reserved(self, by: str = "", *, averaged: bool = True) -> str:
        """Only where the use is known in MHz too, so that the two can be compared."""
        reserved = self.job(metrics.CPU_RESERVED)
        hertz = RECENT.mean(reserved) if averaged else reserved
        clocks, measuring = self.plain(metrics.CORE_HERTZ), self.measuring(metrics.CPU_SECONDS)
        # Agents of 0.1.0 do not say which tasks they measure, but have counted memory for each that they do.
        seen = self.job(metrics.MEMORY_ANON, TASK)
        known = f"{hertz} and on ({TARGET}) {clocks} and on ({TARGET}) {measuring}"
        comparable = f"{known} and on ({TARGET}, {GROUP}) {seen}"
        return f"({self.total(self.measured_whole(comparable), by)} / 1e6)"

    def events(self, counter: str, window: Lookback) -> str:
        """How much a counter of rare events rose, in whole numbers; a series that did not is left out.

        A series appears with its first event already counted, which increase() misses. That first value
        counts if the target was scraped without the series earlier in the window, or if allocscope itself
        started within it. It does not when Prometheus has only just begun to look.
        """
        samples, before = window.over(counter), f"{counter} offset {window.duration}"
        scrapes = self.plain(metrics.BUILD_INFO)
        started = self.series("process_start_time_seconds")
        missed_a_scrape = (
            f"{counter} and count_over_time({samples}) < on ({TARGET}) group_left () "
            f"max by ({TARGET}) (count_over_time({window.over(scrapes)}))"
        )
        cases = (
            f"round(increase({samples})) and resets({samples}) > 0",
            f"{counter} and on ({TARGET}) {started} > time() - {window.seconds}",
            f"max_over_time({samples}) unless {before} and on ({TARGET}) {scrapes} offset {window.duration}",
            f"{missed_a_scrape} unless {before}",
            f"max_over_time({samples}) - ({before} or min_over_time({samples}))",
        )
        return "(\n  " + "\n  or ".join(f"({case})" for case in cases) + "\n) > 0"


class OneTarget(Scope):
    """A scope whose matchers select a single target, which so has no double."""

    def once(self, expression: str) -> str:
        return expression


def labelled(expression: str, **labels: str) -> str:
    """Gives every series these fixed labels."""
    for name, text in labels.items():
        expression = f'label_replace({expression}, "{name}", "{text}", "", "")'
    return expression


def copied(expression: str, source: str, to: str) -> str:
    """Copies a label where it is set."""
    return f'label_replace({expression}, "{to}", "$1", "{source}", "(.+)")'


def shortened(expression: str) -> str:
    """Adds `alloc`: the first eight characters of the id, as Nomad's own commands show it."""
    return f'label_replace({expression}, "alloc", "$1", "alloc_id", "(.{{8}}).*")'


def memory_held(select: Callable[..., str], by: str) -> str:
    """What counts against a task's reservation: by its cgroup, or where it has none by its processes."""
    anonymous, shared = select(metrics.MEMORY_ANON, TASK), select(metrics.MEMORY_SHARED, TASK)
    of_processes = f"sum by ({by}) ({anonymous} or {labelled(shared, part='shared')})"
    return f"max by ({by}) ({select(metrics.MEMORY_UNRECLAIMABLE)} or {labelled(of_processes, part='all')})"


def with_labels(expression: str, on: str, labels: str, info: str, rows: str) -> str:
    """Copies labels from `info`, which has at most one series for each match.

    A series that has no match stays, provided that `rows`, any cheaper expression, has its `on` labels.
    """
    return (
        f"({expression})\n* on ({on}) group_left ({labels}) (({info}) or on ({on}) group by ({on}) ({rows}))"
    )


def sole_pid(processes: str, by: str) -> str:
    """Each owner's PID. An owner with two, such as two agents on a host, gets none rather than a guess."""
    pids = f"group by ({by}, pid) ({processes})"
    return f"{pids} and on ({by}) count by ({by}) ({pids}) == 1"
