"""Which indices each rank holds."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardlang as sl
from shardlang.language.chunks import Split, held_ranges, local_size, local_sizes


def rows(n, type, **shape):
    return [shard.tolist() for shard in sl.shard(torch.arange(n), type, sl.Mesh.simulated(shape)).shards]


def test_any_size_splits_by_the_chunk_rule():
    assert list(map(len, rows(9, "<a: S(0)>", a=4))) == [3, 3, 3, 0]
    assert list(map(len, rows(10, "<a: S(0), b: S(0)>", a=2, b=2))) == [3, 2, 3, 2]


def test_axes_nest_in_the_order_written():
    assert rows(10, "<tp: S(0), dp: S(0)>", dp=2, tp=2) == [[0, 1, 2], [5, 6, 7], [3, 4], [8, 9]]


def test_blocks_are_split_one_by_one():
    assert rows(12, "<tp: S(0, blocks=(4, 1, 1))>", tp=2) == [[0, 1, 2, 3, 8, 10], [4, 5, 6, 7, 9, 11]]


def test_blocks_divide_what_outer_axes_leave():
    assert rows(8, "<dp: S(0), tp: S(0, blocks=2)>", dp=2, tp=2) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    with pytest.raises(sl.ShardTypeError, match=r"size 6 in dimension 0, which the blocks .* do not divide"):
        rows(6, "<dp: S(0), tp: S(0, blocks=2)>", dp=2, tp=2)


@pytest.mark.parametrize(
    ("before", "asked", "after"),
    [
        ("<b: S(0)>", "<a: S(0)>", "<b: S(0), a: S(0), c: I>"),
        ("<b: S(0)>", "<a: S(0), b: S(0)>", "<a: S(0), b: S(0), c: I>"),
        ("<c: S(0), b: S(0)>", "<c: S(0), a: *>", "<a: I, c: S(0), b: S(0)>"),
        ("<b: S(0), c: S(0)>", "<a: S(0), b: S(0)>", "<a: S(0), b: S(0), c: S(0)>"),
        ("<a: S(0)>", "<A: S(-1), absent: S(0)>", "<a: S(1), b: I, c: I>"),
    ],
)
def test_a_type_orders_only_the_axes_that_it_names(before, asked, after):
    x = sl.shard(torch.zeros(8, 2), before, sl.Mesh.simulated({"a": 2, "b": 2, "c": 2}))
    assert str(sl.reshard(x, asked).type) == after


def test_a_dimension_that_the_tensor_lacks_is_pointed_at():
    with pytest.raises(sl.ShardTypeError, match=r"no dimension 5(.|\n)*<tp: S\(5\)>\n {11}\^\n.*S\(0\) to S\(1\)"):
        sl.shard(torch.zeros(2, 2), "<tp: S(5)>", sl.Mesh.simulated({"tp": 2}))


@given(st.integers(0, 12), st.integers(1, 5), st.integers(1, 5), st.sampled_from([(1,), (1, 1), (3, 1, 2)]))
def test_the_ranks_hold_each_index_once_and_their_sizes_are_known(units, a, b, blocks):
    n, splits = units * sum(blocks), (Split("a", a, blocks), Split("b", b))
    ranks = [{"a": i, "b": j} for i in range(a) for j in range(b)]
    held = [[i for start, stop in held_ranges(n, splits, rank) for i in range(start, stop)] for rank in ranks]
    assert sorted(i for indices in held for i in indices) == list(range(n))
    assert list(map(len, held)) == [local_size(n, splits, rank) for rank in ranks]
    assert sorted(set(map(len, held))) == sorted(local_sizes(n, splits))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({}, "at least one named axis"),
        ((2, 2), "at least one named axis"),
        ({"dp": 0}, "positive integer"),
        ({"dp": 2.0}, "positive integer"),
        ({"dp": "2"}, "positive integer"),
        ({"dp": -1}, "only a distributed mesh"),
        ({"d p": 2}, "cannot name a mesh axis"),
        ({"dp": 2, "DP": 2}, "any letter case"),
        (dict.fromkeys("abcdefghi", 1), "the limit is 8"),
        ({"dp": 10**9}, "limit is 1,024"),
    ],
)
def test_a_bad_mesh_shape_is_refused(shape, message):
    with pytest.raises(sl.ShardTypeError, match=message):
        sl.Mesh.simulated(shape)
