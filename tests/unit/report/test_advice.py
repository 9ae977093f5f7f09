"""The rule and its guards, on two made-up weeks. tests/integration/report/ has them behind Prometheus."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from allocscope.report import advice, distress, resources, rule, wording
from allocscope.report.advice import Policy
from allocscope.report.demand import Doubt
from allocscope.report.distress import Distress
from allocscope.report.resources import CPU, MEMORY
from allocscope.report.totals import lines_of
from tests.unit.report.support import HOURS, pool_of, row_of, sheet_of, task_of

HOUR_OF = np.arange(HOURS)
DAY_OF = HOUR_OF // 24
uses = st.lists(st.integers(1, 9000), min_size=1, max_size=30).map(lambda some: np.resize(some, HOURS))


def values(task):
    return task.cpu.value, task.memory.value, task.memory_max.value


@pytest.mark.parametrize(
    ("use", "expected", "basis"),
    [
        (100, 120, "p75"),
        (np.where(HOUR_OF % 24 == 3, 2000, 100), 2000, "daily peak"),
        (np.where((HOUR_OF % 24 == 3) & (DAY_OF % 7 < 5), 2000, 100), 2000, "daily peak"),
        (np.where((HOUR_OF % 24 == 3) & (DAY_OF > 10), 2000, 100), 2000, "daily peak"),
        (np.where(HOUR_OF % 168 == 3, 2000, 100), 2000, "weekly peak"),
        (np.where(DAY_OF == 13, 1000, 100), 1200, "last day"),
        (np.where(DAY_OF == 4, 1500, 100), 240, "mean"),
        (100 + 10 * DAY_OF, 450, "growth"),
    ],
)
def test_cpu_covers_what_recurs_and_what_grows(use, expected, basis):
    assert task_of(mhz=use, cpu=5000).cpu[1:3] == (expected, basis)


def test_a_peak_that_is_not_covered_is_named():
    task = task_of(mhz=np.where(HOUR_OF == 300, 2000, 100), cpu=5000)
    assert task.cpu.value == 130 and "reached 2,000 MHz" in task.warnings[-1]


def test_a_hard_cpu_limit_covers_even_a_single_peak():
    assert task_of(mhz=np.where(HOUR_OF == 300, 2000, 100), cpu=5000, cpu_hard_limit=True).cpu.value == 2400


@given(uses, uses, st.booleans(), st.integers(10, 20_000), st.integers(0, 50))
def test_advice_is_never_below_the_mean_and_no_limit_below_the_peak(mhz, mb, oversubscribed, now, headroom):
    policy = Policy(headroom, 0, 10)
    task = task_of(mhz=mhz, mb=mb, cpu=now, memory=now, oversubscribed=oversubscribed, policy=policy)
    assert task.cpu.value >= mhz.mean() - 1e-6 and task.memory.value >= mb.mean()
    assert (task.memory_max.value or task.memory.value) >= max(1.05 * mb.max(), task.memory.value)
    assert oversubscribed or task.memory_max.value is None


def test_memory_is_the_limit_without_oversubscription_and_the_usual_use_with_it():
    spiky = np.where(HOUR_OF == 100, 1000, 200)
    off, on = (task_of(mb=spiky, memory=4096, oversubscribed=each) for each in (False, True))
    assert (values(off), off.if_oversubscribed, values(on)) == ((None, 1184, None), 224, (None, 224, 2032))


def test_a_limit_leaves_room_to_start_the_task():
    assert values(task_of(mb=1)) == (None, 64, None)
    assert values(task_of(mb=1, oversubscribed=True)) == (None, 10, 64)
    assert not task_of(mb=6, memory=16).changes
    assert task_of(mb=6, memory=16, evidence={"distress": Distress({"thrashing"})}).memory.value == 40


def test_a_leak_is_given_room_to_go_on():
    assert task_of(mb=500 + 20 * DAY_OF, memory=4096).memory.value > 760 + 14 * 20


@pytest.mark.parametrize("kind", wording.DISTRESS)
@pytest.mark.parametrize("oversubscribed", [False, True])
def test_a_task_that_was_held_back_is_not_cut(kind, oversubscribed):
    evidence = {"distress": Distress({kind})}
    task = task_of(mhz=100, mb=100, cpu=1000, memory=1000, evidence=evidence, oversubscribed=oversubscribed)
    assert (values(task), task.warnings) == ((None, None, None), [wording.DISTRESS[kind]])


@pytest.mark.parametrize(
    ("killed_at", "mb", "expected"), [(256, 50, 320), (np.inf, None, 320), (128, 50, None)]
)
def test_a_kill_raises_the_limit_unless_that_was_done_since(killed_at, mb, expected):
    evidence = {"distress": Distress({"killed"}, killed_at)}
    assert task_of(mb=mb, memory=256, evidence=evidence).memory.value == expected
    assert (
        task_of(mb=mb, memory=64, memory_max=256, evidence=evidence, oversubscribed=True).memory_max.value
        == expected
    )


def test_a_short_history_can_raise_but_not_cut():
    day = np.where(DAY_OF == 13, 200, np.nan)
    small, large = (task_of(mhz=day, mb=day, cpu=now, memory=now) for now in (100, 1000))
    assert (values(small), values(large)) == ((240, 252, None), (None, None, None))
    assert large.warnings == ["There is too little history for a cut, which takes 2 days."]


def test_a_small_change_is_left_out_unless_the_task_is_at_risk():
    fits = task_of(mhz=800, mb=800, cpu=1000, memory=900)
    assert (values(fits), wording.block(fits)) == ((1000, 900, None), None)
    assert task_of(mb=800, memory=836).memory.value == 912


def test_an_upper_bound_can_cut_but_not_raise():
    def advised(now):
        return task_of(mb=pool_of(500, {Doubt.UPPER_BOUND: HOUR_OF >= 0}), memory=now)

    assert (advised(4096).memory.value, advised(512).memory.value) == (584, None)
    assert "upper bound" in advised(4096).warnings[-1]


def test_hours_in_which_use_was_hidden_do_not_dilute_the_rest():
    before = DAY_OF < 11
    task = task_of(mhz=pool_of(np.where(before, 3, 2000), {Doubt.SAMPLED: before}), cpu=5000)
    assert task.cpu.value == 2400


def test_the_back_test_learns_from_the_earlier_part_alone():
    test = task_of(mhz=np.where(HOUR_OF >= HOURS - 28, 900, 100), cpu=5000).cpu.backtest
    assert test[:4] == (120, 28, 112, 900)
    assert wording.backtest(CPU, test) == (
        "The earlier history alone gives 120 MHz. Use passed that in 28 of the 112 later hours,"
        " and peaked at 900 MHz."
    )


@pytest.mark.parametrize(
    ("spec", "lines"),
    [
        ({"cores": 2, "cpu": 4600}, ["cores = 2", "memory = 144"]),
        ({"secrets": 200}, ["cpu = 120", "memory = 200", "secrets = 200"]),
        ({"memory": 64, "memory_max": 128}, ["cpu = 120", "memory = 144"]),
        ({"memory_max": -1, "oversubscribed": True}, ["cpu = 120", "memory = 112", "memory_max = -1"]),
        ({"driver": "qemu", "oversubscribed": True}, ["cpu = 120", "memory = 1000"]),
        (
            {"other_blocks": ("device",)},
            ["cpu = 120", "memory = 144", "# Keep the device block that is here."],
        ),
    ],
)
def test_the_block_keeps_what_the_job_relies_on(spec, lines):
    block = wording.block(task_of(mhz=100, mb=100, **{"cpu": 1000, "memory": 1000, **spec}))
    assert [" ".join(line.split()) for line in block.splitlines()] == ["resources {", *lines, "}"]


def test_a_cut_frees_only_what_no_other_phase_still_holds():
    tasks = [
        task_of("setup", cpu=600, memory=64, phase="prestart", ends=True),
        task_of("main", 100, 100, cpu=1000),
    ]
    row = row_of("job", "no data", count=2, tasks=tasks)
    setup, main = lines_of(sheet_of("prod", row))
    assert (row.recommended(CPU), main.shares[CPU], setup.shares[CPU]) == (600, (2000, 800), (0, None))
    assert main.shares[MEMORY].freed == 2 * (300 - 144)


@pytest.mark.parametrize(
    "phrase",
    [
        f"rounded up to {CPU.round_to} MHz",
        f"The {CPU.share * 100:.0f}th percentile of the hours",
        f"the {MEMORY.share * 100:.0f}th percentile and {resources.MEMORY_HEADROOM}% of headroom",
        f"steadily for {rule.LEAST_TREND_DAYS} to {rule.TREND_DAYS} days",
        f"plus {rule.LIMIT_MARGIN - 1:.0%}, plus {rule.CACHE_MB} MB",
        f"less than {resources.LEAST_SHARE:.0%}, {CPU.least_change} MHz or {MEMORY.least_change} MB",
        f"`secrets` or {resources.LEAST_MEMORY} MB",
        f"cut below {resources.LEAST_LIMIT} MB",
        f"more than {distress.THROTTLED_SHARE:.0%} of its periods",
        f"a CPU more than {distress.WAIT_PER_SECOND:.0%} of the time",
        f"more than {distress.FAULTS_PER_SECOND} major faults",
        f"on memory more than {distress.MEMORY_STALL_SHARE:.0%}",
        f"at least {advice.AFTER_KILL - 1:.0%} above",
    ],
)
def test_the_manual_has_the_limits_of_the_code(phrase):
    assert phrase in " ".join((Path(__file__).parents[3] / "docs/report.md").read_text().split())
