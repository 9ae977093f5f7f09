"""One scrape of the agent. Labels stay text until they are asked for, as most never show."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from sys import intern
from typing import NamedTuple, cast

from allocscope.model.owner import Owner, Role

# Samples with a value that is no finite number do not match, and so count as absent.
_SERIES = re.compile(
    r"^(\w++)(?:\{(.*)\})? (-?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?)\r?$", re.MULTILINE | re.ASCII
)
_VALUE = r'(?:[^"\\]++|\\.)*+'
_LABEL = re.compile(rf'\b(\w++)="({_VALUE})"', re.ASCII)
# The usual owner: its labels in the order in which the agent writes them, with nothing escaped.
_OWNER = re.compile(
    r'(?:role="(\w*+)",)?+alloc_id="([^"\\]*+)",task="([^"\\]*+)"(?:,process="([^"\\]*+)")?+'
    r"(?!.*(?:role|process)=)"
)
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


class _Decoded(dict[bytes, str]):
    def __missing__(self, label_text: bytes) -> str:
        if len(self) >= _CACHED_LABEL_SETS:
            self.clear()
        text = self[label_text] = label_text.decode(errors="replace")
        return text


_DECODED = _Decoded()


def decoded(label_texts: Iterable[bytes]) -> Iterator[str]:
    """Most metrics have the same owners, whose labels are decoded and held once."""
    return map(_DECODED.__getitem__, label_texts)


@lru_cache(_CACHED_LABEL_SETS)
def labels_of(label_text: str) -> Labels:
    """A label that is absent reads as empty, as it does in Prometheus."""
    return defaultdict(str, _pairs(label_text))


def label_of(label_text: str, name: str) -> str:
    """For one label of many series, since it keeps nothing."""
    found = _pattern_for(name).match(label_text)
    return _unescaped(found[1]) if found else ""


@lru_cache(_CACHED_LABEL_SETS)
def owner_of(label_text: str) -> Owner:
    if found := _OWNER.match(label_text):
        role, alloc_id, task, process = found.groups("")
    else:
        labels = dict(_pairs(label_text))
        role, alloc_id, task, process = (labels.get(name, "") for name in Owner._fields)
    # Reservations carry no role.
    return Owner(cast(Role, intern(role or "task")), intern(alloc_id), intern(task), process)


def forget_labels() -> None:
    """The caches take megabytes on a full host, and the agent needs them for a moment in each minute."""
    _DECODED.clear()
    labels_of.cache_clear()
    owner_of.cache_clear()


@cache
def _pattern_for(name: str) -> re.Pattern[str]:
    return re.compile(rf'(?:\w++="{_VALUE}",)*?{name}="({_VALUE})"', re.ASCII)


def _pairs(label_text: str) -> list[tuple[str, str]]:
    pairs = _LABEL.findall(label_text)
    return [(name, _unescaped(value)) for name, value in pairs] if "\\" in label_text else pairs


def _unescaped(value: str) -> str:
    return _ESCAPE.sub(lambda found: "\n" if found[1] == "n" else found[1], value) if "\\" in value else value
