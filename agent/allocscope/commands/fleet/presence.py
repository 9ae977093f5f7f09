"""Tells a metric that is at zero from one that Prometheus drops. Neither has any series."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from allocscope.commands.fleet.nodes import NodeKey, Nodes
from allocscope.commands.fleet.store import ResultSeries
from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, Level, Metric
from allocscope.model.sample import label_of

_LABEL = "allocscope_lacks"


def lacking_query(nodes: Nodes, wanted: Iterable[Metric], level: Level) -> str:
    """Which node has no series of which metric, although its agent does not call that metric empty."""
    identity = ",".join(nodes.identity)
    every_node = f"group by ({identity}) {nodes.select(PREFIX + metrics.BUILD_INFO.name)}"

    def lacking(metric: Metric) -> str:
        signs = [
            f"group by ({identity}) {nodes.select(PREFIX + metric.name_at(level))}",
            *(
                nodes.select(PREFIX + metrics.EMPTY_INFO.name, metric=name)
                for name in _implying(metric, level)
            ),
        ]
        without = f" unless on ({identity}) ".join([every_node, *signs])
        return f'label_replace({without}, "{_LABEL}", "{metric.name}", "", "")'

    return " or ".join(map(lacking, wanted))


def lacking_by_node(nodes: Nodes, answer: Iterable[ResultSeries]) -> defaultdict[NodeKey, set[str]]:
    lacking = defaultdict(set)
    for series in answer:
        lacking[nodes.key(series.metric)].add(series.metric.get(_LABEL, ""))
    return lacking


def is_lacking(scrape: Mapping[str, Mapping[str, float]], metric: Metric, level: Level) -> bool:
    """The same, for one whole scrape of one node."""
    empty = {label_of(text, "metric") for text in scrape.get(PREFIX + metrics.EMPTY_INFO.name, ())}
    return PREFIX + metric.name_at(level) not in scrape and empty.isdisjoint(_implying(metric, level))


def _implying(metric: Metric, level: Level) -> list[str]:
    """What is empty at the node's level is empty at every level."""
    return list(dict.fromkeys([metric.name_at("node"), metric.name_at(level)]))
