"""The spans of time that the report covers, and the steps that it cuts them into."""

import math
from typing import NamedTuple

MINUTE, HOUR, DAY = 60, 3600, 86400
CHART_POINTS = 120


class Grid(NamedTuple):
    """Evaluation times in Unix seconds. Each stands for the step that ends at it."""

    end: int
    step: int
    size: int

    @property
    def first(self) -> int:
        return self.end - (self.size - 1) * self.step

    @property
    def span(self) -> int:
        return self.size * self.step

    @property
    def steps_per_point(self) -> int:
        """In a chart."""
        return math.ceil(self.size / CHART_POINTS)

    def point_starts(self) -> list[int]:
        """The last point of a chart ends with the window, so only the first may be short of steps."""
        width = self.steps_per_point
        return [max(start, 0) for start in range(self.size - width, -width, -width)][::-1]

    def part(self, start: int, stop: int) -> "Grid":
        return Grid(self.first + (stop - 1) * self.step, self.step, stop - start)

    def divide(self, parts: int) -> list["Grid"]:
        length = math.ceil(self.size / parts)
        return [self.part(start, min(start + length, self.size)) for start in range(0, self.size, length)]


class ReportWindow(NamedTuple):
    title: str
    span: int
    step: int

    def grid(self, end: int, scrape_interval: float = 1) -> Grid:
        """A step shorter than the scrape interval would often be empty, so it grows to a multiple."""
        step = min(self.step * math.ceil(scrape_interval / self.step), self.span)
        return Grid(end, step, self.span // step)


WINDOWS = ONE_HOUR, ONE_DAY, SEVEN_DAYS, THIRTY_DAYS, NINETY_DAYS = (
    ReportWindow("1 Hr", HOUR, 30),
    ReportWindow("1 Day", DAY, 5 * MINUTE),
    ReportWindow("7 Day", 7 * DAY, 30 * MINUTE),
    ReportWindow("30 Day", 30 * DAY, HOUR),
    ReportWindow("90 Day", 90 * DAY, 6 * HOUR),
)


def duration_text(seconds: int) -> str:
    for unit, name in ((HOUR, "h"), (MINUTE, "min")):
        if seconds % unit == 0:
            return f"{seconds // unit} {name}"
    return f"{seconds} s"
