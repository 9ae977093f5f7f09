// The view lives in the address, so it can be sent, reloaded and gone back to. Everything is drawn from it.

const PAGE_ROWS = 200;
const TABLES = {
  "": taskTable,
  namespace: breakdownTable("namespace", (task) => task.namespace),
  ...(report.meta ? { meta: breakdownTable(report.meta, (task) => task.meta) } : {}),
  groups: groupTable,
};
const collator = new Intl.Collator("en", { numeric: true });
let limit = PAGE_ROWS;

function readView() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const among = (name, choices) => (Object.hasOwn(choices, asked.get(name)) ? asked.get(name) : "");
  const window = report.windows.findIndex(({ title }) => title === asked.get("window"));
  return {
    tab: among("tab", TABLES),
    only: among("only", ONLY),
    filter: asked.get("filter") ?? "",
    environment: report.environments.find(({ name }) => name === asked.get("env")),
    window: window < 0 ? FIRST_WINDOW : window,
    sort: asked.get("sort"),
    descending: asked.has("down"),
    open: asked.getAll("open"),
  };
}

// A value is a text or a list of them; an empty one is left out. Typing does not fill the browser's history.
function change(values, how = "pushState") {
  const asked = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(values)) {
    asked.delete(name);
    for (const each of [value].flat()) if (each) asked.append(name, each);
  }
  history[how](null, "", `#${asked}`);
}

function show(values, how) {
  change(values, how);
  draw();
}

