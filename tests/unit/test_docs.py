"""The manual's links lead somewhere, and so does every mention of one of its pages."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SOURCES = ("agent", "bpf", "dashboards", "packaging", "systemd")


def resolves(page, anchor):
    if not page.exists() or not anchor:
        return page.exists()
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    broken = [(path, at) for path, at in links if not resolves(page.parent / path if path else page, at)]
    assert broken == []


def test_the_pages_that_the_product_names():
    files = [path for source in SOURCES for path in (ROOT / source).rglob("*") if path.is_file()]
    text = "\n".join(path.read_text() for path in files if path.suffix not in (".pyc", ".o"))
    named = set(re.findall(r"(?:docs|doc/allocscope)/([\w-]+\.md)#?([\w-]*)", text))
    assert named
    assert [(page, at) for page, at in named if not resolves(ROOT / "docs" / page, at)] == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
