"""Labels in Prometheus's text format."""

from collections.abc import Iterable


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")


def label_text(names: Iterable[str], values: Iterable[str]) -> bytes:
    """What stands between the braces of a series."""
    return ",".join(
        [f'{name}="{_escaped(value)}"' for name, value in zip(names, values, strict=True)]
    ).encode()
