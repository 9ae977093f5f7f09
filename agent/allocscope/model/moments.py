"""Points in time, as people type and read them. Those without a zone are local."""

import contextlib
import re
import time
from datetime import UTC, datetime, timedelta
from datetime import time as time_of_day

from allocscope.model.units import parse_duration


def parse_moment(text: str, now: float) -> float:
    """RFC 3339, Unix seconds, the latest 03:00, or 10m for ten minutes ago. Raises ValueError."""
    text = text.strip()
    with contextlib.suppress(ValueError):
        return now - parse_duration(text.removeprefix("-").removesuffix("ago").replace(" ", "").lower())
    if text == "now":
        return now
    if re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?", text):
        return float(text)
    try:
        if re.match(r"[0-9]{1,2}:", text):
            clock = time_of_day.fromisoformat(text.upper() if text[2] == ":" else f"0{text.upper()}")
            today = datetime.fromtimestamp(now, clock.tzinfo).date()
            moments = [datetime.combine(today - timedelta(days), clock).timestamp() for days in (0, 1)]
            return moments[0] if moments[0] <= now else moments[1]
        if re.match(r"[0-9]{4}-", text):
            return datetime.fromisoformat(text.upper()).timestamp()
    except (OverflowError, OSError):
        pass
    raise ValueError


def clock_time(moment: float, *, beside: float | None = None) -> str:
    """Without its date if `beside` is on the same day."""
    local = time.localtime(max(0, moment))
    same_day = beside is not None and time.localtime(max(0, beside))[:3] == local[:3]
    return time.strftime("%H:%M:%S" if same_day else "%Y-%m-%d %H:%M:%S", local)


def rfc3339(moment: float) -> str:
    return datetime.fromtimestamp(max(0, moment), UTC).astimezone().isoformat(timespec="seconds")
