"""A window across a restart of the agent, and across a step of the clock."""

import random
from collections import Counter

import pytest

from allocscope.model import metrics
from allocscope.model.sample import Sample, parse
from allocscope.model.window import Window


def sample(scans, started, time, steady_time):
    body = f'process_start_time_seconds {started}\nallocscope_proc_scans_total{{role="task"}} {scans}\n'
    return parse(body.encode(), time, steady_time)


@pytest.mark.parametrize("steady_time", [150, 8], ids=["the same boot", "after a reboot"])
def test_only_the_time_since_the_restart_was_measured(steady_time):
    window = Window(sample(100, 900, 1000, 100)).extend(sample(120, 900, 1010, 110))
    window.extend(sample(130, 1045, 1050, steady_time))
    assert (window.start, window.end, window.seconds, window.restarts) == (1000, 1050, 15, [1045])
    assert window.increase(metrics.PROC_SCANS).total() == 20 + 130


@pytest.mark.parametrize("seed", range(20))
def test_an_increase_is_all_that_was_added_whatever_expires_or_restarts(seed):
    chance, counts, added, started, window = random.Random(seed), Counter(), Counter(), 1, None
    for now in range(100, 600, 10):
        fate = chance.random()
        if fate < 0.05:
            counts, started = Counter(), now - 1
        rises = Counter({f'task="{chance.randrange(6)}"': chance.randrange(1, 9) for _ in range(2)})
        counts += rises
        if fate > 0.8 and (idle := sorted(counts.keys() - rises.keys())):
            del counts[idle[0]]
        series = {"process_start_time_seconds": {"": started}, "allocscope_proc_scans_total": dict(counts)}
        added += rises if window else Counter()
        window = window.extend(Sample(now, series, now)) if window else Window(Sample(now, series, now))
    assert window.increase(metrics.PROC_SCANS).by("task") == {text[6]: n for text, n in added.items()}


def test_a_step_of_the_wall_clock_changes_no_rate():
    window = Window(sample(100, 900, 1000, 100)).extend(sample(120, 900, 4610, 110))
    assert (window.seconds, window.increase(metrics.PROC_SCANS).total()) == (10, 20)
