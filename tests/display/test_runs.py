"""The runs of a picture are those of the chunk rule."""

import itertools

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from shardlang.display.runs import empty_chunks, shown_runs
from shardlang.language.chunks import Split, held_ranges, local_sizes

CUTS = st.lists(st.tuples(st.integers(1, 4), st.sampled_from([(1,), (1,), (1, 1), (2, 1, 1)])), max_size=3)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.integers(0, 12).flatmap(lambda n: st.sampled_from([n, 4 * n, 16 * n])), CUTS)
def test_runs_and_empty_chunks_agree_with_the_indices_that_each_rank_holds(n, cuts):
    splits = tuple(Split(axis, *cut) for axis, cut in zip("abc", cuts))
    assume(local_sizes(n, splits) is not None)
    runs = [run for run in shown_runs(n, splits, 1000) if run]
    assert [i for run in runs for i in range(run.start, run.stop)] == list(range(n))

    def held(coords):
        return [i for start, stop in held_ranges(n, splits, coords) for i in range(start, stop)]

    for run in runs:
        assert held(run.coords)[run.offset : run.offset + (run.size or 1)] == list(range(run.start, run.stop))
    everyone = (dict(zip("abc", at)) for at in itertools.product(*(range(split.ways) for split in splits)))
    assert empty_chunks(n, splits) == sum(not held(coords) for coords in everyone)


def test_a_trillion_ranks_are_not_enumerated():
    splits = (Split("a", 10**6), Split("b", 10**6))
    assert [str(run) for run in shown_runs(10**6, splits, 4)] == [
        "0:1",
        "1:2",
        "None",
        "999999:1000000",
        "empty",
        "None",
    ]
    assert empty_chunks(10**6, splits) == 10**12 - 10**6
