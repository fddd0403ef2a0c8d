"""Buckets, overlap and gathering again stay right however backward is used, and ranks keep one order."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import shardlang as sl
from tests.ranks import counting
from tests.reference import randn
from tests.stacks import assert_same_gradients, stack, stack_inputs, step_as_planned

BUCKETS = pytest.mark.parametrize("bucket_mb", [0, 2 * 512 / 2**20])


def uneven(mesh, bucket_mb, stored):
    # One rank has no rows of the batch, and one has none of a weight.
    whole, args = stack_inputs(mesh, stored, rows=3, width=6)
    step_as_planned(sl.shard_fn(stack, bucket_mb=bucket_mb), *args)
    stack(*whole).backward()
    assert_same_gradients(args, whole)


@BUCKETS
@pytest.mark.parametrize("stored", ["<dp: S(0)>", "<dp: S(1)>", "<dp: I>"])
def test_ranks_with_empty_shards_make_the_plans_calls(on_four, bucket_mb, stored):
    on_four(uneven, bucket_mb, stored)


def one_column_each(mesh):
    whole, args = stack_inputs(mesh, "<dp: S(1)>", width=4)
    step_as_planned(sl.shard_fn(stack, bucket_mb=0), *args)
    stack(*whole).backward()
    assert_same_gradients(args, whole)


def test_a_weight_that_could_be_gathered_as_a_strided_view_comes_back_the_same(on_four):
    on_four(one_column_each)


def frozen(mesh, bucket_mb):
    whole, args = stack_inputs(mesh, rows=3)
    for index in (0, 2, 3):
        whole[1][index].requires_grad_(False)
        args[1][index].requires_grad_(False)
    fn = sl.shard_fn(stack, bucket_mb=bucket_mb)
    step_as_planned(fn, *args)
    stack(*whole).backward()
    assert_same_gradients(args, whole)
    assert sum(c.bytes for c in fn.plan(*args).collectives if "gathered again" in c.reason) == 4 * 384


@BUCKETS
def test_frozen_weights_are_gathered_again_too(on_four, bucket_mb):
    on_four(frozen, bucket_mb)


def repeated(mesh, bucket_mb):
    whole, args = stack_inputs(mesh, rows=3)
    for fn, inputs in ((stack, whole), (sl.shard_fn(stack, bucket_mb=bucket_mb), args)):
        first, second = fn(*inputs), fn(*inputs)
        first.backward(retain_graph=True)
        second.backward()
        first.backward()
    assert_same_gradients(args, whole)


@BUCKETS
def test_gradients_accumulate_over_calls_and_over_a_retained_graph(on_four, bucket_mb):
    on_four(repeated, bucket_mb)


def subset(mesh, bucket_mb):
    whole, args = stack_inputs(mesh, rows=3)
    loss, expected = sl.shard_fn(stack, bucket_mb=bucket_mb)(*args), stack(*whole)
    for index in (3, 0, 2):
        weight = args[1][index]
        found = torch.autograd.grad(loss.shards, weight.shards, retain_graph=True)
        wanted = torch.autograd.grad(expected, whole[1][index], retain_graph=True)[0]
        torch.testing.assert_close(weight.cotangent(found).full(), wanted)
    assert all(weight.grad is None for weight in args[1])


@BUCKETS
def test_the_gradient_of_one_weight_alone_can_be_asked_for(on_four, bucket_mb):
    on_four(subset, bucket_mb)


def within_checkpoint(mesh):
    whole, args = stack_inputs(mesh, rows=3)
    checkpoint(sl.shard_fn(stack, bucket_mb=0), *args, use_reentrant=False).backward()
    stack(*whole).backward()
    assert_same_gradients(args, whole)


def test_a_checkpoint_around_the_call_is_right(on_four):
    on_four(within_checkpoint)


def row_by_row(x: "<dp: V>", weights: "<dp: R>") -> "<dp: V>":
    return sum(stack(row, weights) for row in x.split(1))


def either_way_round(x: "<dp: V>", weights: "<dp: R>") -> "<dp: V>":
    return stack(x, weights if len(x) % 2 else weights[::-1])


def with_a_sum_between(x: "<dp: V>", weights: "<dp: R>") -> "<dp: V>":
    hidden = F.linear(x, weights[len(x) % 2])
    share = sl.all_reduce(hidden.sum(0), "dp") if sl.current_mesh() else 0
    return stack(hidden + 0 * share, weights)


def a_checkpoint_for_each_row(x: "<dp: V>", weights: "<dp: R>") -> "<dp: V>":
    return sum(checkpoint(stack, row, weights, use_reentrant=False) for row in x.split(1))


def with_a_message_read_early_or_late(x: "<dp: V>", weights: "<dp: R>") -> "<dp: V>":
    def exchanged(message):
        return sl.all_to_all(message.view(4, 2), "dp", 0, 1) if sl.current_mesh() else message

    hidden = F.linear(x, weights[0])
    first = exchanged(hidden.sum(0))
    hidden = hidden + 0 * first if len(x) % 2 else hidden
    second = exchanged(hidden.sin().sum(0))
    return stack(hidden + 0 * (first + second), weights)


def ragged(mesh, function, bucket_mb, stored):
    (_, whole), (_, weights) = stack_inputs(mesh, stored, layers=6)
    pieces = [randn(rank + 1, 8).detach() for rank in range(4)]
    x = sl.from_local(pieces if mesh.backend.kind == "simulated" else pieces[mesh.rank], "<dp: V>", mesh)
    with mesh:
        step_as_planned(sl.shard_fn(function, bucket_mb=bucket_mb), x, weights)
    sum(function(piece, whole) for piece in pieces).backward()
    torch.testing.assert_close([w.grad.full() for w in weights], [w.grad for w in whole])


@BUCKETS
@pytest.mark.parametrize("stored", ["<dp: S(0)>", "<dp: I>"])
@pytest.mark.parametrize(
    "function",
    [row_by_row, either_way_round, with_a_sum_between, with_a_message_read_early_or_late, a_checkpoint_for_each_row],
)
def test_ragged_pieces_that_use_the_weights_differently_keep_one_order(on_four, function, bucket_mb, stored):
    on_four(ragged, function, bucket_mb, stored)


def summed_or_not(x: "<dp: V>", weights: "<dp: R>") -> "<dp: V>":
    return stack(x, weights) if len(x) % 2 else (x * sum(weights).sum(0)).sum()


def ragged_and_frozen(mesh, function):
    (whole_x, whole), (x, weights) = stack_inputs(mesh, rows=7)
    for weight in (*whole, *weights):
        weight.requires_grad_(False)
    step_as_planned(sl.shard_fn(function, bucket_mb=0), x, weights)
    sum(function(piece, whole) for piece in whole_x.split(2)).backward()
    assert_same_gradients((x, weights), (whole_x, whole))


@pytest.mark.parametrize("function", [either_way_round, summed_or_not])
def test_ragged_pieces_that_read_frozen_weights_differently_gather_them_all_again(on_four, function):
    on_four(ragged_and_frozen, function)


def in_mixed_precision(x: "<dp: V>", weight: "<dp: R>") -> "<dp: V>":
    with torch.autocast(x.device.type, torch.bfloat16):
        return sum((row @ weight.T).float().sum() for row in x.split(1))


def one_row_or_two(mesh, trainable):
    whole = [torch.arange(28.0).view(7, 4).remainder(3).requires_grad_(), torch.eye(4).requires_grad_(trainable)]
    x, weight = sl.shard(whole, "<dp: S(0)>", mesh)
    fn = sl.shard_fn(in_mixed_precision)
    step_as_planned(fn, x, weight)
    in_mixed_precision(*whole).backward()
    assert_same_gradients((x, [weight]), (whole[0], whole[1:]))
    assert [c.bytes for c in fn.plan(x, weight).collectives if c.kind == "all_gather"] == [3 * 4 * 2] * 2


@pytest.mark.parametrize("trainable", [True, False])
def test_ragged_pieces_that_cast_a_weight_once_or_twice_gather_it_alike(on_four, trainable):
    on_four(one_row_or_two, trainable)


def edited_result(mesh):
    def layer(x, weight: "<dp: R>", bias):
        return F.linear(x, weight, bias)

    whole = [randn(3, 2, 4), randn(4, 4), randn(4)]
    args, cotangent = sl.shard(whole, ["<dp: S(0)>", "<dp: S(0)>", "<dp: I>"], mesh), randn(3, 2, 4, seed=1).detach()
    result = sl.shard_fn(layer)(*args)
    for shard in result.shards:
        shard.mul_(2)
    result.backward(cotangent)
    layer(*whole).mul_(2).backward(cotangent)
    assert_same_gradients((args[0], args[1:]), (whole[0], whole[1:]))


def test_a_result_may_be_written_into_before_backward(on_four):
    on_four(edited_result)


def two_players(mesh):
    def losses(x, weights):
        return stack(x.sin(), weights[:1]), stack(x.cos(), weights[1:])

    whole, args = stack_inputs(mesh, layers=2)
    sharded = sl.shard_fn(losses, in_types=(None, "<dp: R>"))
    for fn, inputs, stepped in ((losses, whole, whole[1][1:]), (sharded, args, args[1][1].shards)):
        first, second = fn(*inputs)
        second.backward()
        torch.optim.SGD(stepped, lr=1).step()
        first.backward()
    assert_same_gradients(args, whole)


def test_a_weight_may_be_updated_before_a_backward_that_does_not_read_it(on_four):
    on_four(two_players)


def without_gradients(mesh):
    whole, args = stack_inputs(mesh)
    fn = sl.shard_fn(stack, bucket_mb=0)
    with torch.inference_mode(), counting() as calls:
        result = fn(*args)
    assert len(calls) == (5 if mesh.backend.kind == "distributed" else 0)
    torch.testing.assert_close(result.full(), stack(*whole))


def test_inference_gathers_each_weight_once(on_four):
    on_four(without_gradients)


DP = sl.Mesh.simulated({"dp": 2})


@pytest.mark.parametrize("changed", ["weight", "input"])
def test_a_write_between_forward_and_backward_is_refused(changed):
    _, (x, weights) = stack_inputs(DP)
    loss = sl.shard_fn(stack)(x, weights)
    with torch.no_grad():
        (x if changed == "input" else weights[1]).shards[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_double_backward_is_refused_with_frozen_weights_too():
    _, (x, weights) = stack_inputs(DP)
    result = sl.shard_fn(lambda x, w: F.linear(x, sl.reshard(w, "<dp: R>")).tanh())(x, weights[0].detach())
    with pytest.raises(sl.ShardTypeError, match="Double backward"):
        torch.autograd.grad([shard.sum() for shard in result.shards], x.shards, create_graph=True)


SEEN = weakref.WeakSet()


class Witness(torch.autograd.Function):
    """A product that notes the memory of each weight that it is given, in forward and in backward."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        SEEN.add(weight.untyped_storage())
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        SEEN.add(ctx.saved_tensors[1].untyped_storage())
        return gradient @ ctx.saved_tensors[1].T, ctx.saved_tensors[0].T @ gradient


@pytest.mark.parametrize("again", [True, False])
def test_a_gathered_weight_is_freed_after_forward_and_after_backward(again):
    @sl.shard_fn(regather_weights=again)
    def product(x: "<dp: V>", weight: "<dp: R>"):
        return Witness.apply(x, weight).sum()

    whole, (x, (weight,)) = stack_inputs(DP, layers=1)
    product.plan(x, weight)
    gc.collect()
    loss = product(x, weight)
    assert len(SEEN) == (0 if again else 2)
    loss.backward()
    assert not SEEN
    (whole[0] @ whole[1][0]).sum().backward()
    assert_same_gradients((x, [weight]), whole)


def test_the_callers_hooks_still_see_what_else_is_saved():
    whole, args = stack_inputs(DP, layers=1, rows=6)
    fn, shapes = sl.shard_fn(stack), set()
    fn.plan(*args)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (shapes.add(t.shape), t.detach())[1], lambda t: t):
        loss = fn(*args)
    loss.backward()
    stack(*whole).backward()
    assert_same_gradients(args, whole)
    assert (3, 8) in shapes and (8, 8) not in shapes
