import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from allocscope.report.model import Totals
from allocscope.report.statistics import moments, percentiles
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


def test_totals_keep_freed_and_added_apart():
    steady = figures_of([100] * 20)
    rows = [
        row_of("a", steady, allocated=500, count=3),
        row_of("b", steady, allocated=50, count=2),
        row_of("c", "no data"),
    ]
    assert Totals.of(rows) == (3, 2, 1700, 3 * 380, 2 * 70)
    assert Totals.of(rows[2:]).freed is None
