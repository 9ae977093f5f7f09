import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from allocscope.report.advice import advise
from allocscope.report.model import Totals
from allocscope.report.statistics import moments, percentiles
from allocscope.report.windows import ONE_DAY, ONE_HOUR
from tests.unit.report.support import figures_of, row_of

NAN = float("nan")
samples = st.lists(st.integers(0, 10**7).map(lambda number: number / 100), min_size=4, max_size=200)


@given(samples.filter(lambda values: np.ptp(values) > 1))
def test_moments_equal_scipys(values):
    expected = stats.tstd(values), stats.skew(values, bias=False), stats.kurtosis(values, bias=False)
    assert moments(np.array(values)) == pytest.approx(expected, rel=1e-7, abs=1e-7)


@given(samples, st.integers(0, 100))
def test_percentiles_equal_scipys(values, percent):
    expected = stats.scoreatpercentile(values, percent)
    assert percentiles(np.array(values), [percent / 100]) == pytest.approx([expected])


@pytest.mark.parametrize(
    ("values", "known"),
    [([1], 0), ([1, 2], 1), ([1, 2, 4], 2), ([1, 2, 4, 8], 3), ([0] * 9, 1), ([0.3, 0.1 + 0.2] * 5, 1)],
)
def test_moments_are_blank_where_they_are_not_defined(values, known):
    assert [each is not None for each in moments(np.array(values, float))] == [n < known for n in range(3)]


def test_gaps_count_against_coverage_and_not_as_zero():
    figures = figures_of([10, NAN, NAN, 30], [20, NAN, 40, NAN])
    assert (figures.use.mean, figures.samples, figures.coverage, figures.allocations_at_end) == (
        25,
        4,
        0.75,
        1,
    )
    np.testing.assert_array_equal(
        figures.chart.lines, [[15, NAN, 40, 30], [20, NAN, 40, 30], [100, NAN, 100, 100]]
    )


def test_a_long_chart_keeps_its_peaks_and_ends_with_the_window():
    mhz = np.ones(301)
    mhz[0], mhz[-1] = 7, 10
    chart = figures_of(mhz).chart
    assert chart.steps_per_point == 3
    assert chart.lines[:2, [0, -1]].tolist() == [[7, 4], [7, 10]]


@pytest.mark.parametrize(
    ("hour", "day", "headroom", "expected"),
    [
        ([100] * 20, [50] * 20, 10, (110, "1 Hr p95")),
        ([100] * 20, [101] * 20, 20, (130, "1 Day p95")),
        ([900] * 19, [50] * 20, 20, (60, "1 Day p95")),
        ([0] * 20, [0] * 20, 20, (10, "1 Day p95")),
        ([5] * 19, "no data", 20, (None, "too few samples")),
        ("no data", "no data", 20, (None, "no data")),
        ([5] * 20, "error", 20, (None, "error")),
    ],
)
def test_the_recommendation(hour, day, headroom, expected):
    found = [each if isinstance(each, str) else figures_of(each) for each in (hour, day)]
    assert advise(dict(zip((ONE_HOUR, ONE_DAY), found, strict=True)), headroom) == expected


def test_totals_keep_freed_and_added_apart():
    steady = figures_of([100] * 20)
    rows = [row_of("a", steady, allocated=500, count=3), row_of("b", steady, count=2), row_of("c", "no data")]
    assert Totals.of(rows) == (3, 2, 1800, 3 * 380, 2 * 20)
    assert Totals.of(rows[2:]).freed is None
