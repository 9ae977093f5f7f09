"""The command, end to end. Each defect of the CPU actuals script has a test here or in test_formats.py."""

import csv
import json
import shutil
import ssl
import time
from itertools import count, pairwise

import openpyxl
import pytest
import trustme

from tests.integration.report.history import END, WINDOWS
from tests.integration.report.proxy import Proxy
from tests.integration.report.world import (
    API,
    BURST_MHZ,
    HOSTILE,
    HOSTILE_NAME,
    TEAM_WEB,
    WEB,
    World,
    key_of,
)
from tests.lab.prometheus import Prometheus
from tests.unit.report.support import Reply, refusal

ONLY_1H = ("-d1d", "-d7d", "-d30d")


@pytest.fixture(scope="module")
def world(module_lab):
    return World(module_lab)


@pytest.fixture(scope="module")
def full(world):
    return world.report("-e90d", *(f"--output=full.{ending}" for ending in ("xlsx", "csv", "html")))


@pytest.fixture(scope="module")
def rows(full):
    return full.rows


@pytest.fixture(scope="module")
def cells(world, full):
    """The workbook's cells, by group and heading."""
    headings, *lines = openpyxl.load_workbook(world.lab.directory / "full.xlsx")["default"].rows
    records = [{heading.value: cell for heading, cell in zip(headings, line, strict=True)} for line in lines]
    return {tuple(each[name].value for name in ("Namespace", "Job", "Task Group")): each for each in records}


def fill(cell):
    return cell.fill.fgColor.rgb[2:] if cell.fill.patternType else None


def assert_has(row, expected, tolerance=1e-9):
    numbers = {name: value for name, value in expected.items() if isinstance(value, int | float)}
    near = {name: pytest.approx(value, rel=tolerance) for name, value in numbers.items()}
    assert {heading: row[heading] for heading in expected} == expected | near


def assert_same(result, rows):
    assert result.rows
    for key, row in result.rows.items():
        figures = {heading: value for heading, value in row.items() if heading.split(" ")[0].isdigit()}
        assert_has(rows[key], figures, 1e-6)


# The statistics


@pytest.mark.parametrize("title", WINDOWS)
def test_every_statistic_equals_scipys(world, rows, title):
    assert_has(rows[WEB], world.history.expected(WEB, title))
    assert rows[WEB][f"{title} Step"] == WINDOWS[title][1]


def test_all_windows_end_at_the_one_given_time(world):
    end = END - 1234
    row = world.report("--job=web", "--end=2025-06-16T01:39:26+02:00").rows[WEB]
    for title in list(WINDOWS)[:4]:
        assert_has(row, world.history.expected(WEB, title, end))


def test_a_group_is_found_when_no_task_has_its_name_and_its_tasks_are_summed(rows):
    assert_has(rows[WEB], {"Allocated": 600, "1 Hr Reserved": 600, "1 Hr Samples": 2 * 120})


@pytest.mark.parametrize(("key", "allocated"), [(TEAM_WEB, 200), (API, 300)])
def test_equal_names_in_other_jobs_and_namespaces_stay_apart(world, rows, key, allocated):
    assert_has(rows[key], {**world.history.expected(key, "1 Hr"), "Allocated": allocated})


def test_a_series_from_two_replicas_counts_once_under_the_job_label(world, rows):
    assert_has(rows[API], {**world.history.expected(API, "1 Day"), "Container Count": 1})


def test_a_burst_of_one_scrape_does_not_fade_in_long_windows(rows):
    assert rows[WEB]["7 Day Max"] < BURST_MHZ < rows[WEB]["30 Day Max"] < BURST_MHZ + 500
    assert rows[WEB]["90 Day Max"] >= rows[WEB]["30 Day Max"]


def test_the_step_follows_rare_scrapes(world):
    result = world.report("--job=rare", *ONLY_1H, label="env=rare")
    expected = world.history.expected(key_of("rare"), "1 Hr", step=120)
    assert_has(result.rows[key_of("rare")], {**expected, "1 Hr Step": 120, "1 Hr Coverage": 1})
    assert "steps of 2 min" in result.process.stdout


