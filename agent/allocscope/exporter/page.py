"""The ledger's page, in which only the metrics that have changed since the last scrape are written anew."""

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


class Page:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._written: dict[Level, dict[Metric, _Written]] = {level: {} for level in LEVELS}

    def parts(self, finest: Level) -> list[Part]:
        ledger, written, parts = self._ledger, self._written[finest], []
        for metric in TABLE:
            edition, last = ledger.edition(metric), written.get(metric)
            if not last or last.edition != edition:
                texts = list(render_metric(ledger, metric, finest))
                is_long = sum(map(len, texts)) >= _WORTH_DEFLATING_BYTES
                last = written[metric] = _Written(edition, deflate(texts) if is_long else b"".join(texts))
            if last.part:
                parts.append(last.part)
        return parts
