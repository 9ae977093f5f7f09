// The three kinds of panel that the dashboards use, each a thin layer over Grafana's own component.
import * as data from "@grafana/data";
import { sceneUtils } from "@grafana/scenes";
import { BigValue, DataLinksContextMenu, TimeSeries, useTheme2 } from "@grafana/ui";
import { TableNG } from "@grafana/ui/unstable";

const isNumber = (field) => field.type === data.FieldType.number;
const isNotTime = (field) => field.type !== data.FieldType.time;

// A setting that is not declared here is dropped, as Grafana drops one that it does not know.
const STANDARD = {
  displayName: [data.displayNameOverrideProcessor, () => true],
  unit: [data.stringOverrideProcessor, () => true],
  min: [data.numberOverrideProcessor, isNumber],
  max: [data.numberOverrideProcessor, isNumber],
  decimals: [data.numberOverrideProcessor, isNumber],
  noValue: [data.stringOverrideProcessor, () => true],
  color: [data.identityOverrideProcessor, () => true],
  links: [data.dataLinksOverrideProcessor, () => true],
  mappings: [data.valueMappingsOverrideProcessor, () => true],
  thresholds: [data.thresholdsOverrideProcessor, () => true],
};

const setting = (id, process, shouldApply, defaultValue) => ({ id, path: id, name: id, process, shouldApply, defaultValue });

function Empty({ fieldConfig }) {
  const style = { display: "grid", placeItems: "center", height: "100%", color: useTheme2().colors.text.secondary };
  return <div style={style}>{fieldConfig.defaults.noValue ?? "No data"}</div>;
}

function Stat({ data: { series }, options, fieldConfig, width, height, replaceVariables }) {
  const theme = useTheme2();
  const { reduceOptions, ...looks } = options;
  const [value] = data.getFieldDisplayValues({ data: series, reduceOptions, fieldConfig, replaceVariables, theme });
  const draw = () => <BigValue {...looks} value={value.display} count={1} {...{ width, height, theme }} />;
  return value.hasLinks ? <DataLinksContextMenu links={value.getLinks}>{draw}</DataLinksContextMenu> : draw();
}

function Graph({ data: { series, structureRev }, options, timeRange, timeZone, width, height, fieldConfig }) {
  if (!series.some((frame) => frame.length)) return <Empty fieldConfig={fieldConfig} />;
  return <TimeSeries frames={series} {...{ structureRev, timeRange, timeZone, width, height, options }} legend={options.legend} />;
}

function Table({ data: { series, structureRev }, options, width, height, fieldConfig }) {
  if (!series[0]?.length) return <Empty fieldConfig={fieldConfig} />;
  if (series.length > 1) throw new Error("a table's queries did not merge into one frame");
  data.cacheFieldDisplayNames(series);
  const { sortBy, cellHeight } = options;
  return <TableNG data={series[0]} enableVirtualization={false} {...{ width, height, sortBy, cellHeight, structureRev }} />;
}

function register(pluginId, component, custom, color) {
  const plugin = new data.PanelPlugin(component).useFieldConfig({
    standardOptions: { color: { defaultValue: { mode: color } } },
    useCustomConfig(builder) {
      for (const [id, defaultValue] of Object.entries(custom)) {
        const shouldApply = pluginId === "table" ? () => true : isNotTime;
        builder.addCustomEditor(setting(id, data.identityOverrideProcessor, shouldApply, defaultValue ?? undefined));
      }
    },
  });
  sceneUtils.registerRuntimePanelPlugin({ pluginId, plugin });
}

export function registerPanels() {
  data.standardFieldConfigEditorRegistry.setInit(() => Object.entries(STANDARD).map(([id, how]) => setting(id, ...how)));
  register("stat", Stat, {}, "thresholds");
  register("table", Table, { width: null, minWidth: null, align: "auto", cellOptions: { type: "auto" }, hidden: null, "hideFrom.viz": null, wrapText: null }, "thresholds");
  const graph = { drawStyle: "line", lineWidth: 1, fillOpacity: 0, showPoints: "auto", axisPlacement: "auto" };
  const unset = { lineStyle: null, stacking: null, thresholdsStyle: null, axisSoftMax: null, hideFrom: null };
  register("timeseries", Graph, { ...graph, ...unset }, "palette-classic");
}
