"""The HTML page in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

from allocscope.report.formats import html
from allocscope.report.model import Sheet
from allocscope.report.options import Prices
from tests.unit.report.support import HOURS, figures_of, report_of, row_of, sheet_of, task_of

HOSTILE = "</script><!--<img src=x onerror=\"document.title='ran'\">$data é&#+"
NAN = float("nan")
# Ten hours before the end.
SPIKE = np.where(np.arange(HOURS) == HOURS - 10, 900, 100)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. The test fails if the page logs an error or asks for anything."""
    path, page, trouble = tmp_path / "report.html", browser.new_page(), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith(path.as_uri()) or trouble.append(request.url))

    def show(*sheets, **more):
        path.write_bytes(html.render(report_of(*sheets, **more)))
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert not trouble


@pytest.fixture
def page(show):
    idle = figures_of([9] * 24, reserved=1000)
    resized = figures_of([200] * 10 + [NAN] * 4 + [400] * 10, reserved=np.repeat([800, 100], 12))
    checkout = [
        task_of("app", 100, SPIKE, cpu=2120, memory=2016, meta="web"),
        task_of("proxy", 240, 60, memory=100, meta=HOSTILE),
    ]
    prod = sheet_of(
        "prod",
        row_of("job-10", idle, idle, allocated=1020),
        row_of("checkout", figures_of([50] * 24), resized, namespace="shop", count=2, tasks=checkout),
        row_of("silent", "no data", "no data"),
    )
    stage = sheet_of(HOSTILE, row_of(HOSTILE, idle, "error", group="g"), errors=[f"1 Day: {HOSTILE}"])
    return show(prod, stage, Sheet("down", errors=["cannot reach Nomad"]), prices=Prices(10, 1), meta="team")


def names(page):
    return page.locator("td.name button").all_text_contents()


def jobs(page):
    return [name.split(" / ")[0] for name in names(page)]


def totals(page):
    return page.locator("#totals strong").all_text_contents()


def press(page, name):
    page.get_by_role("button", name=name).first.press("Enter")


def cell(page, name, heading):
    return page.locator("tr.row", has_text=name).locator(f'td[data-heading="{heading}"]')


def test_it_opens_on_the_advice_with_what_lacks_first_and_states_the_failures(page):
    assert names(page)[:3] == ["checkout / group / proxy", "checkout / group / app", "job-10 / group / main"]
    expect(cell(page, "proxy", "cpu, MHz")).to_have_text("100 → 290")
    expect(cell(page, "silent", "cpu, MHz")).to_have_text("100no data")
    expect(page.locator("#failures")).to_contain_text("down failed: cannot reach Nomad")
    expect(page.locator("#rule")).to_contain_text("busiest replica")


def test_a_task_opens_by_keyboard_into_its_block_its_back_test_and_charts_that_read_out(page):
    press(page, "group / app")
    expect(page.locator(".block pre")).to_have_text("resources { cpu = 120 memory = 1028 }")
    expect(page.locator(".evidence")).to_contain_text("144 MB. Use passed that in 1 of the 112 later hours")
    memory = page.locator("figure", has_text="Memory")
    expect(memory.locator("p")).to_have_text("To 2025-06-15 15:00 UTC: peak 900 MB")
    memory.locator("svg").press("ArrowRight")
    expect(memory.locator("p")).to_have_text("To 2025-06-15 18:00 UTC: peak 100 MB")
    press(page, "Copy")
    assert page.evaluate("getSelection().toString()").startswith("resources {\n  cpu    = 120")


def test_the_totals_follow_the_filter_and_the_environment(page):
    assert totals(page) == ["5.0", "1.9", "51.9", "3"]
    page.get_by_role("searchbox").fill("SHOP  checkout")
    assert (jobs(page), totals(page)) == (["checkout"] * 2, ["4.0", "1.9", "41.9", "2"])
    page.get_by_label("Which tasks").select_option("little")
    assert totals(page) == ["0", "0", "0", "1"]
    page.get_by_label("Environment", exact=True).select_option(index=3)
    assert (jobs(page), totals(page)[0]) == ([], "\N{EN DASH}")


def test_totals_by_namespace_and_meta(page):
    press(page, "By namespace")
    expect(cell(page, "shop", "Cores freed")).to_have_text("4.0")
    press(page, "By team")
    expect(cell(page, "onerror", "Cores added")).to_have_text("0.38")


