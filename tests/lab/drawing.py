"""Draws the committed dashboards in a browser, with the harness of tests/grafana/, and plays its server."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.lab import grafana, programs

HARNESS = Path(__file__).parents[1] / "grafana"
NODE_VERSION = "20.20.2"
TALL = 8000
ORIGIN = "http://grafana.test"
PAGE = """<!doctype html><meta charset="utf-8"><link rel="stylesheet" href="/main.css">
<body style="margin: 0"><script src="/main.js"></script>"""


def _digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


def bundle():
    """The directory of the bundled harness. It holds code under the AGPL, so it stays out of the checkout."""
    tools = programs.from_conda("nodejs", NODE_VERSION).parent
    manifests = [HARNESS / name for name in ("package.json", "package-lock.json", ".npmrc")]
    sources = list(HARNESS.glob("*.*js")) + list(HARNESS.glob("*.js*"))

    def run(directory, files, *command):
        for file in files:
            shutil.copy(file, directory)
        subprocess.run(
            ["sh", "-c", f'PATH="{tools}:$PATH" exec "$@"', "sh", *command],
            cwd=directory,
            check=True,
            capture_output=True,
            text=True,
        )

    # One level down, where these are not taken for programs and copied into the guests.
    (programs.CACHE / "grafana").mkdir(parents=True, exist_ok=True)
    packages = programs.cached(
        f"grafana/packages-{_digest(manifests)}",
        lambda directory: run(directory, manifests, "npm", "ci", "--ignore-scripts"),
    )
    return (
        programs.cached(
            f"grafana/{packages.name}/{_digest(sources)}",
            lambda directory: run(directory, sources, "node", "build.mjs"),
        )
        / "bundle"
    )


class Panel(NamedTuple):
    title: str
    type: str
    bottom: float
    error: str | None
    text: str
    clipped: list[str]
    clipped_cells: list[str]
    # Of a table: each cell's text by its heading.
    rows: list[dict[str, str]]
    links: list[list[str]]


class Screen:
    """A browser window on `prometheus`, which shows the `seconds` before `end`."""

    def __init__(self, browser, prometheus, end, seconds=900, width=1366, height=768, scrape_interval=15):
        self._prometheus, self._scrape_interval, self._bundle = prometheus, scrape_interval, bundle()
        self._range = {"from": int(1000 * (end - seconds)), "to": int(1000 * end)}
        self._size = {"width": width, "height": height}
        self.crashes = []
        self.page = browser.new_page(viewport=self._size)
        self.page.on("pageerror", lambda error: self.crashes.append(error.stack))
        self.page.route("**/*", self._serve)
        self.page.goto(ORIGIN)

    def show(self, name, theme="dark", **variables):
        chosen = {f"var-{variable}": value for variable, value in variables.items()}
        return self.follow(f"/d/allocscope-{name}?{urlencode(self._range | chosen, doseq=True)}", theme)

    def follow(self, address, theme="dark"):
        self.page.set_viewport_size(self._size)
        self.page.evaluate("(given) => harness.show(...given)", [address, theme])
        return self

    def open_rows(self, *titles):
        """Those that are named, or all. The window grows, since a table out of sight is not drawn."""
        self.page.set_viewport_size(self._size | {"height": TALL})
        self.page.evaluate("(titles) => harness.openRows(titles)", list(titles) or None)
        return self

    @property
    def panels(self):
        return [Panel(**each) for each in self.page.evaluate("harness.panels()")]

    def panel(self, title):
        [found] = [panel for panel in self.panels if panel.title == title]
        return found

    @property
    def variables(self):
        return self.page.evaluate("harness.variables()")

    def photograph(self, path):
        """Down to the last panel."""
        bottom = max(panel.bottom for panel in self.panels) + 16
        self.page.screenshot(path=path, clip={"x": 0, "y": 0, "width": self._size["width"], "height": bottom})

    def _serve(self, route):
        url = urlsplit(route.request.url)
        if url.path == "/":
            route.fulfill(body=PAGE, content_type="text/html")
        elif url.path.startswith("/main."):
            route.fulfill(path=self._bundle / url.path[1:])
        elif url.path.startswith("/d/"):
            route.fulfill(path=grafana.DIRECTORY / "grafana" / Path(url.path).name)
        elif url.path == "/api/ds/query":
            request = route.request.post_data_json
            route.fulfill(
                json={
                    "results": {query["refId"]: self._answer(request, query) for query in request["queries"]}
                }
            )
        elif "/uid/prometheus/resources/api/v1/" in url.path:
            parameters = dict(parse_qsl(url.query)) | json.loads(route.request.post_data or "{}")
            route.fulfill(
                json={
                    "status": "success",
                    "data": self._prometheus.api(url.path.partition("/v1/")[2], **parameters),
                }
            )
        else:
            route.fulfill(status=404, json={})

    def _answer(self, request, query):
        """The server's half of a query: it fills in the intervals, and makes a frame of each series."""
        if query["datasource"]["uid"] != "prometheus":
            return {"frames": []}
        start, end = int(request["from"]) // 1000, int(request["to"]) // 1000
        step = max(query["intervalMs"] // 1000, self._scrape_interval)
        try:
            result = grafana.ask(
                self._prometheus, query["expr"], start, end, step, self._scrape_interval, query["instant"]
            )
        except AssertionError as error:
            return {"error": str(error), "status": 400}
        frames = []
        for series in result:
            times, values = zip(*series.get("values") or [series["value"]], strict=True)
            legend = grafana.legend(query.get("legendFormat", ""), series["metric"])
            fields = [
                {"name": "Time", "type": "time", "config": {"interval": 1000 * step}},
                {
                    "name": "Value",
                    "type": "number",
                    "labels": series["metric"],
                    "config": {"displayNameFromDS": legend} if legend else {},
                },
            ]
            numbers = [None if value in ("NaN", "+Inf", "-Inf") else float(value) for value in values]
            schema = {"refId": query["refId"], "fields": fields, "meta": {"type": "timeseries-multi"}}
            frames.append({"schema": schema, "data": {"values": [[1000 * time for time in times], numbers]}})
        # An empty result is one frame without fields.
        return {
            "frames": frames or [{"schema": {"refId": query["refId"], "fields": []}, "data": {"values": []}}]
        }


def assert_drawn_well(screen, *, whole_cells=True):
    """On a real host, cells hold the names of whatever else runs there, which can be of any width."""
    assert not screen.crashes
    assert not [variable for variable in screen.variables.values() if variable.get("error")]
    for panel in screen.panels:
        assert not panel.error, panel
        assert not panel.clipped, panel
        assert not (whole_cells and panel.clipped_cells), panel
        assert panel.text and "No data" not in panel.text and "unexpected error" not in panel.text, panel


def assert_links_lead_somewhere(screen):
    """Each opens with what it chose, as a choice of its pickers, and with a verdict."""
    for address in sorted({address for panel in screen.panels for _, address in panel.links}):
        variables = screen.follow(address).variables
        for name, value in parse_qsl(urlsplit(address).query, keep_blank_values=True):
            if name.startswith("var-") and value != "$__all":
                picker = variables[name.removeprefix("var-")]
                assert picker["value"] in (value, [value]) and value in picker["options"], (address, picker)
        assert screen.panel("Verdict").text != "Unknown", address
