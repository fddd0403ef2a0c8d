"""Faults that sharded training is known for, each held to the result of one device."""

import pytest
import torch
import torch.nn.functional as F

import shardlang as sl
from tests.reference import agrees, kinds, randn


def on(**shape):
    return sl.Mesh.simulated(shape)


def test_item_of_a_sum_is_the_whole_sum():
    x = sl.shard(torch.tensor([1.0, 2, 3, 4]), "<dp: S(0)>", on(dp=2))
    assert sl.shard_fn(lambda x: x.sum())(x).item() == 10


def test_a_mean_over_uneven_shards_is_no_mean_of_means():
    x = sl.shard(torch.tensor([1.0, 2, 3, 4, 5]), "<dp: S(0)>", on(dp=2))
    assert sl.shard_fn(lambda x: x.mean())(x).item() == 3


def test_cross_entropy_averages_over_the_valid_rows_of_all_ranks():
    agrees(F.cross_entropy, on(dp=2), (randn(4, 3), "dp: S(0)"), (torch.tensor([0, 1, -100, -100]), "dp: S(0)"))


def test_nothing_of_the_logits_size_moves_over_a_split_vocabulary():
    def loss(table, tokens):
        return F.cross_entropy(F.linear(F.embedding(tokens, table), table), tokens.flip(0))

    tokens = torch.arange(64) % 7
    _, plan = agrees(loss, on(tp=2), (randn(7, 2), "tp: S(0)"), (tokens, ""))
    assert {c.kind for c in plan.collectives} == {"all_reduce"}
    assert max(c.bytes for c in plan.collectives) == 64 * 2 * 8


def test_a_norm_weight_under_a_split_sequence_is_reduced_once():
    _, plan = agrees(lambda x, w: F.rms_norm(x, (4,), w), on(tp=2), (randn(2, 6, 4), "tp: S(1)"), (randn(4), ""))
    assert (kinds(plan, "forward"), kinds(plan, "backward")) == ([], ["all_reduce"])


def test_a_bias_is_added_once_after_the_reduction():
    _, plan = agrees(
        lambda x, w, b: F.linear(x, w, b),
        on(tp=2),
        (randn(3, 4), "tp: S(1)"),
        (randn(5, 4), "tp: S(1)"),
        (randn(5), ""),
    )
    assert (kinds(plan, "forward"), kinds(plan, "backward")) == (["all_reduce"], [])


@pytest.mark.parametrize("function", [lambda p: p + 1, lambda p: p * p, lambda p: p.relu(), lambda p: p.long()])
def test_a_pending_sum_is_reduced_before_a_nonlinear_op(function):
    terms = [torch.tensor([0.6, -2.0]), torch.tensor([0.6, 1.5])]
    p = sl.from_local(terms, "<tp: P>", on(tp=2))
    fn = sl.shard_fn(lambda p: function(p))
    torch.testing.assert_close(fn(p).full(), function(sum(terms)))
    assert kinds(fn.plan(p), "forward") == ["all_reduce"]


@pytest.mark.parametrize(("type", "free"), [("tp: S(0)", False), ("tp: S(0, blocks=3)", True)])
def test_a_fused_weight_is_cut_into_its_parts(type, free):
    def parts(x, w):
        q, k, v = F.linear(x, w).chunk(3, -1)
        return q * k + v

    _, plan = agrees(parts, on(tp=2), (randn(2, 5), ""), (randn(12, 5), type))
    assert (not kinds(plan, "forward")) == free


REDUCTIONS = [lambda x: x.amax(0), lambda x: x.softmax(0), lambda x: x.mean(0)]


def reduce_over_empty_shards(mesh=None):
    mesh = mesh or sl.Mesh.distributed({"dp": 4})
    return [agrees(f, mesh, (randn(rows, 3), "dp: S(0)"))[0].shape for rows in (9, 1) for f in REDUCTIONS]


@pytest.mark.parametrize("size", [3, 4])
def test_reductions_over_empty_shards_are_right(size):
    assert reduce_over_empty_shards(on(dp=size))[:3] == [(3,), (9, 3), (3,)]


def test_an_empty_real_rank_neither_raises_nor_hangs(ranks):
    assert ranks.run(reduce_over_empty_shards) == [reduce_over_empty_shards(on(dp=4))] * 4


@pytest.mark.parametrize("type", ["<dp: S(0), tp: S(0)>", "<tp: S(0), dp: S(0)>"])
def test_rows_split_over_two_axes_come_back_in_order(type):
    assert sl.shard(torch.arange(5), type, on(dp=2, tp=2)).full().tolist() == [0, 1, 2, 3, 4]


def test_flattening_a_split_batch_and_sequence_is_free():
    result, plan = agrees(
        lambda x, w: F.linear(x.view(24, 8), w).view(4, 6, 5),
        on(dp=2, tp=2),
        (randn(4, 6, 8), "<dp: S(0), tp: S(1)>"),
        (randn(5, 8), ""),
    )
    assert str(result.type) == "<dp: S(0), tp: S(1)>"
    assert not kinds(plan, "forward")


def dropout_masks(mesh=None):
    mesh = mesh or sl.Mesh.distributed({"dp": 2, "tp": 2})
    torch.manual_seed(mesh.rank)
    x = sl.shard(torch.ones(2, 200), "<dp: S(0)>", mesh)
    return [shard.tolist() for shard in sl.shard_fn(lambda x: F.dropout(x, 0.5))(x).shards]


