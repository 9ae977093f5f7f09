"""The flags of `allocscope run`. Each is also ALLOCSCOPE_<FLAG> in the environment, and the flag wins."""

import argparse
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from allocscope.errors import UserError
from allocscope.model.metrics import PROBES

_BYTES_IN = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


class Settings(NamedTuple):
    listen_address: str = "127.0.0.1:14646"
    web_config: Path | None = None
    consul_ports: tuple[int, ...] = ()
    meta_keys: tuple[str, ...] = ()
    core_mhz: float | None = None
    hooks: Literal["fentry", "events", "tracepoint"] | None = None
    log_level: str = "info"
    history_directory: Path = Path("/var/lib/allocscope")
    history_bytes: int = 256 * 10**6
    finding_limits: tuple[str, ...] = ()
    finding_silences: tuple[str, ...] = ()
    collectors: frozenset[str] = frozenset(PROBES)


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 6 and 0 < int(text) < 65536):
        raise ValueError("a port from 1 to 65535")
    return int(text)


def _megahertz(text: str) -> float:
    try:
        if 1 <= float(text) <= 100_000:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number of MHz from 1 to 100000")


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([kmg]i?)b?|0", text.lower())
    size = int(float(match[1]) * _BYTES_IN[match[2] + "b"]) if match and match[1] else 0
    if not match or 0 < size < 10**5:
        raise ValueError("0, or a size from 100kB on, such as 256MB or 1GiB")
    return size


def _directory(text: str) -> Path:
    if not text:
        raise ValueError("a directory")
    return Path(text)


def _one_of(values: Mapping[str, object]) -> Callable[[str], object]:
    def choose(text: str) -> object:
        if text.lower() not in values:
            raise ValueError(f"one of {', '.join(values)}")
        return values[text.lower()]

    return choose


class _Flag(NamedTuple):
    name: str
    field: str
    metavar: str
    parse: Callable[[str], object]
    help: str
    repeatable: bool = False


_SWITCH = _one_of({"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False})
_FLAGS = (
    _Flag(
        "web.listen-address", "listen_address", "HOST:PORT", str, "where to serve (default 127.0.0.1:14646)"
    ),
    _Flag("web.config.file", "web_config", "FILE", Path, "TLS and basic auth, as other exporters spell them"),
    _Flag("consul.port", "consul_ports", "PORT", _port, "count only calls to this port as Consul's", True),
    _Flag("job.meta", "meta_keys", "KEY", str, "a job meta key to show on alloc_info", True),
    _Flag(
        "node.core-mhz", "core_mhz", "MHZ", _megahertz, "Nomad's compute for one core, where it is not found"
    ),
    _Flag(
        "history.dir",
        "history_directory",
        "DIR",
        _directory,
        "where history goes (default /var/lib/allocscope)",
    ),
    _Flag("history.size", "history_bytes", "SIZE", _size, "its cap (default 256MB); 0 writes nothing"),
    _Flag("finding.limit", "finding_limits", "KIND.LIMIT=NUMBER", str, "change a limit of the runbook", True),
    _Flag("finding.silence", "finding_silences", "KIND[:JOB]", str, "silence a kind of finding", True),
    _Flag(
        "hooks",
        "hooks",
        "KIND",
        _one_of({"auto": None, "fentry": "fentry", "events": "events", "tracepoint": "tracepoint"}),
        "how to watch syncs and scans: auto (default), fentry, events or tracepoint",
    ),
    _Flag(
        "log.level",
        "log_level",
        "LEVEL",
        _one_of({"debug": "debug", "info": "info", "warn": "warning", "error": "error"}),
        "debug, info (default), warn or error",
    ),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag is also a variable: --consul.port is ALLOCSCOPE_CONSUL_PORT, with commas between values."
        " NOMAD_ADDR, NOMAD_TOKEN and the other NOMAD_* are read as Nomad's own command reads them."
    )
    for flag in _FLAGS:
        text = f"{flag.help}; repeatable" if flag.repeatable else flag.help
        parser.add_argument(
            f"--{flag.name}", dest=flag.field, action="append", metavar=flag.metavar, help=text
        )
    for name in PROBES:
        parser.add_argument(
            f"--no-collector.{name}",
            dest=f"no_{name}",
            action="store_true",
            help=f"switch the {name} probe off",
        )


def _values(flag: _Flag, given: list[str] | None, environ: Mapping[str, str]) -> list[object]:
    source = f"--{flag.name}"
    if given is None:
        source = "ALLOCSCOPE_" + flag.name.upper().replace(".", "_").replace("-", "_")
        given = [environ[source]] if environ.get(source, "").strip() else []
        # systemd leaves it in the value.
        if re.search(r"\s#", "".join(given)):
            raise UserError(f"{source} has a comment after its value", "put the comment on a line of its own")
    if flag.repeatable:
        given = [part for text in given for part in text.replace(",", " ").split() or [""]]
    elif len(set(given)) > 1:
        raise UserError(f"{source} is given twice", "it takes one value")
    values = []
    for text in given:
        try:
            values.append(flag.parse(text.strip()))
        except ValueError as expected:
            raise UserError(f"{source} is {text!r}", f"give {expected}") from None
    return values


def from_arguments(args: argparse.Namespace, environ: Mapping[str, str] = os.environ) -> Settings:
    """An empty namespace gives what the environment alone says."""
    fields: dict[str, Any] = {}
    # systemd sets this for a unit with StateDirectory.
    if state_directories := environ.get("STATE_DIRECTORY"):
        fields["history_directory"] = Path(state_directories.partition(":")[0])
    for flag in _FLAGS:
        if values := _values(flag, getattr(args, flag.field, None), environ):
            fields[flag.field] = tuple(dict.fromkeys(values)) if flag.repeatable else values[-1]
    fields["collectors"] = frozenset(
        name
        for name in PROBES
        if not getattr(args, f"no_{name}", False)
        and not any(_values(_Flag(f"no-collector.{name}", "", "", _SWITCH, ""), None, environ))
    )
    return Settings(**fields)
