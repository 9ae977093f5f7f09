"""Which nodes there are, and which of them have gone silent."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product

from allocscope.commands.fleet.store import FleetStore
from allocscope.errors import UserError
from allocscope.model import metrics
from allocscope.model.metrics import PREFIX, TABLE
from allocscope.model.moments import clock_time
from allocscope.model.owner import Job
from allocscope.model.text import printable

# A node that has left Prometheus's targets is listed as silent for this long.
REMEMBERED_SECONDS = 3600
OUR_LABELS = frozenset(
    {*Job._fields, "le", *(label for metric in TABLE for label in metric.labels + metric.owner_labels)}
)

NodeKey = tuple[str, ...]


@dataclass
class ScrapedNode:
    # What Prometheus adds to each of its series.
    target: Mapping[str, str]
    names: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    # Why it is silent, if it is.
    silence: str = "no longer scraped"

    @property
    def instance(self) -> str:
        return self.target.get("instance", "")

    @property
    def name(self) -> str:
        return ", ".join(sorted({*filter(None, self.names)})) or self.instance

    def label(self, series: Mapping[str, str], name: str) -> str:
        """The agent's own value, also where Prometheus has renamed it to make room for the target's."""
        value = series.get(name, "")
        return series.get(f"exported_{name}", "") if value == self.target.get(name) else value

    def as_json(self) -> dict[str, str]:
        return {"node_name": self.name, "node_id": ", ".join(self.ids), "instance": self.instance}


class Nodes:
    """Four queries, however many there are. `wanted` keeps only one."""

    def __init__(self, store: FleetStore, start: float, end: float, wanted: str | None) -> None:
        builds = store.select(PREFIX + metrics.BUILD_INFO.name)
        past = f"[{round(max(REMEMBERED_SECONDS, end - start))}s]"
        answers = store.ask(
            {
                "now": builds,
                "before": f"last_over_time({builds}{past})",
                "down": f"{store.select('up')} == 0 and on (job) last_over_time({builds}{past})",
                "names": f"last_over_time({store.select(PREFIX + metrics.NODE_INFO.name)}{past})",
            },
            end,
        )
        targets = {
            part: [_target(each.metric) for each in answers[part]] for part in ("before", "now", "down")
        }
        if not targets["before"]:
            raise UserError(
                f"{store.name} has no series from allocscope in the hour up to {clock_time(end)}",
                "check its scrape configuration, --prometheus-label and --at",
            )
        # The labels that tell targets apart.
        self.identity = sorted({name for each in targets["before"] for name in each} - OUR_LABELS)
        self.by_key: dict[NodeKey, ScrapedNode] = {}
        for part, silence in (("before", "no longer scraped"), ("now", ""), ("down", "its scrapes fail")):
            self.by_key |= {
                self.key(target): ScrapedNode(target, silence=silence) for target in targets[part]
            }
        for series in answers["names"]:
            if node := self.of(series.metric):
                node.names.append(node.label(series.metric, "node_name"))
                node.ids.append(node.label(series.metric, "node_id"))
        self._drop_moved()
        self._store = store
        self._clashes = {name for node in self.by_key.values() for name in node.target}
        self._matchers: dict[str, str] = {}
        if wanted is not None:
            self._keep(wanted.strip())

    @property
    def reporting(self) -> list[ScrapedNode]:
        return sorted((node for node in self.by_key.values() if not node.silence), key=lambda node: node.name)

    @property
    def silent(self) -> list[ScrapedNode]:
        return sorted((node for node in self.by_key.values() if node.silence), key=lambda node: node.name)

    def select(self, name: str, wrap: Callable[[str], str] = str, /, **labels: str) -> str:
        """Their series. Where some target has a label of ours, Prometheus has renamed ours on that target."""
        spellings = [
            [{label: value, f"exported_{label}": ""}, {f"exported_{label}": value}]
            if label in self._clashes
            else [{label: value}]
            for label, value in labels.items()
        ]
        matchers = (dict(chain(*map(dict.items, each))) for each in product(*spellings))
        selectors = (self._store.select(name, self._matchers | each) for each in matchers)
        return f"({' or '.join(map(wrap, selectors))})"

    def key(self, series: Mapping[str, str]) -> NodeKey:
        return tuple([series.get(name, "") for name in self.identity])

    def of(self, series: Mapping[str, str]) -> ScrapedNode | None:
        return self.by_key.get(self.key(series))

    def _drop_moved(self) -> None:
        """A node whose address or labels changed is not silent. One scraped twice would count twice."""
        by_id = defaultdict(list)
        for node in self.reporting:
            for node_id in {*filter(None, node.ids)}:
                by_id[node_id].append(node)
        self.by_key = {
            key: node for key, node in self.by_key.items() if not (node.silence and by_id.keys() & node.ids)
        }
        for first, *others in by_id.values():
            if others:
                label = next(
                    name for name in self.identity if first.target.get(name) != others[0].target.get(name)
                )
                raise UserError(
                    printable(f"{first.name} is scraped twice, with different values of the label {label}"),
                    printable(
                        f"choose one, as with --prometheus-label {label}={first.target.get(label, '')}"
                    ),
                )

    def _keep(self, wanted: str) -> None:
        def is_named(node: ScrapedNode) -> bool:
            by_id = len(wanted) >= 4 and any(each.startswith(wanted) for each in node.ids)
            return by_id or wanted in (
                *node.names,
                node.name,
                node.instance,
                node.instance.rpartition(":")[0],
            )

        found = {key: node for key, node in self.by_key.items() if is_named(node)}
        if len(found) != 1:
            instances = listed([node.instance for node in found.values()])
            raise UserError(
                f"--node {wanted!r} matches {printable(instances) or 'no node'}",
                "give an id or an instance" if found else "'allocscope top --prometheus URL' lists them",
            )
        self.by_key = found
        self._matchers = dict(zip(self.identity, *found, strict=True))


def listed(names: Sequence[str], most: int | None = 5) -> str:
    rest = len(names) - (most or len(names))
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def _target(series: Mapping[str, str]) -> dict[str, str]:
    """Of `build_info` or `up`."""
    ours = {"__name__"}
    for name in metrics.BUILD_INFO.labels:
        ours.add(f"exported_{name}" if f"exported_{name}" in series else name)
    return {name: value for name, value in series.items() if name not in ours}
