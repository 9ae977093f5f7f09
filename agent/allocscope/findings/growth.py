"""Tells steady growth from a single jump, and how long it can go on."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TypeVar

from allocscope.model.sample import Sample
from allocscope.model.units import duration
from allocscope.model.window import Window

_Key = TypeVar("_Key")
# A window is looked at in up to this many steps. Growth must last for half of them, up to its end.
_STEPS = 6
# A step counts as growth if it reaches this part of the mean pace, so one jump among trickles is none.
_EVEN = 0.2


def growth(window: Window, read: Callable[[Sample], Mapping[_Key, float]]) -> dict[_Key, float]:
    """By how much each figure has been rising in a second. Those that no longer rise are left out."""
    samples = [window.last]
    for sample in reversed(window.samples):
        if samples[-1].time - sample.time > 0.7 * (window.end - window.start) / _STEPS:
            samples.append(sample)
    readings = [(sample.time, read(sample)) for sample in samples]
    needed = min(len(readings) - 1, _STEPS // 2)
    rates = {}
    for key, latest in readings[0][1].items():
        slowest = float("inf")
        for steps, ((end, later), (start, earlier)) in enumerate(pairwise(readings), 1):
            if key not in earlier:
                break
            slowest = min(slowest, (later[key] - earlier[key]) / (end - start))
            mean = (latest - earlier[key]) / (window.end - start)
            if slowest <= 0:
                break
            if steps >= needed and slowest >= _EVEN * mean:
                rates[key] = mean
    return rates


def time_left(seconds: float | None, until: str) -> str:
    """A sentence to append, or nothing if the time is not known."""
    return "" if seconds is None else f" At this pace {until} in {duration(max(seconds, 0))}."
