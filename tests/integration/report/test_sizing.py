"""The advice, end to end, for eight days in which each job has one trait that a careless rule gets wrong."""

import json
import re

import numpy as np
import pytest

from tests.integration.report.fleet import CLOCK, Fleet, task
from tests.integration.report.history import DAY, END, HOUR, MB, MINUTE, alloc_id, scrapes
from tests.integration.report.world import key_of

TIMES = scrapes(8 * DAY, every=5 * MINUTE)
# Enough for a cut.
DAYS = TIMES[TIMES > END - 3 * DAY]
ELAPSED = DAYS - DAYS[0]
AT_NIGHT = (TIMES % DAY >= 2.5 * HOUR) & (TIMES % DAY < 3.25 * HOUR)
HELD_BACK = {
    "throttled": {"task_cpu_periods_total": ELAPSED * 10, "task_cpu_throttled_periods_total": ELAPSED * 4},
    "starved": {"cpu_wait_seconds_total": ELAPSED * 0.5},
    "thrashing": {"memory_major_faults_total": ELAPSED * 2000},
    "stalled": {"task_pressure_seconds_total": ELAPSED * 0.3},
    "killed": {"oom_kills_total": 1, "task_memory_limit_bytes": 1024 * MB},
}


def add_nomads(fleet):
    def add(key, alloc="a", times=DAYS, mhz=100, labels=None, **more):
        fleet.history.task(key, alloc, times, mhz, reserved=1000, more=more, **(labels or {}))

    key = fleet.job("leader", task(cpu=2500), count=25)
    for number in range(25):
        add(key, number, DAYS[::3], 20 if number else 1800)
    add(fleet.job("nightly", task(cpu=4000)), times=TIMES, mhz=np.where(AT_NIGHT, 3750, 150))
    key = fleet.job("cron", task(cpu=500), type="batch")
    for night in range(1, 8):
        add(key, night, scrapes(night * DAY, night * DAY - 40 * MINUTE, MINUTE), 2300, memory_rss=100 * MB)
    key = fleet.job("shop", task("app", 2000), task("proxy", 100), Meta={"team": "web", "key": "s3cret"})
    add(key, labels={"task": "app"})
    add(key, mhz=240, labels={"task": "proxy"})
    add(fleet.job("forks", task(cpu=4000, driver="raw_exec")), mhz=3)
    add(fleet.job("rss"), memory_rss=100 * MB, memory_usage=1000 * MB)
    add(fleet.job("postgres"), memory_rss=100 * MB, memory_mapped_file=500 * MB)
    add(fleet.job("usage"), memory_rss=0, memory_usage=500 * MB)
    add(fleet.job("nomad-throttled"), cpu_throttled_periods=ELAPSED * 4)
    add(fleet.job("nomad-killed"), memory_rss=100 * MB, memory_allocated=1024 * MB, oom_killed=1)
    add(key := fleet.job("event-killed"), memory_rss=100 * MB)
    fleet.remember(key, "a", events=[{"Time": (END - HOUR) * 10**9, "Details": {"oom_killed": "true"}}])
    add(key := fleet.job("restarting"), memory_rss=MB)
    fleet.remember(
        key, "a", events=[{"Type": "Restarting", "Time": (END - ago) * 10**9} for ago in (60, 40, 20)]
    )
    add(fleet.job("young"), times=scrapes(5 * HOUR, every=5 * MINUTE), memory_rss=100 * MB)
    add(key := fleet.job("tenth", count=10), 0)
    for number in range(10):
        fleet.remember(key, number)
    key = fleet.job("tenth-of-the-runs", type="batch")
    for night in range(8):
        add(key, night, scrapes(night * DAY + HOUR, night * DAY + 30 * MINUTE, MINUTE))
    for number in (0, *range(10, 19)):
        fleet.remember(key, number, END - HOUR, END - 30 * MINUTE)
    add(fleet.job("forgotten-tenth", count=10))


