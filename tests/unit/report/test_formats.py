import csv
import io
import json
import os
import re
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.errors import UserError
from allocscope.report import files
from allocscope.report.colours import colour
from allocscope.report.formats import csv as csv_format
from allocscope.report.formats import json as json_format
from allocscope.report.formats import xlsx
from allocscope.report.model import Sheet
from allocscope.report.options import Prices
from allocscope.report.summary import print_summary
from tests.unit.report.support import figures_of, report_of, row_of, sheet_of, task_of

USE = figures_of([10.5, 20, 40, 250] * 5)
NAMES = [
    "=1+1",
    "+1",
    "-1",
    "@SUM(A1)",
    "{=A1}",
    'a,"b"\nc',
    "<r>&</r>",
    "http://a.example",
    "007",
    "ジョブ é",
]
FAILED = Sheet("down", errors=["cannot reach Nomad"])


def workbook(*sheets):
    return openpyxl.load_workbook(io.BytesIO(xlsx.render(report_of(*sheets))))


def csv_rows(*sheets):
    return list(
        csv.DictReader(io.StringIO(csv_format.render(report_of(*sheets)).decode("utf-8-sig"), newline=""))
    )


def test_the_scripts_headings_are_in_their_places_frozen_and_filtered():
    page = workbook(sheet_of("prod", row_of("a", *[USE] * 5)))["prod"]
    measures = ("Miss Rate", "Mean", "p50", "p95", "Max", "Std Dev", "Kurtosis", "Skewness")
    windows = [
        f"{title} {name}" for title in ("1 Hr", "1 Day", "7 Day", "30 Day", "90 Day") for name in measures
    ]
    headings = [cell.value for cell in page[1]]
    assert headings[:45] == ["Job", "Task Group", "Allocated", "Container Count", *windows, "Namespace"]
    assert (page.freeze_panes, page.auto_filter.ref) == ("C2", page.dimensions)


def test_figures_are_numbers_with_their_fractions_and_only_levels_are_coloured():
    cells = workbook(sheet_of("prod", row_of("a", USE)))["prod"][2][4:12]
    expected = [0, 80.125, 30, 250, 250, USE.std_dev, USE.kurtosis, USE.skewness]
    assert [cell.value for cell in cells] == pytest.approx(expected)
    fills = [cell.fill.fgColor.rgb[2:] if cell.fill.patternType else None for cell in cells]
    assert fills == [None, "CCFFCC", "4CFF4C", "FF0000", "FF0000", None, None, None]
    assert cells[0].number_format == "0.0%_)"


@pytest.mark.parametrize(
    ("share", "expected"),
    [(0, "#00FF00"), (0.5, "#80FF80"), (1, "#FFFFFF"), (1.5, "#FFE480"), (1.999, "#FFC800"), (2, "#FF0000")],
)
def test_the_scale(share, expected):
    assert colour(share) == expected


def test_many_rows_share_few_styles_and_none_is_lost():
    rows = [row_of(f"job-{number}", figures_of([number / 5])) for number in range(1200)]
    content = xlsx.render(report_of(sheet_of("prod", *rows)))
    styles = zipfile.ZipFile(io.BytesIO(content)).read("xl/styles.xml").decode()
    assert int(re.search(r'<cellXfs count="(\d+)"', styles)[1]) < 200
    assert openpyxl.load_workbook(io.BytesIO(content), read_only=True)["prod"].max_row == 1201


def test_names_stay_text_in_cells():
    page = workbook(sheet_of("prod", *(row_of(name, USE) for name in NAMES)))["prod"]
    assert [(cell.value, cell.data_type, cell.hyperlink) for cell in page["A"][1:]] == [
        (name, "s", None) for name in NAMES
    ]


def test_names_stay_text_in_csv():
    found = [row["Job"] for row in csv_rows(sheet_of("prod", *(row_of(name, USE) for name in NAMES)))]
    assert found == [f"'{name}" for name in NAMES[:4]] + NAMES[4:]


def test_negative_numbers_in_csv_are_not_taken_for_formulas():
    assert float(csv_rows(sheet_of("prod", row_of("a", USE)))[0]["1 Hr Kurtosis"]) == USE.kurtosis < 0


@pytest.mark.parametrize(("job", "start"), [("plain", b"Job,"), ("é", b"\xef\xbb\xbfJob,")])
def test_csv_has_a_byte_order_mark_only_where_excel_needs_it(job, start):
    assert csv_format.render(report_of(sheet_of("prod", row_of(job, USE)))).startswith(start)


awkward = st.sampled_from(["History", "summary", "Summary", "'", "a" * 40, "A" * 41, "😀" * 20, "a/b", "a:b"])


@given(st.lists(st.text(min_size=1) | awkward, max_size=6))
def test_any_environment_name_gives_a_valid_sheet(names):
    found = xlsx.sheet_names(names)
    assert len({name.lower() for name in found} - {"history"}) == len(names)
    for name in found:
        assert 0 < len(name.encode("utf-16-le")) <= 62 and not re.search(r"[\[\]:*?/\\\x00-\x1f]|^'|'$", name)


