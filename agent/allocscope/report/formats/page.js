"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const PAGE_ROWS = 300;
const LEVELS = ["Mean", "p50", "p95", "Max"];
const SEVERAL = report.environments.length > 1;
const NAMES = ["Job", "Task Group", "Namespace"];
const places = new Map(report.headings.map((heading, place) => [heading, place]));
const rows = report.environments.flatMap((environment) => environment.rows.map((row) => ({ ...row, environment })));
const collator = new Intl.Collator("en", { numeric: true });
const byId = (id) => document.getElementById(id);

// A young Prometheus has next to nothing in the long windows, and the page should not open on those.
function isWellCovered({ title }) {
  return rows.some((row) => row.values[places.get(`${title} Coverage`)] >= 0.25);
}

const view = {
  window: Math.max(0, report.windows.findLastIndex(isWellCovered)),
  sort: "MHz Freed",
  descending: true,
  limit: PAGE_ROWS,
  open: new Set(),
};

// Strings among the children become text nodes, so no name is ever read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const decimals = (digits, more) =>
  new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits, ...more }).format;
const whole = decimals(0);
const tenths = decimals(1);
const percent = decimals(0, { style: "percent" });
const FORMATS = {
  text: String,
  count: whole,
  mhz: (value) => (value < 10 ? tenths(value) : whole(value)),
  shape: decimals(2),
  // Rounding must not turn "some" into none, or "most" into all.
  share: (value) => (value > 0 && value < 0.01 ? "<1%" : value > 0.99 && value < 1 ? ">99%" : percent(value)),
};
const orDash = (value) => (value === null ? "–" : FORMATS.mhz(value));
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const placeOf = (name, window) => places.get(name) ?? places.get(`${report.windows[window].title} ${name}`);
const kindOf = (name) => report.kinds[placeOf(name, 0)] ?? "text";
const valueOf = (row, name, window = view.window) =>
  name === "Environment" ? row.environment.name : row.values[placeOf(name, window)];

function cell(row, name, window = view.window) {
  const figures = row.windows[window];
  const kind = kindOf(name);
  if (!figures && kind !== "text" && !places.has(name)) {
    const status = valueOf(row, "Status", window);
    return html("td", { class: status.replace(" ", "-") }, status);
  }
  const value = valueOf(row, name, window);
  const node = html("td", { class: kind }, value === null ? "" : FORMATS[kind](value));
  const colour = figures?.colours?.[LEVELS.indexOf(name)];
  if (colour) {
    node.classList.add("filled");
    node.style.backgroundColor = colour;
  }
  return node;
}

// Charts

function linesOf({ mean, peak, reserved }) {
  return { mean, peak, reserved: Array.isArray(reserved) ? reserved : mean.map(() => reserved) };
}

// Each value holds for its stretch of time, and a null leaves a gap. With `floor`, the path is an area.
function trace(values, x, y, floor) {
  return values.map((value, index) => {
    if (value === null) return "";
    const opens = (values[index - 1] ?? null) === null;
    const closes = (values[index + 1] ?? null) === null;
    const start = opens ? `M${x(index)} ${floor ?? y(value)}` : "";
    return `${start}V${y(value)}H${x(index + 1)}${closes && floor ? `V${floor}Z` : ""}`;
  }).join("");
}

function plot(lines, highest, { left, right, top, bottom }) {
  const x = (index) => +(left + ((right - left) * index) / lines.mean.length).toFixed(1);
  const y = (value) => +(bottom - ((bottom - top) * value) / highest).toFixed(1);
  const paths = ["peak", "reserved", "mean"].map((name) =>
    svg("path", { class: name, d: trace(lines[name], x, y, name === "peak" ? bottom : undefined) }));
  return { x, y, paths };
}

function sparkline(row) {
  const figures = row.windows[view.window];
  if (!figures) return "";
  const lines = linesOf(figures);
  const { paths } = plot(lines, Math.max(1, ...lines.peak, ...lines.reserved), { left: 0, right: 120, top: 2, bottom: 25 });
  return svg("svg", { width: 120, height: 26, role: "img", "aria-label": "Use against the reservation" }, ...paths);
}

function axisStep(highest) {
  const unit = 10 ** Math.floor(Math.log10(highest / 5));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor * 5 >= highest);
}

