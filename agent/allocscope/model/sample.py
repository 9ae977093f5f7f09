"""One scrape of the agent. Labels stay text until they are asked for, as most never show."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, cast

from allocscope.model.owner import Owner, Role

# Samples with a value that is no finite number do not match, and so count as absent.
_SERIES = re.compile(
    r"^(\w++)(?:\{(.*)\})? (-?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?)\r?$", re.MULTILINE | re.ASCII
)
_LABEL = re.compile(r'\b(\w++)="((?:[^"\\]++|\\.)*+)"', re.ASCII)
_ESCAPE = re.compile(r"\\(.)")
_CACHED_LABEL_SETS = 2**16

Labels = Mapping[str, str]


class Sample(NamedTuple):
    # On the wall clock, in Unix seconds.
    time: float
    # Metric name, then what stands between the braces, then the value.
    series: Mapping[str, Mapping[str, float]]
    # On a clock that is never stepped, for the time between two samples of one run of the agent.
    steady_time: float


def parse(body: bytes, time: float, steady_time: float | None = None) -> Sample:
    series: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, label_text, value in _SERIES.findall(body.decode(errors="replace")):
        series[name][label_text] = float(value)
    return Sample(time, dict(series), time if steady_time is None else steady_time)


@lru_cache(_CACHED_LABEL_SETS)
def labels_of(label_text: str) -> Labels:
    """A label that is absent reads as empty, as it does in Prometheus."""
    pairs = _LABEL.findall(label_text)
    if "\\" in label_text:
        pairs = [(name, _ESCAPE.sub(_unescape, value)) for name, value in pairs]
    return defaultdict(str, pairs)


@lru_cache(_CACHED_LABEL_SETS)
def owner_of(label_text: str) -> Owner:
    labels = labels_of(label_text)
    # Reservations carry no role.
    return Owner(cast(Role, labels["role"] or "task"), labels["alloc_id"], labels["task"], labels["process"])


def _unescape(match: re.Match[str]) -> str:
    return "\n" if match[1] == "n" else match[1]
