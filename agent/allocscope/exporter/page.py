"""The ledger's page, in which only the metrics that have changed since the last scrape are written anew."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from allocscope.attribution.ledger import Ledger
from allocscope.exporter.deflated import Part, deflate
from allocscope.exporter.render import render_metric
from allocscope.model.metrics import LEVELS, TABLE, Level, Metric

# A shorter text compresses well only together with its neighbours.
_WORTH_DEFLATING_BYTES = 4096


class _Written(NamedTuple):
    edition: object
    part: Part


def _part(texts: Iterator[bytes]) -> Part:
    beginning = b""
    for text in texts:
        beginning += text
        if len(beginning) >= _WORTH_DEFLATING_BYTES:
            return deflate(chain([beginning], texts))
    return beginning


class Page:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._written: dict[Level, dict[Metric, _Written]] = {level: {} for level in LEVELS}

    def parts(self, finest: Level) -> list[Part]:
        ledger, written, parts = self._ledger, self._written[finest], []
        for metric in TABLE:
            edition, last = ledger.edition(metric), written.get(metric)
            if not last or last.edition != edition:
                last = written[metric] = _Written(edition, _part(render_metric(ledger, metric, finest)))
            if last.part:
                parts.append(last.part)
        return parts
