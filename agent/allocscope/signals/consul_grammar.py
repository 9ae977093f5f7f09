"""Builds the state table by which bpf/scanner.h reads HTTP.

Each step leads to a state and may report facts, which the kernel gathers with a bitwise or: so a path
through the table reports its method and its route exactly once.
"""

import string
from array import array
from collections.abc import Iterable

from allocscope.signals.consul_routes import METHODS, ROUTES, TEMPLATES

BYTE_CLASSES = 64
STATES = 1024
STATE_MASK = (STATES - 1) * BYTE_CLASSES
FINISHED, REQUEST_START, STATUS_START = (state * BYTE_CLASSES for state in range(3))
CAPTURE_ALLOC, CAPTURE_CHECK, CAPTURE_NEXT_CHECK = 1, 2, 4
FACT_SHIFT = 16

ROUTE_MASK = 0x7F
METHOD_SHIFT = 7
BLOCKING = 0x800
MAY_HAVE_BODY = 0x1000
LINE_COMPLETE = 0x8000

# Every byte that the table tells from others; there is no room for the letters that it never needs.
_LETTERS = "abcdefghiklmnopqrstuvwxy0123456789" + 'ACDEGHILNOPSTU /?&=-_.:"[\r\n'
_OTHER_CAPITAL, _OTHER_BYTE = len(_LETTERS), len(_LETTERS) + 1
_HEX = "0123456789abcdef"
_SERVICE_PREFIXES = ("_nomad-task-", "_nomad-executor-")
_CHECK_PREFIX = "_nomad-check-"


def _class_of(character: str) -> int:
    if character in _LETTERS:
        return _LETTERS.index(character)
    return _OTHER_CAPITAL if character in string.ascii_uppercase else _OTHER_BYTE


_CLASSES = bytes(_class_of(chr(byte)) for byte in range(256))


def _fact(value: int) -> int:
    return value << FACT_SHIFT


class _Table:
    def __init__(self) -> None:
        self.steps = array("I", [FINISHED]) * (3 * BYTE_CLASSES)

    def state(self, default: int | None = FINISHED) -> int:
        """A new state. With None it stays where it is on any byte that it is not told about."""
        state = len(self.steps)
        self.steps.extend(array("I", [state if default is None else default]) * BYTE_CLASSES)
        return state

    def copy(self, model: int, facts: int = 0) -> int:
        """A new state that does what `model` does, and reports `facts` as it leaves."""
        state = len(self.steps)
        self.steps.extend([step | facts for step in self.steps[model : model + BYTE_CLASSES]])
        return state

    def on(self, state: int, characters: str, step: int) -> None:
        for character in characters:
            self.steps[state + _CLASSES[ord(character)]] = step

    def spell(self, start: int, words: Iterable[tuple[str, int]], model: int = FINISHED) -> None:
        """From `start`, each word leads to its step. Where the input departs from them all, do as `model`."""
        states = {"": start}
        for word, step in words:
            for size in range(1, len(word)):
                if word[:size] not in states:
                    states[word[:size]] = self.copy(model)
                    self.on(states[word[: size - 1]], word[size - 1], states[word[:size]])
            self.on(states[word[:-1]], word[-1], step)

    def search(self, text: str, then: int) -> int:
        """A state that skips input until `text` has passed."""
        states = [self.state(None)]
        states += [self.state(states[0]) for _ in text[1:]]
        for size, state in enumerate(states):
            for character in set(text):
                read = text[:size] + character
                matched = max(end for end in range(size + 2) if read.endswith(text[:end]))
                self.on(state, character, then if matched == len(text) else states[matched])
        return states[0]

    def capture(self, characters: str, kind: int, model: int) -> int:
        state = self.copy(model)
        self.on(state, characters, state | kind)
        return state


