"""Faults that random programs found, each cut down by the campaign."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.programs.promise import Stored, hold


@pytest.mark.parametrize(("source", "target"), [(0, 1), (1, 0)])
def test_one_call_over_two_axes_cuts_what_the_outer_blocks_left_contiguously(source, target):
    types = ["<dp: S(0, blocks=3), tp: S(0)>", "<dp: I, tp: I>"]
    hold(lambda x: x * 2, {"dp": 2, "tp": 3}, [Stored((72,), types[source])], out_types=types[target])


def test_the_bias_survives_an_empty_contraction_that_one_rank_splits():
    arguments = [Stored((3, 0), "<dp: S(1)>"), Stored((2, 0), "<>"), Stored((2,), "<>")]
    hold(lambda x, w, b: F.linear(x, w, b), {"dp": 1}, arguments)


@pytest.mark.parametrize(
    "scatter", [lambda x: sl.reduce_scatter(x, "dp", 0), lambda x: sl.all_to_all(x[:, None], "dp", 0, 1)]
)
def test_a_named_collective_cuts_a_dimension_whose_blocks_do_not_divide_its_chunks(scatter):
    hold(scatter, {"dp": 3, "tp": 2}, [Stored((14,), "<dp: V, tp: S(0, blocks=7)>")])


def test_a_draw_that_nothing_reads_still_moves_the_whole_stream_on():
    def program(x):
        F.dropout(x)
        return F.dropout(x)

    hold(program, {"dp": 2}, [Stored((5, 4), "<dp: S(0)>")], rng="whole")


@pytest.mark.parametrize("mesh", [{"dp": 2}, {"tp": 2}])
@pytest.mark.parametrize("make", [lambda x: sl.reinterpret(x, "<dp: P>"), lambda x: sl.all_reduce(x, "dp")])
def test_writing_into_what_a_collective_or_reinterpret_gave_leaves_its_operand_alone(mesh, make):
    def program(x):
        h = x * 2
        return h, make(h).add_(1), make(x).add_(1)

    x = torch.ones(3)
    assert program(x)[0].tolist() == [2] * 3 and x.tolist() == [1] * 3
    hold(program, mesh, [Stored((3,), "<dp: V>")])


def test_a_checkpoint_gives_no_gradient_to_an_input_that_it_reads_only_detached():
    def program(x, w):
        return checkpoint(lambda x, w: x.sin() * w.detach(), x, sl.reshard(w, "<dp: R>"), use_reentrant=False)

    hold(program, {"dp": 2}, [Stored((4, 3), "<dp: S(0)>"), Stored((3,), "<dp: S(0)>")])


def test_a_checkpoint_gives_no_gradient_through_a_result_that_is_read_only_detached():
    def program(x, w):
        y, z = checkpoint(lambda x, w: (x.sin(), w.sin()), x, sl.reshard(w, "<dp: R>"), use_reentrant=False)
        return y * z.detach()

    hold(program, {"dp": 2}, [Stored((4, 3), "<dp: S(0)>"), Stored((3,), "<dp: S(0)>")])


def test_ranks_agree_on_a_sum_where_only_some_pieces_broadcast_an_operand():
    def program(x: "<tp: V>", bias):
        return sl.reshard(x, "<dp: S(1)>") + sl.reshard(bias, "<tp: R>")

    hold(program, {"dp": 2, "tp": 2}, [Stored((1, 3), "<tp: S(1)>"), Stored((1,), "<dp: I, tp: I>")])


def test_ranks_agree_on_a_gather_that_only_some_pieces_read():
    def program(x: "<tp: V>", w):
        w = sl.reshard(w, "<tp: R>")
        return x * w.sum() if len(x) % 2 else x * 2, sl.reshard(w, "<tp: S(1)>")

    hold(program, {"tp": 2}, [Stored((3,), "<tp: S(0)>"), Stored((4, 4), "<tp: S(0)>")])


def test_an_argument_that_only_some_pieces_differentiate_is_refused():
    def program(x: "<dp: V>", w: "<dp: R>"):
        return x * w if len(x) % 2 else x * 2

    with pytest.raises(sl.ShardTypeError, match="gradients for the R arguments"):
        hold(program, {"dp": 2}, [Stored((3,), "<dp: S(0)>"), Stored((), "<dp: R>")])


def test_backward_from_one_result_of_a_checkpoint_treats_empty_shards_like_the_rest():
    def program(x, w):
        return checkpoint(lambda x, w: (x.sin(), w.sin()), x.cos(), w, use_reentrant=False)

    hold(program, {"dp": 2}, [Stored((1, 3), "<dp: S(0)>"), Stored((3,), "<dp: S(0)>")])


@pytest.mark.parametrize("traced", [False, True])
def test_an_axis_that_a_type_leaves_out_drops_blocks_that_no_longer_fit(traced):
    def program(x):
        return sl.reshard(x, "<cp: S(0), dp: S(0)>")

    shape, stored = {"dp": 2, "tp": 2, "cp": 2}, "<dp: S(0), tp: S(0, blocks=3)>"
    x = sl.shard(torch.arange(6), stored, sl.Mesh.simulated(shape))
    y = (sl.shard_fn(program) if traced else program)(x)
    assert y.type == sl.Type("<cp: S(0), dp: S(0), tp: S(0)>") and y.full().tolist() == [*range(6)]
    hold(program, shape, [Stored((6, 2), stored)])


def test_the_plan_has_the_backward_of_what_was_cut_into_chunks_before_a_read():
    @sl.shard_fn(overlap_chunks=2)
    def program(x, w):
        y = F.linear(sl.reshard(x, "<tp: R>"), w)
        return y[y.sum(1) > 0].sum(0)

    mesh = sl.Mesh.simulated({"tp": 2})
    x, w = sl.shard([torch.ones(26, 3, requires_grad=True), torch.ones(4, 3, requires_grad=True)], "<tp: S(0)>", mesh)
    with sl.record() as log:
        program(x, w).backward(torch.ones(4))
    ran, planned = ([c.kind for c in each.collectives if c.phase == "backward"] for each in (log, program.plan(x, w)))
    assert planned == ran == ["reduce_scatter"] * 2


@pytest.mark.parametrize("stored", ["<>", "<dp: S(0)>", "<dp: S(1)>"])
@pytest.mark.parametrize("norm", [torch.linalg.vector_norm, torch.linalg.norm, torch.norm])
def test_a_norm_drops_a_dimension_of_size_one_that_is_counted_from_the_end(norm, stored):
    def program(x):
        return (norm(x, dim=-2),)

    hold(program, {"dp": 2}, [Stored((1, 3), stored, requires_grad=True)])


def test_the_norms_of_matrices_with_one_element():
    def program(x):
        return torch.linalg.matrix_norm(x), torch.norm(x, "fro", (-2, -1)), F.pairwise_distance(x, x * 2)

    hold(program, {"dp": 2}, [Stored((3, 1, 1), "<dp: S(0)>", requires_grad=True)])
