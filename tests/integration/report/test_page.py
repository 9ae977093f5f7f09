"""The HTML page in a real browser: $ALLOCSCOPE_TEST_BROWSER, or Chromium or Chrome on the PATH."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from allocscope.report.formats import html
from allocscope.report.model import Sheet
from tests.lab.support import Unavailable
from tests.unit.report.support import figures_of, report_of, row_of, sheet_of

HOSTILE = "</script><!--<img src=x onerror=\"document.title='ran'\">$data é"
NAN = float("nan")
# Ubuntu's `chromium` is a stub for a snap, so Chrome goes first.
BROWSERS = ("google-chrome", "chromium", "chromium-browser")


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("ALLOCSCOPE_TEST_BROWSER") or next(filter(None, map(shutil.which, BROWSERS)), None)
    with sync_playwright() as playwright:
        path = path or shutil.which(playwright.chromium.executable_path)
        if not path:
            raise Unavailable("no browser; install Chromium or Chrome, or set ALLOCSCOPE_TEST_BROWSER")
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The test fails if the page logs an error or asks for anything."""
    path, page, trouble = tmp_path / "report.html", browser.new_page(), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def show(*sheets):
        path.write_bytes(html.render(report_of(*sheets)))
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert not trouble


@pytest.fixture
def page(show):
    idle, busy = figures_of([9] * 20, reserved=1000), figures_of([200] * 10 + [NAN] * 4 + [400] * 10)
    prod = sheet_of(
        "prod",
        row_of("job-10", idle, idle, allocated=1000),
        row_of("job-9", figures_of([50] * 20), busy),
        row_of("silent", "no data", "no data"),
    )
    stage = sheet_of(HOSTILE, row_of(HOSTILE, idle, "error", group=HOSTILE), errors=[f"1 Day: {HOSTILE}"])
    return show(prod, stage, Sheet("down", errors=["cannot reach Nomad"]))


def jobs(page):
    return page.locator("tr.group td:first-child").all_text_contents()


def sort_by(page, heading):
    page.locator("thead").get_by_role("button", name=heading).click()


def cell(page, job, heading):
    place = page.locator("#groups > thead th").all_text_contents().index(heading)
    return page.locator("tr.group", has_text=job).locator("td").nth(place)


def test_the_totals_the_rule_and_the_failures_are_stated(page):
    assert page.locator("#totals strong").all_text_contents() == ["1,300", "980", "380", "2"]
    expect(page.locator("#rule")).to_contain_text("highest p95")
    expect(page.locator("#environments")).to_contain_text("down: failedcannot reach Nomad")


def test_sorting_is_by_value_with_gaps_last(page):
    assert jobs(page)[0] == "job-10"
    sort_by(page, "Mean")
    assert jobs(page) == ["job-9", "job-10", "silent", HOSTILE]
    sort_by(page, "Mean")
    assert jobs(page) == ["job-10", "job-9", "silent", HOSTILE]
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Mean")
    sort_by(page, "Job")
    assert jobs(page) == [HOSTILE, "job-9", "job-10", "silent"]


def test_cells_follow_the_window_and_gaps_have_no_colour(page):
    expect(cell(page, "job-9", "Mean")).to_have_text("300")
    expect(cell(page, "job-9", "Mean")).to_have_css("background-color", "rgb(255, 0, 0)")
    for job, text in (("silent", "no data"), ("onerror", "error")):
        expect(cell(page, job, "p95")).to_have_text(text)
        expect(cell(page, job, "p95")).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_role("button", name="1 Hr").click()
    expect(cell(page, "job-9", "Mean")).to_have_text("50")
    expect(cell(page, "job-9", "Mean")).to_have_css("background-color", "rgb(128, 255, 128)")


def test_filtering(page):
    page.get_by_role("searchbox").fill("JOB-")
    assert jobs(page) == ["job-10", "job-9"]
    page.get_by_role("searchbox").fill("")
    page.get_by_role("combobox").select_option(index=2)
    assert jobs(page) == [HOSTILE]


def test_a_group_opens_by_keyboard_into_a_chart_drawn_to_scale_with_its_gap(page):
    assert page.locator("td.spark svg").count() == 2
    page.get_by_role("button", name="job-9").press("Enter")
    box = {
        name: page.locator(f"figure path.{name}").evaluate("path => path.getBBox().y")
        for name in ("mean", "reserved")
    }
    zero = page.locator("figure path.grid").first.evaluate("path => path.getBBox().y")
    assert (zero - box["mean"]) / (zero - box["reserved"]) == pytest.approx(400 / 100, rel=0.01)
    assert page.locator("figure path.mean").get_attribute("d").count("M") == 2
    picture = page.locator("figure svg")
    picture.hover(position={"x": picture.bounding_box()["width"] - 15, "y": 50})
    expect(page.locator("figure p")).to_have_text(
        "To 2025-06-16 00:00:00: mean 400, peak 400, reserved 100 MHz"
    )
    page.get_by_role("button", name="job-9").click()
    expect(page.locator("figure")).to_have_count(0)


def test_names_stay_text(page):
    page.locator("tr.group", has_text="onerror").click()
    expect(page.locator("figure")).to_have_text("1 Day: error")
    expect(cell(page, "onerror", "Task Group")).to_have_text(HOSTILE)
    assert page.locator("img").count() == 0 and page.title().startswith("CPU used")


def test_a_long_table_is_sorted_whole_and_shown_in_parts(show):
    page = show(sheet_of("prod", *(row_of(f"job-{number}", figures_of([number])) for number in range(400))))
    sort_by(page, "Max")
    assert jobs(page) == [f"job-{number}" for number in range(399, 99, -1)]
    page.get_by_role("button", name="Show more (100 left)").click()
    assert len(jobs(page)) == 400
