// Makes elements, and writes numbers.
"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const SEVERAL = report.environments.length > 1;
const byId = (id) => document.getElementById(id);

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
const [whole, tenths, hundredths] = [0, 1, 2].map((digits) => decimals(digits));
const percent = decimals(0, { style: "percent" });
const FORMATS = {
  text: String,
  count: whole,
  mhz: (value) => (value < 10 ? tenths(value) : whole(value)),
  shape: hundredths,
  // Rounding must not turn "some" into none, or "most" into all.
  share: (value) => (value > 0 && value < 0.01 ? "<1%" : value > 0.99 && value < 1 ? ">99%" : percent(value)),
};
const amount = (value) => (value === null ? "–" : (value >= 100 || !value ? whole : value >= 1 ? tenths : hundredths)(value));
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
