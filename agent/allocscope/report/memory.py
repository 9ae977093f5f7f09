"""Reads the peak memory of each task of a batch of allocations, in MB at each step."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from allocscope.model import metrics
from allocscope.report.demand import BLIND_STEPS, Doubt, Readings
from allocscope.report.plan import Plan
from allocscope.report.prometheus import Prometheus
from allocscope.report.queries import ours
from allocscope.report.resources import MB
from allocscope.report.spelling import NOMAD, SAME_TASK
from allocscope.report.tracks import Mask, tracks_of

# By allocation, then task.
TaskReadings = dict[str, dict[str, Readings]]


class MemorySource(NamedTuple):
    name: str
    # For Scope.expression, with STEP in place of the step.
    template: str
    # What a reader should know of a figure from it.
    caveat: str = ""
    has_cache: bool = False


def _highest(metric: str) -> str:
    return f"max_over_time(${metric}[STEP])"


_BETWEEN = "misses peaks between scrapes"
_ANON, _SHARED, _MEASURED = (
    _highest(ours(each)) for each in (metrics.MEMORY_ANON, metrics.MEMORY_SHARED, metrics.TASK_MEASURED)
)
PEAK = MemorySource("allocscope peak", _highest(ours(metrics.MEMORY_PEAK)))
NOMAD_RSS = MemorySource("nomad rss", _highest(NOMAD + "memory_rss"), f"{_BETWEEN}, and files in tmpfs")
# In order of preference.
MEMORY_SOURCES = (
    PEAK,
    MemorySource("allocscope unreclaimable", _highest(ours(metrics.MEMORY_UNRECLAIMABLE)), _BETWEEN),
    MemorySource(
        "allocscope processes",
        # Shared memory is absent where there is none. 0.1.0 served neither it nor task_measured.
        f"{_ANON} + {_SHARED} or {_ANON} and on ({SAME_TASK}) {_MEASURED}",
        f"{_BETWEEN}, and files in tmpfs that are not mapped",
    ),
    NOMAD_RSS,
    MemorySource(
        "allocscope rss",
        _highest(ours(metrics.MEMORY_RSS)),
        f"includes mapped files, and {_BETWEEN}",
        has_cache=True,
    ),
    MemorySource(
        "nomad usage",
        _highest(NOMAD + "memory_usage"),
        "includes page cache, and so is an upper bound",
        has_cache=True,
    ),
)


def read_memory(
    prometheus: Prometheus, plan: Plan, cpu: Mapping[str, Mapping[str, Readings]]
) -> TaskReadings:
    """`cpu` tells when each task ran. A source is asked only about what those before it lack."""
    size = plan.grid.size
    found: TaskReadings = {alloc_id: {} for alloc_id in cpu}
    lacking = {
        alloc_id: {task: _running(readings) for task, readings in by_task.items()}
        for alloc_id, by_task in cpu.items()
    }
    for source in MEMORY_SOURCES:
        wanted = [
            each for each, by_task in lacking.items() if not found[each] or any(map(np.any, by_task.values()))
        ]
        series = plan.ask(prometheus, source.template.replace("STEP", f"{plan.grid.step}s"), wanted)
        for alloc_id, by_task in tracks_of(series, lambda each: each.values / MB).items():
            for task, track in by_task.items():
                if task not in found[alloc_id]:
                    empty = np.full(size, np.nan)
                    found[alloc_id][task] = Readings(empty, empty, {}, [])
                readings = found[alloc_id][task]
                # A driver that cannot tell the memory publishes 0.
                take = np.isnan(readings.levels) & (track > 0) & (track < np.inf)
                if take.any():
                    np.copyto(readings.levels, track, where=take)
                    readings.sources.append(source.name)
                    if source.has_cache:
                        readings.doubts[Doubt.UPPER_BOUND] = take | readings.doubts.get(
                            Doubt.UPPER_BOUND, False
                        )
                    if task in lacking[alloc_id]:
                        lacking[alloc_id][task] &= ~take
    for alloc_id, by_task_steps in lacking.items():
        for task, steps in by_task_steps.items():
            empty = np.full(size, np.nan)
            readings = found[alloc_id].setdefault(task, Readings(empty, empty, {}, []))
            if np.count_nonzero(steps) >= BLIND_STEPS:
                readings.doubts[Doubt.UNMEASURED] = steps
    return found


def _running(cpu: Readings) -> Mask:
    return ~np.isnan(cpu.levels) | cpu.doubts.get(Doubt.UNMEASURED, False)
