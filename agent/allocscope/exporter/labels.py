"""Labels in Prometheus's text format."""

from collections.abc import Iterable

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def label_text(names: Iterable[str], values: Iterable[str]) -> bytes:
    """What stands between the braces of a series."""
    pairs = zip(names, values, strict=True)
    return ",".join([f'{name}="{value.translate(_ESCAPES)}"' for name, value in pairs]).encode()
