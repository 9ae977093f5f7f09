// Bundles the harness into bundle/.
import { build } from "esbuild";

await build({
  entryPoints: ["main.jsx"],
  outdir: "bundle",
  bundle: true,
  minify: true,
  keepNames: true,
  jsx: "automatic",
  define: { "process.env.NODE_ENV": '"production"', global: "window" },
  loader: { ".woff": "empty", ".woff2": "dataurl", ".ttf": "empty", ".svg": "dataurl", ".png": "dataurl" },
  alias: {
    "react-router-dom-v5-compat": "react-router-dom",
    "@grafana/plugin-compat/datasources": "./datasources.js",
  },
  logLevel: "error",
});
