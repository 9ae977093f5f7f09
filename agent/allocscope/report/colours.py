"""The scale from green or blue through white and orange to red."""

from functools import cache

# Few enough for a workbook's styles, and more than the eye tells apart.
SHADES = 50
# The workbook keeps the green of the CPU actuals script. The page has blue, as waste is not health.
GREEN, BLUE, _ORANGE = (0, 255, 0), (70, 140, 255), (255, 200, 0)
RED = "#FF0000"


def colour(share: float, unused: tuple[int, int, int] = GREEN) -> str:
    """`share` is use divided by reservation."""
    if share >= 2:
        return RED
    return _shade(unused if share < 1 else _ORANGE, round(abs(share - 1) * SHADES) / SHADES)


@cache
def _shade(full: tuple[int, int, int], saturation: float) -> str:
    return "#" + "".join(f"{round(255 - (255 - channel) * saturation):02X}" for channel in full)
