"""The CPU actuals script, replayed for one environment with its default flags.

Usage: NOMAD_URL PROMETHEUS_URL END WORKBOOK. As the script does, it sends one request for each job and node,
then one query for each group and window, one after another and with no pause. Connections are kept alive and
replies are not compressed. Another thread fills the workbook, with a new style for each coloured cell.

It leaves out what comes of the script's language: the JVM's start, and BigDecimal for every point.
"""

import colorsys
import http.client
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode, urlsplit

import numpy as np
import xlsxwriter

WINDOWS = {"1 Hr": ("1h", "30s"), "1 Day": ("1d", "5m"), "7 Day": ("7d", "30m"), "30 Day": ("30d", "1h")}
MEASURES = ("Miss Rate", "Mean", "p50", "p95", "Max", "Std Dev", "Kurtosis", "Skewness")
COLOURED = MEASURES[1:5]
FALLBACK_CLOCK = 2300
GREEN_HUE, ORANGE_HUE = 120 / 360, 47 / 360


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
    numbers = use.mean(), *np.percentile(use, (50, 95)), use.max(), use.std(ddof=1), *shape
    return f"% {100 * misses / len(use):.0f}", *map(int, numbers)


def colour(share):
    hue, saturation = (0, 1) if share >= 2 else (GREEN_HUE if share < 1 else ORANGE_HUE, abs(share - 1))
    return "#" + bytes(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, 1)).hex()


def write_row(book, line, job, group, by_window):
    (sheet,) = book.worksheets()
    allocated = sum(task["Resources"]["CPU"] for task in group["Tasks"])
    sheet.write_row(line, 0, [job["Name"], group["Name"], allocated, group["Count"]])
    cells = (cell for values in by_window for cell in zip(MEASURES, values, strict=True))
    for place, (measure, value) in enumerate(cells, 4):
        style = book.add_format({"bg_color": colour(value / allocated)}) if measure in COLOURED else None
        sheet.write(line, place, value, style)


def main(nomad_url, prometheus_url, end, path):
    nomad, prometheus = getter(nomad_url), getter(prometheus_url)
    jobs = [nomad(f"/v1/job/{job['Name']}") for job in nomad("/v1/jobs") if job["Type"] == "service"]
    nodes = [nomad(f"/v1/node/{node['ID']}") for node in nomad("/v1/nodes")]
    clocks = {node["Name"]: float(node["Attributes"].get("cpu.frequency", FALLBACK_CLOCK)) for node in nodes}

    def measure(group, span, step):
        selector = f'nomad_client_allocs_cpu_total_percent{{task="{group["Name"]}"}}'
        query = urlencode({"query": f"avg_over_time({selector}[{step}])[{span}:{step}]", "time": end})
        return figures(prometheus(f"/api/v1/query?{query}")["data"]["result"], clocks)

    with xlsxwriter.Workbook(path) as book, ThreadPoolExecutor(1) as writer:
        sheet = book.add_worksheet()
        headings = ["Job", "Task Group", "Allocated", "Container Count"]
        headings += [f"{title} {name}" for title in WINDOWS for name in MEASURES]
        sheet.write_row(0, 0, headings, book.add_format({"bold": True}))
        groups = [(job, group) for job in jobs for group in job["TaskGroups"]]
        rows = [
            writer.submit(write_row, book, line, job, group, [measure(group, *w) for w in WINDOWS.values()])
            for line, (job, group) in enumerate(groups, 1)
        ]
        for row in rows:
            row.result()
        sheet.autofit()


if __name__ == "__main__":
    main(*sys.argv[1:])
