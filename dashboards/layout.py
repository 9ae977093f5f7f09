"""Places the panels on Grafana's grid, so that no dashboard names a position."""

from collections.abc import Iterator, Mapping, Sequence

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import dashboard as model

from dashboards import links
from dashboards.panels import Panel
from dashboards.variables import DATASOURCE

COLUMNS = 24


def _lines(panels: Sequence[Panel]) -> Iterator[list[tuple[model.GridPos, model.Panel]]]:
    line: list[tuple[model.GridPos, model.Panel]] = []
    for builder in panels:
        panel = builder.datasource(DATASOURCE).build()
        assert panel.grid_pos
        if sum(box.w for box, _ in line) + panel.grid_pos.w > COLUMNS:
            yield line
            line = []
        line.append((panel.grid_pos, panel))
    yield line


def _place(panels: Sequence[Panel], top: int) -> tuple[list[model.Panel], int]:
    """Each line is stretched to the full width and to one height. Also returns where the next may start."""
    placed = []
    for line in _lines(panels):
        spare, left = COLUMNS - sum(box.w for box, _ in line), 0
        height = max(box.h for box, _ in line)
        for index, (box, panel) in enumerate(line):
            box.x, box.y, box.h = left, top, height
            box.w += (spare + len(line) - 1 - index) // len(line)
            left += box.w
            placed.append(panel)
        top += height
    return placed, top


def page(
    uid: str,
    title: str,
    description: str,
    variables: Sequence[Builder[model.VariableModel]],
    first_screen: Sequence[Panel],
    rows: Mapping[str, Sequence[Panel]],
) -> model.Dashboard:
    """The rows start closed, and send no query until they are opened."""
    built = (
        dashboard.Dashboard(f"allocscope / {title}")
        .uid(uid)
        .description(description)
        .tags(["allocscope", "nomad"])
        .time("now-1h", "now")
        .refresh("1m")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .variables(list(variables))
        .links(list(links.menu(uid)))
        .build()
    )
    shown, top = _place(first_screen, 0)
    closed = [
        model.RowPanel(
            collapsed=True,
            title=heading,
            grid_pos=model.GridPos(1, COLUMNS, 0, y),
            panels=_place(panels, y + 1)[0],
        )
        for y, (heading, panels) in enumerate(rows.items(), top)
    ]
    built.panels = [*shown, *closed]
    for number, each in enumerate([*built.panels, *(panel for row in closed for panel in row.panels)], 1):
        each.id_val = number
    return built
