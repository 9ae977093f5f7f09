// The packages read this as they load.
window.grafanaBootData = { settings: { featureToggles: {}, buildInfo: { version: "13.2.3" } }, user: {}, navTree: [] };
window.__grafana_public_path__ = "/public/";
