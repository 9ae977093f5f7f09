"""The metrics that tell CPU use, and the PromQL that reads them."""

from dataclasses import dataclass
from typing import NamedTuple

from allocscope.model import metrics
from allocscope.report.prometheus import Expression
from allocscope.report.spelling import NOMAD, SAME_ALLOCATION, SAME_TASK, Scope

# How far back PromQL looks for a series' value, by default.
LOOKBACK = 300
# A peak counts for sizing once it lasts this long. A single scrape of Nomad's covers one second.
BURST_SECONDS = 300


def ours(metric: metrics.Metric) -> str:
    return metrics.PREFIX + metric.name


class CpuSource(NamedTuple):
    name: str
    use: str
    reserved: str
    reserved_per_mhz: float = 1


ALLOCSCOPE = CpuSource("allocscope", ours(metrics.CPU_SECONDS), ours(metrics.CPU_RESERVED), 1e6)
TICKS = CpuSource("nomad ticks", NOMAD + "cpu_total_ticks", NOMAD + "cpu_allocated")
PERCENT = CpuSource("nomad percent", NOMAD + "cpu_total_percent", NOMAD + "cpu_allocated")
# In order of preference. allocscope counts every cycle, where Nomad samples the second before a scrape.
SOURCES = (ALLOCSCOPE, TICKS, PERCENT)


class Scrapes(NamedTuple):
    """Scrape intervals in seconds, which may differ between nodes."""

    shortest: int
    longest: int


@dataclass(frozen=True)
class Queries:
    """Each query gives a value per task of the allocations, for the step that ends when it is evaluated."""

    source: CpuSource
    scope: Scope
    step: int
    scrapes: Scrapes

    @property
    def mean(self) -> Expression:
        return self.scope.expression(self._mean(self.step))

    @property
    def peak(self) -> Expression:
        if self.source is ALLOCSCOPE:
            return self._within_step("max", self._latest_rate, self.scrapes.shortest)
        return self.highest(self.source.use)

    @property
    def burst(self) -> Expression:
        """The highest mean over BURST_SECONDS."""
        length = min(max(BURST_SECONDS, self.scrapes.longest), self.step)
        # Prometheus 2 would put a scrape on the border into both means.
        return self._within_step("max", self._mean(length, short_by_ms=1), length)

    @property
    def careful_mean(self) -> Expression:
        """Right also where `mean` is not: beside a NaN, and in a step that a task lived only part of."""
        return self._within_step("avg", self._sound_readings, self.scrapes.shortest)

    @property
    def careful_peak(self) -> Expression:
        return self._within_step("max", self._sound_readings, self.scrapes.shortest)

    @property
    def reserved(self) -> Expression:
        return self.highest(self.source.reserved)

    @property
    def readings(self) -> Expression:
        """How many scrapes saw the task. A counter outlasts its task by minutes; its memory does not."""
        metric = ours(metrics.MEMORY_RSS) if self.source is ALLOCSCOPE else self.source.use
        return self.scope.expression(f"count_over_time(${metric}[{self.step}s])")

    @property
    def idle(self) -> Expression:
        """allocscope serves no counter for a task that has used nothing since allocscope started.

        Nor does it for a task that it cannot measure. 0.1.0 did not say which it measured, but it gave those
        their memory. The helpers' counters show that counters are being stored at all.
        """
        use, measured = self.source.use, ours(metrics.TASK_MEASURED)
        seen = f"${measured} == 1 or ${ours(metrics.MEMORY_RSS)} > 0 or ${ours(metrics.PROCESS_INFO)}"
        return self.scope.expression(
            f"0 * (${self.source.reserved} > 0) unless on ({SAME_TASK}) (${use} or ${measured} == 0)"
            f" and on ({SAME_TASK}) ({seen}) and on ({SAME_ALLOCATION}) $any:{use}"
        )

    @property
    def unmeasured(self) -> Expression:
        return self.scope.expression(f"max_over_time(${ours(metrics.TASK_MEASURED)}[{self.step}s]) == 0")

    def clock(self, metric: metrics.Metric) -> Expression:
        return self.scope.expression(f"max_over_time(${ours(metric)}[{self.step + self.scrapes.longest}s])")

    def highest(self, metric: str) -> Expression:
        return self.scope.expression(f"max_over_time(${metric}[{self.step}s])")

    def _mean(self, seconds: int, short_by_ms: int = 0) -> str:
        if self.source is ALLOCSCOPE:
            # One scrape more than the step, or the increase between two steps would count in neither.
            return f"rate(${self.source.use}[{seconds + self.scrapes.longest}s])"
        return f"avg_over_time(${self.source.use}[{seconds * 1000 - short_by_ms}ms])"

    @property
    def _latest_rate(self) -> str:
        return f"irate(${self.source.use}[{max(LOOKBACK, 3 * self.scrapes.longest)}s])"

    @property
    def _sound_readings(self) -> str:
        use, reserved = f"${self.source.use}", f"${self.source.reserved}"
        if self.source is not ALLOCSCOPE:
            return f"{use} >= 0 < Inf"
        # A counter is served, standing still, for five minutes after its task ends. The reservation is not.
        # A task that was too brief for any scrape to see its reservation shows only as such a counter.
        ended = f"(max_over_time({reserved}[15m]) > 0 or on ({SAME_TASK}) {self._latest_rate} == 0)"
        return (
            f"{self._latest_rate} >= 0 < Inf and {use}"
            f" unless on ({SAME_TASK}) ({ended} unless on ({SAME_TASK}) {reserved} > 0)"
        )

    def _within_step(self, function: str, readings: str, every: int) -> Expression:
        # A millisecond short: Prometheus 2 would count a point on the border in both steps.
        return self.scope.expression(f"{function}_over_time(({readings})[{self.step * 1000 - 1}ms:{every}s])")