function filterOf(view) {
  const words = view.filter.toLowerCase().split(/[\s/]+/);
  const found = (row) => {
    const text = [row.namespace, row.job, row.name, row.group, row.task, row.meta].join("\n").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  const only = view.tab === "groups" ? "" : view.only;
  const some = tasks.filter((task) => (!view.environment || task.environment === view.environment) && found(task) && ONLY[only][1](task));
  const wanted = new Set(some.map(groupTable.id));
  // A job that could not be read has groups but no tasks.
  const passes = (group) => wanted.has(groupTable.id(group)) || ((!view.environment || group.environment === view.environment) && found(group));
  return { some, passes };
}

// What is not known comes last in either direction.
function sorted(rows, { value }, descending) {
  return rows.sort((first, second) => {
    const [a, b] = [value(first), value(second)];
    if (a === null || b === null) return (a === null) - (b === null);
    return (typeof a === "string" ? collator.compare(a, b) : a - b) * (descending ? -1 : 1);
  });
}

function headingOf(column, view) {
  const { heading, kind = "number", value } = column;
  const node = html("th", { scope: "col", class: kind });
  if (!value) return fill(node, {}, [heading]);
  const active = view.sort === heading;
  if (active) node.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
  node.onclick = () => {
    show({ sort: heading, down: (active ? !view.descending : kind !== "text") && "1" });
    document.querySelector("th[aria-sort] button").focus();
  };
  return fill(node, {}, [html("button", { type: "button", title: report.glossary[heading] ?? "" }, heading)]);
}

function rowsOf(table, [first, ...rest], row, view) {
  const isOpen = Boolean(table.detail) && view.open.includes(table.id(row));
  const name = table.detail ? html("button", { type: "button", "aria-expanded": isOpen }, first.value(row)) : first.value(row);
  const line = html("tr", { class: "row" },
    html("td", { class: "text name" }, name, first.below ? html("small", {}, first.below(row)) : ""),
    ...rest.map(({ heading, kind = "number", show: cell }) => html("td", { class: kind, "data-heading": heading }, ...cell(row))));
  if (!table.detail) return [line];
  const detail = () => html("tr", { class: "detail" }, html("td", { colspan: rest.length + 1 }, ...table.detail(row, view.window)));
  // On paper nothing opens, so the block is printed with its row.
  if (row.resources) line.lastChild.append(html("pre", { class: "on-paper" }, row.resources));
  line.classList.add("opens");
  line.onclick = () => {
    const opening = name.getAttribute("aria-expanded") === "false";
    if (opening) line.after(detail());
    else line.nextSibling.remove();
    name.setAttribute("aria-expanded", opening);
    const others = readView().open.filter((id) => id !== table.id(row));
    change({ open: opening ? [...others, table.id(row)] : others }, "replaceState");
  };
  return isOpen ? [line, detail()] : [line];
}

function drawTotals(some) {
  const { cores, gib, money } = totalsOf(some);
  const card = (figure, text, below) => html("div", {}, html("strong", {}, figure), ` ${text}`, html("small", {}, below));
  const cards = [[cores, "cores to free"], [gib, "GiB to free"], [money, "a month to save"]].filter(([amounts]) => amounts)
    .map(([[reserved, freed, added], text]) => card(amount(freed), text, `of ${amount(reserved)} reserved; ${amount(added)} to add`));
  const count = (only) => whole(some.filter(ONLY[only][1]).length);
  const changes = card(count("change"), `of ${plural(some.length, "task")} should change`, `${count("little")} with too little; ${count("warned")} with warnings`);
  byId("totals").replaceChildren(...cards, changes);
}

function draw() {
  const view = readView();
  const table = TABLES[view.tab];
  const { some, passes } = filterOf(view);
  const columns = table.columns(view.window);
  const sortedBy = columns.find(({ heading, value }) => value && heading === view.sort);
  const rows = table.rows([...some], passes);
  if (sortedBy) sorted(rows, sortedBy, view.descending);

  drawTotals(some);
  byId("table").className = view.tab || "tasks";
  byId("table").tHead.rows[0].replaceChildren(...columns.map((column) => headingOf(column, view)));
  byId("table").tBodies[0].replaceChildren(...rows.slice(0, limit).flatMap((row) => rowsOf(table, columns, row, view)));
  byId("more").hidden = rows.length <= limit;
  byId("more").textContent = `Show more (${whole(rows.length - limit)} left)`;

  const ofGroups = table === groupTable;
  const { title } = report.windows[view.window];
  const steps = new Set((view.environment ? [view.environment] : report.environments).flatMap(({ steps }) => steps[title] ?? []));
  byId("shown").textContent = [
    plural(rows.length, table.noun),
    view.filter.trim() && `matching “${view.filter.trim()}”`,
    view.environment && `in ${view.environment.name}`,
    !ofGroups && view.only && `(${ONLY[view.only][0].toLowerCase()})`,
    ofGroups && steps.size && `in MHz, in steps of ${[...steps].join(" or ")}`,
  ].filter(Boolean).join(" ");
  if (byId("search").value !== view.filter) byId("search").value = view.filter;
  byId("environment").selectedIndex = report.environments.indexOf(view.environment) + 1;
  byId("only").value = view.only;
  byId("only").hidden = ofGroups;
  byId("windows").hidden = byId("scale").hidden = !ofGroups;
  for (const [id, chosen] of [["tabs", Object.keys(TABLES).indexOf(view.tab)], ["windows", view.window]]) {
    [...byId(id).children].forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
  }
}

function describe({ name, status, sources, totals, notes }) {
  const summary = `${plural(totals.groups, "group")}, ${sources.length ? `from ${sources.join(", ")}` : "no data"}`;
  return html("li", {}, html("strong", {}, name), `: ${status === "error" ? "failed" : summary}`, ...notes.map((text) => html("div", { class: "quiet" }, text)));
}

function choice(id, text, values) {
  byId(id).appendChild(html("button", { type: "button" }, text)).onclick = () => show(values);
}

byId("rule").append(report.rule);
byId("colours").append(report.colours);
byId("environments").append(...report.environments.map(describe));
byId("failures").append(...report.environments.flatMap(({ name, status, errors }) =>
  errors.map((text) => html("li", { class: "error" }, `${name} ${status === "error" ? "failed" : "is incomplete"}: ${text}`))));
byId("glossary").append(...Object.entries(report.glossary).flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]));
byId("scale").append("Use of the reservation:");
for (const [share, colour] of report.scale) {
  byId("scale").appendChild(html("span", { class: "filled" }, percent(share))).style.backgroundColor = colour;
}
for (const [tab, { title }] of Object.entries(TABLES)) choice("tabs", title, { tab, sort: "", down: "" });
for (const { title } of report.windows) choice("windows", title, { window: title });
byId("only").append(...Object.entries(ONLY).map(([value, [text]]) => html("option", { value }, text)));
byId("only").onchange = ({ target }) => show({ only: target.value });
byId("environment").append(...["All environments", ...report.environments.map(({ name }) => name)].map((name) => html("option", {}, name)));
byId("environment").hidden = !SEVERAL;
byId("environment").onchange = ({ target }) => show({ env: report.environments[target.selectedIndex - 1]?.name });
byId("search").oninput = ({ target }) => show({ filter: target.value }, readView().filter ? "replaceState" : "pushState");
function showRows(count) {
  limit = count;
  draw();
}
byId("more").onclick = () => showRows(limit * 2);
addEventListener("beforeprint", () => showRows(Infinity));
addEventListener("afterprint", () => showRows(PAGE_ROWS));
addEventListener("hashchange", draw);
addEventListener("pageshow", ({ persisted }) => persisted && draw());
draw();
