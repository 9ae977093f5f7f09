"""The manual's tables of metrics, flags and limits say what the code does."""

import argparse
import importlib
import re
from pathlib import Path

import pytest

from allocscope import cli
from allocscope.attribution import host_names, ledger
from allocscope.exporter import connections, http
from allocscope.model import metrics

ROOT = Path(__file__).parents[2]
PROBES = "".join(path.read_text() for path in ROOT.glob("bpf/*"))
MANUAL = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))


def rows(page):
    """The cells of each row of its tables, by each name that the first cell quotes, or by that cell."""
    lines = (ROOT / "docs" / page).read_text().splitlines()
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]
    return [(name, cells) for cells in table for name in re.findall(r"`([^`]+)`", cells[0]) or cells[:1]]


def entries(file, table):
    """The bound of a table in bpf/."""
    text = (ROOT / "bpf" / file).read_text()
    return int(re.search(rf"(?:HASH\({table},.*,|#define {table}) (\d+)", text)[1])


@pytest.mark.parametrize("metric", metrics.TABLE, ids=lambda metric: metric.name)
def test_each_metric_has_a_row_with_its_labels(metric):
    cells = next(cells for name, cells in rows("metrics.md") if name == metric.name)
    listed = set(re.findall(r"`(\w+)`", cells[1]))
    own = set(metric.labels) - set(metrics.OWNER_LABELS if cells[1].startswith("owner") else ())
    assert own <= listed <= {*metric.labels, *metric.owner_labels}


def test_each_table_that_can_overflow_has_a_row():
    in_kernel = set(re.findall(r"COUNTER\(lost_(\w+)", PROBES)) - {"rows"}
    counting = {
        path.name.removesuffix(".bpf.c") for path in ROOT.glob("bpf/*.c") if "MAX_ROWS" in path.read_text()
    }
    source = "".join(path.read_text() for path in ROOT.glob("agent/**/*.py"))
    in_python = set(re.findall(r'\.drop\("(\w+)"', source))
    assert (in_kernel | counting | in_python) - {name for name, _ in rows("metrics.md")} == set()


@pytest.mark.parametrize(
    ("page", "name", "bounds"),
    [
        *(
            ("metrics.md", probe, [entries(f"{probe}.bpf.c", "MAX_ROWS")])
            for probe in ("fsync", "procscan", "usage", "disks", "tcp", "agentwork")
        ),
        ("metrics.md", "consul", [entries("connection.h", "MAX_ROWS")]),
        ("metrics.md", "sockets", [entries("connection.h", "connections")]),
        ("metrics.md", "tcp_sockets", [entries("tcp.bpf.c", "MAX_FLOWS")]),
        ("metrics.md", "services", [entries("services.h", "served_allocs"), entries("services.h", "checks")]),
        ("metrics.md", "containers", [entries("owners.bpf.c", "containers")]),
        ("metrics.md", "launches", [entries("owners.bpf.c", "launches")]),
        ("metrics.md", "census", [entries("census.h", "census")]),
        ("metrics.md", "cgroups", [entries("cgroups.bpf.c", "watches")]),
        ("metrics.md", "host_names", [entries("owner.h", "host_names"), host_names.MAX_NAMES]),
        (
            "metrics.md",
            "series",
            [
                ledger.MAX_OWNER_SERIES,
                ledger.MAX_JOB_SERIES,
                ledger.MAX_NODE_SERIES_OF_A_METRIC,
                ledger.MAX_PLAIN_SERIES,
            ],
        ),
        ("security.md", "Connections", [connections.MAX_CONNECTIONS]),
        ("security.md", "A request", [http.MAX_HEAD_BYTES // 1024]),
    ],
)
def test_the_stated_bounds(page, name, bounds):
    stated = dict(rows(page))[name][1]
    assert {f"{bound:,}" for bound in bounds} <= set(re.findall(r"\d(?:[\d,]*\d)?", stated))


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_flag_is_described(command):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(cli.COMMANDS[command][0]).add_arguments(parser)
    flags = re.findall(r"(?<![\w-])(--?(?:no-collector\.|[a-z][\w.-]*))", parser.format_usage())
    assert flags
    assert [flag for flag in flags if not re.search(rf"[` ]{re.escape(flag)}", MANUAL)] == []


def test_each_probe_is_described():
    assert set(metrics.PROBES) <= {name for name, _ in rows("commands.md")}
