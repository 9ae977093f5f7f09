// The services that Grafana's application gives its packages.
import * as data from "@grafana/data";
import { PrometheusDatasource } from "@grafana/prometheus";
import * as runtime from "@grafana/runtime";
import { initializeLoggersRegistry } from "@grafana/runtime/unstable";
import { sceneGraph } from "@grafana/scenes";
import { catchError, defer, from, map, of, startWith } from "rxjs";

// The default is not the first, so that a dashboard which ignores it shows nothing.
const SOURCES = ["Another", "Prometheus"].map((name, id) => ({
  id: id + 1,
  name,
  uid: name.toLowerCase(),
  isDefault: name === "Prometheus",
  type: "prometheus",
  access: "proxy",
  meta: { id: "prometheus", metrics: true },
  jsonData: { timeInterval: "15s", disableRecordingRules: true },
}));

export const activity = { requests: 0 };

async function send({ url, method, params, data: body }) {
  activity.requests++;
  try {
    const query = new URLSearchParams(params ?? {}).toString();
    const reply = await fetch(query ? `${url}?${query}` : url, { method, body: body && JSON.stringify(body) });
    const answer = { status: reply.status, data: await reply.json() };
    if (!reply.ok) throw answer;
    return answer;
  } finally {
    activity.requests--;
  }
}

function replace(text, scopedVars, format) {
  const scene = scopedVars?.__sceneObject?.value.valueOf() ?? window.__grafanaSceneContext;
  return sceneGraph.interpolate(scene, text, scopedVars, format);
}

function settingsOf(reference, scopedVars) {
  const uid = replace(reference?.uid ?? reference ?? "default", scopedVars);
  return SOURCES.find((each) => (uid === "default" ? each.isDefault : each.uid === uid));
}

function runRequest(source, request, query = source.query.bind(source)) {
  const result = { series: [], timeRange: request.range, request };
  return from(query(request)).pipe(
    map(({ data: frames, errors, error }) => ({
      ...result,
      series: frames.map((frame) => (frame.fields ? frame : data.toDataFrame([frame]))),
      errors,
      error,
      state: error ? data.LoadingState.Error : data.LoadingState.Done,
    })),
    catchError((error) => of({ ...result, state: data.LoadingState.Error, error: runtime.toDataQueryError(error) })),
    startWith({ ...result, state: data.LoadingState.Loading }),
  );
}

export function startServices() {
  initializeLoggersRegistry();
  runtime.setAppEvents(new data.EventBusSrv());
  runtime.setBackendSrv({ fetch: (request) => defer(() => send(request)) });
  runtime.setTemplateSrv({ replace, getVariables: () => [], containsTemplate: () => true });
  runtime.setRunRequest(runRequest);
  runtime.setPluginImportUtils({ getPanelPluginFromCache: () => undefined });
  const sources = new Map(SOURCES.map((each) => [each, new PrometheusDatasource(each)]));
  runtime.setDataSourceSrv({
    getList: () => SOURCES,
    getInstanceSettings: settingsOf,
    get: async (...reference) => sources.get(settingsOf(...reference)),
  });
  data.standardTransformersRegistry.setInit(() =>
    [...new Map(Object.values(data.standardTransformers).map((each) => [each.id, each])).values()].map((each) => ({
      id: each.id,
      name: each.name,
      transformation: async () => each,
    })),
  );
}