def test_dropout_differs_between_shards_and_agrees_between_replicas(ranks):
    masks = [mask for (mask,) in ranks.run(dropout_masks)]
    assert masks[0] == masks[1] != masks[2] == masks[3]
    assert masks == dropout_masks(on(dp=2, tp=2))


def clip_mixed_types(mesh=None):
    mesh = mesh or sl.Mesh.distributed({"dp": 2, "tp": 2})
    wholes = [randn(5, 3), randn(4), randn(1, 2)]
    params = sl.shard(wholes, ["<tp: S(0), dp: S(0)>", "<>", "<tp: S(0)>"], mesh)

    def loss(params):
        return sum(p.square().sum() for p in params)

    loss(wholes).backward()
    sl.shard_fn(loss)(params).backward()
    norm = sl.clip_grad_norm_(params, 0.5)
    torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(wholes, 0.5))
    torch.testing.assert_close([p.grad.full() for p in params], [w.grad for w in wholes])
    return norm.item()


def test_clipping_counts_each_element_once(ranks):
    assert ranks.run(clip_mixed_types) == pytest.approx([clip_mixed_types(on(dp=2, tp=2))] * 4)


@pytest.mark.parametrize(("reduce_dtype", "total"), [(None, 256), (torch.float32, 260)])
def test_reduce_dtype_keeps_small_terms(reduce_dtype, total):
    p = sl.from_local([torch.tensor(t, dtype=torch.bfloat16) for t in (256, 1, 1, 1, 1)], "<dp: P>", on(dp=5))
    result = sl.shard_fn(lambda p: p, reduce_dtype=reduce_dtype)(p)
    assert (result.item(), result.dtype) == (total, torch.bfloat16)


def test_a_varying_result_is_not_taken_for_a_whole_one():
    @sl.shard_fn
    def loss(x: "<dp: V>") -> "<dp: I>":
        return x.square().mean()

    with pytest.raises(sl.ShardTypeError) as error:
        loss(sl.shard(torch.ones(4), "<dp: S(0)>", on(dp=2)))
    what, where, why, how = str(error.value).splitlines()
    assert what == "loss() returns <dp: V>, but its signature says <dp: I>."
    assert where.startswith("  test_cases.py:") and where.endswith("    return x.square().mean()")
    assert why == "Each rank along 'dp' holds its own value, and nothing says how to combine them."
    assert 'sl.all_reduce(..., "dp", op="mean")' in how and "sl.all_gather" in how


@sl.shard_fn
def scaled(x: "<dp: V>", w, leak=False):
    return x * (w / x.shape[0]) if leak else (x * w).cumsum(0) * torch.arange(len(x))[:, None]


def checked_call(fault):
    mesh = sl.Mesh.distributed({"dp": 4}, check_ranks=True)
    odd = mesh.rank == 2
    x = randn(5 if odd else 3, 2)
    w = {"shape": randn(1 if odd else 2), "value": randn(2, seed=odd), "error": randn(7 if odd else 2)}
    with mesh:
        scaled(x, randn(2))
        try:
            scaled(x, w.get(fault, randn(2)), leak=fault == "leak" or (fault == "static" and odd))
        except (sl.ShardTypeError, RuntimeError) as error:
            return str(error)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("shape", "The argument w is [2] "),
        ("value", "The argument w is <dp: I>, but its values differ"),
        ("static", "The argument leak is False on one, and True on the other"),
        ("leak", "The size of a V piece may reach only V values"),
        ("error", "broadcast"),
    ],
)
def test_check_ranks_makes_every_rank_raise(ranks, fault, message):
    assert all(message in (text or "") for text in ranks.run(checked_call, fault))


def test_ragged_pieces_each_get_their_own_result_and_share_a_gradient():
    pieces, w, mesh = [randn(3, 2), randn(5, 2)], randn(2), on(dp=2)
    shared = sl.shard(w, "<>", mesh)
    result = scaled(sl.from_local(pieces, "<dp: V>", mesh), shared)
    expected = [scaled(piece.detach(), w) for piece in pieces]
    torch.testing.assert_close(result.shards, expected)
    sl.shard_fn(lambda y: y.sum())(result).backward()
    sum(y.sum() for y in expected).backward()
    torch.testing.assert_close(shared.grad.shards, [w.grad, w.grad])
    with pytest.raises(sl.ShardTypeError, match=r"\.shards"):
        result.shape  # noqa: B018


def test_the_size_of_a_ragged_piece_may_not_leak_into_a_whole_value():
    x = sl.from_local([randn(3, 2), randn(5, 2)], "<dp: V>", on(dp=2))
    with pytest.raises(sl.ShardTypeError, match=r"does not come out the same(.|\n)*w / x.shape\[0\]"):
        scaled(x, randn(2), leak=True)


def test_chunks_that_break_the_chunk_rule_are_refused():
    with pytest.raises(sl.ShardTypeError, match="the chunk rule gives 3, 3, 1"):
        sl.from_local([torch.ones(n) for n in (1, 2, 4)], "<dp: S(0)>", on(dp=3))


def test_a_split_moves_to_another_axis_with_its_rows_in_order():
    x = sl.shard(torch.arange(8), "<dp: S(0)>", on(dp=2, tp=2))
    assert sl.reshard(x, "<dp: I, tp: S(0)>").shards[0].tolist() == [0, 1, 2, 3]


def test_flattening_uneven_chunks_is_right():
    result, _ = agrees(lambda x: x.flatten(), on(dp=2), (randn(5, 6), "dp: S(0)"), out_types="dp: S(0)")
    assert [len(shard) for shard in result.shards] == [15, 15]
