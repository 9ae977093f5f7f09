"""The systemd service's settings, so that a check from a shell judges the agent as it really runs."""

import os
import re
from collections.abc import Iterator, MutableMapping
from pathlib import Path

from allocscope.commands.checks.result import Result
from allocscope.nomad.settings import TOKEN_CREDENTIAL

ENVIRONMENT_FILE = Path("/etc/allocscope/allocscope.env")


def adopt_settings(environ: MutableMapping[str, str], path: Path = ENVIRONMENT_FILE) -> Iterator[Result]:
    """Adds to `environ` what it does not set itself."""
    token = path.with_name(TOKEN_CREDENTIAL)
    try:
        text = path.read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return
    except OSError as error:
        yield Result("settings", "warning", f"cannot read {path}: {error.strerror}", "run with sudo")
        return
    # The service's token must not go to an address from the shell, nor the other way round.
    own_nomad = any(name.startswith("NOMAD_") for name in environ)
    prefixes = ("ALLOCSCOPE_",) if own_nomad else ("ALLOCSCOPE_", "NOMAD_")
    for name, value in parse(text).items():
        if name.startswith(prefixes):
            environ.setdefault(name, value)
    if not own_nomad and os.access(token, os.R_OK):
        environ["CREDENTIALS_DIRECTORY"] = str(token.parent)
    for number, line in enumerate(text.split("\n"), 1):
        if problem := _misread(line.strip(" \t")):
            remedy = (
                "write NAME=value alone on its line, and save the file as UTF-8 without a byte order mark"
            )
            yield Result("settings", "warning", f"systemd {problem} line {number} of {path}", remedy)
            return
    yield Result("settings", "ok", f"from {path}" + (", but NOMAD_* from this shell" if own_nomad else ""))


def _misread(line: str) -> str:
    """systemd passes over a line that it does not understand, and the service starts without that setting."""
    if not line.lstrip("\ufeff") or line.lstrip("\ufeff").startswith(("#", ";")):
        return ""
    if not (assignment := re.fullmatch(r"\w+[ \t]*=[ \t]*(.*)", line, re.ASCII)):
        return "ignores"
    return "takes the comment for a part of the value in" * bool(re.match(r"[^'\"]*\s#", assignment[1]))


def parse(text: str) -> dict[str, str]:
    """The one-line assignments of a systemd environment file."""
    variables = {}
    for line in text.replace("\0", "").split("\n"):
        name, equals, value = (part.strip(" \t\r") for part in line.partition("="))
        if equals and name.isidentifier():
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            variables[name] = value[1:-1] if quoted else value
    return variables