def test_too_few_samples_leave_the_moments_blank(rows):
    row = rows[key_of("daemon")]
    assert (row["30 Day Samples"], row["30 Day Mean"]) == (1, 20)
    assert row["30 Day Std Dev"] is row["30 Day Skewness"] is row["30 Day Kurtosis"] is None


@pytest.mark.parametrize("title", ["1 Hr", "1 Day"])
def test_nan_and_infinite_points_are_left_out_and_their_neighbours_kept(world, rows, title):
    assert_has(rows[key_of("nan")], world.history.expected(key_of("nan"), title))


# Which rows there are


def test_every_namespace_and_job_type_is_there_sorted_and_stopped_jobs_are_not(rows):
    assert list(rows) == sorted(rows)
    assert {WEB, TEAM_WEB, key_of("daemon"), key_of("cron")} < rows.keys()
    assert key_of("stopped") not in rows


def test_a_job_whose_name_is_not_its_id(rows):
    assert (rows[WEB]["Job Name"], rows[WEB]["1 Hr Status"]) == ("Web shop", "ok")


def test_children_count_as_their_parent(rows):
    assert [key for key in rows if key[1].startswith("cron")] == [key_of("cron")]
    assert_has(rows[key_of("cron")], {"1 Hr Mean": 40, "1 Hr Allocations": 2, "1 Hr Coverage": 1 / 3})


def test_jobs_that_share_a_name_get_only_the_allocations_known_to_be_theirs(full, rows):
    assert [rows[key_of(f"twin-{number}")]["1 Hr Mean"] for number in (1, 2, 3)] == [None, None, 70]
    assert "several jobs have their job's name" in full.process.stdout


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (["--namespace=team"], [TEAM_WEB]),
        (["--job=Web shop", "--job=ap*"], [API, WEB]),
        (["--job=api, Web shop"], [API, WEB]),
        (["--type=system,batch"], [key_of("cron"), key_of("daemon")]),
        ([f"--job={HOSTILE[1]}"], [HOSTILE]),
    ],
)
def test_filters(world, rows, flags, keys):
    result = world.report(*flags, *ONLY_1H)
    assert list(result.rows) == keys
    assert_same(result, rows)


# Reservations and clocks


def test_history_is_compared_with_the_reservation_of_its_time(rows, cells):
    reserved = (100 * 100 + 4 * 200 + 12 * 1000) / 116
    expected = {"Allocated": 1000, "1 Hr Reserved": reserved, "1 Hr p50": 150, "1 Hr Allocations": 3}
    assert_has(rows[key_of("resized")], expected)
    assert fill(cells[key_of("resized")]["1 Hr p50"]) == "FFE480"


def test_a_prestart_task_is_not_added_to_the_tasks_that_follow_it(rows):
    expected = {"Allocated": 950, "30 Day Reserved": 950, "30 Day Max": 810, "1 Hr p50": 510}
    assert_has(rows[key_of("staged")], expected)


def test_the_count_is_of_allocations_seen_not_wanted(rows):
    counts = [(rows[key]["Container Count"], rows[key]["Wanted Count"]) for key in (WEB, key_of("silent"))]
    assert counts == [(2, 3), (0, 3)]


def test_reserved_cores_count_as_their_mhz(world, rows, cells):
    allocated = rows[key_of("pinned")]["Allocated"]
    (allocation,) = world.cluster.get("/v1/job/pinned/allocations")
    shares = world.cluster.get(f"/v1/allocation/{allocation['ID']}")["AllocatedResources"]["Tasks"]
    assert allocated == shares["main"]["Cpu"]["CpuShares"] > 0
    assert fill(cells[key_of("pinned")]["1 Hr Mean"])


def test_a_zero_reservation_gives_numbers_without_colour(cells):
    cell = cells[key_of("zero")]["1 Hr Mean"]
    assert (cell.value, fill(cell)) == (25, None)


