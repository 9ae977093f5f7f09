// The CPU that each group used, window by window.

const LEVELS = ["Mean", "p50", "p95", "Max"];
const places = new Map(report.headings.map((heading, place) => [heading, place]));
const placeOf = (name, window) => places.get(name) ?? places.get(`${report.windows[window].title} ${name}`);
const valueOf = (group, name, window = 0) => group.values[placeOf(name, window)];
const groups = report.environments.flatMap((environment) => environment.rows.map((row) => (
  { ...row, environment, namespace: valueOf(row, "Namespace"), job: valueOf(row, "Job"), group: valueOf(row, "Task Group") }
)));

// A young Prometheus has next to nothing in the long windows, and the page should not open on those.
const FIRST_WINDOW = Math.max(0, report.windows.findLastIndex((_, window) => groups.some((group) => valueOf(group, "Coverage", window) >= 0.25)));

function figure(group, name, window) {
  const figures = group.windows[window];
  if (!figures && !places.has(name)) {
    const status = valueOf(group, "Status", window);
    return html("span", { class: status.replace(" ", "-") }, status);
  }
  const value = valueOf(group, name, window);
  const node = html("span", {}, value === null ? "" : FORMATS[report.kinds[placeOf(name, window)]](value));
  const colour = figures?.colours?.[LEVELS.indexOf(name)];
  if (colour) {
    node.classList.add("filled");
    node.style.backgroundColor = colour;
  }
  return node;
}

function linesOf({ mean, peak, reserved }) {
  return { mean, peak, reserved: Array.isArray(reserved) ? reserved : mean.map(() => reserved) };
}

function groupDetail(group, window) {
  const names = [...LEVELS, "Std Dev", "Kurtosis", "Skewness", "Coverage", "Miss Rate", "Allocations"];
  const { title, span } = report.windows[window];
  const figures = group.windows[window];
  const source = valueOf(group, "Source");
  const table = html("table", {},
    html("caption", {}, source ? `From ${source}.` : ""),
    html("tr", {}, html("td"), ...report.windows.map((each) => html("th", { scope: "col" }, each.title))),
    ...names.map((name) => html("tr", {},
      html("th", { scope: "row", class: "text" }, name),
      ...report.windows.map((_, each) => html("td", {}, figure(group, name, each))))));
  const picture = figures ? chart({
    title: `${title}, one allocation`,
    unit: "MHz",
    lines: linesOf(figures),
    levels: { advised: valueOf(group, "Recommended") },
    keys: { mean: "Mean", peak: "Peak", reserved: "Reserved", advised: "Recommended" },
    span,
    secondsPerPoint: figures.stepsPerPoint * valueOf(group, "Step", window),
  }) : html("figure", { class: "no-data" }, `${title}: ${valueOf(group, "Status", window)}`);
  return [html("div", { class: "panel" }, picture, table)];
}

const groupTable = {
  title: "CPU by group",
  noun: "group",
  rows: (_, passes) => groups.filter(passes).sort((a, b) => valueOf(b, "MHz Freed") - valueOf(a, "MHz Freed")),
  id: (group) => [group.environment.name, group.namespace, group.job, group.group].join("/"),
  detail: groupDetail,
  columns(window) {
    const column = (heading, kind) =>
      ({ heading, kind, value: (group) => valueOf(group, heading, window), show: (group) => [figure(group, heading, window)] });
    const partial = (group) => (valueOf(group, "Status", window) === "partial" ? " · partly measured" : "");
    return [
      { heading: "Group", kind: "text", value: (group) => `${group.job} / ${group.group}`, below: (group) => placeText(group) + partial(group) },
      ...["Container Count", "Allocated", "Recommended"].map((heading) => column(heading)),
      column("Basis", "text"),
      { heading: report.windows[window].title, kind: "spark", show: ({ windows }) => [windows[window] ? sparkline(linesOf(windows[window])) : ""] },
      ...[...LEVELS, "Coverage", "MHz Freed", "MHz Added"].map((heading) => column(heading)),
    ];
  },
};
