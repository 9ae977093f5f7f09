"""The configuration files that a Consul or Nomad agent was started with.

They also hold tokens and keys. They are only searched, and nothing else of them is kept.
"""

import errno
import os
import re
from collections.abc import Collection, Iterator, Sequence

from allocscope.nomad.processes import ProcFs, read_regular_file

_MAX_FILES = 512
_MAX_BYTES = 1 << 20
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*+"?)|(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_NO_RENDER_SANDBOX = re.compile(r'\bdisable_file_sandbox"?\s*+[=:]\s*+"?(?:true|1)\b')


def flag_values(arguments: Sequence[str], names: Collection[str]) -> Iterator[str]:
    """As Go reads flags: after one dash or two, with the value behind `=` or in the next word."""
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name in names:
            yield value if equals else following


def without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda match: match[1] or " ", text)


def configuration_texts(procfs: ProcFs, pid: int, *flags: str) -> list[str]:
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


def disables_render_sandbox(procfs: ProcFs, nomad_pid: int) -> bool:
    """True also if that cannot be ruled out."""
    try:
        return any(map(_NO_RENDER_SANDBOX.search, configuration_texts(procfs, nomad_pid, "config")))
    except OSError:
        return True
