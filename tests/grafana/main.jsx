// Draws a dashboard, and tells the tests what is on the screen. tests/lab/drawing.py plays the server.
import "./boot.js";
import "@fontsource/inter/latin-400.css";
import "@fontsource/inter/latin-500.css";
import { createTheme, LoadingState, ThemeContext } from "@grafana/data";
import { initPluginTranslations } from "@grafana/i18n";
import { config } from "@grafana/runtime";
import { sceneGraph, SceneGridRow, VizPanel } from "@grafana/scenes";
import { GlobalStyles, PortalContainer } from "@grafana/ui";
import { createRoot } from "react-dom/client";
import { MemoryRouter } from "react-router-dom";
import { registerPanels } from "./panels.jsx";
import { toScene } from "./scene.js";
import { activity, startServices } from "./services.js";

startServices();
registerPanels();
const translations = initPluginTranslations("harness", []);
const root = createRoot(document.body.appendChild(document.createElement("div")));
let scene;
let shown = 0;

const all = (kind) => sceneGraph.findAllObjects(scene, (each) => each instanceof kind);
const pause = () => new Promise((resume) => setTimeout(resume, 100));
const resultOf = (panel) => panel.state.$data.state.data;
const visible = () => all(VizPanel).filter((panel) => !panel.parent.parent.state.isCollapsed);

async function settle() {
  const done = (panel) => [LoadingState.Done, LoadingState.Error].includes(resultOf(panel)?.state);
  do await pause();
  while (activity.requests || !visible().every(done));
  await document.fonts.ready;
  await pause();
  await new Promise(requestAnimationFrame);
}

function describe(panel) {
  const element = document.querySelector(`[data-viz-panel-key="${panel.state.key}"]`);
  const every = (selector) => [...element.querySelectorAll(selector)];
  const overflows = (each) => each.scrollWidth > each.clientWidth + 1;
  const anyOverflows = (each) => [each, ...each.querySelectorAll("*")].some(overflows);
  const texts = (elements) => elements.map((each) => each.textContent.trim());
  const headings = texts(every("[role=columnheader]"));
  const frames = panel.applyFieldConfig(resultOf(panel)).series;
  const linksOfLines = frames.flatMap(({ fields }) => fields[1]?.getLinks?.({ valueRowIndex: 0 }) ?? []);
  return {
    title: panel.state.title,
    type: panel.state.pluginId,
    bottom: element.getBoundingClientRect().bottom + window.scrollY,
    error: resultOf(panel).error?.message,
    text: element.innerText.replace(panel.state.title, "").trim(),
    clipped: [
      ...texts(every("h2, [role=columnheader]").filter(anyOverflows)),
      ...every("[role=grid]").filter(overflows).map(() => "the last columns"),
    ],
    clipped_cells: texts(every("[role=gridcell]").filter(anyOverflows)),
    rows: every("[role=row]:has([role=gridcell])").map((row) =>
      Object.fromEntries(texts([...row.children]).map((text, column) => [headings[column], text])),
    ),
    links: [
      ...every("a[href]").filter((each) => each.textContent.trim()).map((each) => [each.textContent.trim(), each.getAttribute("href")]),
      ...(panel.state.pluginId === "timeseries" ? linksOfLines.map(({ title, href }) => [title, href]) : []),
    ],
  };
}

window.harness = {
  async show(address, mode) {
    await translations;
    const { pathname, searchParams } = new URL(address, location);
    const theme = (config.theme2 = createTheme({ colors: { mode } }));
    scene = toScene(await (await fetch(`${pathname}.json`)).json(), searchParams);
    root.render(
      <ThemeContext.Provider value={theme} key={shown++}>
        <MemoryRouter>
          <GlobalStyles />
          <PortalContainer />
          <div style={{ padding: 16, background: theme.colors.background.canvas, minHeight: "100vh" }}>
            <scene.Component model={scene} />
          </div>
        </MemoryRouter>
      </ThemeContext.Provider>,
    );
    await settle();
  },
  async openRows(titles) {
    for (const row of all(SceneGridRow)) if (!titles || titles.includes(row.state.title)) row.onCollapseToggle();
    await settle();
  },
  panels: () => visible().map(describe),
  variables: () => Object.fromEntries(scene.state.$variables.state.variables.map(({ state }) => [state.name, { value: state.value, options: state.options?.map((each) => each.value), error: state.error }])),
};
