"""The requests of the CPU actuals script, replayed: one per job, per node, and per group and window.

Usage: NOMAD_URL PROMETHEUS_URL END WORKBOOK. It is given every advantage that does not change its requests:
kept-alive connections, NumPy for the statistics, and a workbook without colours.
"""

import http.client
import json
import sys
from urllib.parse import urlencode, urlsplit

import numpy as np
import xlsxwriter

WINDOWS = {"1 Hr": ("1h", "30s"), "1 Day": ("1d", "5m"), "7 Day": ("7d", "30m"), "30 Day": ("30d", "1h")}
MEASURES = ("Miss Rate", "Mean", "p50", "p95", "Max", "Std Dev", "Kurtosis", "Skewness")
FALLBACK_CLOCK = 2300


def getter(url):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)

    def get(path):
        connection.request("GET", path)
        return json.load(connection.getresponse())

    return get


def figures(result, clocks):
    mhz, misses = [], 0
    for series in result:
        host = series["metric"].get("host")
        misses += 0 if host in clocks else len(series["values"])
        factor = clocks.get(host, FALLBACK_CLOCK) / 100
        mhz += [float(value) * factor for _, value in series["values"]]
    use = np.array(mhz)
    scores = (use - use.mean()) / use.std()
    squares = scores * scores
    shape = (squares * squares).mean() - 3, (squares * scores).mean()
    return misses / len(use), use.mean(), *np.percentile(use, (50, 95)), use.max(), use.std(ddof=1), *shape


def main(nomad_url, prometheus_url, end, path):
    nomad, prometheus = getter(nomad_url), getter(prometheus_url)
    jobs = [nomad(f"/v1/job/{job['Name']}") for job in nomad("/v1/jobs") if job["Type"] == "service"]
    nodes = [nomad(f"/v1/node/{node['ID']}") for node in nomad("/v1/nodes")]
    clocks = {node["Name"]: float(node["Attributes"].get("cpu.frequency", FALLBACK_CLOCK)) for node in nodes}
    rows = [["Job", "Task Group", "Allocated", "Container Count"]]
    rows[0] += [f"{title} {measure}" for title in WINDOWS for measure in MEASURES]
    for job in jobs:
        for group in job["TaskGroups"]:
            allocated = sum(task["Resources"]["CPU"] for task in group["Tasks"])
            rows.append([job["Name"], group["Name"], allocated, group["Count"]])
            selector = f'nomad_client_allocs_cpu_total_percent{{task="{group["Name"]}"}}'
            for span, step in WINDOWS.values():
                query = urlencode({"query": f"avg_over_time({selector}[{step}])[{span}:{step}]", "time": end})
                rows[-1] += figures(prometheus(f"/api/v1/query?{query}")["data"]["result"], clocks)
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for line, row in enumerate(rows):
            sheet.write_row(line, 0, row)


if __name__ == "__main__":
    main(*sys.argv[1:])