def test_the_view_is_in_the_address_and_back_restores_it(page):
    press(page, "CPU by group")
    press(page, "1 Hr")
    press(page, "Mean")
    page.get_by_label("Environment", exact=True).select_option(index=2)
    page.get_by_role("searchbox").fill("é&#+")
    press(page, "onerror")
    before = page.locator("main").inner_text()
    page.reload()
    assert (page.locator("main").inner_text(), jobs(page)) == (before, [HOSTILE])
    expect(page.get_by_role("searchbox")).to_have_value("é&#+")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("")
    page.go_back()
    expect(page.locator("tr.row")).to_have_count(4)
    page.goto(page.url.partition("#")[0] + "#tab=constructor&only=x&window=y&sort=z&env=w")
    expect(page.locator("tr.row")).to_have_count(5)


def test_sorting_is_by_value_with_gaps_last(page):
    press(page, "CPU by group")
    press(page, "Mean")
    assert jobs(page) == ["checkout", "job-10", "silent", HOSTILE]
    page.keyboard.press("Enter")
    assert jobs(page) == ["job-10", "checkout", "silent", HOSTILE]
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Mean")


def test_cells_follow_the_window_waste_is_not_green_and_gaps_have_no_colour(page):
    press(page, "CPU by group")
    expect(cell(page, "checkout", "p95").locator("span")).to_have_css("background-color", "rgb(255, 0, 0)")
    expect(cell(page, "job-10", "p95").locator("span")).to_have_css("background-color", "rgb(70, 140, 255)")
    expect(cell(page, "job-10", "Basis")).to_have_text("p75")
    for job, text in (("silent", "no data"), ("onerror", "error")):
        expect(cell(page, job, "p95")).to_have_text(text)
        expect(cell(page, job, "p95").locator("span")).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    press(page, "1 Hr")
    expect(cell(page, "checkout", "Mean")).to_have_text("50")


def test_a_groups_chart_is_to_scale_with_its_gap_and_a_reservation_that_changes(page):
    press(page, "CPU by group")
    press(page, "checkout")
    mean, reserved, zero = (
        page.locator(f"figure path.{name}").first.evaluate("path => path.getBBox().y")
        for name in ("mean", "reserved", "grid")
    )
    assert (zero - mean) / (zero - reserved) == pytest.approx(400 / 800, rel=0.01)
    assert page.locator("figure path.mean").get_attribute("d").count("M") == 2
    picture = page.locator("figure svg")
    picture.hover(position={"x": picture.bounding_box()["width"] - 15, "y": 50})
    expect(page.locator("figure p")).to_have_text(
        "To 2025-06-16 00:00 UTC: mean 400, peak 400, reserved 100 MHz"
    )
    picture.press("Home")
    expect(page.locator("figure p")).to_contain_text("reserved 800 MHz")


def test_names_stay_text(page):
    page.locator("tr.row", has_text=HOSTILE + " / g").click()
    assert HOSTILE in jobs(page) and page.locator("img").count() == 0 and page.title().startswith("What each")


# A phone, a tablet, a small laptop, and the printable width of A4.
@pytest.mark.parametrize(
    ("width", "media"), [(360, "screen"), (1024, "screen"), (1260, "screen"), (703, "print")]
)
def test_nothing_is_cut_off(page, width, media):
    page.set_viewport_size({"width": width, "height": 800})
    for tab, row in (("Advice", "group / app"), ("By namespace", None), ("CPU by group", "checkout")):
        page.emulate_media(media="screen")
        press(page, tab)
        if row:
            press(page, row)
        page.emulate_media(media=media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, tab


def test_a_thousand_groups_are_sorted_whole_shown_in_parts_and_printed_whole(show):
    figures, tasks = figures_of([5] * 24), [task_of(mhz=500, mb=100)]
    page = show(sheet_of("prod", *(row_of(f"job-{n}", figures, count=n, tasks=tasks) for n in range(1000))))
    press(page, "Count")
    assert jobs(page) == [f"job-{number}" for number in range(999, 799, -1)]
    press(page, "Show more (800 left)")
    assert len(jobs(page)) == 400
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    assert len(jobs(page)) == 1000
    expect(page.locator("pre").last).to_be_visible()
