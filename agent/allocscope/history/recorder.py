"""Inside the agent: takes readings from the ledger, keeps the recent ones, and hands them to the disk."""

import contextlib
import time
from array import array
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from pathlib import Path

from allocscope.attribution import served
from allocscope.attribution.ledger import Ledger, Series
from allocscope.history.archive import SegmentList, read_segment, segments_in
from allocscope.history.reading import READING_SECONDS, Column, Reading
from allocscope.history.scribe import Scribe
from allocscope.history.segment import SegmentName, SegmentWriter
from allocscope.model import metrics
from allocscope.model.window import Window

# What stays in memory: the longest window that the agent judges, or that a command gets at once.
RECENT_SECONDS = 80
_LARGEST = 2**62


class Schedule:
    """One reading in every 10 s. A scrape that comes within 5 s of its moment provides it."""

    def __init__(self, now: float) -> None:
        self._due = now
        self._last_scrape = self._next_scrape = float("-inf")

    def wants_reading(self, now: float) -> bool:
        """Whether to take one although nobody scrapes."""
        latest = self._due + READING_SECONDS / 2
        return now >= self._due and not now - 1 < self._next_scrape < latest

    def note_scrape(self, now: float) -> None:
        self._last_scrape, self._next_scrape = now, now + (now - self._last_scrape)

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
        self._keys: dict[str, list[bytes]] = {}
        self._columns: dict[str, Column] = {}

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
            name: Column([""], [round(value * 1000)], 1000) for name, value in own_figures().items()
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
        keys_before, before = self._keys, self._columns
        self._keys, self._columns = {}, {}
        # Most metrics have the same owners, whose labels are decoded and held once.
        texts: dict[bytes, str] = {}
        for name, series, scale in self._families():
            keys, values = list(series), _packed(series)
            if keys == keys_before.get(name):
                column = (
                    before[name] if values == before[name].values else before[name]._replace(values=values)
                )
            else:
                if not texts:
                    for other, other_keys in keys_before.items():
                        texts.update(zip(other_keys, before[other].labels, strict=True))
                labels = [
                    texts.get(key) or texts.setdefault(key, key.decode(errors="replace")) for key in keys
                ]
                column = Column(labels, values, scale)
            self._keys[name], self._columns[name] = keys, column
        return self._columns

    def _families(self) -> Iterator[tuple[str, Series, int]]:
        for metric, level, series in served.families(self._ledger):
            if metric.kind == "histogram":
                yield from served.histogram_series(metric, self._ledger.histograms[metric])
            else:
                yield served.name_at(metric, level), series, metric.scale


def _packed(series: Series) -> "array[int]":
    try:
        return array("q", list(series.values()))
    except (OverflowError, TypeError):
        # One absurd figure from the kernel or from Nomad must not stop the readings.
        return array("q", [int(max(-_LARGEST, min(value, _LARGEST))) for value in series.values()])


def as_segment(readings: list[Reading]) -> bytes:
    """With nothing rounded, for a command that asks for the present."""
    return b"".join(map(SegmentWriter(readings[0], finest_scale=10**9).frame, readings))
