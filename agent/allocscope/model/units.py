"""Numbers as people read and type them."""

import argparse
import contextlib
import re
from collections.abc import Callable

_SECONDS_IN = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86_400,
    "w": 604_800,
}
_DURATION_PART = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]+)?)({'|'.join(_SECONDS_IN)})")


def number(value: float) -> str:
    if value >= 99.95 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.1f}".removesuffix(".0") if value >= 1 else f"{value:.2g}" if value >= 0.001 else "0"


def count(value: float, noun: str, plural: str = "") -> str:
    text = number(value)
    return f"{text} {noun if text == '1' else plural or noun + 's'}"


def size(value: float) -> str:
    scaled, prefix = _scale(value, 1024)
    return f"{number(scaled)} {prefix.upper()}iB" if prefix else f"{value:.0f} B"


def megahertz(hertz: float) -> str:
    return f"{hertz / 1e6:,.0f} MHz"


def duration(seconds: float) -> str:
    for length, unit in ((86_400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{number(round(seconds, 0 if seconds >= 10 else 1))} s"


def parse_duration(text: str) -> float:
    """Seconds, from Go's spelling, as in 1h30m, with days and weeks too. Raises ValueError."""
    parts = _DURATION_PART.findall(text)
    if not parts or "".join(map("".join, parts)) != text:
        raise ValueError
    return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in parts)


def compact(value: float, base: int = 1000) -> str:
    """At most four characters."""
    scaled, prefix = _scale(value, base)
    if prefix:
        return f"{scaled:.{int(scaled < 9.95)}f}{prefix.upper() if base == 1024 else prefix}"
    return f"{scaled:.{int(scaled < 99.95 and base == 1000)}f}"


def between(kind: Callable[[str], float], lowest: float, highest: float) -> Callable[[str], float]:
    """An argparse type."""

    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if lowest <= (value := kind(text)) <= highest:
                return value
        raise argparse.ArgumentTypeError(f"must be a number from {lowest} to {highest}")

    return convert


def _scale(value: float, base: int) -> tuple[float, str]:
    for prefix in ("", "k", "M", "G", "T"):
        if value < 999.5:
            return value, prefix
        value /= base
    return value, "P"
