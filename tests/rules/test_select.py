"""One index of a long split dimension is read and written without gathering that dimension."""

import pytest
import torch

import shardlang as sl
from tests.reference import agrees, randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 3})
TYPES = ["<tp: S(1)>", "<dp: S(1), tp: S(1)>", "<dp: S(0), tp: S(1, blocks=2)>", "<dp: P, tp: S(1)>", "<tp: S(2)>"]


def written(x, row, index):
    x = x.clone()
    x[:, index] *= row
    return x


@pytest.mark.parametrize("index", [0, 131, -1])
@pytest.mark.parametrize("type", TYPES)
def test_reading_and_writing_one_index_send_no_more_than_it_holds(type, index):
    x, row = randn(2, 302, 3), randn(2, 3)
    _, reading = agrees(lambda x: x[:, index], MESH, (x, type))
    _, writing = agrees(lambda x, row: written(x, row, index), MESH, (x, type), (row, "<dp: I>"))
    sent = [c for c in (*reading.collectives, *writing.collectives) if "tp" in c.axes]
    assert all(collective.bytes <= 2 * row.nbytes for collective in sent)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_the_value_is_exact_in_any_dtype_beside_infinities(dtype):
    x = torch.arange(300.0).remainder(3).to(dtype)
    if dtype.is_floating_point:
        x[::100] = torch.inf
    split = sl.shard(x, "<dp: S(0), tp: S(0)>", MESH)
    assert [split[i].item() for i in (100, 151, -1)] == [x[i].item() for i in (100, 151, -1)]
    split[151].zero_(), x[151].zero_()
    assert split.full().equal(x)


@pytest.mark.parametrize("merged", [False, True])
def test_as_strided_may_slide_a_window_by_the_tensors_own_strides(merged):
    def windows(x):
        batch, row, column = (x := x.transpose(0, 1)).stride()
        if merged:
            (x := x.unflatten(1, (2, 4))).stride()
        return x.as_strided((4, 3, 4, 2), (batch, 2 * row, row, column))

    _, plan = agrees(windows, sl.Mesh.simulated({"dp": 2}), (randn(8, 4, 2), "<dp: S(1)>"))
    assert not plan.collectives


@pytest.mark.parametrize(("size", "moves"), [(12, False), (8, True)])
def test_every_second_element_of_a_split_dimension_stays_on_its_rank_if_the_chunks_are_even(size, moves):
    _, plan = agrees(lambda x: x[:, ::2] * x[:, 1::2], MESH, (randn(3, size), "tp: S(1)"))
    assert bool(plan.collectives) == moves
