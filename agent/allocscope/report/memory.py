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
from allocscope.report.spelling import NOMAD
from allocscope.report.tracks import Mask, tracks_of

# By allocation, then task.
TaskReadings = dict[str, dict[str, Readings]]


class MemorySource(NamedTuple):
    name: str
    # They are added up.
    metrics: tuple[str, ...]
    # What a reader should know of a figure from it.
    caveat: str = ""
    has_cache: bool = False


_BETWEEN = "misses peaks between scrapes"
PEAK = MemorySource("allocscope peak", (ours(metrics.MEMORY_PEAK),))
NOMAD_RSS = MemorySource("nomad rss", (NOMAD + "memory_rss",), f"{_BETWEEN}, and files in tmpfs")
# In order of preference.
MEMORY_SOURCES = (
    PEAK,
    MemorySource("allocscope unreclaimable", (ours(metrics.MEMORY_UNRECLAIMABLE),), _BETWEEN),
    MemorySource(
        "allocscope processes",
        (ours(metrics.MEMORY_ANON), ours(metrics.MEMORY_SHARED)),
        f"{_BETWEEN}, and files in tmpfs that are not mapped",
    ),
    NOMAD_RSS,
    MemorySource(
        "allocscope rss",
        (ours(metrics.MEMORY_RSS),),
        f"includes mapped files, and {_BETWEEN}",
        has_cache=True,
    ),
    MemorySource(
        "nomad usage",
        (NOMAD + "memory_usage",),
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
        template = " + ".join(f"max_over_time(${metric}[{plan.grid.step}s])" for metric in source.metrics)
        series = plan.ask(prometheus, template, wanted)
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
