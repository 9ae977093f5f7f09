"""Inside the agent: takes readings from the ledger, keeps the recent ones, and hands them to the disk."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from pathlib import Path

from allocscope.attribution import served
from allocscope.attribution.ledger import Ledger, Series
from allocscope.history.archive import SegmentList, read_segment, segments_in
from allocscope.history.reading import READING_SECONDS, Column, Packed, Reading
from allocscope.history.scribe import Scribe
from allocscope.history.stored_form import SegmentName
from allocscope.model import metrics
from allocscope.model.metrics import Metric
from allocscope.model.window import Window

# What stays in memory: the longest window that the agent judges, or that a command gets at once.
RECENT_SECONDS = 80


class Schedule:
    """One reading in every 10 s. A scrape that comes within 5 s of its moment provides it."""

    def __init__(self, now: float) -> None:
        self._due = now
        self._scrapes: deque[float] = deque(maxlen=3)
        self._next_scrape = -math.inf

    def wants_reading(self, now: float) -> bool:
        """Whether to take one although nobody scrapes."""
        latest = self._due + READING_SECONDS / 2
        return now >= self._due and not now - 1 < self._next_scrape < latest

    def note_scrape(self, now: float) -> None:
        self._scrapes.append(now)
        # Two replicas of Prometheus take turns, so the next wait is like the one before the last.
        if len(self._scrapes) > 1:
            self._next_scrape = now + self._scrapes[1] - self._scrapes[0]

    def keeps(self, now: float) -> bool:
        """Whether a reading that was just taken is the one for its 10 s."""
        late = now - (self._due - READING_SECONDS / 2)
        if late >= 0:
            self._due += READING_SECONDS * max(1, (late + READING_SECONDS / 4) // READING_SECONDS)
        return late >= 0


class Recorder:
    """Call `note` under the lock that guards the ledger. The rest is safe from any thread."""

    def __init__(
        self,
        ledger: Ledger,
        directory: Path | None = None,
        cap: int = 0,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._ledger = ledger
        self._wall_clock = wall_clock
        self.scribe = Scribe(directory, cap) if directory and cap else None
        self.schedule = Schedule(ledger.clock())
        self._recent: tuple[Reading, ...] = ()
        # By metric: its edition in the ledger, and its columns.
        self._captured: dict[str, tuple[object, dict[str, Column]]] = {}

    def close(self) -> None:
        if self.scribe:
            self.scribe.close()

    def note(self, own_figures: Callable[[], Mapping[str, float]], *, wanted: bool = False) -> Reading | None:
        """Call when the ledger is up to date. It keeps a reading if one is due, and gives one if `wanted`."""
        now = self._ledger.clock()
        self._publish()
        keeps = self.schedule.keeps(now)
        if not (keeps or wanted):
            return None
        columns = self._capture() | {
            name: Column((b"",), [round(value * 1000)], 1000) for name, value in own_figures().items()
        }
        reading = Reading(self._wall_clock(), now, columns)
        if keeps:
            recent = [each for each in self._recent if each.steady_time >= now - RECENT_SECONDS]
            self._recent = (*recent, reading)
            if self.scribe:
                self.scribe.take(reading)
        return reading

    def recent(self, seconds: float, last: Reading | None = None) -> list[Reading]:
        """The readings that best cover so many seconds, up to `last` or else the newest that was kept."""
        readings = list(self._recent)
        if last:
            readings = [each for each in readings if each.steady_time < last.steady_time] + [last]
        if len(readings) < 2:
            return readings
        start = readings[-1].steady_time - seconds
        first = max((index for index, each in enumerate(readings) if each.steady_time <= start), default=0)
        return readings[first:]

    def window(self, seconds: float) -> Window | None:
        """The last so many seconds or a little more. None before the second reading."""
        samples = [reading.sample() for reading in self.recent(seconds)]
        return reduce(Window.extend, samples[1:], Window(samples[0])) if len(samples) > 1 else None

    def index(self) -> SegmentList:
        if not self.scribe:
            return SegmentList([], "--history.size is 0")
        names = []
        if self.scribe.may_serve:
            with contextlib.suppress(OSError):
                names = segments_in(self.scribe.directory)
        return SegmentList(list(map(str, names)), self.scribe.problem)

    def segment(self, name: SegmentName) -> bytes:
        """Nothing if it has gone."""
        return read_segment(self.scribe.directory, name) if self.scribe and self.scribe.may_serve else b""

    def _publish(self) -> None:
        if self.scribe:
            self._ledger.replace(metrics.HISTORY_SIZE, {(): self.scribe.size})
            lost = self.scribe.lost.items()
            self._ledger.replace(metrics.HISTORY_LOST, {(cause,): count for cause, count in lost if count})

    def _capture(self) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        for metric in metrics.TABLE:
            last_edition, last = self._captured.get(metric.name, (None, {}))
            edition = self._ledger.edition(metric)
            if edition != last_edition:
                last = {
                    name: _column(series, scale, last.get(name))
                    for name, series, scale in self._families(metric)
                }
                self._captured[metric.name] = edition, last
            columns |= last
        return columns

    def _families(self, metric: Metric) -> Iterator[tuple[str, Series, int]]:
        for level, series in served.families_of(self._ledger, metric, "alloc"):
            if metric.kind == "histogram":
                yield from served.histogram_series(metric, self._ledger.histograms[metric])
            else:
                yield served.name_at(metric, level), series, metric.scale


def _column(series: Series, scale: int, last: Column | None) -> Column:
    """It shares with the last one what has not changed."""
    labels, values = tuple(series), Packed.of([*series.values()])
    if not last or last.labels != labels:
        return Column(labels, values, scale)
    return last if last.values == values else Column(last.labels, values, scale)
