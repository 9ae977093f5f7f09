"""Graphs, tables and single figures in one style."""

from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

from dashboards import links
from dashboards.promql import Lookback, labelled
from dashboards.variables import DATASOURCE

# For rates in graphs; for events in graphs, where steps must not overlap; and for the whole time range.
STEP = Lookback("$__rate_interval", "$__rate_interval_ms / 1000")
BAR = Lookback("$__interval", "$__interval_ms / 1000")
RANGE = Lookback("$__range", "$__range_s")

CORES = "suffix:cores"
MEGAHERTZ = "suffix:MHz"
PER_SECOND = "suffix:/s"
BYTES = "bytes"
BYTES_PER_SECOND = "binBps"
RATIO = "percentunit"
SECONDS = "s"
COUNT = "none"
# The least that an axis reaches, so that a quiet graph looks quiet.
_QUIET = {CORES: 0.1, MEGAHERTZ: 100, BYTES: 2**20, BYTES_PER_SECOND: 2**10, RATIO: 0.1, SECONDS: 0.01}
_DECIMALS = {CORES: 3, MEGAHERTZ: 0, PER_SECOND: 1, RATIO: 0, COUNT: 0}

NOT_MEASURED = "Not measured"
NONE_SEEN = "None was seen"
NEEDS_ALLOC_LEVEL = "None was seen. This table needs a scrape at level=alloc."
NEEDS_CORE_HERTZ = "Not known in MHz: see what is unknown, above"

NONE = "none"
ROLE_COLOURS = {
    "task": "blue",
    "agent": "orange",
    "executor": "red",
    "logmon": "yellow",
    "docker_logger": "#b5651d",
    "runtime": "#2bb5b8",
    "consul": "purple",
    "host": "#8e8e9e",
}

# The heading of each label's column, and its width in pixels. Those without one share what is left.
_LABELS: dict[str, tuple[str, int | None]] = {
    "instance": ("Node", None),
    "namespace": ("Namespace", 110),
    "nomad_job": ("Job", None),
    "task_group": ("Group", None),
    "alloc": ("Allocation", 95),
    "pid": ("PID", 80),
    "role": ("Role", 115),
    "severity": ("Severity", 90),
    "kind": ("Finding", 185),
    "what": ("What, and why", None),
    "who": ("Who", 150),
    "node_id": ("Node ID", 310),
}
_ROW_LINKS = {"instance": links.ROW_TO_NODE, "nomad_job": links.ROW_TO_JOB}
_PIXELS_PER_LETTER, _CELL_PADDING, _NARROWEST = 7.5, 30, 98

Panel = stat.Panel | table.Panel | timeseries.Panel
# For each value: the word that stands for it, and its colour.
Words = Mapping[str, tuple[str, str]]


class Column(NamedTuple):
    """One without a heading only sorts the rows, or brings labels."""

    heading: str
    unit: str
    expression: str
    # What a cell without a value shows.
    absent: str = "?"
    words: Words | None = None


def worst(count: int, by: str, expression: Callable[[Lookback], str]) -> str:
    """The same few lines throughout a graph. A plain topk() would choose anew at each step."""
    return f"({expression(STEP)})\nand on ({by}) topk({count}, {expression(RANGE._replace(pinned=True))})"


def top(expression: str, count: int = 10) -> str:
    return f"topk({count}, ({expression}) > 0)"


def lines(expression: str, label: str, measuring: str) -> dict[str, str]:
    """A line for each value of a label. Where there is none, one at zero shows that this was measured."""
    flat = labelled(f"0 * group({measuring})", **{label: NONE})
    return {f"{{{{{label}}}}}": f"({expression})\nor on () {flat}"}


def _query(index: int, expression: str) -> prometheus.Dataquery:
    query = prometheus.Dataquery().datasource(DATASOURCE).editor_mode(QueryEditorMode.CODE)
    return query.ref_id(ascii_uppercase[index]).expr(expression)


def _steps(limit: float | None, base: str) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(color=base), *([] if limit is None else [model.Threshold(limit, "orange")])]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _properties(values: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name, value) for name, value in values.items() if value is not None]


def _mapping(words: Words) -> model.ValueMap:
    return model.ValueMap({value: model.ValueMappingResult(*shown) for value, shown in words.items()})


def _fixed(colour: str) -> dict[str, object]:
    return {"color": {"mode": "fixed", "fixedColor": colour}}


def figure(
    title: str, description: str, unit: str, expression: str, *, limit: float | None = None
) -> stat.Panel:
    panel = (
        stat.Panel()
        .title(title)
        .description(description)
        .span(3)
        .height(3)
        .unit(unit)
        .no_value("Unknown")
        .thresholds(_steps(limit, "text"))
        .graph_mode(common.BigValueGraphMode.NONE)
        .text(options.VizTextDisplayOptions().value_size(26))
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(_query(0, expression).instant())
    )
    return panel.decimals(min(_DECIMALS[unit], 2)) if unit in _DECIMALS else panel


