// From a dashboard's JSON to a scene.
import * as scenes from "@grafana/scenes";

function variable(model, address) {
  const { name, label, hide, regex, sort, refresh, includeAll, allValue, datasource, query } = model;
  const common = { name, label, hide, regex, includeAll, allValue, isMulti: model.multi, ...model.current };
  const defaultOptionEnabled = model.current?.value === "default";
  const made =
    model.type === "datasource"
      ? new scenes.DataSourceVariable({ ...common, pluginId: query, defaultOptionEnabled })
      : new scenes.QueryVariable({ ...common, sort, refresh, datasource, query });
  const chosen = address.getAll(`var-${name}`);
  if (chosen.length) made.urlSync.updateFromUrl({ [`var-${name}`]: chosen.length > 1 ? chosen : chosen[0] });
  return made;
}

const box = ({ x, y, w, h }) => ({ x, y, width: w, height: h });

function panel(model) {
  const { title, description, options, fieldConfig, datasource, maxDataPoints, interval } = model;
  const queries = new scenes.SceneQueryRunner({ datasource, queries: model.targets, maxDataPoints, minInterval: interval });
  const $data = new scenes.SceneDataTransformer({ $data: queries, transformations: model.transformations ?? [] });
  const body = new scenes.VizPanel({ title, description, options, fieldConfig, $data, pluginId: model.type });
  return new scenes.SceneGridItem({ ...box(model.gridPos), body });
}

function row(model) {
  const children = model.panels.map(panel);
  return new scenes.SceneGridRow({ title: model.title, y: model.gridPos.y, isCollapsed: model.collapsed, children });
}

export function toScene(dashboard, address) {
  const time = (name) => {
    const text = address.get(name) ?? dashboard.time[name];
    return /^\d+$/.test(text) ? new Date(Number(text)).toISOString() : text;
  };
  const children = dashboard.panels.map((model) => (model.type === "row" ? row(model) : panel(model)));
  return new scenes.EmbeddedScene({
    $timeRange: new scenes.SceneTimeRange({ from: time("from"), to: time("to"), timeZone: "utc" }),
    $variables: new scenes.SceneVariableSet({ variables: dashboard.templating.list.map((each) => variable(each, address)) }),
    controls: [new scenes.VariableValueSelectors({})],
    body: new scenes.SceneGridLayout({ children, isLazy: false }),
  });
}
