"""Random requests, and what they should count as, worked out without the kernel's state table."""

import re
from urllib.parse import parse_qsl

from allocscope.signals.consul_routes import METHODS, TEMPLATES

REQUEST_LINE = re.compile(r"([A-Z]+) ([^ ?\r\n][^ \r\n]*|\?[^ \r\n]*) HTTP/1")


def route_of(path):
    """An exact template, else the one with the longest stem."""
    if path in TEMPLATES and ":" not in path and "*" not in path:
        return path
    if f"{path}/*" in TEMPLATES:
        return f"{path}/*"
    stems = {
        re.split(r"[:*]", template)[0]: template for template in TEMPLATES if re.search(r"[:*]", template)
    }
    matching = [stem for stem in stems if path.startswith(stem)]
    return stems[max(matching, key=len)] if matching else "other"


def classify(text):
    """The method, the route and whether it blocks; None if `text` does not start with a request line."""
    line = REQUEST_LINE.match(text)
    if not line:
        return None
    path, _, query = re.sub(r"^(https?|HTTPS?)://[^/?]*", "", line[2]).partition("?")
    blocking = any(
        (name == "index" and re.match(r"0*[1-9]", value)) or (name == "hash" and re.match(r"[0-9a-f]", value))
        for name, value in parse_qsl(query.replace("%", "#").replace("+", "#"))
    )
    return line[1] if line[1] in METHODS else "other", route_of(path), blocking


def random_request(random):
    """Mostly near a real route, since that is where a table can go wrong."""
    path = re.sub(r":\w+|\*", lambda _: _noise(random), random.choice(TEMPLATES))
    match random.randrange(6):
        case 0:
            path = path[: random.randint(1, len(path))]
        case 1:
            path += _noise(random)
        case 2:
            at = random.randrange(len(path))
            path = path[:at] + _noise(random) + path[at + 1 :]
    parameters = [
        "stale",
        "index=0",
        "index=041",
        "xindex=5",
        "index=",
        "hash=a1",
        f"filter={_noise(random)}",
        "",
    ]
    query = "?" + "&".join(random.sample(parameters, random.randint(0, 3))) if random.random() < 0.5 else ""
    if random.random() < 0.1:
        query = f"?filter={'x' * random.randrange(3000)}&{query[1:]}"
    if random.random() < 0.1:
        path = random.choice(["http://consul:8500", "HTTPS://[::1]", "http:/", "ftp://consul"]) + path
    method = random.choice([*METHODS[1:], "GET", "GET", "PURGE", "GE", "GETS"])
    return f"{method} {path}{query} HTTP/1.1\r\nHost: consul\r\nX-Note: ?index=7 {_noise(random)}\r\n\r\n"


def _noise(random):
    return "".join(random.choices("abcdesv1/-_.:%AZ\x00\xff", k=random.randint(1, 12)))


def random_pieces(random, text):
    cuts = sorted(random.sample(range(1, len(text)), min(random.choice([0, 0, 1, 2, 8]), len(text) - 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
