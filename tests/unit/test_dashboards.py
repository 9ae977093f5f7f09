"""The committed dashboards and rules: current, well-formed, and true to the metric table."""

import enum
import itertools
import json
import re
import subprocess
import sys
import types
import typing

import pytest
import yaml
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from allocscope.model import metrics
from dashboards.__main__ import DashboardEncoder, files
from tests.lab import grafana

ROOT = grafana.DIRECTORY.parent
each_dashboard = pytest.mark.parametrize("name", grafana.NAMES)


def queries(name):
    dashboard = grafana.load(name)
    of_panels = [target["expr"] for panel in grafana.panels(dashboard) for target in panel["targets"]]
    return of_panels + [variable["query"] for variable in dashboard["templating"]["list"]]


def served(level):
    """The names on /metrics at a level."""
    levels = metrics.LEVELS[: metrics.LEVELS.index(level) + 1]
    names = set()
    for metric in metrics.TABLE:
        if metric.level in levels:
            names.add(metric.name + "_bucket" * (metric.kind == "histogram"))
        if metric.owner_labels:
            names |= {f"{each}_{metric.name}" for each in levels if each != "alloc"}
    return {metrics.PREFIX + name for name in names}


def names_in(texts):
    return set(re.findall(r"[\w:]*allocscope_[\w:]+", " ".join(texts)))


