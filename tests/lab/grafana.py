"""Does with the committed dashboards what Grafana does: fills in the variables and asks Prometheus."""

import json
import math
import re
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import yaml

DIRECTORY = Path(__file__).parents[2] / "dashboards"
NAMES = ("fleet", "node", "job")
VARIABLE = re.compile(r"\$(\w+)|\$\{([\w.]+)(?::(\w+))?\}")


def load(name):
    return json.loads((DIRECTORY / "grafana" / f"allocscope-{name}.json").read_text())


def panels(dashboard):
    return [panel for each in dashboard["panels"] for panel in each.get("panels", [each])]


def rules(name):
    groups = yaml.safe_load((DIRECTORY / "prometheus" / f"{name}.yaml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def field_settings(panel):
    """The overridden settings of each column of a table."""
    return {
        override["matcher"]["options"]: {each["id"]: each["value"] for each in override["properties"]}
        for override in panel["fieldConfig"]["overrides"]
    }


def as_regex(values):
    escaped = [re.sub(r"[\\^$*+?.()|\[\]{}/]", r"\\\g<0>", value) for value in values]
    return escaped[0] if len(escaped) == 1 else f"({'|'.join(escaped)})"


def legend(template, labels):
    return re.sub(r"\{\{(\w+)\}\}", lambda match: labels.get(match[1], ""), template)


def ask(prometheus, query, start, end, step, scrape_interval, instant):
    """The series of one query, with the intervals filled in as Grafana's server does."""
    intervals = {
        "__interval": f"{step}s",
        "__interval_ms": f"{step * 1000}",
        "__rate_interval": f"{max(step + scrape_interval, 4 * scrape_interval)}s",
        "__range": f"{end - start:.0f}s",
        "__range_s": f"{end - start:.0f}",
    }
    query = VARIABLE.sub(lambda match: intervals.get(match[1], match[0]), query)
    times = {"time": end} if instant else {"start": start, "end": end, "step": step}
    url = f"{prometheus.url}/api/v1/{'query' if instant else 'query_range'}"
    try:
        with (
            prometheus.lab.network(),
            build_opener(ProxyHandler({})).open(
                url, urlencode({"query": query, **times}).encode()
            ) as response,
        ):
            reply = json.load(response)
    except HTTPError as error:
        raise AssertionError(f"{error.read().decode()}\n{query}") from None
    assert not reply.get("warnings")
    return reply["data"]["result"]


class Page:
    """A dashboard, open on the `seconds` before `end`. `chosen` gives a variable one value or a list."""

    def __init__(self, prometheus, name, end, seconds=3600, scrape_interval=15, **chosen):
        self.prometheus, self.end, self.seconds = prometheus, end, seconds
        self.scrape_interval = scrape_interval
        self.dashboard = load(name)
        self.panels = panels(self.dashboard)
        self.options, self._values = {}, {}
        for variable in self.dashboard["templating"]["list"]:
            if variable["type"] == "query":
                self._choose(variable, chosen.pop(variable["name"], None))
        assert not chosen, f"the {name} dashboard has no variable {chosen}"

    def panel(self, title, kind):
        [found] = [each for each in self.panels if (each["title"], each["type"]) == (title, kind)]
        return found

    def run(self, panel):
        """The series that each of a panel's queries returns."""
        shortest = 60 if panel.get("interval") == "1m" else self.scrape_interval
        step = shortest * math.ceil(self.seconds / panel.get("maxDataPoints", 1000) / shortest)
        return [self._ask(target["expr"], step, target["instant"]) for target in panel["targets"]]

    def figure(self, title):
        [series] = self.run(self.panel(title, "stat"))
        assert len(series) <= 1
        return float(series[0]["value"][1]) if series else None

    def lines(self, title):
        """The values of each line of a graph, by its legend."""
        panel, lines = self.panel(title, "timeseries"), {}
        for target, result in zip(panel["targets"], self.run(panel), strict=True):
            for series in result:
                name = legend(target["legendFormat"], series["metric"])
                assert name not in lines, f"two lines are called {name}"
                lines[name] = [float(value) for _, value in series["values"]]
        return lines

    def table(self, title):
        """Rows of labels, and of values by their heading, merged as the `merge` transformation does."""
        panel, rows = self.panel(title, "table"), []
        settings = field_settings(panel)
        for target, result in zip(panel["targets"], self.run(panel), strict=True):
            column = f"Value #{target['refId']}" if panel["targets"][1:] else "Value"
            names = {name for series in result for name in series["metric"]}
            assert names <= settings.keys(), f"{title} has columns without a heading"
            for series in result:
                labels = {name: series["metric"].get(name, "") for name in names}
                same = [
                    row for row in rows if all(row.get(name, labels[name]) == labels[name] for name in names)
                ]
                if not same:
                    rows.append({})
                for row in same or rows[-1:]:
                    row |= labels
                    if column in settings:
                        row[settings[column]["displayName"]] = float(series["value"][1])
        return [{name: value for name, value in row.items() if value != ""} for row in rows]

    def _choose(self, variable, choice):
        name, query = variable["name"], self._fill(variable["query"])
        if match := re.fullmatch(r"label_values\((.+), (\w+)\)", query):
            selection = {"match[]": match[1], "start": self.end - self.seconds, "end": self.end}
            texts = self.prometheus.api(f"label/{match[2]}/values", **selection)
        else:
            result = self._ask(re.fullmatch(r"query_result\((.+)\)", query)[1], self.scrape_interval, True)
            texts = [
                "{" + ", ".join(f'{label}="{value}"' for label, value in series["metric"].items()) + "} 1 0"
                for series in result
            ]
        pattern = re.compile(variable.get("regex", "/.*/")[1:-1])
        self.options[name] = sorted(
            match[pattern.groups] for text in texts if (match := pattern.search(text))
        )
        if choice is not None:
            self._values[name] = [choice] if isinstance(choice, str) else choice
        elif variable["includeAll"]:
            self._values[name] = variable.get("allValue") or self.options[name]
        else:
            self._values[name] = self.options[name][:1] or [""]

    def _ask(self, query, step, instant):
        start = self.end - self.seconds
        return ask(self.prometheus, self._fill(query), start, self.end, step, self.scrape_interval, instant)

    def _fill(self, text):
        def value(match):
            values = self._values.get(match[1] or match[2], match[0])
            if isinstance(values, str):
                return values
            return as_regex(values) if match[3] == "regex" else "|".join(values)

        return VARIABLE.sub(value, text)
