"""How often reservations are asked for. tests/integration/report/ checks them against Prometheus."""

import numpy as np

from allocscope.report.prometheus import Series
from allocscope.report.queries import TICKS, Queries, Scrapes
from allocscope.report.reservations import read_reservations
from allocscope.report.spelling import Scope
from allocscope.report.windows import Grid

GRID = Grid(end=4000, step=100, size=40)
QUERIES = Queries(TICKS, Scope({}), GRID.step, Scrapes(15, 15))


def life(start, stop, mhz=100):
    track = np.full(GRID.size, np.nan)
    track[start:stop] = mhz
    return track


def read(stored, earlier=None):
    """Each task has use wherever it has a reservation. Also returns each query's steps and allocations."""
    asked = []

    class Store:
        def over(self, _, ids, grid):
            asked.append((grid.size, ids))
            steps = slice(start := (grid.first - GRID.first) // GRID.step, start + grid.size)
            for alloc_id in ids:
                for task, track in stored[alloc_id].items():
                    yield Series({"alloc_id": alloc_id, "task": task}, track[steps])

    found = read_reservations(Store(), QUERIES, GRID, stored, earlier or {})
    return {each: {task: set(mhz.flat) for task, mhz in found[each].items()} for each in found}, asked


def test_each_allocation_is_asked_about_once_at_a_step_that_it_shares_with_others():
    found, asked = read({"a": {"t": life(0, 9)}, "b": {"t": life(5, 20, 200)}, "c": {"t": life(30, 31, 300)}})
    assert found == {"a": {"t": {100}}, "b": {"t": {200}}, "c": {"t": {300}}}
    assert asked == [(1, ["a", "b"]), (1, ["c"])]


def test_what_a_shorter_window_found_is_kept_unless_a_task_is_missing_from_it():
    stored = {"a": {"t": life(0, 40)}, "b": {"t": life(0, 40), "early": life(0, 3, 50)}}
    found, asked = read(stored, {each: {"t": np.array(100.0)} for each in stored})
    assert found == {"a": {"t": {100}}, "b": {"t": {100}, "early": {50}}}
    assert asked == [(1, ["b"])]


def test_tasks_that_never_ran_together_and_a_zero_are_read_whole():
    ended = np.where(np.arange(GRID.size) < 5, 0, 100.0)
    found, asked = read({"a": {"setup": life(0, 2, 900), "t": life(2, 40)}, "b": {"t": ended}})
    assert found == {"a": {"setup": {900}, "t": {100}}, "b": {"t": {100}}}
    assert asked == [(1, ["b"]), (GRID.size, ["a", "b"])]


def test_many_brief_allocations_share_one_query():
    stored = {str(step): {"t": life(step, step + 1, 1 + step)} for step in range(GRID.size)}
    found, asked = read(stored)
    assert found == {str(step): {"t": {1 + step}} for step in range(GRID.size)}
    assert asked == [(GRID.size, list(stored))]
