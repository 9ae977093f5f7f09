// The advice: a row for each task, and the totals of any set of them.

const tasks = report.environments
  .flatMap((environment) => environment.tasks.map((task) => ({ ...task, environment })))
  .sort((first, second) => first.rank - second.rank);
const VALUES = { cpu: "MHz", memory: "MB", memory_max: "MB" };
const ONLY = {
  "": ["All tasks", () => true],
  change: ["Should change", (task) => task.resources],
  little: ["Reserve too little", (task) => task.lacks],
  much: ["Reserve too much", (task) => task.resources && !task.lacks],
  warned: ["With warnings", (task) => task.warnings.length],
};

// [reserved, freed, added] in cores, GiB and money. What no task has advice on is null, not 0.
function totalsOf(some) {
  const [cores, gib] = ["cores", "gib"].map((unit) => {
    const changes = some.map((task) => task.large[unit][1]).filter((freed) => freed !== null);
    const sum = (sign) => (changes.length ? changes.reduce((total, freed) => total + Math.max(0, sign * freed), 0) : null);
    return [some.length ? some.reduce((total, task) => total + task.large[unit][0], 0) : null, sum(1), sum(-1)];
  });
  const priced = [cores, gib].map((amounts, place) => [amounts, report.prices[place]]).filter(([, price]) => price !== null);
  const worth = (part) => priced.reduce((total, [amounts, price]) => (amounts[part] === null ? total : total + amounts[part] * price), null);
  return { cores, gib, money: priced.length ? [0, 1, 2].map(worth) : null };
}

function valueCell(task, name) {
  const [current, advised] = [task[name], task[`recommended_${name}`]];
  const now = name === "cpu" && task.cores ? plural(task.cores, "core") : current === -1 ? "no limit" : current === null ? "" : whole(current);
  if (advised === null) return [now, name === "memory_max" ? "" : html("small", {}, task.basis[name])];
  if (advised === current) return [now, html("small", {}, "fits")];
  const direction = current === null ? "" : advised > current ? "raise" : "cut";
  return [`${now || "none"} → `, html("strong", { class: direction }, whole(advised))];
}

function freedCell(task) {
  const parts = [[task.mhz_freed, "MHz"], [task.mb_freed, "MB"]].filter(([freed]) => freed);
  const run = task.batch && parts.length && !task.count ? [html("small", {}, "for each run")] : [];
  return [...parts.map(([freed, unit]) => html("div", {}, `${freed > 0 ? "frees" : "adds"} ${whole(Math.abs(freed))} ${unit}`)), ...run];
}

function resourcesBlock(task) {
  const text = html("pre", {}, task.resources);
  const copy = html("button", { type: "button", class: "copy" }, "Copy");
  copy.onclick = async () => {
    // Selected first, for a page that is served without TLS and so has no clipboard.
    getSelection().selectAllChildren(text);
    await navigator.clipboard?.writeText(task.resources).then(() => { copy.textContent = "Copied"; }, () => {});
  };
  return html("div", { class: "block" }, html("p", { class: "quiet" }, `In task "${task.task}" of group "${task.group}":`), text, copy);
}

function taskDetail(task) {
  const tests = task.backtests.map(([name, sentence]) => html("li", {}, html("code", {}, name), `: ${sentence}`));
  const charts = Object.entries(task.charts).map(([name, { line, ...rest }]) => chart({
    title: name === "cpu" ? "CPU" : "Memory",
    unit: VALUES[name],
    lines: { peak: line },
    levels: { reserved: task[name], advised: task[`recommended_${name}`], limit: name === "memory" && task.recommended_memory_max },
    keys: { peak: "Busiest replica", reserved: "Reserved", advised: "Recommended", limit: "memory_max" },
    later: task.backtest[name]?.later_seconds,
    ...rest,
  }));
  const sources = [...new Set(Object.values(task.sources).flat())];
  const evidence = html("div", { class: "evidence" },
    html("h3", {}, "How it would have fared"),
    tests.length ? html("ul", {}, ...tests) : html("p", {}, "There is no advice with enough history to try it on."),
    sources.length ? html("p", { class: "quiet" }, `From ${sources.join(", ")}.`) : "");
  return [html("div", { class: "panel" }, task.resources ? resourcesBlock(task) : "", evidence), html("div", { class: "panel" }, ...charts)];
}

const placeText = (row) => [...(SEVERAL ? [row.environment.name] : []), row.namespace, ...(row.meta ? [row.meta] : [])].join(" · ");

const taskTable = {
  title: "Advice",
  noun: "task",
  rows: (some) => some,
  id: (task) => [task.environment.name, task.namespace, task.job, task.group, task.task].join("/"),
  detail: taskDetail,
  columns: () => [
    {
      heading: "Task",
      kind: "text",
      value: (task) => `${task.job} / ${task.group} / ${task.task}`,
      below: placeText,
    },
    { heading: "Count", value: (task) => task.count, show: (task) => [whole(task.count)] },
    ...Object.entries(VALUES)
      .filter(([name]) => name !== "memory_max" || tasks.some((task) => task.memory_max ?? task.recommended_memory_max))
      .map(([name, unit]) => ({
        heading: `${name}, ${unit}`,
        value: (task) => (task[`recommended_${name}`] === null ? null : task[name] - task[`recommended_${name}`]),
        show: (task) => valueCell(task, name),
      })),
    { heading: "In all", value: (task) => task.weight, show: freedCell },
    {
      heading: "Why",
      kind: "sentence",
      value: (task) => task.warnings.length,
      show: (task) => [task.reason, ...task.warnings.map((text) => html("div", { class: "warning" }, text))],
    },
  ],
};

function breakdownTable(title, nameOf) {
  const part = (heading, unit, place) =>
    ({ heading, value: (row) => row[unit][place], show: (row) => [amount(row[unit][place])] });
  const units = [["cores", "Cores"], ["gib", "GiB"], ...(totalsOf([]).money ? [["money", "Money"]] : [])];
  return {
    title: `By ${title}`,
    noun: "row",
    rows(some) {
      const parts = new Map();
      for (const task of some) parts.set(nameOf(task), parts.get(nameOf(task)) ?? []).get(nameOf(task)).push(task);
      return [...parts].map(([name, each]) => ({ name, tasks: each.length, ...totalsOf(each) })).sort((a, b) => b.cores[0] - a.cores[0]);
    },
    columns: () => [
      { heading: title, kind: "text", value: (row) => row.name ?? "(none)" },
      { heading: "Tasks", value: (row) => row.tasks, show: (row) => [whole(row.tasks)] },
      ...units.flatMap(([unit, name]) => ["reserved", "freed", "added"].map((what, place) => part(`${name} ${what}`, unit, place))),
    ],
  };
}