def test_the_summary_sheet_has_the_full_names_the_totals_and_the_rule():
    book = workbook(sheet_of("Summary", row_of("a", USE, allocated=1000)), Sheet("eu/west[1]"), FAILED)
    assert book.sheetnames == ["Advice", "Summary", "eu_west_1_", "down", "Summary (2)"]
    lines = {line[0]: line for line in book.worksheets[-1].values}
    assert "eu/west[1]" in lines and lines["Total"][2:7] == (1, 1, 1000, 700, 0)
    assert any("busiest replica" in (text or "") for text in lines if isinstance(text, str))


def test_gaps_and_failures_are_marked_in_every_format():
    rows = row_of("a", "no data", "error"), row_of("b", USE, "error")
    sheets = sheet_of("prod", *rows, errors=["1 Day: refused"]), FAILED
    book = workbook(*sheets)
    assert [cell.value for cell in book["prod"][2][4:20]] == ["no data"] * 8 + ["error"] * 8
    assert not any(cell.fill.patternType for cell in book["prod"][2])
    assert book["down"]["A2"].value == "error: cannot reach Nomad"

    row, _, failed = csv_rows(*sheets)
    assert [row[name] for name in ("1 Hr Mean", "1 Hr Status", "1 Day Status")] == ["", "no data", "error"]
    assert (failed["Environment"], failed["Error"]) == ("down", "cannot reach Nomad")

    partial, down = json.loads(json_format.render(report_of(*sheets)))["environments"]
    assert (partial["status"], down["status"], partial["rows"][0]["1 Hr Mean"]) == ("partial", "error", None)


def test_the_summary_shows_names_as_text(capsys):
    rows = row_of("[bold]\x1b[2J:smile:", USE, allocated=1000, count=2), row_of("small", USE, allocated=50)
    print_summary(report_of(sheet_of("[red]", *rows, notes=["[/]"])), [])
    output = capsys.readouterr().out
    assert re.search(r"\[bold\]\\x1b\[2J:smile:/group/main +2 +1,000 -> 300", output)
    assert "[red]: [/]" in output


def shop():
    tasks = [
        task_of("app", 100, 100, cpu=1120, memory=1024, meta="=web"),
        task_of("proxy", 240, 60, memory=64),
    ]
    rows = [row_of("shop", USE, count=2, tasks=tasks), row_of("quiet", "no data", namespace="team")]
    return report_of(sheet_of("prod", *rows), prices=Prices(30, 4), meta="team")


def test_the_workbook_opens_on_the_advice_with_what_lacks_first():
    book = openpyxl.load_workbook(io.BytesIO(xlsx.render(shop())))
    headings, proxy, app, quiet = book.active.values
    assert headings[:7] == (
        "Job",
        "Task Group",
        "Task",
        "CPU",
        "Recommended CPU",
        "Memory",
        "Recommended Memory",
    )
    assert (proxy[2:7], app[2:7], quiet[2:7]) == (
        ("proxy", 100, 290, 64, 100),
        ("app", 1120, 120, 1024, 144),
        ("main", 100, None, 300, None),
    )
    assert app[headings.index("Resources")] == "resources {\n  cpu    = 120\n  memory = 144\n}"
    sums = {line[0]: line[1:] for line in book["Summary"].values}
    assert sums["=web"][:5] == (1, 1, 2.24, 2, 0) and sums["team"][:5] == (1, 0, 0.1, None, None)


def test_json_has_each_task_and_totals_in_cores_gib_and_money():
    document = json.loads(json_format.render(shop()))
    app = document["environments"][0]["tasks"][0]
    expected = {"namespace": "default", "job": "shop", "group": "group", "task": "app", "warnings": []}
    expected |= {"cpu": 1120, "memory": 1024, "memory_max": None}
    expected |= {"recommended_cpu": 120, "recommended_memory": 144, "recommended_memory_max": None}
    assert expected.items() <= app.items()
    totals = document["advice"]
    assert totals["cores"] == pytest.approx({"reserved": 2.54, "freed": 2, "added": 0.38})
    assert totals["money"]["freed"] == pytest.approx(2 * 30 + 2 * 880 / 1024 * 4)
    assert (totals["by_namespace"]["team"]["gib"]["freed"], list(totals["by_meta"])) == (None, ["", "=web"])


def test_the_summary_names_the_task_that_its_groups_cut_would_hide(capsys):
    print_summary(shop(), [])
    little, much = capsys.readouterr().out.split("Reserve too little")[1].split("Reserve more than they use")
    assert re.search(r"shop/group/proxy +2 +100 -> 290 +64 -> 100", little)
    assert "resources {\n  cpu    = 120\n" in much


def test_a_file_is_replaced_through_its_link_and_keeps_its_mode(tmp_path):
    target, link = tmp_path / "report.csv", tmp_path / "latest.csv"
    target.write_text("old")
    target.chmod(0o600)
    link.symlink_to(target)
    files.replace(link, b"new")
    assert (target.read_text(), target.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    path = tmp_path / "report.csv"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((UserError, KeyboardInterrupt)):
        files.replace(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize(
    ("name", "message"), [("missing/a.csv", "does not exist"), (".", "not a regular file")]
)
def test_a_path_that_cannot_be_written_is_refused_beforehand(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        files.check(tmp_path / name)