def add_allocscopes(fleet):
    def add(key, cores=0.05, task="main", **more):
        seconds = None if cores is None else ELAPSED * cores
        fleet.history.counter(key, "a", DAYS, seconds, reserved=1000, instance="a", task=task, more=more)

    fleet.history.node("a", DAYS, mhz=CLOCK)
    peak = np.where(DAYS[300] == DAYS, 600 * MB, 100 * MB)
    cache = {"task_memory_cache_bytes": 900 * MB, "task_memory_working_set_bytes": 950 * MB}
    calm = {"cpu_wait_seconds_total": ELAPSED * 0.01, "memory_major_faults_total": ELAPSED}
    add(
        fleet.job("spike"),
        task_memory_peak_bytes=peak,
        task_memory_unreclaimable_bytes=100 * MB,
        **cache,
        **calm,
    )
    add(
        fleet.job("no-cgroup"),
        memory_anon_bytes=60 * MB,
        memory_shared_bytes=40 * MB,
        memory_rss_bytes=900 * MB,
    )
    add(fleet.job("unshared"), task_measured=1, memory_anon_bytes=100 * MB, memory_rss_bytes=900 * MB)
    add(fleet.job("old-agent"), memory_anon_bytes=60 * MB, memory_rss_bytes=500 * MB)
    for name, more in HELD_BACK.items():
        add(fleet.job(name), task_memory_peak_bytes=100 * MB, **more)
    add(fleet.job("idle"), None, task_measured=1)
    add(fleet.job("blind"), 0.0001, task_measured=0)
    # 0.1.0 did not say which tasks it measured.
    for name, more in (("podman-old", {}), ("podman", {"task_measured": 0})):
        add(key := fleet.job(name, task(cpu=3000)), None, **more)
        fleet.history.task(key, "a", DAYS, 1800)
    add(key := fleet.job("half", task(), task("pod")))
    add(key, None, "pod")
    # The host has two clients, so its clock is given for each allocation.
    fleet.history.counter(
        key := fleet.job("two-clients"), "a", DAYS, ELAPSED * 0.05, reserved=1000, instance="b"
    )
    target = {"job": "allocscope", "instance": "b", "alloc_id": alloc_id(key, "a")}
    fleet.history.series("allocscope_alloc_core_hertz", target, DAYS, 10_000e6)


def add_dispatches(fleet):
    """Each burns a core for 2 s, between two scrapes. Its counter is then served for five minutes."""
    fleet.history.node("c", scrapes(HOUR), mhz=CLOCK)
    for name in ("dispatched", "dispatched-forgotten"):
        key = fleet.job(name, task(cpu=10_000 if "forgotten" in name else 100), type="batch")
        for number in range(17):
            ago = 600 - 30 * number
            fleet.history.counter(key, number, scrapes(ago, max(0, ago - 300)), 2, reserved=0, instance="c")
            if name == "dispatched":
                fleet.remember(key, number, END - ago + 1, END - ago + 3)


@pytest.fixture(scope="module")
def fleet(module_lab):
    fleet = Fleet(module_lab)
    for add in (add_nomads, add_allocscopes, add_dispatches):
        add(fleet)
    return fleet.start()


@pytest.fixture(scope="module")
def full(fleet):
    return fleet.report("--meta=team", "-o", "full.html")


def advised(result, job, name="main"):
    return tuple(result.tasks[job, name][f"recommended_{each}"] for each in ("cpu", "memory", "memory_max"))


def warnings(result, job, name="main"):
    return " ".join(result.tasks[job, name]["warnings"])


def row(result, job):
    return result.rows[key_of(job)]


def test_the_leader_fits(full):
    assert advised(full, "leader")[0] == row(full, "leader")["Recommended"] == 2160


def test_a_nightly_peak_is_covered_and_would_not_have_been_passed(full):
    nightly = full.tasks["nightly", "main"]
    assert (nightly["recommended_cpu"], row(full, "nightly")["MHz Freed"]) == (4000, 0)
    assert "reached 3,750 MHz" in nightly["reason"]
    assert (nightly["backtest"]["cpu"]["value"], nightly["backtest"]["cpu"]["passed"]) == (3750, 0)


