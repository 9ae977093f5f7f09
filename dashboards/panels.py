"""Graphs, tables and single figures in one style, and the page that holds them."""

from collections.abc import Callable, Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from grafana_foundation_sdk.builders import common as options
from grafana_foundation_sdk.builders import dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat, QueryEditorMode

from dashboards import links
from dashboards.promql import Window
from dashboards.variables import DATASOURCE

# For rates in graphs; for events in graphs, where steps must not overlap; and for the whole time range.
STEP = Window("$__rate_interval", "$__rate_interval_ms / 1000")
BAR = Window("$__interval", "$__interval_ms / 1000")
RANGE = Window("$__range", "$__range_s")

CORES = "suffix:cores"
MEGAHERTZ = "suffix:MHz"
PER_SECOND = "suffix:/s"
BYTES = "bytes"
BYTES_PER_SECOND = "binBps"
RATIO = "percentunit"
SECONDS = "s"
COUNT = "none"

NEEDS_ALLOC_LEVEL = "None, or not scraped at level=alloc"
NEEDS_CORE_HERTZ = "None, or no node knows its MHz for a core: run allocscope check"

HEADINGS = {
    "instance": "Node",
    "nomad_job": "Job",
    "task_group": "Group",
    "alloc_id": "Allocation",
    "pid": "PID",
    "alertname": "Alert",
    "node_id": "Node ID",
}
ROW_LINKS = {"instance": links.ROW_TO_NODE, "nomad_job": links.ROW_TO_JOB}

Panel = stat.Panel | table.Panel | timeseries.Panel


class Column(NamedTuple):
    heading: str
    unit: str
    expression: str
    # The value from which a cell is coloured.
    limit: float | None = None


def worst(count: int, by: str, expression: Callable[[Window], str]) -> str:
    """The same few lines throughout a graph. A plain topk() would choose anew at each step."""
    return f"({expression(STEP)})\nand on ({by}) topk({count}, {expression(RANGE._replace(pinned=True))})"


def top(expression: str, count: int = 10) -> str:
    return f"topk({count}, ({expression}) > 0)"


def _query(index: int, expression: str) -> prometheus.Dataquery:
    query = prometheus.Dataquery().datasource(DATASOURCE).editor_mode(QueryEditorMode.CODE)
    return query.ref_id(ascii_uppercase[index]).expr(expression)


def _steps(limit: float | None, base: str) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(color=base), *([] if limit is None else [model.Threshold(limit, "orange")])]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _properties(values: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name, value) for name, value in values.items()]


def figure(
    title: str, description: str, unit: str, expression: str, *, limit: float | None = None, width: int = 4
) -> stat.Panel:
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .span(width)
        .height(4)
        .unit(unit)
        .no_value("Unknown")
        .thresholds(_steps(limit, "text"))
        .graph_mode(common.BigValueGraphMode.NONE)
        .reduce_options(options.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(_query(0, expression).instant())
    )


def graph(
    title: str,
    description: str,
    unit: str,
    lines: Mapping[str, str],
    *,
    limit: float | None = None,
    stacked: bool = False,
    width: int = 8,
) -> timeseries.Panel:
    """`lines` maps each legend to its query. A line named Reserved is dashed, as is the alert's `limit`."""
    legend = options.VizLegendOptions().show_legend(True).display_mode(common.LegendDisplayMode.LIST)
    tooltip = options.VizTooltipOptions().mode(common.TooltipDisplayMode.MULTI)
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .span(width)
        .height(8)
        .unit(unit)
        .min(0)
        .max_data_points(300)
        .legend(legend.placement(common.LegendPlacement.BOTTOM))
        .tooltip(tooltip.sort(common.SortOrder.DESCENDING))
        .show_points(common.VisibilityMode.NEVER)
        .fill_opacity(40 if stacked else 0)
    )
    for index, (name, expression) in enumerate(lines.items()):
        panel.with_target(_query(index, expression).range().legend_format(name))
        if name.startswith("Reserved"):
            dashed = {"custom.lineStyle": {"fill": "dash", "dash": [10, 10]}, "custom.lineWidth": 2}
            panel.override_by_query(ascii_uppercase[index], _properties(dashed))
    if stacked:
        panel.stacking(options.StackingConfig().mode(common.StackingMode.NORMAL))
    if limit is not None:
        style = options.GraphThresholdsStyleConfig().mode(common.GraphThresholdsStyleMode.DASHED)
        panel.thresholds(_steps(limit, "transparent")).thresholds_style(style)
    return panel


def bars(title: str, description: str, lines: Mapping[str, str], *, width: int = 8) -> timeseries.Panel:
    """Events, counted over BAR."""
    panel = graph(title, description, COUNT, lines, stacked=True, width=width)
    return panel.draw_style(common.GraphDrawStyle.BARS).interval("1m").decimals(0).no_value("None")


def listing(
    title: str,
    description: str,
    labels: str,
    *columns: Column,
    width: int = 8,
    empty: str = "None",
    ascending: bool = False,
) -> table.Panel:
    """A row for each set of `labels`, sorted by the first column. A column without a heading is hidden."""
    names = labels.split(", ")
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if columns[1:] else ["Value"]
    hidden = ["Time", *(value for value, column in zip(values, columns, strict=True) if not column.heading)]
    layout = {
        "excludeByName": dict.fromkeys(hidden, True),
        "indexByName": {name: index for index, name in enumerate(names + values)},
    }
    panel = (
        table.Panel()
        .title(title)
        .description(description)
        .span(width)
        .height(9)
        .no_value(empty)
        .min_width(70)
        .filterable(True)
        .with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(model.DataTransformerConfig("organize", options=layout))
    )
    if columns[0].heading:
        panel.sort_by([options.TableSortByFieldState().display_name(columns[0].heading).desc(not ascending)])
    for name in names:
        # As a string, a PID or a job named 007 is shown, and linked to, as it is.
        heading = HEADINGS.get(name, name.replace("_", " ").capitalize())
        style: dict[str, object] = {"displayName": heading, "unit": "string", "noValue": "-"}
        if name in ROW_LINKS:
            style["links"] = [ROW_LINKS[name].build()]
        panel.override_by_name(name, _properties(style))
    for index, (value, column) in enumerate(zip(values, columns, strict=True)):
        panel.with_target(_query(index, column.expression).instant().format(PromQueryFormat.TABLE))
        style = {"displayName": column.heading, "unit": column.unit, "noValue": "-"}
        if column.limit is not None:
            style["thresholds"] = _steps(column.limit, "text").build()
            style["custom.cellOptions"] = {"type": "color-text"}
        if column.heading:
            panel.override_by_name(value, _properties(style))
    return panel


def page(
    uid: str,
    title: str,
    description: str,
    variables: Sequence[Builder[model.VariableModel]],
    sections: Mapping[str, Sequence[Panel]],
) -> model.Dashboard:
    builder = (
        dashboard.Dashboard(f"allocscope / {title}")
        .uid(uid)
        .description(description)
        .tags(["allocscope", "nomad"])
        .time("now-1h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .variables(list(variables))
        .links(list(links.menu(uid)))
    )
    for heading, panels in sections.items():
        builder.with_row(dashboard.Row(heading))
        for panel in panels:
            builder.with_panel(panel.datasource(DATASOURCE))
    built = builder.build()
    for number, placed in enumerate(built.panels or (), 1):
        placed.id_val = number
    return built