def generate(*arguments):
    command = [sys.executable, "-m", "dashboards", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_committed_files_are_current():
    stale = [name for name, text in files().items() if (grafana.DIRECTORY / name).read_text() != text]
    assert not stale, "run `python -m dashboards`"


def test_the_command_writes_rules_for_your_copy_of_the_runbook(tmp_path):
    assert generate("--output", tmp_path, "--runbook-url", "https://wiki.example/runbook").returncode == 0
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")} == files().keys()
    assert (
        "runbook_url: https://wiki.example/runbook#oom\n" in (tmp_path / "prometheus/alerts.yaml").read_text()
    )


def test_the_command_names_what_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    result = generate("--output", tmp_path / "file")
    assert result.returncode == 2
    assert re.fullmatch(r"cannot write \S+: Not a directory\n", result.stderr)


def conforms(value, hint):
    """Whether a value has the type that one of Grafana's models declares."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(conforms(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(conforms(each, arguments[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict) and all(conforms(each, arguments[1]) for each in value.values())
    if issubclass(hint, enum.Enum):
        return value in list(hint)
    if isinstance(value, dict) and hasattr(hint, "from_json"):
        loaded = hint.from_json(value)
        # Loading drops any key that the model does not know.
        return json.loads(json.dumps(loaded, cls=DashboardEncoder)) == value and conforms(loaded, hint)
    if not isinstance(value, int | float if hint is float else hint):
        return False
    fields = typing.get_type_hints(type(value)) if hasattr(value, "to_json") else {}
    return all(conforms(getattr(value, field), each) for field, each in fields.items())


def fits_the_schema(dashboard):
    """The SDK's models are generated from Grafana's schema."""
    register_default_plugins()
    return conforms(dashboard, Dashboard)


@each_dashboard
def test_the_json_fits_grafanas_schema(name):
    assert fits_the_schema(grafana.load(name))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('"description"', '"descripton"'),
        ('"h": 7', '"h": "7"'),
        ('"mode": "normal"', '"mode": "stacked"'),
        ('"legendFormat"', '"legend"'),
        ('"showLegend": true', '"showLegend": "yes"'),
    ],
)
def test_the_schema_check_finds_mistakes(right, wrong):
    text = json.dumps(grafana.load("job"))
    assert not fits_the_schema(json.loads(text.replace(right, wrong)))


@each_dashboard
def test_panels_have_a_description_known_units_and_the_chosen_data_source(name):
    known = {value for constant, value in vars(units).items() if constant[0].isupper()}
    for panel in grafana.panels(grafana.load(name)):
        assert panel["description"].endswith(".")
        assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {"${datasource}"}
        is_table = panel["type"] == "table"
        for field in (
            grafana.field_settings(panel).values() if is_table else [panel["fieldConfig"]["defaults"]]
        ):
            assert field["unit"] in known or field["unit"].startswith("suffix:")


@each_dashboard
def test_panels_fill_the_grid_without_overlap(name):
    shown = grafana.load(name)["panels"]
    for panels in (shown, *(row["panels"] for row in shown if row["type"] == "row")):
        cells = [
            cell
            for box in (panel["gridPos"] for panel in panels)
            for cell in itertools.product(
                range(box["x"], box["x"] + box["w"]), range(box["y"], box["y"] + box["h"])
            )
        ]
        heights = [y for _, y in cells]
        assert sorted(cells) == list(itertools.product(range(24), range(min(heights), max(heights) + 1)))
    ids = [panel["id"] for panel in grafana.panels(grafana.load(name))]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(("name", "level"), [("fleet", "job"), ("node", "alloc"), ("job", "alloc")])
def test_dashboards_read_only_what_allocscope_serves(name, level):
    # A label of the allocations can only be renamed where they are scraped.
    needed = [re.sub(r"\w+\{[^{]*(\{\w+:regex\}[^{]*)*exported_\w+!=", "", query) for query in queries(name)]
    assert names_in(needed) <= served(level)


@pytest.mark.parametrize("name", ["alerts", "recording"])
def test_rules_read_only_what_the_job_level_serves(name):
    texts = [
        rule["expr"] + rule.get("annotations", {}).get("description", "") for rule in grafana.rules(name)
    ]
    assert names_in(texts) <= served("job")


@each_dashboard
def test_links_reach_the_other_dashboards_and_set_variables_that_exist(name):
    links = re.findall(r'"/d/allocscope-(\w+)\?([^"]*)"', json.dumps(grafana.load(name)))
    assert {other for other, _ in links} >= set(grafana.NAMES) - {name}
    for other, parameters in links:
        destination = grafana.load(other)
        assert destination["uid"] == f"allocscope-{other}"
        variables = {variable["name"] for variable in destination["templating"]["list"]}
        assert set(re.findall(r"var-(\w+)=", parameters)) <= variables


def test_the_job_picker_hides_only_names_that_would_end_the_querys_string():
    [picker] = [each for each in grafana.load("job")["templating"]["list"] if each["name"] == "nomad_job"]
    names = ['a"b', "a\\b", "a'b", "a`b"]
    assert [name for name in names if not re.search(picker["regex"][1:-1], name)] == ["a`b"]


def test_each_alert_links_to_a_section_of_the_runbook():
    sections = set(re.findall(r"^## `?([a-z-]+)`?$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE))
    links = {rule["annotations"]["runbook_url"] for rule in grafana.rules("alerts")}
    assert links == {f"docs/runbook.md#{section}" for section in sections}


def test_the_manual_lists_every_alert():
    manual = (ROOT / "docs/dashboards.md").read_text()
    assert set(re.findall(r"`(Allocscope\w+)`", manual)) == {
        rule["alert"] for rule in grafana.rules("alerts")
    }


def test_what_the_manual_says_to_drop_is_served_and_read_by_nothing():
    patterns = re.findall(r"regex: (\S+)", (ROOT / "docs/dashboards.md").read_text())
    dropped = {name for name in served("alloc") if re.fullmatch("|".join(patterns), name)}
    rules = json.dumps(grafana.rules("alerts") + grafana.rules("recording"))
    assert dropped
    assert not dropped & names_in([rules, *itertools.chain(*map(queries, grafana.NAMES))])


def test_the_data_source_knows_the_scrape_interval():
    def read(name):
        return yaml.safe_load((grafana.DIRECTORY / name).read_text())

    [source] = read("provisioning/datasource.yaml")["datasources"]
    for sample in ("static", "consul"):
        scrape_interval = read(f"prometheus/scrape-{sample}.yaml")["global"]["scrape_interval"]
        assert source["jsonData"]["timeInterval"] == scrape_interval
