"""Where the tables of `top` come from: one host, now or at a moment of its history."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from allocscope.commands import top_rows, top_table
from allocscope.commands.source import Source
from allocscope.commands.top_rows import Row
from allocscope.findings.verdict import WINDOW_SECONDS, judge
from allocscope.history import timeline
from allocscope.history.archive import GAP_SECONDS, Archive, NotRecorded
from allocscope.history.reading import READING_SECONDS
from allocscope.model.moments import rfc3339
from allocscope.model.sample import Sample
from allocscope.model.text import printable
from allocscope.model.units import duration
from allocscope.model.window import Window

_REFRESH_SECONDS = 2
# Each sample that is kept takes as much memory as a scrape.
_MAX_STEPS = 6


class View(Protocol):
    """What one table is made from."""

    @property
    def groupings(self) -> Sequence[str]: ...

    @property
    def end(self) -> float: ...

    @property
    def notice(self) -> str: ...

    def rows(self, grouping: str) -> list[Row]: ...

    def summary(self) -> list[str]: ...

    def as_json(self) -> dict[str, object]: ...


class Feed(Protocol):
    """One thread calls it. After any move, it asks for the view."""

    def view(self) -> View: ...

    def seconds_to_refresh(self) -> float | None:
        """None if the view stays as it is."""

    def step(self, steps: int) -> None: ...

    def seek_finding(self, direction: int) -> None: ...

    def return_to_present(self) -> None: ...

    def enter(self, row: Row | None) -> None:
        """Go down into a row of the fleet, or with None back up."""


@dataclass
class HostView:
    window: Window
    is_past: bool = False
    # What `diagnose` says of that time, if it is harm.
    verdict: str = ""
    notice: str = ""
    groupings: Sequence[str] = top_rows.GROUPINGS

    @property
    def end(self) -> float:
        return self.window.end

    def rows(self, grouping: str) -> list[Row]:
        return top_rows.rows(self.window, grouping)

    def summary(self) -> list[str]:
        return [
            *top_table.summary(self.window, is_past=self.is_past),
            *filter(None, [printable(self.verdict)]),
        ]

    def as_json(self) -> dict[str, object]:
        window = self.window
        return {
            "start": rfc3339(window.start),
            "end": rfc3339(window.end),
            "seconds": round(window.seconds, 3),
            "nodes": window.nodes,
            "unknown": top_table.unknown(window),
        }


class _Live:
    """The window slides, so the table moves at each refresh while a 5 s poller stays in it."""

    def __init__(self, agent: Source, seconds: float) -> None:
        self._agent = agent
        steps = min(math.ceil(seconds / _REFRESH_SECONDS), _MAX_STEPS)
        self._interval = seconds / steps
        self._recent: deque[Sample] = deque([*agent.recorded[:1], agent.first], maxlen=steps + 1)
        self._is_ready = agent.first.steady_time - self._recent[0].steady_time >= self._interval
        self.due = agent.first.steady_time + self._interval

    def begin_again(self) -> None:
        """After a look at the past, the samples that were kept are old."""
        self._recent.clear()

    def view(self) -> HostView:
        if not self._recent:
            self._recent.append(self._agent.sample())
            self.due, self._is_ready = time.monotonic() + self._interval, False
        if not self._is_ready:
            time.sleep(max(0, self.due - time.monotonic()))
            self.due = time.monotonic() + self._interval
            self._recent.append(self._agent.sample())
        self._is_ready = False
        window = Window(self._recent[0]).extend(self._recent[-1])
        return HostView(window, notice="The agent has restarted; counting from then." * bool(window.restarts))


class HostFeed:
    """Without `connect`, as for a snapshot, the present is the last reading."""

    def __init__(
        self, open_archive: Callable[[], Archive], connect: Callable[[], Source] | None, seconds: float
    ) -> None:
        self._open_archive, self._connect, self._seconds = open_archive, connect, seconds
        # Where the window ends, unless it is live.
        self._moment: float | None = None
        self._archive: Archive | None = None
        self._live: _Live | None = None
        self._notice = ""

    def begin_live(self, agent: Source) -> None:
        self._live = _Live(agent, self._seconds)

    def begin_in_past(self, archive: Archive, moment: float) -> None:
        self._archive, self._moment = archive, moment

    def view(self) -> HostView:
        notice, self._notice = self._notice, ""
        if self._moment is None and self._connect:
            self._live = self._live or _Live(self._connect(), self._seconds)
            view = self._live.view()
            view.notice = notice or view.notice
            return view
        archive, moment = self._position()
        window = archive.window(moment - self._seconds, moment)
        self._moment = window.end
        verdict = judge(archive.window(window.end - WINDOW_SECONDS, window.end))
        gaps = timeline.gaps_in(archive, window.start, window.end)
        if missing := sum(gap.end - gap.start for gap in gaps if gap.cause == "not-running"):
            notice = notice or f"allocscope was not running for {duration(missing)} of this window."
        return HostView(window, True, verdict.headline * verdict.harmful, notice)

    def seconds_to_refresh(self) -> float | None:
        if self._moment is not None:
            return None
        return max(0.1, self._live.due - time.monotonic()) if self._live else _REFRESH_SECONDS

    def step(self, steps: int) -> None:
        archive, moment = self._position()
        direction = 1 if steps > 0 else -1
        wanted = found = moment + (steps - direction) * READING_SECONDS
        # The first reading of a run ends no window.
        for _ in range(3):
            if (found := archive.next_time(found, direction)) == direction * math.inf:
                break
            try:
                archive.window(found - self._seconds, found)
            except NotRecorded:
                continue
            if (skipped := abs(found - wanted)) > GAP_SECONDS:
                self._notice = f"Skipped {duration(skipped)} in which nothing was recorded."
            self._go(found)
            return
        if direction > 0:
            self.return_to_present()
        else:
            self._go(archive.next_time(archive.span()[0], 1))
            self._notice = "History begins here."

    def seek_finding(self, direction: int) -> None:
        if episode := timeline.next_harm(*self._position(), direction, judge):
            self._go(episode.worst_at)
        else:
            self._notice = f"History has no {'later' if direction > 0 else 'earlier'} warning."

    def return_to_present(self) -> None:
        if self._live and self._moment is not None:
            self._live.begin_again()
        self._moment = self._archive = None
        self._notice = "" if self._connect else "History ends here."

    def enter(self, row: Row | None) -> None:
        """One host has nothing below it."""

    def _go(self, moment: float) -> None:
        self._moment = moment

    def _position(self) -> tuple[Archive, float]:
        if not self._archive or self._moment is None:
            self._archive = self._open_archive()
        return self._archive, self._archive.span()[1] if self._moment is None else self._moment
