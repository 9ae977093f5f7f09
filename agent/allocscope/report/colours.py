"""The scale from green through white and orange to red."""

from functools import cache

# Few enough for a workbook's styles, and more than the eye tells apart.
SHADES = 50
_GREEN, _ORANGE = (0, 255, 0), (255, 200, 0)
RED = "#FF0000"


def colour(share: float) -> str:
    """`share` is use divided by reservation."""
    if share >= 2:
        return RED
    return _shade(_GREEN if share < 1 else _ORANGE, round(abs(share - 1) * SHADES) / SHADES)


@cache
def _shade(full: tuple[int, int, int], saturation: float) -> str:
    return "#" + "".join(f"{round(255 - (255 - channel) * saturation):02X}" for channel in full)
