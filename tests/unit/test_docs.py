"""The manual names what the code has, and its links lead somewhere."""

import argparse
import re
from pathlib import Path

import pytest

from allocscope import settings
from allocscope.model.metrics import TABLE

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_metric_and_table_is_described():
    quoted = re.findall(r"`(\w+)`", (ROOT / "docs/metrics.md").read_text())
    probes = "".join(path.read_text() for path in ROOT.glob("bpf/*"))
    tables = set(re.findall(r"COUNTER\(lost_(\w+)", probes)) - {"rows"}
    assert {*(metric.name for metric in TABLE), *tables} - set(quoted) == set()


def test_every_flag_of_the_agent_is_described():
    parser = argparse.ArgumentParser(add_help=False)
    settings.add_arguments(parser)
    flags = set(re.findall(r"\[(--(?:no-collector\.|[\w.-]+))", parser.format_usage()))
    assert len(flags) > 5
    assert [flag for flag in flags if f"`{flag}" not in (ROOT / "docs/agent.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
