"""Counts the calls to Consul in a task's templates. A text may be secret, so only hashes are kept."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Literal

from msgspec import Raw

from allocscope.nomad.wire import WireTemplate

Destination = Literal["disk", "secrets"]
_IN_MEMORY = re.compile(r"NOMAD_SECRETS_DIR|^(?:/|\.\./[^/]+/)?(?:secrets|private)/")

# Functions that name the same query share it, if their arguments are the same.
_QUERIES = {
    **dict.fromkeys(("keyExists", "keyOrDefault"), "keyExists"),
    **dict.fromkeys(("ls", "safeLs", "tree", "safeTree"), "ls"),
    **{
        name: name
        for name in (
            *("key", "service", "services", "connect", "node", "nodes", "datacenters", "caLeaf", "caRoots"),
            *("peerings", "partitions", "exportedServices", "importedServices"),
        )
    },
}
# In a Go template's action: a comment, the three kinds of quote, or a word. An open one runs to the end.
_TOKEN = r"""/\*.*?(?:\*/|\Z)|"(?:[^"\\]|\\.)*+"?|`[^`]*+`?|'(?:[^'\\]|\\.)*+'?|[\w.$]++|[()|]"""
_MAX_ARGUMENTS = 8
_REMEMBERED = 1024


def destination_of(templates: Sequence[WireTemplate]) -> Destination:
    """It is `secrets` if any of them is written to a task's tmpfs."""
    in_memory = any(_IN_MEMORY.search(posixpath.normpath(each.DestPath)) for each in templates)
    return "secrets" if in_memory else "disk"


class ConsulCalls:
    """Nomad rewrites every allocation once a minute, so each text's calls are remembered by its hash."""

    def __init__(self, decode_text: Callable[[Raw], str | None]) -> None:
        self._decode_text = decode_text
        self._known: dict[int, tuple[int, ...]] = {}

    def count(self, templates: Sequence[WireTemplate]) -> int:
        """The distinct queries, which one task's templates share. A call in a loop counts once."""
        return len({call for each in templates if each.EmbeddedTmpl for call in self._calls(each)})

    def _calls(self, template: WireTemplate) -> tuple[int, ...]:
        left, right = template.LeftDelim or "{{", template.RightDelim or "}}"
        key = hash((bytes(template.EmbeddedTmpl), left, right))
        if key not in self._known:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            actions = _actions(self._decode_text(template.EmbeddedTmpl) or "", left, right)
            self._known[key] = tuple(
                {call for number, tokens in enumerate(actions) for call in _queries(tokens, (key, number))}
            )
        return self._known[key]


def _actions(text: str, left: str, right: str) -> Iterator[list[str]]:
    pattern = re.compile(f"({re.escape(right)})|{_TOKEN}", re.DOTALL)
    at = text.find(left)
    while at >= 0:
        tokens = []
        for match in pattern.finditer(text, at + len(left)):
            if match[1]:
                break
            tokens.append(match[0])
        else:
            return
        yield tokens
        at = text.find(left, match.end())


def _queries(tokens: list[str], place: object) -> Iterator[int]:
    for at, token in enumerate(tokens):
        if query := _QUERIES.get(token):
            following = tokens[at + 1 : at + 1 + (1 if token == "keyOrDefault" else _MAX_ARGUMENTS)]
            arguments = list(takewhile(lambda each: each not in ")|", following))
            piped = at > 0 and tokens[at - 1] == "|" and not (arguments and token == "keyOrDefault")
            if piped or any(each[0] not in '"`' for each in arguments):
                # A computed argument may be anything.
                yield hash((place, at))
            else:
                yield hash((query, *(each[1:-1] for each in arguments)))