def banner(title: str, description: str, expression: str, words: Words) -> stat.Panel:
    """A figure that is shown as a phrase on its colour."""
    panel = figure(title, description, COUNT, expression).span(6).mappings([_mapping(words)])
    return panel.thresholds(_steps(None, "gray")).color_mode(common.BigValueColorMode.BACKGROUND_SOLID)


def graph(
    title: str,
    description: str,
    unit: str,
    queries: Mapping[str, str],
    *,
    stacked: bool = False,
    empty: str = NOT_MEASURED,
) -> timeseries.Panel:
    """`queries` maps each legend to its query. A line named Reserved or Limit is dashed."""
    legend = (
        options.VizLegendOptions()
        .show_legend(True)
        .display_mode(common.LegendDisplayMode.TABLE)
        .placement(common.LegendPlacement.RIGHT)
        .calcs(["max"])
        .sort_by("Max")
        .sort_desc(True)
    )
    tooltip = options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .span(12)
        .height(7)
        .unit(unit)
        .min(0)
        .axis_soft_max(_QUIET.get(unit, 1))
        .no_value(empty)
        .max_data_points(300)
        .legend(legend)
        .tooltip(tooltip.sort(common.SortOrder.DESCENDING))
        .show_points(common.VisibilityMode.NEVER)
        .override_by_name(NONE, _properties(_fixed("gray") | {"custom.lineWidth": 1}))
    )
    for index, (name, expression) in enumerate(queries.items()):
        panel.with_target(_query(index, expression).range().legend_format(name))
        if name.startswith(("Reserved", "Limit")):
            dashed = {"custom.lineStyle": {"fill": "dash", "dash": [10, 10]}, "custom.lineWidth": 2}
            unstacked = {"custom.stacking": {"mode": "none"}, "custom.fillOpacity": 0}
            panel.override_by_query(ascii_uppercase[index], _properties(dashed | unstacked))
        if name == "{{role}}":
            for role, colour in ROLE_COLOURS.items():
                panel.override_by_name(role, _properties(_fixed(colour)))
    if stacked:
        # With a line, a thin series on top would outline the whole stack in its colour.
        panel.stacking(options.StackingConfig().mode(common.StackingMode.NORMAL)).fill_opacity(70).line_width(
            0
        )
    return panel


def bars(title: str, description: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """Events, counted over BAR."""
    panel = graph(title, description, COUNT, queries, stacked=True)
    return panel.draw_style(common.GraphDrawStyle.BARS).interval("1m").decimals(0)


def listing(
    title: str,
    description: str,
    labels: str,
    *columns: Column,
    width: int = 24,
    height: int = 8,
    empty: str = NONE_SEEN,
    words: Mapping[str, Words] | None = None,
    hidden: Sequence[str] = (),
) -> table.Panel:
    """A row for each set of `labels`, highest first by the first column. `words` colour a label's values.

    A `hidden` label still joins the columns and fills links.
    """
    names = labels.split(", ")
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if columns[1:] else ["Value"]
    unseen = [
        "Time",
        *(value for value, column in zip(values, columns, strict=True) if not column.heading),
    ]
    layout = {
        "excludeByName": dict.fromkeys(unseen, True),
        "indexByName": {name: index for index, name in enumerate(names + values)},
    }
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .span(width)
        .height(height)
        .no_value(empty)
        .min_width(60)
        .cell_height(common.TableCellHeight.SM)
        .thresholds(_steps(None, "text"))
        .with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(
            model.DataTransformerConfig("sortBy", options={"sort": [{"field": values[0], "desc": True}]})
        )
        .with_transformation(model.DataTransformerConfig("organize", options=layout))
    )

    def describe(name: str, style: dict[str, object], shown_as: Words | None) -> None:
        if shown_as:
            style |= {"mappings": [_mapping(shown_as)], "custom.cellOptions": {"type": "color-text"}}
        panel.override_by_name(name, _properties(style))

    for name in names:
        heading, pixels = _LABELS.get(name, (name.replace("_", " ").capitalize(), None))
        # As a string, a PID or a job named 007 is shown, and linked to, as it is.
        style: dict[str, object] = {
            "displayName": heading,
            "unit": "string",
            "noValue": "",
            "custom.width": pixels,
        }
        if name in _ROW_LINKS:
            style["links"] = [_ROW_LINKS[name].build()]
        # Grafana 12.2 renamed both of these settings.
        if name == "what":
            style |= {"custom.wrapText": True, "custom.cellOptions": {"type": "auto", "wrapText": True}}
        if name in hidden:
            style |= {"custom.hideFrom.viz": True, "custom.hidden": True}
        describe(name, style, (words or {}).get(name))
    for index, (value, column) in enumerate(zip(values, columns, strict=True)):
        panel.with_target(_query(index, column.expression).instant().format(PromQueryFormat.TABLE))
        if column.heading:
            pixels = max(
                _NARROWEST,
                round(len(column.heading) * _PIXELS_PER_LETTER + _CELL_PADDING),
                150 * bool(column.words),
            )
            style = {
                "displayName": column.heading,
                "unit": column.unit,
                "noValue": column.absent,
                "custom.width": pixels,
            }
            describe(value, style | {"decimals": _DECIMALS.get(column.unit)}, column.words)
    return panel
