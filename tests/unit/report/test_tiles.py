import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from allocscope.report.tiles import MAX_POINTS, tiles

masks = st.lists(st.booleans(), min_size=12, max_size=12).map(np.array)


@given(st.dictionaries(st.text("abcdef", min_size=1), masks), st.sampled_from([1, 10_000, 300_000, 10**7]))
def test_tiles_cover_what_is_wanted_within_the_limit(wanted, points_per_step):
    left = {alloc_id: mask.copy() for alloc_id, mask in wanted.items()}
    for steps, ids in tiles(wanted, points_per_step):
        assert len(ids) == 1 or len(ids) * (steps.stop - steps.start) * points_per_step <= MAX_POINTS
        for alloc_id in ids:
            left[alloc_id][steps] = False
    assert not any(mask.any() for mask in left.values())


def test_what_lies_far_apart_is_asked_apart():
    both_ends = np.isin(np.arange(720), [0, 719])
    ids = [f"{number:03}" for number in range(500)]
    assert list(tiles(dict.fromkeys(ids, both_ends), 240)) == [(slice(0, 1), ids), (slice(719, 720), ids)]