def test_percent_is_converted_with_the_schedulers_clock_found_by_node_or_host_name(rows):
    assert_has(rows[key_of("percent")], {"1 Hr Mean": 400, "1 Hr Max": 400, "1 Hr Miss Rate": 0})
    assert rows[key_of("percent")]["Source"] == "nomad percent"


def test_a_departed_node_needs_no_guess_where_there_are_ticks(rows):
    assert (rows[WEB]["30 Day Miss Rate"], rows[WEB]["Source"]) == (0, "nomad ticks")


@pytest.mark.parametrize(("flags", "clock"), [((), 2300), (("-fbc", "1000"), 1000), (("-avg",), None)])
def test_guessed_clocks_are_a_share_apart_from_coverage(world, flags, clock):
    row = world.report("--job=departed", *ONLY_1H, *flags).rows[key_of("departed")]
    mean = (2 * world.clock + (clock or world.clock)) / 30
    assert_has(row, {"1 Hr Mean": mean, "1 Hr Miss Rate": 1 / 3, "1 Hr Coverage": 1})


def test_the_recommendation_follows_its_rule_and_the_totals_add_up(full, rows):
    row = rows[key_of("percent")]
    assert_has(row, {"Recommended": 480, "MHz Added": 2 * 380, "MHz Freed": 0})
    assert "plus 20%" in full.document["rule"] and full.document["rule"] in " ".join(
        full.process.stdout.split()
    )
    for total, heading in (("freed", "MHz Freed"), ("added", "MHz Added")):
        assert full.document["totals"][total] == sum(each[heading] or 0 for each in rows.values()) > 0


# allocscope's counters


@pytest.mark.parametrize("title", ["1 Hr", "1 Day", "30 Day"])
def test_a_counter_reset_is_no_spike_and_no_dip(rows, title):
    assert_has(rows[key_of("reset")], {f"{title} Mean": 500, f"{title} Max": 500}, 0.001)
    assert rows[key_of("reset")]["Source"] == "allocscope"


def test_a_counters_peak_is_that_of_one_scrape_interval(rows):
    assert_has(rows[key_of("spike")], {f"{title} Max": 2000 for title in WINDOWS})


@pytest.mark.parametrize("title", ["1 Day", "30 Day", "90 Day"])
def test_a_brief_task_is_not_spread_over_the_step_or_the_minutes_after_its_end(rows, title):
    assert_has(rows[key_of("brief")], {f"{title} Mean": 1000, f"{title} Reserved": 1000})


def test_the_clock_of_a_counter_comes_from_nomad_or_is_marked_as_guessed(world, rows):
    assert_has(rows[key_of("by-node-id")], {"1 Hr Mean": world.clock / 10, "1 Hr Miss Rate": 0})
    assert_has(rows[key_of("by-guess")], {"1 Hr Mean": 230, "1 Hr Miss Rate": 1})


def test_a_task_without_a_counter_is_idle_only_if_allocscope_saw_its_processes(rows):
    assert_has(rows[key_of("idle")], {"1 Hr Max": 0, "1 Hr Coverage": 1, "MHz Freed": 990})
    assert rows[key_of("unmeasured")]["1 Hr Status"] == "no data"


def test_an_allocation_in_both_sources_counts_once(world, rows):
    expected = {"1 Hr Samples": 120, "1 Hr Mean": 500, "1 Hr Max": 600, "Source": "allocscope, nomad ticks"}
    assert_has(rows[key_of("both")], expected)
    for source, samples, mean in (("nomad", 120, 400), ("allocscope", 60, 600)):
        row = world.report("--job=both", f"--source={source}", *ONLY_1H).rows[key_of("both")]
        assert_has(row, {"1 Hr Samples": samples, "1 Hr Mean": mean})


# The files


def test_no_data_is_neither_zero_nor_green(rows, cells):
    assert rows[key_of("silent")]["1 Hr Mean"] is rows[key_of("silent")]["Recommended"] is None
    cell = cells[key_of("silent")]["1 Hr Mean"]
    assert (cell.value, fill(cell)) == ("no data", None)


