"""Two settings from configuration files: Consul's cap on connections, and where Nomad looks for Consul.

The files also hold tokens and keys. They are only searched, and nothing else of them is kept.
"""

import errno
import os
import re
from collections.abc import Collection, Iterator, Sequence
from urllib.parse import urlsplit

from allocscope.nomad.processes import ProcFs, read_regular_file

DEFAULT_CONNECTION_LIMIT = 200
_MAX_FILES = 512
_MAX_BYTES = 1 << 20
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*+"?)|(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
# HCL and JSON differ only in their quotes and in the sign between a key and its value.
_LIMIT = re.compile(r'\bhttp_max_conns_per_client"?\s*+[=:]\s*+"?(-?\d{1,9})\b')
_CONSUL_ADDRESS = re.compile(
    r'\bconsul"?[\s:=\[]*+\{(?:"[^"\n]*+"|[^{}"]|\{[^{}]*+\})*?"?\baddress"?\s*+[=:]\s*+"([^"]*)"'
)
_THIS_HOST = re.compile(r"localhost|127\..*|::1|0\.0\.0\.0|")


def flag_values(arguments: Sequence[str], names: Collection[str]) -> Iterator[str]:
    """As Go reads flags: after one dash or two, with the value behind `=` or in the next word."""
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name in names:
            yield value if equals else following


def without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text)


def _texts(procfs: ProcFs, pid: int, *flags: str) -> list[str]:
    """Raises OSError if a file that the process was given cannot be found, or they are too large."""
    files = []
    for given in flag_values(procfs.arguments(pid), flags):
        path = procfs.path(pid, os.path.join(procfs.link(pid, "cwd"), given))
        if os.path.isdir(path):
            names = sorted(name for name in os.listdir(path) if name.endswith((".hcl", ".json")))
            files += [os.path.join(path, name) for name in names]
        else:
            files.append(path)
    if len(files) > _MAX_FILES or sum(map(os.path.getsize, files)) > _MAX_BYTES:
        raise OSError(errno.EFBIG, "too much configuration")
    return [without_comments(read_regular_file(file, _MAX_BYTES).decode(errors="replace")) for file in files]


def connection_limit(procfs: ProcFs, consul_pid: int) -> int | None:
    """0 if there is no cap, and None if that is not known. The last setting wins, as in Consul."""
    try:
        texts = _texts(procfs, consul_pid, "config-file", "config-dir")
    except OSError:
        return None
    texts += map(without_comments, flag_values(procfs.arguments(consul_pid), ["hcl"]))
    limits = [int(limit) for text in texts for limit in _LIMIT.findall(text)]
    return max(0, limits[-1]) if limits else DEFAULT_CONNECTION_LIMIT


def remote_consul_ports(procfs: ProcFs, nomad_pid: int) -> set[int]:
    """The ports of the addresses other than loopback at which a Nomad agent is told to find Consul."""
    try:
        texts = _texts(procfs, nomad_pid, "config")
    except OSError:
        texts = []
    addresses = [address for text in texts for address in _CONSUL_ADDRESS.findall(text)]
    ports = set()
    for address in [*addresses, *flag_values(procfs.arguments(nomad_pid), ["consul-address"])]:
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            if parts.port and not _THIS_HOST.fullmatch(parts.hostname or ""):
                ports.add(parts.port)
        except ValueError:
            continue
    return ports