@pytest.mark.parametrize(("window", "span"), [(1, DAY), (2, 7 * DAY), (3, 30 * DAY)])
def test_the_page_has_peaks_where_they_were(fleet, full, window, span):
    page = (fleet.lab.directory / "full.html").read_text()
    (environment,) = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["environments"]
    (peaks,) = [
        each["windows"][window]["peak"] for each in environment["rows"] if each["values"][0] == "nightly"
    ]
    drawn = {len(peaks) - 1 - place for place, peak in enumerate(peaks) if peak == 3750}
    ages = END - TIMES[AT_NIGHT]
    assert drawn == set((ages[ages < span] // (span // len(peaks))).tolist())


def test_a_batch_job_is_sized_by_its_runs_and_listed_between_them(full):
    assert advised(full, "cron") == (2760, 144, None)
    assert (row(full, "cron")["Container Count"], row(full, "cron")["MHz Added"]) == (0, 2260)
    assert re.search(
        r"too little(?s:.*)cron/group/main +each run +500 -> 2,760(?s:.*)more than", full.process.stdout
    )


def test_each_task_of_a_group_has_its_own_advice(full):
    assert (advised(full, "shop", "app")[0], advised(full, "shop", "proxy")[0]) == (120, 290)
    assert row(full, "shop")["Recommended"] == 410


def test_only_the_named_meta_key_is_shown(fleet, full):
    assert full.document["advice"]["by_meta"]["web"]["cores"]["freed"] == 1880 / CLOCK
    assert "s3cret" not in json.dumps(full.document) + (fleet.lab.directory / "full.html").read_text()


def test_nomads_figure_for_raw_exec_is_no_ground_for_a_cut(full):
    assert advised(full, "forks")[0] is None and "short-lived" in warnings(full, "forks")


@pytest.mark.parametrize("job", ["podman-old", "podman"])
def test_a_task_that_allocscope_cannot_measure_gets_nomads_figure(full, job):
    assert (row(full, job)["1 Day Mean"], advised(full, job)[0]) == (1800, 2160)


def test_a_task_is_idle_only_where_allocscope_says_that_it_measures_it(full):
    assert (row(full, "idle")["1 Day Max"], advised(full, "idle")[0]) == (0, 10)
    assert (row(full, "blind")["1 Day Status"], advised(full, "blind")[0]) == ("no data", None)


def test_a_task_without_a_figure_keeps_its_reservation_and_marks_its_group(full):
    assert advised(full, "half", "pod") == (None, None, None)
    assert (row(full, "half")["Recommended"], row(full, "half")["1 Day Status"]) == (1120, "partial")


def test_each_client_of_a_host_has_its_own_clock(full):
    assert row(full, "two-clients")["1 Day Mean"] == pytest.approx(500)


def test_a_brief_task_is_measured_over_its_life_and_is_not_counted_once_it_has_ended(full):
    brief = row(full, "dispatched")
    assert (brief["30 Day Max"], brief["30 Day Mean"], brief["Container Count"]) == (CLOCK, CLOCK, 0)
    assert advised(full, "dispatched")[0] == 2400


def test_a_brief_task_whose_life_is_not_known_gives_no_zeros(full):
    brief = row(full, "dispatched-forgotten")
    assert [brief[name] for name in ("30 Day Max", "Recommended", "MHz Freed")] == [None] * 3
    assert "too brief" in warnings(full, "dispatched-forgotten")


@pytest.mark.parametrize(("job", "count"), [("tenth", 10), ("forgotten-tenth", 1), ("tenth-of-the-runs", 0)])
def test_a_tenth_of_the_allocations_gives_no_cut(full, job, count):
    assert advised(full, job)[0] is None and "1 of its 10 allocations" in warnings(full, job)
    assert (row(full, job)["Container Count"], row(full, job)["30 Day Status"]) == (count, "partial")


@pytest.mark.parametrize(
    ("job", "memory", "upper_bound"),
    [
        ("spike", 712, False),
        ("no-cgroup", 144, False),
        ("unshared", 144, False),
        ("old-agent", 584, True),
        ("rss", 144, False),
        ("postgres", 644, False),
        ("usage", 584, True),
        ("forks", None, False),
    ],
)
def test_memory_comes_from_what_cannot_be_reclaimed(full, job, memory, upper_bound):
    assert (advised(full, job)[1:], "upper bound" in warnings(full, job)) == ((memory, None), upper_bound)


@pytest.mark.parametrize("job", [*HELD_BACK, "nomad-throttled", "nomad-killed", "event-killed", "restarting"])
def test_a_task_that_was_held_back_or_killed_is_not_cut(full, job):
    kind = job.rpartition("-")[2].replace("stalled", "thrashing")
    assert advised(full, job) == (None, 1280 if kind == "killed" else None, None)
    assert kind in warnings(full, job)


def test_five_hours_give_no_cut_unless_the_user_says_so(fleet, full):
    assert advised(full, "young") == (None, None, None) and "too little history" in warnings(full, "young")
    assert advised(fleet.report("--job=young", "--min-history=4h"), "young") == (120, 144, None)


def test_oversubscription_frees_what_the_note_promised(fleet):
    off = fleet.report("--job=spike")
    assert "memory_max would free 592 MB more" in off.process.stdout
    fleet.scheduler["MemoryOversubscriptionEnabled"] = True
    try:
        assert advised(fleet.report("--job=spike"), "spike") == (120, 712 - 592, 1232)
    finally:
        fleet.scheduler["MemoryOversubscriptionEnabled"] = False


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--job=leeder", "did you mean leader?"),
        ("--namespace=defualt", "did you mean default?"),
        ("--type=system", "Nomad lists no job"),
        ("--prometheus-label=env=mian", 'no CPU metrics with env="mian"'),
    ],
)
def test_a_flag_that_selects_nothing_fails_and_keeps_the_last_file(fleet, flag, message):
    earlier = fleet.lab.directory / "earlier.csv"
    earlier.write_text("yesterday")
    assert message in fleet.report(flag, "-o", earlier, status=2).process.stderr
    assert earlier.read_text() == "yesterday"


def test_a_list_of_jobs_with_one_mistyped_is_written_and_fails(fleet):
    result = fleet.report("--job=rss,usage,yung", '--prometheus-label=env="main"', status=1)
    assert [job for job, _ in result.tasks] == ["rss", "usage"] and "--job yung" in result.process.stderr