function chart(row) {
  const { title, span } = report.windows[view.window];
  const figures = row.windows[view.window];
  if (!figures) return html("figure", { class: "no-data" }, `${title}: ${valueOf(row, "Status")}`);
  const lines = linesOf(figures);
  const advised = valueOf(row, "Recommended");
  const highest = Math.max(5, advised, ...lines.peak, ...lines.reserved) * 1.04;
  const box = { left: 52, right: 750, top: 22, bottom: 260 };
  const { x, y, paths } = plot(lines, highest, box);
  const level = (name, value) => svg("path", { class: name, d: `M${box.left} ${y(value)}H${box.right}` });
  const timeAt = (index) => {
    const before = (lines.mean.length - index) * figures.stepsPerPoint * valueOf(row, "Step");
    return new Date((report.end - Math.min(span, before)) * 1000).toISOString().replace("T", " ");
  };

  const picture = svg("svg", { viewBox: "0 0 760 282", role: "img", "aria-label": `${title} use against the reservation` });
  for (let value = 0; value <= highest; value += axisStep(highest)) {
    const label = svg("text", { x: box.left - 6, y: y(value) + 4, "text-anchor": "end" }, whole(value));
    picture.append(level("grid", value), label);
  }
  for (let tick = 0; tick <= 6; tick++) {
    const index = Math.round((lines.mean.length * tick) / 6);
    const anchor = tick === 0 ? "start" : tick === 6 ? "end" : "middle";
    const text = timeAt(index).slice(span > 86400 ? 5 : 11, span > 7 * 86400 ? 10 : 16);
    picture.append(svg("text", { x: x(index), y: 276, "text-anchor": anchor }, text));
  }
  const cursor = svg("path", { class: "cursor" });
  picture.append(svg("text", { x: 0, y: 11 }, "MHz per allocation; times in UTC"), ...paths, cursor);
  if (advised !== null) picture.append(level("advised", advised));

  const readout = html("p", { class: "quiet" });
  picture.onpointermove = (event) => {
    const across = new DOMPoint(event.clientX, 0).matrixTransform(picture.getScreenCTM().inverse()).x;
    const index = Math.floor(((across - box.left) / (box.right - box.left)) * lines.mean.length);
    if (!(index in lines.mean)) return;
    const values = Object.entries(lines).map(([name, line]) => `${name} ${orDash(line[index])}`).join(", ");
    cursor.setAttribute("d", `M${x(index + 0.5)} ${box.top}V${box.bottom}`);
    readout.textContent = `To ${timeAt(index + 1).slice(0, 19)}: ${lines.mean[index] === null ? "no data" : `${values} MHz`}`;
  };
  const keys = { mean: "Mean", peak: "Peak", reserved: "Reserved", ...(advised === null ? {} : { advised: "Recommended" }) };
  const legend = Object.entries(keys).map(([name, text]) => html("span", { class: name }, text));
  return html("figure", {}, html("figcaption", {}, ...legend), picture, readout);
}

// The table

function detail(row, width) {
  const names = [...LEVELS, "Std Dev", "Kurtosis", "Skewness", "Coverage", "Miss Rate", "Allocations"];
  const advised = valueOf(row, "Recommended");
  const advice = advised === null ? "No recommendation:" : `${whole(advised)} MHz recommended, from`;
  const source = valueOf(row, "Source");
  const table = html("table", {},
    html("caption", {}, `${advice} ${valueOf(row, "Basis")}.${source ? ` Source: ${source}.` : ""}`),
    html("tr", {}, html("td"), ...report.windows.map(({ title }) => html("th", { scope: "col" }, title))),
    ...names.map((name) => html("tr", {},
      html("th", { scope: "row", class: "text" }, name),
      ...report.windows.map((_, window) => cell(row, name, window)))));
  return html("tr", { class: "detail" }, html("td", { colspan: width }, html("div", { class: "panel" }, chart(row), table)));
}

const BEFORE_CHART = [...NAMES, ...(SEVERAL ? ["Environment"] : []), "Container Count", "Allocated"];
const AFTER_CHART = [...LEVELS, "Coverage", "Recommended", "MHz Freed", "MHz Added"];

function groupRows(row) {
  const [job, ...rest] = BEFORE_CHART;
  const toggle = html("button", { type: "button", "aria-expanded": view.open.has(row) }, valueOf(row, job));
  const line = html("tr", { class: "group" },
    html("td", { class: "text" }, toggle),
    ...rest.map((name) => cell(row, name)),
    html("td", { class: "spark" }, sparkline(row)),
    ...AFTER_CHART.map((name) => cell(row, name)));
  line.onclick = () => {
    if (view.open.delete(row)) line.nextSibling.remove();
    else {
      view.open.add(row);
      line.after(detail(row, line.cells.length));
    }
    toggle.setAttribute("aria-expanded", view.open.has(row));
  };
  return view.open.has(row) ? [line, detail(row, line.cells.length)] : [line];
}

