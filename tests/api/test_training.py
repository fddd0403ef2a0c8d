"""Gradients, optimisers and clipping over pytrees of sharded values."""

import collections

import pytest
import torch

import shardlang as sl
from tests.reference import randn

MESH = sl.Mesh.simulated({"dp": 2, "tp": 2})


def test_value_and_grad_mirrors_its_argument_and_touches_no_grad():
    wholes = {"w": randn(4, 3), "rest": [randn(3), torch.arange(2)], "unused": randn(2)}
    params, x = sl.shard(wholes, {"w": "tp: S(0)"}, MESH), randn(5, 4)
    loss = sl.shard_fn(lambda x, p: (x @ p["w"] + p["rest"][0]).square().sum())
    value, (of_x, grads) = sl.value_and_grad(loss, argnums=(0, 1))(x, params)
    expected = loss(x, wholes)
    torch.testing.assert_close(value.full(), expected)
    found = (of_x, grads["w"].full(), grads["rest"][0].full())
    torch.testing.assert_close(found, torch.autograd.grad(expected, [x, wholes["w"], wholes["rest"][0]]))
    assert (grads["rest"][1], grads["unused"].full().tolist(), params["w"].grad, x.grad) == (None, [0, 0], None, None)


def test_an_optimiser_on_local_tensors_follows_one_device():
    wholes = [randn(5, 3), randn(3)]
    params = sl.shard(wholes, ["<tp: S(0), dp: S(0)>", ""], MESH)
    loss = sl.shard_fn(lambda p: (p[0] * p[1]).sin().sum())
    for tree in (wholes, params):
        optimiser = torch.optim.AdamW(sl.local_tensors(tree), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            loss(tree).backward()
            optimiser.step()
    torch.testing.assert_close([p.full() for p in params], wholes)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon])
def test_an_optimiser_that_is_not_elementwise_refuses_to_step_shards(kind):
    w = sl.shard(torch.ones(4, 4, requires_grad=True), "<tp: S(0)>", sl.Mesh.simulated({"tp": 2}))
    w.grad = torch.ones(4, 4)
    with pytest.raises(sl.ShardTypeError, match="not elementwise"):
        kind(sl.local_tensors(w)).step(lambda: 0.0)
    assert w.full().eq(1).all()


def test_an_optimiser_that_is_not_elementwise_steps_whole_values():
    whole = torch.arange(6.0).view(2, 3).requires_grad_()
    w = sl.shard(whole, "<tp: I>", sl.Mesh.simulated({"tp": 2}))
    w.grad = whole.grad = torch.arange(6.0).view(2, 3).cos()
    torch.optim.Adafactor([whole, *sl.local_tensors(w)]).step()
    torch.testing.assert_close(w.full(), whole)


@pytest.mark.parametrize(
    "handed",
    [dict.values, dict.items, collections.UserDict, lambda named: [iter(named.values())], sl.local_tensors],
)
def test_clipping_finds_the_values_however_they_are_handed_over(handed):
    named = sl.shard({"a": randn(9), "b": randn(16)}, {"a": "<tp: S(0)>"}, MESH)
    for value in named.values():
        value.grad = torch.ones(value.shape, dtype=torch.float64)
    assert sl.clip_grad_norm_(handed(named), 1.0).item() == pytest.approx(5)
    torch.testing.assert_close(named["a"].grad.full(), torch.full((9,), 0.2, dtype=torch.float64), atol=1e-6, rtol=0)


@pytest.mark.parametrize("function", [sl.local_tensors, sl.broadcast_, lambda tree: sl.clip_grad_norm_(tree, 1.0)])
@pytest.mark.parametrize("tree", [None, object(), {torch.ones(1)}, [{torch.ones(1)}]])
def test_what_holds_no_tensors_in_order_is_not_taken_for_an_empty_tree(function, tree):
    with MESH, pytest.raises(sl.ShardTypeError, match="takes tensors, modules or pytrees"):
        function(tree)


def test_each_shard_may_have_an_optimiser_of_its_own():
    w = sl.shard(torch.ones(4, requires_grad=True), "<tp: S(0)>", MESH)
    w.grad = torch.ones(4)
    for shard in sl.local_tensors(w):
        torch.optim.SGD([shard], lr=1.0).step()
    assert not any(shard.any() for shard in w.shards)
