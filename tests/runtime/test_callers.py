"""What a caller may do around a call: cache its products in a selective checkpoint, or write into its results."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardlang as sl
from tests.reference import randn

KEEP_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


def summed_product(x, w):
    return (x @ w).sin().sum()


def with_a_constant_product(x, w):
    steps = torch.arange(4, dtype=x.dtype)[:, None]
    return summed_product(x, w * (steps @ steps.T))


def selectively(mesh, function):
    whole = [randn(4, 4), randn(4, 4, seed=1)]
    args = sl.shard(whole, ["<dp: S(1)>", "<dp: S(0)>"], mesh)
    checkpoint(sl.shard_fn(function), *args, use_reentrant=False, context_fn=KEEP_PRODUCTS).backward()
    function(*whole).backward()
    torch.testing.assert_close([arg.grad.full() for arg in args], [leaf.grad for leaf in whole])


@pytest.mark.parametrize("function", [summed_product, with_a_constant_product])
def test_a_selective_checkpoint_around_a_call_keeps_the_right_products(on_four, function):
    on_four(selectively, function)


def written_into(mesh):
    whole = randn(4, 3)
    x = sl.shard(whole, "<dp: S(0)>", mesh)
    gathered = sl.reshard(x, "<dp: I>")
    for shard in gathered.shards:
        shard.mul_(2)
    (gathered.full().sum() + x.full().mul_(3).sum()).backward()
    assert torch.equal(x.grad.full(), torch.full_like(whole, 5))


def test_a_gathered_result_may_be_written_into(on_four):
    on_four(written_into)