// What is not known comes last in either direction.
function compare(first, second) {
  const [a, b] = [valueOf(first, view.sort), valueOf(second, view.sort)];
  if (a === null || b === null) return (a === null) - (b === null);
  return (typeof a === "string" ? collator.compare(a, b) : a - b) * (view.descending ? -1 : 1);
}

const headings = new Map([...BEFORE_CHART, ...AFTER_CHART].map((name) => {
  const button = html("button", { type: "button", title: report.glossary[name] ?? "" }, name);
  const heading = html("th", { scope: "col", class: kindOf(name) }, button);
  heading.onclick = () => {
    view.descending = view.sort === name ? !view.descending : kindOf(name) !== "text";
    view.sort = name;
    draw();
  };
  return [name, heading];
}));
const chartHeading = html("th", { scope: "col", class: "text" });

function draw() {
  const wanted = byId("search").value.trim().toLowerCase();
  const only = report.environments[byId("environment").selectedIndex - 1];
  const shown = rows
    .filter((row) => !only || row.environment === only)
    .filter((row) => [...NAMES, "Job Name"].some((name) => valueOf(row, name).toLowerCase().includes(wanted)))
    .sort(compare);
  byId("groups").tBodies[0].replaceChildren(...shown.slice(0, view.limit).flatMap(groupRows));
  byId("shown").textContent = plural(shown.length, "group");
  byId("more").hidden = shown.length <= view.limit;
  byId("more").textContent = `Show more (${whole(shown.length - view.limit)} left)`;

  const { title } = report.windows[view.window];
  const steps = new Set((only ? [only] : report.environments).flatMap(({ steps }) => steps[title] ?? []));
  chartHeading.textContent = title + (steps.size ? `, steps of ${[...steps].join(" or ")}` : "");
  for (const [name, heading] of headings) {
    if (name === view.sort) heading.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
    else heading.removeAttribute("aria-sort");
  }
  [...byId("windows").children].forEach((button, index) => button.setAttribute("aria-pressed", index === view.window));
}

// The rest of the page

function describe({ name, status, sources, totals, errors, notes }) {
  const change = totals.advised ? `; ${whole(totals.freed)} MHz to free, ${whole(totals.added)} MHz to add` : "";
  const summary = `${plural(totals.groups, "group")}, ${sources.length ? `from ${sources.join(", ")}` : "no data"}${change}`;
  return html("li", {},
    html("strong", {}, name), ": ",
    status === "error" ? html("span", { class: "error" }, "failed") : summary,
    ...errors.map((text) => html("div", { class: "error" }, text)),
    ...notes.map((text) => html("div", { class: "quiet" }, text)));
}

const { totals } = report;
byId("totals").append(...[
  [totals.groups ? totals.reserved : null, "MHz reserved"],
  [totals.freed, "MHz to free"],
  [totals.added, "MHz to add"],
  [totals.advised, `of ${plural(totals.groups, "group")} advised`],
].map(([value, text]) => html("div", {}, html("strong", {}, value === null ? "–" : whole(value)), text)));
byId("rule").append(report.rule);
byId("colours").append(report.colours);
byId("environments").append(...report.environments.map(describe));
byId("glossary").append(...Object.entries(report.glossary).flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]));
byId("scale").title = report.colours;
for (const [share, colour] of report.scale) {
  byId("scale").appendChild(html("span", {}, percent(share))).style.backgroundColor = colour;
}
report.windows.forEach(({ title }, index) => {
  byId("windows").appendChild(html("button", { type: "button" }, title)).onclick = () => {
    view.window = index;
    draw();
  };
});
byId("environment").append(...["All environments", ...report.environments.map(({ name }) => name)].map((name) => html("option", {}, name)));
byId("environment").hidden = !SEVERAL;
byId("environment").onchange = byId("search").oninput = draw;
byId("more").onclick = () => {
  view.limit *= 2;
  draw();
};
const cellsOf = (names) => names.map((name) => headings.get(name));
byId("groups").tHead.rows[0].append(...cellsOf(BEFORE_CHART), chartHeading, ...cellsOf(AFTER_CHART));
draw();
