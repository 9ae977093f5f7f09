"""The systemd service's settings, so that a check from a shell judges the agent as it really runs."""

import os
from collections.abc import Iterator, MutableMapping
from pathlib import Path

from allocscope.commands.checks.result import Result
from allocscope.nomad.settings import TOKEN_CREDENTIAL

ENVIRONMENT_FILE = Path("/etc/allocscope/allocscope.env")


def adopt_settings(environ: MutableMapping[str, str], path: Path = ENVIRONMENT_FILE) -> Iterator[Result]:
    """Adds to `environ` what it does not set itself."""
    token = path.with_name(TOKEN_CREDENTIAL)
    try:
        stored = parse(path.read_text("utf-8-sig", errors="replace"))
    except FileNotFoundError:
        return
    except OSError as error:
        yield Result("settings", "warning", f"cannot read {path}: {error.strerror}", "run with sudo")
        return
    # The service's token must not go to an address from the shell, nor the other way round.
    own_nomad = any(name.startswith("NOMAD_") for name in environ)
    prefixes = ("ALLOCSCOPE_",) if own_nomad else ("ALLOCSCOPE_", "NOMAD_")
    for name, value in stored.items():
        if name.startswith(prefixes):
            environ.setdefault(name, value)
    if not own_nomad and os.access(token, os.R_OK):
        environ["CREDENTIALS_DIRECTORY"] = str(token.parent)
    yield Result("settings", "ok", f"from {path}" + (", but NOMAD_* from this shell" if own_nomad else ""))


def parse(text: str) -> dict[str, str]:
    """The one-line assignments of a systemd environment file."""
    variables = {}
    for line in text.replace("\0", "").split("\n"):
        name, equals, value = (part.strip() for part in line.partition("="))
        if equals and name.isidentifier():
            quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            variables[name] = value[1:-1] if quoted else value
    return variables
