"""`top --prometheus`: the fleet by node or by job, and from there down to one node."""

import argparse
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from allocscope.commands import past
from allocscope.commands.fleet import presence
from allocscope.commands.fleet.loads import DEAR_FIGURES, Loads
from allocscope.commands.fleet.nodes import Nodes, ScrapedNode, listed
from allocscope.commands.fleet.store import FleetStore
from allocscope.commands.top_columns import COLUMNS
from allocscope.commands.top_feed import HostView, View
from allocscope.commands.top_rows import Row
from allocscope.commands.top_table import Choice
from allocscope.model import metrics
from allocscope.model.labels import label_text
from allocscope.model.metrics import PREFIX
from allocscope.model.moments import clock_time, rfc3339
from allocscope.model.sample import Sample
from allocscope.model.text import printable
from allocscope.model.units import count, duration
from allocscope.model.window import AllocationNames, Window

# A rate needs two scrapes, and some fleets are scraped only once a minute.
DEFAULT_SECONDS = 120
_REFRESH_SECONDS = 15
_STEP_SECONDS = 60


class _Place(NamedTuple):
    """Which part of the fleet is shown."""

    node: str | None = None
    job: AllocationNames | None = None

    @property
    def groupings(self) -> tuple[str, ...]:
        return ("job",) if self.node else ("node",) if self.job else ("node", "job")


@dataclass
class FleetView:
    place: _Place
    grouping: str
    nodes: Nodes
    loads: Loads
    end: float
    seconds: float
    warnings: list[str]
    notice: str = ""

    @property
    def groupings(self) -> tuple[str, ...]:
        return self.place.groupings

    def rows(self, grouping: str) -> list[Row]:
        """Those of another grouping come with the next view."""
        return self.loads.rows() if grouping == self.grouping else []

    def summary(self) -> list[str]:
        nodes, job = self.nodes, self.place.job
        what = (
            next(iter(nodes.by_key.values())).name if self.place.node else count(len(nodes.reporting), "node")
        )
        what = f"Job {job.job_name} among {what}" if job else what
        lines = [f"{what}, {duration(self.seconds)} up to {clock_time(self.end)}"]
        if silent := nodes.silent:
            lines.append(f"Silent: {listed([node.name for node in silent], 3)}")
        if unknown := self._unknown():
            lines.append(f"Unknown (?): {', '.join(unknown)}")
        return list(map(printable, lines))

    def as_json(self) -> dict[str, object]:
        return {
            "start": rfc3339(self.end - self.seconds),
            "end": rfc3339(self.end),
            "seconds": round(self.seconds, 3),
            "nodes": [node.as_json() for node in self.nodes.reporting],
            "silent": [node.as_json() | {"reason": node.silence} for node in self.nodes.silent],
            "unknown": self._unknown(),
        }

    def _unknown(self) -> list[str]:
        return [*self.loads.problems(), *self.warnings]


class FleetFeed:
    def __init__(self, args: argparse.Namespace, choice: Choice) -> None:
        past.refuse_two_sources(args)
        start, end = past.span(args, now := time.time(), DEFAULT_SECONDS)
        self._store, self._choice, self._seconds = FleetStore(args), choice, max(1, end - start)
        self._moment = None if end == now else end
        self._places = [_Place(args.node)]
        self._is_json = args.json
        self._notice = ""

    def view(self) -> View:
        place, end, store = self._places[-1], self._moment or time.time(), self._store
        notice, self._notice = self._notice, ""
        nodes = Nodes(store, end - self._seconds, end, place.node)
        if place.node and (window := self._window(nodes, end)):
            return HostView(window, is_past=True, notice=notice)
        grouping = self._choice.grouping if self._choice.grouping in place.groupings else place.groupings[0]
        sort = COLUMNS.get(self._choice.sort)
        wants_all = grouping != "job" or place.node or self._is_json
        left_out = () if wants_all else DEAR_FIGURES - {sort.figure if sort else ""}
        loads = Loads(store, nodes, grouping, place.job, end, self._seconds, left_out)
        return FleetView(place, grouping, nodes, loads, end, self._seconds, store.take_warnings(), notice)

    def seconds_to_refresh(self) -> float | None:
        return None if self._moment else _REFRESH_SECONDS

    def step(self, steps: int) -> None:
        # Ten minutes for the long step, as on one host.
        moment = (self._moment or time.time()) + _STEP_SECONDS * max(-10, min(steps, 10))
        self._moment = moment if moment < time.time() else None

    def seek_finding(self, direction: int) -> None:
        self._notice = "For the fleet's warnings, run diagnose with --prometheus and --since."

    def return_to_present(self) -> None:
        self._moment = None

    def enter(self, row: Row | None) -> None:
        if row is None:
            self._places = self._places[:-1] or [_Place()]
        elif not self._places[-1].node:
            self._places.append(
                _Place(job=row.key.job) if row.key.job.nomad_job else _Place(row.key.instance)
            )

    def _window(self, nodes: Nodes, end: float) -> Window | None:
        """One node's own scrapes, if they go down to the allocation."""
        (node,) = nodes.by_key.values()
        store = self._store
        if not store.ask({0: f"count{nodes.select(PREFIX + metrics.PROCESS_INFO.name)}"}, end)[0]:
            return None
        names = f"{PREFIX}.+|process_start_time_seconds"
        everything = nodes.select(names, lambda selector: f"{selector}[{round(self._seconds)}s]")
        scrapes: defaultdict[float, defaultdict[str, dict[str, float]]] = defaultdict(
            lambda: defaultdict(dict)
        )
        for series in store.ask({0: everything}, end)[0]:
            text = _own_labels(node, series.metric)
            for moment, value in series.values:
                scrapes[moment][series.metric["__name__"]][text] = value
        samples = [Sample(moment, _with_the_lacking(scrapes[moment]), moment) for moment in sorted(scrapes)]
        return reduce(Window.extend, samples[1:], Window(samples[0])) if len(samples) > 1 else None


def _with_the_lacking(scrape: Mapping[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """What Prometheus drops is unknown, like what the node does not measure."""
    name = PREFIX + metrics.UNMEASURED_INFO.name
    lacking = {
        label_text(
            metrics.UNMEASURED_INFO.labels, (metric.name, f"Prometheus lacks {metric.name}")
        ).decode(): 1.0
        for metric in metrics.DECLARED_IF_EMPTY
        if metric.owner_labels
        and any(presence.is_lacking(scrape, metric, level) for level in ("node", "alloc"))
    }
    return {**scrape, name: lacking | scrape.get(name, {})}


def _own_labels(node: ScrapedNode, series: dict[str, str]) -> str:
    names = sorted({name.removeprefix("exported_") for name in series} - {"__name__"})
    own = {name: value for name in names if (value := node.label(series, name))}
    return label_text(own, own.values()).decode()
