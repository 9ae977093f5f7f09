"""The metrics that tell CPU use, and the PromQL that reads them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from allocscope.model import metrics

ALLOC_INFO = metrics.PREFIX + metrics.ALLOC_INFO.name
NODE_INFO = metrics.PREFIX + metrics.NODE_INFO.name
CORE_HERTZ = metrics.PREFIX + metrics.CORE_HERTZ.name
_PROBE_UP = metrics.PREFIX + metrics.PROBE_UP.name
_NOMAD = "nomad_client_allocs_cpu_"
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")
# How far back PromQL looks for a series' value, by default.
LOOKBACK = 300


class Source(NamedTuple):
    name: str
    use: str
    reserved: str
    reserved_per_mhz: float = 1


ALLOCSCOPE = Source(
    "allocscope", metrics.PREFIX + metrics.CPU_SECONDS.name, metrics.PREFIX + metrics.CPU_RESERVED.name, 1e6
)
TICKS = Source("nomad ticks", _NOMAD + "total_ticks", _NOMAD + "allocated")
PERCENT = Source("nomad percent", _NOMAD + "total_percent", _NOMAD + "allocated")
# In order of preference. allocscope counts every cycle, where Nomad samples the second before a scrape.
SOURCES = (ALLOCSCOPE, TICKS, PERCENT)


class Scrapes(NamedTuple):
    """Scrape intervals in seconds, which may differ between nodes."""

    shortest: int
    longest: int


def literal(text: str) -> str:
    """JSON's escapes are among PromQL's."""
    return json.dumps(text, ensure_ascii=False)


def selector(metric: str, labels: Mapping[str, str], ids: Sequence[str] = ()) -> str:
    matchers = [f"{name}={literal(value)}" for name, value in labels.items()]
    if ids:
        # Prometheus looks plain alternatives up in its index. re.escape's `\-` would make it scan instead.
        pattern = "|".join(_SPECIAL.sub(lambda found: "\\" + found[0], alloc_id) for alloc_id in ids)
        matchers.append(f"alloc_id=~{literal(pattern)}")
    return f"{metric}{{{','.join(matchers)}}}"


@dataclass(frozen=True)
class Queries:
    """Each query gives a value per task of the allocations, for the step that ends when it is evaluated."""

    source: Source
    labels: Mapping[str, str]
    step: int
    scrapes: Scrapes

    def use(self, ids: Sequence[str]) -> str:
        own = {"role": "task"} if self.source is ALLOCSCOPE else {}
        return selector(self.source.use, {**self.labels, **own}, ids)

    def mean(self, ids: Sequence[str]) -> str:
        if self.source is ALLOCSCOPE:
            # One scrape more than the step, or the increase between two steps would count in neither.
            return f"rate({self.use(ids)}[{self.step + self.scrapes.longest}s])"
        return f"avg_over_time({self.use(ids)}[{self.step}s])"

    def peak(self, ids: Sequence[str]) -> str:
        if self.source is ALLOCSCOPE:
            return self._scrape_by_scrape("max", self._latest_rate(ids))
        return f"max_over_time({self.use(ids)}[{self.step}s])"

    def careful_mean(self, ids: Sequence[str]) -> str:
        """Right also where `mean` is not: beside a NaN, and in a step that a task lived only part of."""
        return self._scrape_by_scrape("avg", self._sound_readings(ids))

    def careful_peak(self, ids: Sequence[str]) -> str:
        return self._scrape_by_scrape("max", self._sound_readings(ids))

    def reserved(self, ids: Sequence[str]) -> str:
        return f"max_over_time({self._reserved(ids)}[{self.step}s])"

    def idle(self, ids: Sequence[str]) -> str:
        """allocscope serves no counter for a task that has used nothing since allocscope started."""
        measuring = selector(_PROBE_UP, {**self.labels, "probe": "usage"})
        return (
            f"0 * ({self._reserved(ids)} > 0) and ignoring (alloc_id, task, probe, hook) ({measuring} == 1)"
            f" unless on (alloc_id) {self.use(ids)}"
        )

    def core_hertz(self, _: Sequence[str]) -> str:
        return f"max_over_time({selector(CORE_HERTZ, self.labels)}[{self.step + self.scrapes.longest}s])"

    def _reserved(self, ids: Sequence[str]) -> str:
        return selector(self.source.reserved, self.labels, ids)

    def _latest_rate(self, ids: Sequence[str]) -> str:
        return f"irate({self.use(ids)}[{max(LOOKBACK, 3 * self.scrapes.longest)}s])"

    def _sound_readings(self, ids: Sequence[str]) -> str:
        if self.source is not ALLOCSCOPE:
            return f"{self.use(ids)} >= 0 < Inf"
        # A counter is served, standing still, for five minutes after its task ends. The reservation is not.
        ended = f"max_over_time({self._reserved(ids)}[15m]) > 0 unless {self._reserved(ids)} > 0"
        return f"{self._latest_rate(ids)} >= 0 < Inf and {self.use(ids)} unless on (alloc_id, task) ({ended})"

    def _scrape_by_scrape(self, function: str, readings: str) -> str:
        # A millisecond short: Prometheus 2 would count a point on the border in both steps.
        return f"{function}_over_time(({readings})[{self.step * 1000 - 1}ms:{self.scrapes.shortest}s])"
