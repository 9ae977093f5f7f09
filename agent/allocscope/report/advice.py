"""The recommended reservation."""

import math
from collections.abc import Mapping

from allocscope.report.model import Advice, Figures, Gap
from allocscope.report.windows import Window

# With fewer, the top twentieth holds no sample.
MIN_SAMPLES = 20
ROUND_TO_MHZ = 10


def rule(headroom: float) -> str:
    return (
        f"Recommended is the highest p95 among the windows with at least {MIN_SAMPLES} samples,"
        f" plus {headroom:g}%, rounded up to {ROUND_TO_MHZ} MHz."
    )


def advise(windows: Mapping[Window, Figures | Gap], headroom: float) -> Advice:
    # The failed window may be the one in which the group was busy.
    if "error" in windows.values():
        return Advice(None, "error")
    measured = {window: each for window, each in windows.items() if isinstance(each, Figures)}
    levels = [(each.use.p95, window) for window, each in measured.items() if each.samples >= MIN_SAMPLES]
    if not levels:
        return Advice(None, "too few samples" if measured else "no data")
    p95, window = max(levels, key=lambda level: (round(level[0], 6), level[1].span))
    # Rounded first, or the error in 100 * 1.1 would cost a whole unit.
    units = math.ceil(round(p95 * (1 + headroom / 100) / ROUND_TO_MHZ, 6))
    return Advice(max(units, 1) * ROUND_TO_MHZ, f"{window.title} p95")
