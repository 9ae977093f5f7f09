// Draws use over time. A chart has `lines` of equal length that end with the report, and flat `levels`.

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
  const x = (index) => +(left + ((right - left) * index) / lines.peak.length).toFixed(1);
  const y = (value) => +(bottom - ((bottom - top) * value) / highest).toFixed(1);
  const paths = ["peak", "reserved", "mean"].filter((name) => lines[name]).map((name) =>
    svg("path", { class: name, d: trace(lines[name], x, y, name === "peak" ? bottom : undefined) }));
  return { x, y, paths };
}

function sparkline(lines) {
  const { paths } = plot(lines, Math.max(1, ...Object.values(lines).flat()), { left: 0, right: 120, top: 2, bottom: 25 });
  return svg("svg", { width: 120, height: 26, role: "img", "aria-label": "Use against the reservation" }, ...paths);
}

function axisStep(highest) {
  const unit = 10 ** Math.floor(Math.log10(highest / 5));
  return unit * [1, 2, 5, 10].find((factor) => unit * factor * 5 >= highest);
}

// `keys` names each line and level in the legend. `later` is the seconds that a back-test was tried on.
function chart({ title, unit, lines, levels, keys, span, secondsPerPoint, later }) {
  const points = lines.peak.length;
  const shown = Object.entries(levels).filter(([, value]) => value > 0);
  const highest = Math.max(5, ...shown.map(([, value]) => value), ...Object.values(lines).flat()) * 1.04;
  const width = Math.min(560, innerWidth - 40);
  const box = { left: 50, right: width - 4, top: 8, bottom: 178 };
  const { x, y, paths } = plot(lines, highest, box);
  const level = (name, value) => svg("path", { class: name, d: `M${box.left} ${y(value)}H${box.right}` });
  const timeAt = (index) =>
    new Date((report.end - Math.min(span, (points - index) * secondsPerPoint)) * 1000).toISOString().replace("T", " ");

  const label = `${title}. The arrow keys read out its values.`;
  const picture = svg("svg", { viewBox: `0 0 ${width} 200`, role: "img", tabindex: 0, "aria-label": label });
  for (let value = 0; value <= highest; value += axisStep(highest)) {
    picture.append(level("grid", value), svg("text", { x: box.left - 6, y: y(value) + 4, "text-anchor": "end" }, whole(value)));
  }
  const ticks = Math.min(points, width < 480 ? 2 : 4);
  for (let tick = 0; tick <= ticks; tick++) {
    const index = Math.round((points * tick) / ticks);
    const anchor = tick === 0 ? "start" : tick === ticks ? "end" : "middle";
    const text = timeAt(index).slice(span > 86400 ? 5 : 11, span > 7 * 86400 ? 10 : 16);
    picture.append(svg("text", { x: x(index), y: 194, "text-anchor": anchor }, text));
  }
  const cursor = svg("path", { class: "cursor" });
  picture.append(...paths, ...shown.map(([name, value]) => level(name, value)), cursor);
  const legend = [...Object.keys(lines), ...shown.map(([name]) => name)].map((name) => html("span", { class: name }, keys[name]));
  if (later) {
    picture.append(svg("path", { class: "split", d: `M${x(points - later / secondsPerPoint)} ${box.top}V${box.bottom}` }));
    legend.push(html("span", { class: "split" }, "Back-test begins"));
  }

  const readout = html("p", { class: "quiet", "aria-live": "polite" });
  let place = points;
  function point(index) {
    place = Math.max(0, Math.min(points - 1, index));
    const values = Object.entries(lines).map(([name, line]) => `${name} ${line[place] === null ? "–" : FORMATS.mhz(line[place])}`);
    cursor.setAttribute("d", `M${x(place + 0.5)} ${box.top}V${box.bottom}`);
    readout.textContent = `To ${timeAt(place + 1).slice(0, 16)} UTC: ${lines.peak[place] === null ? "no data" : `${values.join(", ")} ${unit}`}`;
  }
  picture.onpointerdown = picture.onpointermove = (event) => {
    const across = new DOMPoint(event.clientX, 0).matrixTransform(picture.getScreenCTM().inverse()).x;
    point(Math.floor(((across - box.left) / (box.right - box.left)) * points));
  };
  picture.onkeydown = (event) => {
    const index = { ArrowLeft: place - 1, ArrowRight: place + 1, Home: 0, End: points }[event.key];
    if (index === undefined) return;
    event.preventDefault();
    point(index);
  };
  // It opens on the highest point, so that a printed chart has a value too.
  point(lines.peak.lastIndexOf(Math.max(...lines.peak)));
  return html("figure", {}, html("figcaption", {}, html("strong", {}, `${title}, ${unit}`), ...legend), picture, readout);
}
