"""Lines of text for a terminal or a pipe, shared by `top`, `diagnose` and `explain`."""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable

import msgspec
from rich.cells import cell_len, set_cell_size

from allocscope.model.text import printable

SHORT_ID = 8
BOLD, DIM, RED, GREEN, YELLOW, CYAN = "1", "2", "1;31", "32", "1;33", "1;36"


def terminal_width() -> int:
    return shutil.get_terminal_size().columns


def styled(text: str, style: str) -> str:
    plain = not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain else f"\x1b[{style}m{text}\x1b[0m"


def fit(text: str, width: int) -> str:
    """Untrusted text in exactly this many cells. Names differ at either end, so the middle gives way."""
    text = printable(text)
    if cell_len(text) > width:
        tail = set_cell_size(text[::-1], (width - 1) // 2)[::-1]
        text = f"{set_cell_size(text, width // 2)}~{tail}"
    return set_cell_size(text, width)


def wrapped(text: str, width: int, lead: str = "") -> list[str]:
    """Untrusted text after `lead`, with further lines indented as far."""
    indent = " " * len(lead)
    return textwrap.wrap(
        printable(text), width, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )


def owner_name(job: str, task: str, process: str) -> str:
    return process or "/".join(filter(None, (job, task)))


def print_lines(lines: Iterable[str]) -> None:
    text = "".join(f"{line.rstrip()}\n" for line in lines)
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))


def print_json(document: object) -> None:
    # json escapes all but ASCII, so no name can act on a terminal; msgspec indents many times faster.
    print(msgspec.json.format(json.dumps(document)))


def progress(text: str) -> None:
    """Replace the status line, if someone is watching. Empty text clears it."""
    if sys.stderr.isatty():
        print(f"\r{text[: terminal_width() - 1]}\x1b[K", end="", file=sys.stderr, flush=True)