class _Builder(_Table):
    def build(self) -> bytes:
        self._add_status_line()
        self._add_methods(self._add_paths())
        assert len(self.steps) <= STATES * BYTE_CLASSES and _OTHER_BYTE < BYTE_CLASSES
        return _CLASSES + self.steps.tobytes().ljust(4 * STATES * BYTE_CLASSES, b"\0")

    def _add_status_line(self) -> None:
        """The facts are the code's digits, four bits each. A 1xx reply other than 101 is skipped whole."""
        code, tens, units = self.state(), self.state(), self.state()
        self.spell(STATUS_START, [("HTTP/1.0 ", code), ("HTTP/1.1 ", code)])
        for digit in range(10):
            self.on(tens, str(digit), units | _fact(digit << 4))
            self.on(units, str(digit), FINISHED | _fact(digit | LINE_COMPLETE))
            if digit > 1:
                self.on(code, str(digit), tens | _fact(digit << 8))
        interim = self.search("\r\n\r\n", STATUS_START)
        after_one = self.copy(interim)
        self.on(code, "1", after_one)
        self.spell(after_one, [("01", FINISHED | _fact(0x101 | LINE_COMPLETE))], interim)

    def _add_methods(self, path: int) -> None:
        unknown = self.state()
        self.on(unknown, string.ascii_uppercase, unknown)
        self.on(unknown, " ", path | _fact(MAY_HAVE_BODY))
        self.on(REQUEST_START, string.ascii_uppercase, unknown)
        words = [
            (
                f"{name} ",
                path | _fact(index << METHOD_SHIFT | (0 if name in ("GET", "HEAD") else MAY_HAVE_BODY)),
            )
            for index, name in enumerate(METHODS)
            if index
        ]
        self.spell(REQUEST_START, words, unknown)

    def _rest_of_line(self, then: int) -> int:
        """A state inside a path whose route is known. It finds blocking queries and the line's end."""
        version = self.state()
        self.spell(version, [("HTTP/1", then | _fact(LINE_COMPLETE))])
        path, value = self.state(None), self.state(None)
        for state in (path, value):
            self.on(state, " ", version)
            self.on(state, "\r\n", FINISHED)
        name = self.copy(value)
        self.on(path, "?", name)
        self.on(value, "&", name)
        self.on(name, "&", name)
        index, digest = self.copy(value), self.copy(value)
        self.on(index, "0", index)
        self.on(index, "123456789", value | _fact(BLOCKING))
        self.on(digest, _HEX, value | _fact(BLOCKING))
        self.spell(name, [("index=", index), ("hash=", digest)], value)
        return path

    def _id_in_json(self, key: str, prefixes: Iterable[str], kind: int, then: int) -> int:
        """Only the first such key counts; in a JSON string its quotes would be escaped."""
        value = self.state()
        captured = self.capture(_HEX + "-", kind, then)
        self.spell(value, [(prefix, captured) for prefix in prefixes])
        return self.search(f'"{key}":"', value)

    def _checks_in_json(self) -> int:
        """Any number of them. The list comes after the service's meta, whose keys a job chooses."""
        captured = self.state()
        following = self.search(f'"CheckID":"{_CHECK_PREFIX}', captured | CAPTURE_NEXT_CHECK)
        self.steps[captured : captured + BYTE_CLASSES] = self.steps[following : following + BYTE_CLASSES]
        self.on(captured, _HEX, captured | CAPTURE_CHECK)
        return self.search('"Checks":[', following)

    def _add_paths(self) -> int:
        rest = self._rest_of_line(FINISHED)
        service = self._id_in_json("ID", _SERVICE_PREFIXES, CAPTURE_ALLOC, self._checks_in_json())
        checks_service = self._id_in_json("ServiceID", _SERVICE_PREFIXES, CAPTURE_ALLOC, FINISHED)
        check = self._id_in_json("ID", [_CHECK_PREFIX], CAPTURE_CHECK, checks_service)
        rest_with_body = {
            "/v1/agent/service/register": self._rest_of_line(self.search("\r\n\r\n", service)),
            "/v1/agent/check/register": self._rest_of_line(self.search("\r\n\r\n", check)),
        }
        alloc_in_path = self.capture(_HEX + "-", CAPTURE_ALLOC, rest)
        check_in_path = self.capture(_HEX, CAPTURE_CHECK, rest)

        exact: dict[str, str] = {}
        prefixes: dict[str, str] = {"": "other"}
        captures: dict[str, int] = {}
        for template in TEMPLATES:
            stem = template.removesuffix("*").partition(":")[0]
            if stem == template:
                exact[stem] = template
                continue
            prefixes[stem] = template
            if template.endswith("*"):
                exact[stem[:-1]] = template
            if stem == "/v1/agent/service/deregister/":
                captures |= {stem + prefix: alloc_in_path for prefix in _SERVICE_PREFIXES}
            elif stem in ("/v1/agent/check/update/", "/v1/agent/check/deregister/"):
                captures[stem + _CHECK_PREFIX] = check_in_path

        nodes = sorted(
            {path[:size] for path in (*exact, *prefixes, *captures) for size in range(len(path) + 1)}
        )
        states: dict[str, int] = {}
        fallbacks: dict[str, int] = {}
        for node in nodes:
            route = _fact(ROUTES.index(prefixes[node])) if node in prefixes else fallbacks[node[:-1]]
            fallbacks[node] = route
            states[node] = self.copy(captures.get(node, rest), route)
            if node in exact:
                following = rest_with_body.get(node, rest)
                for end in " ?":
                    step = self.steps[following + _CLASSES[ord(end)]]
                    self.on(states[node], end, step | _fact(ROUTES.index(exact[node])))
            if node:
                self.on(states[node[:-1]], node[-1], states[node])
        self.on(states[""], " ", FINISHED)
        self._add_absolute_uris(states[""], states["/"], self.copy(rest, fallbacks[""]))
        return states[""]

    def _add_absolute_uris(self, target: int, after_slash: int, unknown: int) -> None:
        """A client that takes Consul for a proxy sends the scheme and the host before the path."""
        host = self.state(None)
        for end in " ?\r\n":
            self.on(host, end, self.steps[unknown + _CLASSES[ord(end)]])
        self.on(host, "/", after_slash)
        self.spell(target, [(f"{scheme}://", host) for scheme in ("http", "https", "HTTP", "HTTPS")], unknown)


def build_grammar() -> bytes:
    """`struct grammar` of bpf/grammar.h."""
    return _Builder().build()