def test_the_formats_hold_the_same_table(world, rows, cells):
    with open(world.lab.directory / "full.csv", encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert len(lines) == len(rows) == len(cells)
    line = lines[list(rows).index(WEB)]
    assert_has({heading: cell.value for heading, cell in cells[WEB].items()}, rows[WEB])
    assert all(line[heading] == ("" if value is None else str(value)) for heading, value in rows[WEB].items())


def test_hostile_names_stay_text(full, rows, cells):
    assert (rows[HOSTILE]["Job Name"], rows[HOSTILE]["1 Hr Samples"]) == (HOSTILE_NAME, 120)
    assert cells[HOSTILE]["Job"].data_type == "s"
    assert "\x1b" not in full.process.stdout and "\x1b" not in full.process.stderr


# The command line, and what it connects to


def test_the_scripts_command_line_with_environments_side_by_side(world, rows):
    lab, tls = world.lab, world.cluster.tls
    # The script's default file names, with the certificate and the key swapped in one environment.
    shutil.copy(tls.ca, lab.directory / "nomadca.crt")
    for name, source in (("a.nomad.crt", tls.cert), ("b.nomad.key", tls.cert)):
        shutil.copy(source, lab.directory / name)
    for name in ("a.nomad.key", "b.nomad.crt"):
        shutil.copy(tls.key, lab.directory / name)
    arrived = set()

    def meet(request):
        """Neither environment gets an answer until the other has asked."""
        arrived.add(request.path.split("/")[1])
        world.prometheus.wait_for(lambda: len(arrived) == 2, "both environments", 20)
        request.target = request.target[2:]

    team_only = world.cluster.create_token('namespace "team" { policy = "read" }', "team")
    with Proxy(lab, world.prometheus.url, meet) as proxy:
        result = world.report(
            *(
                "-e",
                "a, b",
                "-ph",
                f"{proxy.url}/%env%",
                "-d1d",
                "-d7d",
                "-d30d",
                "-fbc",
                "2300",
                "-qst",
                "0",
            ),
            env={"NOMAD_TOKEN": world.token, "NOMAD_TOKEN_B": team_only},
        )
    first, second = result.document["environments"]
    assert (first["name"], len(first["rows"]), second["name"], len(second["rows"])) == (
        "a",
        len(rows),
        "b",
        1,
    )
    assert "may not read nodes" in second["notes"][0]
    assert_same(result, rows)


def test_more_groups_take_no_more_queries(world):
    one, three = (
        world.report("--job=web", *more, *ONLY_1H).environment
        for more in (["--namespace=team"], ["--job=api"])
    )
    assert (len(one["rows"]), len(three["rows"])) == (1, 3)
    # Peaks of groups with several tasks are read apart.
    assert three["queries"] <= one["queries"] + 2


def test_the_pause_is_kept_between_queries(world):
    times = []
    with Proxy(world.lab, world.prometheus.url, lambda _: times.append(time.monotonic())) as proxy:
        world.report("-ph", proxy.url, "-qst", "0.05", "--job=api", "--source=nomad", "-d7d", "-d30d")
    assert proxy.most_in_flight == 1
    assert min(later - earlier for earlier, later in pairwise(times)) >= 0.05


def test_nomads_pages_are_followed_and_its_errors_retried(world, rows):
    numbers = count()

    def interfere(request):
        request.target = request.target.replace("per_page=2000", "per_page=2")
        return Reply((429, 500)[number]) if (number := next(numbers)) < 2 else None

    cluster = world.cluster
    with Proxy(world.lab, cluster.server.url, interfere, upstream_tls=cluster.tls.context) as proxy:
        result = world.report("-nh", proxy.url, *ONLY_1H)
    assert sum("next_token" in request.target for request in proxy.requests) > 10
    assert result.rows.keys() == rows.keys()


@pytest.mark.parametrize(
    ("variables", "authorization"),
    [({"PROMETHEUS_TOKEN": "s3cret"}, "Bearer s3cret"), ({"PROMETHEUS_HTTP_AUTH": "a:b"}, "Basic YTpi")],
)
def test_a_gateway_with_a_private_ca_a_prefix_credentials_and_a_tenant(world, rows, variables, authorization):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(world.lab.directory / "gateway.pem")

    def guard(request):
        sent = request.headers["Authorization"], request.headers["X-Scope-OrgID"]
        return None if sent == (authorization, "tenant-default") else Reply(401)

    with Proxy(world.lab, world.prometheus.url, guard, prefix="/mimir/prometheus", tls=context) as proxy:
        flags = [
            "--prometheus-ca=gateway.pem",
            "--prometheus-header=X-Scope-OrgID: tenant-%env%",
            "--job=api",
        ]
        env = world.cluster.environment(world.token) | variables
        assert_same(world.report("-ph", proxy.url + "/", *flags, *ONLY_1H, env=env), rows)
    assert all("X-Nomad-Token" not in request.headers for request in proxy.requests)


# Failures


def test_a_failed_window_is_marked_and_the_rest_written(world, rows):
    def refuse_30_days(request):
        return refusal(400, "no long queries here") if request.form.get("step") == "3600" else None

    with Proxy(world.lab, world.prometheus.url, refuse_30_days) as proxy:
        result = world.report("-ph", proxy.url, "--job=web", "-o", "failed.xlsx", status=1)
    row = result.rows[WEB]
    assert (row["30 Day Status"], row["30 Day Mean"], row["Recommended"]) == ("error", None, None)
    assert row["7 Day p95"] == rows[WEB]["7 Day p95"]
    assert "30 Day" in result.process.stderr and "no long queries here" in result.process.stderr
    cell = openpyxl.load_workbook(world.lab.directory / "failed.xlsx")["default"].cell(2, 4 + 3 * 8 + 2)
    assert (cell.value, fill(cell)) == ("error", None)


def test_a_failed_environment_is_marked_and_the_rest_written(world):
    env = world.cluster.environment(world.token) | {"NOMAD_TOKEN_BAD": "00000000-0000-0000-0000-000000000000"}
    result = world.report("-e", "good,bad", "--job=api", *ONLY_1H, env=env, status=1)
    assert [(each["status"], len(each["rows"])) for each in result.document["environments"]] == [
        ("ok", 1),
        ("error", 0),
    ]
    assert "allocscope: bad: Nomad" in result.process.stderr
    assert env["NOMAD_TOKEN_BAD"] not in result.process.stderr + json.dumps(result.document)


def test_a_run_that_measures_nothing_keeps_the_earlier_file(world):
    earlier = world.lab.directory / "earlier.csv"
    earlier.write_text("yesterday")
    result = world.report("-ph", f"http://127.0.0.1:{world.lab.free_port()}", "-o", earlier, status=2)
    assert earlier.read_text() == "yesterday"
    assert "cannot reach Prometheus" in result.process.stderr
    assert result.rows[WEB]["1 Hr Status"] == "error"


def test_429_5xx_and_timeouts_are_outlasted(world, rows):
    replies = [
        Reply(429),
        Reply(502),
        Reply(200, delay=30),
        refusal(503, "query timed out in query execution"),
    ]

    def interfere(request):
        return replies.pop(0) if replies and "avg_over_time" in request.form.get("query", "") else None

    with Proxy(world.lab, world.prometheus.url, interfere) as proxy:
        assert_same(world.report("-ph", proxy.url, "--job=web", "--timeout=3", *ONLY_1H), rows)
    assert not replies


def test_prometheuss_sample_limit_leads_to_smaller_queries(world, rows):
    strict = Prometheus(world.lab, flags=["--query.max-samples=1500"])
    strict.stop()
    for meta in world.prometheus.data_dir.glob("*/meta.json"):
        shutil.copytree(meta.parent, strict.data_dir / meta.parent.name)
    with strict.start():
        result = world.report(
            "-ph", strict.url, *(f"--job={job}" for job in ("web", "nan", "spike", "resized"))
        )
        refused = world.lab.http(f"{strict.url}/metrics").decode()
    assert 'code="422"' in refused
    assert_same(result, rows)
